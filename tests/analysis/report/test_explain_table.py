import csv

import pyarrow.parquet as pq
import pytest

import knn_pipeline
from knn_pipeline import KnnPipelineError
from tests.helpers import saved_columns

CSV = "id,Text\n007,\nNA,\n1.0,late slow day time\n4,=1+1\n5,\n"


@pytest.fixture
def table(tmp_path):
    (tmp_path / "in.csv").write_text(CSV)
    return tmp_path / "in.csv"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_rows_keep_their_place_and_cells_and_get_the_pipelines_result(store, table, suffix, override):
    override(batch_rows=2)  # the first batch has no text at all
    done = knn_pipeline.explain_table(table, table.with_name(f"out.{suffix}"), datastore=store)
    written, expected = saved_columns(done.path), knn_pipeline.load(store)("late slow day time")
    assert (done.rows, done.rows_without_text, list(written)) == (5, 3, ["id", "Text", *done.columns])
    assert written["id"] == ["007", "NA", "1.0", "4", "5"]
    assert [label is not None for label in written["knn_prediction"]] == [False, False, True, True, False]
    assert written["knn_reason_label"][2] == "late"
    assert float(written["knn_score"][2]) == pytest.approx(expected["score"], abs=1e-5)
    assert written["knn_reason_nearest_text"][2] == expected["explanations"]["reason"]["neighbors"][0]["text"]


def test_a_spreadsheet_gets_no_formula(store, table):
    knn_pipeline.explain_table(table, table.with_name("out.csv"), datastore=store)
    with table.with_name("out.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=1+1" in cells and not [cell for cell in cells if cell.startswith("=")]


def test_explaining_its_own_output_loses_no_column_and_no_file(store, table):
    first = knn_pipeline.explain_table(table, table.with_name("one.parquet"), datastore=store)
    with pytest.raises(KnnPipelineError, match="--overwrite"):
        knn_pipeline.explain_table(first.path, first.path, datastore=store)
    knn_pipeline.explain_table(first.path, first.path, datastore=store, k=1, overwrite=True)
    row = pq.read_table(first.path).to_pylist()[2]
    assert (len(row["knn_reason_neighbors"]), len(row["knn2_reason_neighbors"])) == (3, 1)

import csv
import json
import subprocess
import sys

import openpyxl
import pyarrow as pa
import pytest

from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import read_table
from knn_pipeline.tables.writer import TableWriter, write_table

SUFFIXES = ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"]
TEXTS = ["=1+1", "@user", "+a", "-b", "'=x", "'tis", "-1.5", "\t=x", "007", "#N/A", 'a\r\n"b"', "\x1b[0m _x0041_ 説明"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_text_comes_back_as_written(tmp_path, suffix):
    path = tmp_path / "説明 データ" / f"out.{suffix}"
    with TableWriter(path) as writer:
        writer.write([{"text": text, "knn_score": 1} for text in TEXTS[:5]])
        writer.write([])
        writer.write(pa.table({"knn_score": [2] * len(TEXTS[5:]), "text": TEXTS[5:]}))
    assert read_table(path).texts("text") == TEXTS
    assert list(path.parent.iterdir()) == [path]


def test_no_cell_is_a_formula(tmp_path):
    rows = [{"=name": "=1+1", "score": -0.5, "labels": ["a"]}]
    write_table(rows, tmp_path / "a.csv")
    write_table(rows, tmp_path / "a.xlsx")
    lines = (tmp_path / "a.csv").read_text(encoding="utf-8-sig").splitlines()
    assert list(csv.reader(lines)) == [["'=name", "score", "labels"], ["'=1+1", "-0.5", '["a"]']]
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert [cell.data_type for row in sheet for cell in row] == ["s", "s", "s", "s", "n", "s"]


def test_parquet_takes_types_that_show_only_later(tmp_path):
    with TableWriter(tmp_path / "a.parquet") as writer:
        writer.write([{"score": None, "set": [], "mixed": 1, "fields": {}}])
        writer.write([{"score": 0.5, "set": ["a"], "mixed": "x", "fields": {}, "late": True}])
    assert read_table(tmp_path / "a.parquet").arrow.to_pydict() == {
        "score": [None, 0.5],
        "set": [[], ["a"]],
        "mixed": ["1", "x"],
        "fields": ["{}", "{}"],
        "late": [None, True],
    }


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_interrupted_write_leaves_the_old_file(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    write_table([{"text": "old"}], path)
    with pytest.raises(DataError, match="--overwrite"):
        TableWriter(path)
    with pytest.raises(KeyboardInterrupt), TableWriter(path, overwrite=True) as writer:
        writer.write([{"text": "new"}])
        raise KeyboardInterrupt
    assert read_table(path).texts("text") == ["old"]
    assert list(tmp_path.iterdir()) == [path]


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"\.csv"):
        TableWriter(tmp_path / "a.doc")
    with pytest.raises(DataError, match="32,767 characters"):
        write_table([{"text": "x" * 40_000}], tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="'b' is not in the first rows"), TableWriter(tmp_path / "a.csv") as writer:
        writer.write([{"a": 1}])
        writer.write([{"b": 1}])
    assert not list(tmp_path.iterdir())


def test_only_added_cells_are_shortened_for_a_spreadsheet(tmp_path, caplog):
    added = {
        "nearest": ["😀" * 20_000],
        "neighbors": [[{"id": i, "text": 'a "b"\n' * 6_000} for i in range(3)]],
        "scores": pa.array([[{"label": f"label {i}", "score": 1 / (i + 1)} for i in range(5_000)]]),
    }
    with TableWriter(tmp_path / "a.xlsx") as writer:
        writer.write([{"text": "x" * 32_767}], added=added)
    (row,) = read_table(tmp_path / "a.xlsx").arrow.to_pylist()
    assert (row["text"], row["nearest"][-2:]) == ("x" * 32_767, "😀…")
    assert [(one["id"], one["text"][-1]) for one in json.loads(row["neighbors"])] == [(0, "…"), (1, "…"), (2, "…")]
    assert json.loads(row["scores"])[:300] == added["scores"][0].as_py()[:300]
    assert "'nearest', 'neighbors', 'scores'" in caplog.text
    with TableWriter(tmp_path / "a.csv") as writer:
        writer.write([{"text": "x"}], added=added)
        with pytest.raises(DataError, match="'text' already"):
            writer.write([{"text": "x"}], added={"text": ["y"]})
    assert read_table(tmp_path / "a.csv").texts("nearest") == added["nearest"]


def test_json_comes_back_with_its_own_types(saved, tmp_path):
    lines = '{"n": 1, "id": 7, "meta": {"a": 1}}\n{"n": 1.5, "id": "x", "meta": {"b": 2}}\n'
    write_table(read_table(saved(lines, "in.jsonl")), tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == lines


def test_an_apostrophe_in_a_users_own_file_stays(saved, tmp_path):
    texts = ["'@dana is right', he wrote", "'=' is missing", "@dana"]
    path = saved("text\r\n" + "".join(f'"{text}"\r\n' for text in texts), encoding="utf-8-sig")
    assert read_table(path).texts("text") == texts
    with TableWriter(tmp_path / "out.csv") as writer:
        writer.write(read_table(path), added={"knn_prediction": list("abc")})
    assert read_table(tmp_path / "out.csv").texts("text") == texts


def test_generated_rationales_read_back_without_the_apostrophe(tmp_path):
    write_table([{"label": "no", "rationale": "- it is late", "raw": "no", "problem": None}], tmp_path / "out.csv")
    assert read_table(tmp_path / "out.csv").texts("rationale") == ["- it is late"]


def test_a_csv_file_keeps_its_numbers_and_its_delimiter(saved, tmp_path, caplog):
    numbers = ["-12,50", "-1.234,5", "-5%", "+33 1 23 45", "-€3", "-.5", "-"]
    cells = "".join(f"{cell};a\n" for cell in [*numbers, "-1+1", "-2,5*A1"])
    write_table(read_table(read_table(saved("value;label\n" + cells))), tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()
    assert lines[1:] == [f"{cell};a" for cell in [*numbers, "'-1+1", "'-2,5*A1"]]
    assert "2 cell(s) start with" in caplog.text


FULL_DISK = """
import resource, signal, sys
from knn_pipeline.errors import DataError
from knn_pipeline.tables.writer import write_table
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (2_000, 2_000))
for rows in (1, 30, 3_000):
    try:
        write_table([{"text": f"row {i}"} for i in range(rows)], sys.argv[1])
    except DataError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_gives_a_message_and_no_traceback(tmp_path):
    done = subprocess.run([sys.executable, "-Bc", FULL_DISK, tmp_path / "a.xlsx"], capture_output=True, text=True)
    assert (done.stdout.count("Free some space"), done.stderr, list(tmp_path.iterdir())) == (3, "", [])


def test_parquet_keeps_long_ids_exact_beside_fractions(tmp_path):
    with TableWriter(tmp_path / "a.parquet") as writer:
        writer.write([{"id": 2**60 + 1, "score": 1}])
        writer.write([{"id": 0.5, "score": 0.5}])
    assert read_table(tmp_path / "a.parquet").arrow.to_pydict() == {"id": [str(2**60 + 1), "0.5"], "score": [1, 0.5]}

import contextlib
import csv
import io
import json
import unicodedata

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from knn_pipeline import TableSource
from knn_pipeline.errors import DataError
from knn_pipeline.tables.labels import LabelMerger
from knn_pipeline.tables.reader import iter_table, read_table
from knn_pipeline.tables.writer import write_table

seeded = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

cells = st.text(
    st.sampled_from("ab1 ,;|\t\n\r\"'=-é語\\") | st.characters(codec="utf-8", exclude_characters="\ufeff"),
    min_size=1,
    max_size=8,
)
tables = st.lists(st.tuples(cells.filter(str.strip), cells.filter(str.strip)), min_size=1, max_size=6)


def read(data, batch_rows=4):
    batches = iter_table(data, columns=["text", "label"], batch_rows=batch_rows)
    return [row for batch in batches for row in zip(batch.values("text"), batch.values("label"), strict=True)]


@seeded
@given(tables, st.sampled_from(["csv", "tsv", "json", "jsonl", "parquet", "xlsx"]), st.integers(1, 7))
@example([("a,b\nc", "d")], "csv", 1)
def test_what_is_written_is_read_back(tmp_path, rows, suffix, batch_rows):
    write_table(
        [{"text": text, "label": label, "knn_score": 1} for text, label in rows],
        tmp_path / f"a.{suffix}",
        overwrite=True,
    )
    assert read(tmp_path / f"a.{suffix}", batch_rows) == rows


numbers = st.integers(-(10**14), 10**14) | st.floats(-1e6, 1e6).map(lambda number: round(number, 6))
lists = st.lists(cells.filter(str.strip), max_size=3, unique=True)


@seeded
@given(
    st.lists(st.tuples(cells.filter(str.strip), st.none() | numbers | st.booleans(), lists), min_size=1, max_size=5),
    st.lists(st.sampled_from(["csv", "tsv", "json", "jsonl", "parquet", "xlsx"]), min_size=1, max_size=2),
)
def test_numbers_blanks_and_lists_survive_one_format_after_another(tmp_path, rows, suffixes):
    table = [dict(zip(("text", "value", "knn_labels"), row, strict=True)) for row in rows]
    for suffix in suffixes:
        write_table(table, tmp_path / f"a.{suffix}", overwrite=True)
        table = read_table(tmp_path / f"a.{suffix}")
    values = [json.loads(cell or "null") for cell in table.shown("value")]
    assert list(zip(table.texts("text"), values, map(list, table.labels("knn_labels")), strict=True)) == rows


@seeded
@given(
    tables,
    st.sampled_from(",;|\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["", "A title\r\n\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_dialect_of_standard_csv_is_detected(saved, rows, delimiter, encoding, title, quoting):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, quoting=quoting).writerows([("text", "label"), *rows])
    assert read(saved(title + content.getvalue(), encoding=encoding)) == rows


@seeded
@given(st.lists(st.text('ab ",', min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=6))
def test_an_unquoted_tsv_never_loses_a_row(saved, texts):
    path = saved("text\tlabel\n" + "".join(f"{text}\t{i}\n" for i, text in enumerate(texts)), "a.tsv")
    assert [label for _, label in read(path)] == [str(i) for i in range(len(texts))]
    assert [text for text, _ in read(TableSource(path, quoting="none"))] == texts


@seeded
@given(cells.filter(str.strip))
def test_decomposed_text_stays_as_typed_and_its_label_is_composed(text):
    decomposed = unicodedata.normalize("NFD", text)
    assert read_table([decomposed]).texts("text") == [decomposed]
    assert len(LabelMerger("label")([[text, decomposed]])[0]) == 1


@seeded
@given(
    st.binary(max_size=40) | st.text('text,\t"\n[]{}:1 ', max_size=30).map(str.encode),
    st.sampled_from(["a.csv", "a.tsv", "a.json", "a.jsonl", "a.txt", "a.xlsx", "a.parquet", "a"]),
    st.sampled_from([[], ["text"], ["2"]]),
)
def test_any_bytes_give_a_table_or_a_data_error(saved, content, name, columns):
    with contextlib.suppress(DataError):
        table = read_table(saved(content, name), columns=columns)
        assert all(len(table.values(column)) == len(table) for column in table.column_names)

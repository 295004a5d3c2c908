import gzip
import io
import json
import os
import threading
import tracemalloc

import pytest

from knn_pipeline import TableSource, limits
from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import iter_table, read_table

CLEAN = 'text,label\nThe café was cold,food\n"Late, again",delivery\nDon’t buy it,quality\n'
ROWS = [("The café was cold", "food"), ("Late, again", "delivery"), ("Don’t buy it", "quality")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def joined(delimiter):
    return "".join(delimiter.join(row) + "\n" for row in [("text", "label"), *ROWS])


def pairs(data, text="text", label="label"):
    table = read_table(data, columns=[text, label])
    return list(zip(table.texts(text), table.texts(label), strict=True))


SAME_AS_CLEAN = {
    "clean.csv": CLEAN,
    "semicolons.csv": joined(";"),
    "tabs.csv": joined("\t"),
    "pipes.csv": joined("|"),
    "tabs.tsv": joined("\t"),
    "commas.tsv": CLEAN,
    "CAPITALS.CSV": CLEAN,
    "no-suffix": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "excel-unicode.txt": joined("\t").replace("Late, again", '"Late, again"').encode("utf-16"),
    "utf16-unmarked.csv": CLEAN.encode("utf-16-le"),
    "utf16-be.csv": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf32.csv": CLEAN.encode("utf-32"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "empty-rows.csv": "\n" + CLEAN.replace("food\n", "food\n\n  \n,\n") + ",\n\n",
    "title.csv": "Complaints, by reason, in May\n\n" + CLEAN,
    "title-with-quote.csv": '"Complaints" of May\n' + CLEAN,
    "metadata.csv": "Exported;Monday\nColumn;text\n;\n" + joined(";"),
    "sep-line.csv": "sep=;\n" + joined(";"),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "header-case.csv": CLEAN.replace("text,label", " Text ,LABEL "),
    "padded.csv": "label, text\n" + "".join(f'{label}, "{text}"\n' for text, label in ROWS),
    "trailing-delimiter.csv": CLEAN.replace("\n", ",\n"),
    "all-quoted.tsv": "".join(f'"{a}"\t"{b}"\n' for a, b in [("text", "label"), *ROWS]),
    "joined-files.csv": CLEAN.replace("food\n", "food\ntext,label\n"),
    "joined-with-marks.csv": "\ufeff" + CLEAN.replace("food\n", "food\n\ufeffText,label\n"),
    "joined-and-quoted.csv": CLEAN.replace("food\n", 'food\n\ufeff"text","label"\n').encode("utf-16"),
    "joined-without-header.csv": CLEAN.replace("food\n", "food\n\ufeff"),
    "joined-with-marks.jsonl": LINES.replace("{", "\ufeff{"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "lines-without-suffix": LINES,
    "lines.jsonl.gz": gzip.compress(LINES.encode("utf-16")),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({"text": [row[0] for row in ROWS], "label": [row[1] for row in ROWS]}),
    "pandas.json": json.dumps({key: {i: row[key] for i, row in enumerate(RECORDS)} for key in RECORDS[0]}),
    "by-id.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": ["text", "label"], "data": ROWS}),
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_a_file_as_people_save_it_reads_like_the_clean_one(saved, name):
    assert pairs(saved(SAME_AS_CLEAN[name], name)) == ROWS


@pytest.mark.parametrize(
    ("text", "encoding"), [("配送が遅い", "cp932"), ("I don’t", "cp1252"), ("Przesyłka spóźniona", "cp1250")]
)
def test_an_older_encoding_is_read_once_it_is_named(saved, caplog, text, encoding):
    path = saved("text;label\n" + "The parcel came late;a\n" * 30 + f"{text};a\n", encoding=encoding)
    with pytest.raises(DataError, match=r"line 32: the text is not valid utf-8.*CSV UTF-8.*--encoding"):
        pairs(path)
    assert pairs(TableSource(path, encoding=encoding))[-1] == (text, "a")
    assert not caplog.text


@pytest.mark.parametrize("before", [0, 3, 100_000])
def test_a_row_that_is_cut_inside_a_character_is_named(saved, before):
    row = "The café was cold,a\n".encode()
    with pytest.raises(DataError, match=f"line {before + 2}: the text is not valid utf-8"):
        pairs(saved(b"text,label\n" + row * before + b"The caf\xc3,a\n" + row * 50))


@pytest.mark.parametrize("text", ["<meta charset=shift_jis> é", "\x1b$B$3$s\x1b(B", "+ADw-b+AD4-", "a\x07", "a\0 é"])
def test_nothing_in_a_text_passes_for_another_encoding(saved, caplog, text):
    assert pairs(saved(f"text,label\n{text},a\n")) == [(text, "a")]
    assert not caplog.text


@pytest.mark.parametrize("delimiter", ",\t;")
def test_text_and_labels_stay_as_typed(saved, delimiter):
    typed = ["NA", "null", "None", "007", "1.0", "nan", "TRUE", "1e3", " padded ", "#1", "[sic]", "(1)", "-1"]
    content = f"text{delimiter}label\n" + "".join(f"{cell}{delimiter}{cell}\n" for cell in typed)
    table = read_table(saved(content), columns=["text", "label"])
    assert table.texts("text") == typed
    assert table.labels("label") == [(cell,) for cell in typed]


def test_json_numbers_keep_their_spelling(saved):
    table = read_table(saved("".join(f'{{"label": {n}}}\n' for n in ["1", "1.0", "1.10", "true", "null"]), "a.jsonl"))
    assert table.labels("label") == [("1",), ("1.0",), ("1.10",), ("true",), ()]
    assert table.values("label") == [1, 1.0, 1.1, True, None]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never again', "fine", "good"],
        ["fine", 'a 5" screen', "good"],
        ['"Never again', "fine", 'only 5"'],
        ['"Great" they said', '"Wow"', "good"],
        ['"Wow"', "fine", "good"],
        ["fine", "good", '"'],
    ],
)
def test_stray_quote_marks_in_a_tsv_lose_and_join_no_rows(saved, texts):
    path = saved("text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts), "rows.tsv")
    assert pairs(path) == [(text, "a") for text in texts]


@pytest.mark.parametrize("delimiter", ",\t")
def test_quoted_line_breaks_and_the_numbers_of_rows(saved, delimiter):
    table = read_table(saved('text,label\n"one\n\n""two""",a\n\nthree,b\n,c\n'.replace(",", delimiter)))
    assert table.texts("text") == ['one\n\n"two"', "three", None]
    assert [table.row_number(i) for i in range(3)] == [2, 4, 5]


@pytest.mark.parametrize(("delimiter", "rows"), [(",", 1), ("\t", 2)])
def test_two_valid_readings_of_quote_marks_get_a_notice(saved, caplog, delimiter, rows):
    path = saved('text,label\n"a,b\nc",d\n'.replace(",", delimiter))
    assert len(pairs(path)) == rows
    assert "--quoting" in caplog.text
    assert [len(pairs(TableSource(path, quoting=quoting))) for quoting in ("standard", "none")] == [1, 2]


def test_rows_that_may_be_mistakes_are_kept_with_a_notice(saved, caplog):
    assert pairs(saved("text,label\nshort\nTotal,\n")) == [("short", None), ("Total", None)]
    assert "filled up with blanks: 2" in caplog.text
    assert "row 3 looks like a row of totals" in caplog.text


def test_a_single_column_keeps_its_commas(saved):
    table = read_table(saved('text\nLate, again\n"Cold, too"\nSmall, old\n'), columns=["text"])
    assert table.texts("text") == ["Late, again", "Cold, too", "Small, old"]


def test_columns_by_number_with_and_without_a_header(saved):
    bare = saved("gj04\t1\t\tIt rains.\ngj04\t0\t*\tIt rain.\n", "cola.tsv")
    assert pairs(bare, "4", "2") == [("It rains.", "1"), ("It rain.", "0")]
    assert pairs(saved(CLEAN), "1", "2") == ROWS
    assert pairs(TableSource(saved(CLEAN), header=False), "1", "2") == [("text", "label"), *ROWS]
    assert pairs(TableSource(saved("a,b\nx,y\n"), header=True), "1", "2") == [("x", "y")]
    assert pairs(TableSource(saved("a,b\nc,d\nx,y\n"), header_row=2), "1", "2") == [("x", "y")]


def test_plain_text_is_one_input_a_line(saved):
    lines = ['"Late, again', "text, please", "[sic] a\tb", "x\u2028y"]
    table = read_table(saved(" \r\n\r\n".join(lines), "inputs.txt"), columns=["text"])
    assert (table.column_names, table.texts("text"), table.row_number(3)) == (["text"], lines, 7)


@pytest.mark.parametrize("content", [CLEAN.encode(), gzip.compress(LINES.encode())])
def test_standard_input_can_be_read_twice(monkeypatch, content):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert pairs("-") == pairs("-") == ROWS


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(CLEAN.encode(),), daemon=True).start()
    assert pairs(tmp_path / "pipe") == ROWS


def test_a_key_that_first_appears_late_is_in_every_batch(saved):
    path = saved('{"text": "a"}\n\n{"text": "b", "label": "x"}\n', "rows.jsonl")
    batches = list(iter_table(path, columns=["label"], batch_rows=1))
    assert [(batch.labels("label"), batch.row_number(0)) for batch in batches] == [([()], 1), ([("x",)], 3)]


def test_a_header_alone_is_a_table_without_rows(saved):
    (table,) = iter_table(saved("text,label\n"), columns=["text"])
    assert (len(table), table.column_names) == (0, ["text", "label"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "line"), [("a.csv", '"{}",b\n'), ("a.jsonl", '{{"text": "{}"}}\n'), ("a.txt", "{}\n")]
)
def test_batches_do_not_hold_the_file(saved, name, line):
    path = saved(("text,label\n" if name == "a.csv" else "") + line.format("word " * 2000) * 3000, name)
    read_table(saved(CLEAN, "first.csv"))  # What the first reading imports is not counted.
    tracemalloc.start()
    rows = sum(len(batch) for batch in iter_table(path, columns=["text"], batch_rows=20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 3000
    assert peak < path.stat().st_size / 2


REFUSED = [
    ("a.csv", "sentence,labels\nx,y\n", r"no column 'text'. Its columns are: 'sentence', 'labels'.*--no-header"),
    ("a.csv", "text,label,text\nx,y,z\n", "columns 1 and 3 are all called 'text'"),
    ("a.csv", "text,label\nfine,a\nLate, again,b\n", r"a.csv, row 3: expected 2 cells, but found 3.*--delimiter"),
    ("a.csv", 'text,label\n"a, b",x\n"open,y\nlast,z\n', r"a.csv, row 3: a cell opens with a quote.*--quoting"),
    ("a.csv", "text,label\nfine,a\nlabel,text\nb,good\n", "row 3 repeats the header in another order"),
    ("a.csv", "The parcel came very late,1\nIt broke within a week,0\n", "No row seems to hold column names"),
    ("a.jsonl", "".join(f'{{"{i}": 1}}\n' for i in range(4000)), "A table this sparse may have"),
    ("a.csv", 'text,label\n"one\ntwo",a\nLate, again,b\n', "row 3: expected 2 cells"),
    ("a.xls", "<html><table><tr><th>text</th></tr></table></html>", "holds HTML or XML.*save it as .xlsx"),
    ("a.csv", '\n<?xml version="1.0"?>\n<Workbook/>'.encode("utf-16"), "holds HTML or XML"),
    ("a.csv", "", "is empty"),
    ("a.csv", "\n,\n", "is empty"),
    ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "damaged or incomplete gzip"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("a.parquet", b"PAR1\x15cut", "not a readable Parquet"),
    ("a.xlsx", b"PK\x03\x04cut", "not a readable .xlsx"),
    ("a.xls", b"\xd0\xcf\x11\xe0....", "Save it as .xlsx"),
    ("a.jsonl", LINES + '{"text": "cut\n', "a.jsonl, line 4: not valid JSON"),
    ("a.jsonl", LINES + "[1]\n", "row 4: expected a text or a record"),
    ("a.json", '[\n{"text": "a"},\n]', "a.json, line 3: not valid JSON"),
    ("a.json", "[" * 100_000, "nested more than 64"),
    ("a.jsonl", '{"text": "a", "label": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64"),
    ("a.jsonl", '{"text": ["a"], "label": "b"}', "row 1, column 'text': Expected a text"),
    (
        "a.csv",
        f"text,label\n{'x' * (limits.MAX_TEXT_CHARACTERS + 1)},a\n",
        "row 2, column 'text'.*1,000,000 characters",
    ),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_refusal_names_the_place_and_the_cause(saved, name, content, message):
    with pytest.raises(DataError, match=message):
        pairs(saved(content, name))


def test_an_ambiguous_delimiter_is_left_to_the_user(saved):
    assert pairs(saved("Late, again;a\nCold, too;b\n"), "1", "2") == [("Late, again", "a"), ("Cold, too", "b")]
    path = saved("Late;1,5\nCold;2,5\n")
    with pytest.raises(DataError, match=r"row 1.*--delimiter"):
        pairs(path, "1", "2")
    assert pairs(TableSource(path, delimiter=";"), "1", "2") == [("Late", "1,5"), ("Cold", "2,5")]


def test_size_limits(saved, monkeypatch):
    packed = saved(gzip.compress(b"text\n" + b"a\n" * 50_000), "a.csv.gz")
    with pytest.raises(DataError, match="limit of 5,000 bytes when unpacked"):
        read_table(TableSource(packed, max_bytes=5000))
    with pytest.raises(DataError, match="limit of 10 bytes"):
        read_table(TableSource(saved(CLEAN), max_bytes=10))
    monkeypatch.setattr(limits, "MAX_UNCHECKED_BYTES", 1000)
    with pytest.raises(DataError, match="grows more than 200 times"):
        read_table(packed)
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 1000)
    with pytest.raises(DataError, match="limit of 1,000 bytes when unpacked"):
        read_table(packed)
    monkeypatch.setattr(limits, "MAX_LINE_CHARACTERS", 15)
    with pytest.raises(DataError, match="line 2: a line may have 15"):
        read_table(saved(CLEAN))
    assert pairs(saved(json.dumps(RECORDS), "one-line.json")) == ROWS
    monkeypatch.setattr(limits, "MAX_RECORD_CHARACTERS", 50)
    with pytest.raises(DataError, match="a JSON document may have 50"):
        read_table(saved(json.dumps(RECORDS), "one-line.json"))


@pytest.mark.parametrize("source", ["missing.csv", "a sentence, not a path " * 50, "./no/such/folder"])
def test_what_cannot_be_a_hub_id_is_a_missing_file(source):
    with pytest.raises(DataError, match="There is no file"):
        read_table(source)


@pytest.mark.parametrize(
    "options", [{"format": "xml"}, {"delimiter": "::"}, {"encoding": "klingon"}, {"header_row": 0}, {"quoting": "all"}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(DataError, match=f"{next(iter(options))}="):
        TableSource("a.csv", **options)

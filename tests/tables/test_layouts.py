"""Files are read as a person would read them, also when no column is named beforehand."""

from dataclasses import replace

import pytest

from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import preview_table, read_table
from knn_pipeline.tables.source import Layout, TableSource

TEXTS = [
    "The lid was cracked, and nobody answered my call.",
    "It came early, which was a nice surprise.",
    "Sturdy enough for two years of daily use.",
    "Too small, too thin, too dear.",
    "Quick delivery, thanks!",
    "I waited a week, then gave up.",
]


def lines(form, quoted=False):
    return "".join(form.format(i=i, text=f'"{text}"' if quoted else text, y=i % 2) for i, text in enumerate(TEXTS))


# The content, with NAME for the column of texts; the delimiter; the header's row.
FILES = {
    "one column with commas": ("NAME\n" + lines("{text}\n"), "none", 1),
    "one column under a title": ("Stimmen im März\n\nNAME\n" + lines("{text}\n"), "none", 3),
    "one column under details": ("Stimmen\nStand: März\n\nNAME\n" + lines("{text}\n"), "none", 4),
    "details of the export": ("Stimmen;\nStand;01.03.2024\n;\nNAME;Note\n" + lines("{text};{y}\n"), ";", 4),
    "details without a number": ("Autor;Dana\n\nNAME;Art\n" + lines("{text};Typ {y}\n"), ";", 3),
    "decimal commas": ("Stimmen;;\nNr;NAME;Preis\n" + lines("{i};{text};1{i},50\n"), ";", 2),
    "a column that is nearly empty": ("Stimmen;\nNAME;Notiz\n" + lines("{text};\n") + ";prüfen\n", ";", 2),
    "a last column without a name": ("NAME,\n" + lines("{text},{y}\n", quoted=True), ",", 1),
    "a first column without a name": (",NAME\n" + lines("{i},{text}\n", quoted=True), ",", 1),
    "a survey": ("Zeit,NAME,How likely are you to recommend us?\n" + lines("2024-03-1{i},{text},{y}\n", True), ",", 1),
    "an empty row after each": ("NAME\tArt\n\n" + lines("{text}\tTyp {y}\n\n"), "\t", 1),
}


@pytest.mark.parametrize("column", ["text", "Meinung"])
@pytest.mark.parametrize("name", FILES)
def test_the_table_is_found(saved, name, column):
    content, delimiter, header_row = FILES[name]
    source = TableSource(saved(content.replace("NAME", column)))
    for request in ({}, {"optional": [column]}, {"columns": [column]}):
        preview = preview_table(source, rows=len(TEXTS), **request)
        assert preview.layout == Layout("csv", "utf-8", delimiter, header_row)
        assert preview.table.texts(column) == TEXTS
    assert read_table(replace(source, delimiter=delimiter, header_row=header_row)).texts(column)[:6] == TEXTS


@pytest.mark.parametrize(
    ("content", "column"),
    [
        (lines("{text}\n"), "text"),
        (lines("{text}\n", quoted=True), "text"),
        (lines("{text}\n\n"), "text"),
        (lines("{text};{y}\n"), "1"),
        (lines("{i},{text}\n", quoted=True), "2"),
        (lines("Typ {y}\t{text}\n"), "2"),
    ],
)
def test_a_file_without_a_header_keeps_its_first_row(saved, caplog, content, column):
    preview = preview_table(TableSource(saved(content)), rows=100)
    assert (preview.table.texts(column), preview.layout.header_row) == (TEXTS, None)
    assert "reading row 1 as data" in caplog.text


def test_a_value_that_reads_like_a_column_name_is_not_the_header(saved):
    table = read_table(saved("Nr,Inhalt,Art\n1,Hallo,text\n2,Tag,comment\n3,Moin,Bild\n"), optional=["text"])
    assert (table.column_names, len(table)) == (["Nr", "Inhalt", "Art"], 3)


def test_single_columns_that_were_joined(saved):
    assert read_table(saved("\ufefftext\na\ntext\n\ufefftext\nb\n")).texts("text") == ["a", "text", "b"]


def test_a_preview_keeps_the_choices_made_before_a_problem(saved):
    source = TableSource(saved("text,label\nfine,a\nLate, again,b\n"))
    preview = preview_table(source)
    assert (preview.table, preview.layout) == (None, Layout("csv", "utf-8", ",", 1))
    assert "row 3" in str(preview.problem)
    assert len(preview_table(replace(source, delimiter="none", header=False)).table) == 3


@pytest.mark.parametrize("first", ["Never ever again", "Not worth the money"])
def test_a_short_first_text_is_not_a_header(saved, first):
    assert read_table(saved(f"{first}\n" + lines("{text}\n", True))).texts("text") == [first, *TEXTS]


@pytest.mark.parametrize("name", ["How did you like the kettle that we sent you?", "Meinung"])
def test_a_lone_header_of_unknown_name_is_taken_with_a_notice(saved, caplog, name):
    assert read_table(saved(f"{name}\n" + lines("{text}\n", True))).texts(name) == TEXTS
    assert f"taking row 1 ({name!r}) as the header" in caplog.text
    with pytest.raises(DataError, match=r"first text.*--no-header"):
        read_table(saved(f"{name}\n" + lines("{text}\n", True))).texts("text")


def test_a_question_among_questions_is_a_text(saved):
    questions = ["Where is the card that I ordered?", "Why was I charged twice for it?", "Please close my account now."]
    assert read_table(saved("\n".join(questions))).texts("text") == questions


def test_a_table_in_a_txt_file_is_a_table_and_sentences_are_not(saved):
    table = read_table(saved("no,opinion,stars\n" + lines("{i},{text},{y}\n", True), "a.txt"), optional=["text"])
    assert table.texts("opinion") == TEXTS
    texts = ["Late, again", "Cold, too", "Small, but fine", "Thin, sadly"]
    assert read_table(saved("\n".join(texts), "b.txt")).texts("text") == texts


def test_details_of_an_export_may_have_the_names_of_columns(saved):
    details = "Shop;North\nCategory;Garden\nAuthor;Dana\n;\nDay;Opinion\n"
    assert read_table(saved(details + lines("2024-05-1{i};{text}\n"))).texts("Opinion") == TEXTS

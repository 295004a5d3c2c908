import datetime

import openpyxl
import pytest

from knn_pipeline import TableSource, limits
from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import preview_table, read_table
from knn_pipeline.tables.writer import write_table


def test_the_table_is_found_in_a_workbook(workbook):
    rows = [["May"], [], [None, "Text ", "Label"], [None, "NA", 1], [], [None, "b", 7], [None, "c", 2.5, "a note"]]
    path = workbook({"C6": "000"}, notes=[["Read me"], ["first"]], data=rows)
    for table in (read_table(path, columns=["text", "label"]), read_table(path)):
        assert table.texts("text") == ["NA", "b", "c"]
        assert table.labels("label") == [("1",), ("007",), ("2.5",)]
        assert table.row_number(1) == 6


def test_a_title_over_one_column_and_a_sheet_with_a_note(workbook, caplog):
    texts = ["It came far too late.", "The lid was cracked.", "Good"]
    path = workbook(Info=[["Von Dana"]], Daten=[["Stimmen"], [], ["Meinung"], *([text] for text in texts)])
    preview = preview_table(TableSource(path), rows=2)
    assert (preview.layout.sheets, preview.layout.sheet, preview.layout.header_row) == (("Info", "Daten"), "Daten", 3)
    assert preview.table.texts("Meinung") == texts[:2]
    assert "--sheet" in caplog.text


def test_two_fitting_sheets_are_left_to_the_user(workbook):
    path = workbook(May=[["text"], ["a"]], June=[["text"], ["b"]])
    with pytest.raises(DataError, match=r"'May', 'June'.*--sheet"):
        read_table(path, columns=["text"])
    preview = preview_table(TableSource(path))
    assert (preview.table, preview.layout.sheets) == (None, ("May", "June"))
    for sheet in ("june", 2):
        assert read_table(TableSource(path, sheet=sheet)).texts("text") == ["b"]


def test_merged_cells_hold_for_each_of_their_rows(workbook):
    rows = [["Reviews"], ["text", "label"], ["a", "late"], ["b"], ["c"], ["d"], ["e", "broken"], [None, "dear"]]
    table = read_table(workbook(merged=["A1:B1", "B3:B5", "A7:A8"], data=rows))
    assert table.labels("label") == [("late",), ("late",), ("late",), (), ("broken",), ("dear",)]
    assert table.texts("text") == list("abcdee")


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?"])
def test_error_values_are_blank_and_come_back(workbook, tmp_path, caplog, error):
    table = read_table(workbook(data=[["text", "label"], ["a", error], [error, "late"]]))
    assert (table.texts("text"), table.labels("label")) == (["a", None], [(), ("late",)])
    assert "error values" in caplog.text
    write_table(table, tmp_path / "out.csv")
    again = read_table(tmp_path / "out.csv")
    assert (again.shown("label"), again.labels("label")) == ([error, "late"], [(), ("late",)])


def test_the_cells_come_back_as_they_were(workbook, tmp_path):
    day = datetime.datetime(2024, 3, 1)
    rows = [["id", "zip", "price", "share", "count", "day"], [120, 1234, 19.9, 0.25, 5, day], [7, 0, 5, 1, 5.5, None]]
    table = read_table(workbook({"A2": "000000", "B2": "000\\-0000", "C2": "0.00", "D2": "0%", "D3": "0%"}, data=rows))
    for suffix in ("csv", "xlsx", "jsonl", "parquet"):
        write_table(table, tmp_path / f"out.{suffix}")
        assert read_table(tmp_path / f"out.{suffix}").texts("id") == ["000120", "7"]
    lines = (tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines()
    assert lines[1:] == ["000120,000-1234,19.90,0.25,5,2024-03-01", "7,0,5,1,5.5,"]
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [cell.value for cell in cells] == ["000120", "000-1234", 19.9, 0.25, 5, day]
    assert [cell.number_format for cell in cells[2:4]] == ["0.00", "0%"]


def test_a_stray_cell_far_to_the_right_does_not_fill_the_memory(workbook, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SPARSE_CELLS", 10_000)
    with pytest.raises(DataError, match="16,384 columns"):
        read_table(workbook(data=[{"A": "text", "XFD": "stray"}, ["a"]]))


@pytest.mark.parametrize("request_", [{}, {"optional": ["text"]}, {"columns": ["Opinion"]}])
def test_a_sheet_that_describes_the_columns_is_not_the_table(workbook, request_):
    legend = [["Field", "Kind"], ["Opinion", "text"], ["No", "number"]]
    path = workbook(Rows=[["No", "Opinion"], [1, "It came far too late."], [2, "The lid was cracked."]], Legend=legend)
    assert read_table(path, **request_).texts("No") == ["1", "2"]


def test_links_and_the_formats_of_dates_come_back(workbook, tmp_path):
    row = [datetime.datetime(2024, 5, 2), datetime.datetime(2024, 5, 2, 9, 30), datetime.time(9, 30), "ticket", 17]
    formats = {"A2": "dd.mm.yyyy", "B2": "dd/mm/yy hh:mm", "C2": "hh:mm"}
    book = openpyxl.load_workbook(path := workbook(formats, data=[["day", "sent", "at", "text", "id"], row]))
    book.active["D2"].hyperlink, book.active["E2"].hyperlink = links = "https://example.org/?a=1&b=2", "mailto:a@b.test"
    book.save(path)
    table = read_table(path)
    write_table(table, tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [cell.value for cell in cells] == row
    assert [cell.number_format for cell in cells[:3]] == list(formats.values())
    assert tuple(cell.hyperlink.target for cell in cells[3:]) == links
    assert (table.values("day"), table.texts("text"), table.values("id")) == (["2024-05-02"], ["ticket"], [17])

"""Labels as other programs write them, and as people type them."""

import json

import pyarrow as pa
import pytest

from knn_pipeline import TableSource, limits
from knn_pipeline.errors import DataError
from knn_pipeline.tables.labels import LabelMerger
from knn_pipeline.tables.reader import iter_table, read_table
from knn_pipeline.tables.writer import write_table


def labels(*cells, **options):
    return read_table({"label": cells}).labels("label", **options)


@pytest.mark.parametrize(
    "cell",
    [
        '["a", "b c"]',
        "['a', 'b c']",
        "['a'\n 'b c']",
        "('a', 'b c')",
        "{'a', 'b c'}",
        '{"choices": ["a", "b c"]}',
        "{'a': 1.0, 'x': 0.0, 'b c': True}",
        {"a": 1.0, "x": 0.0, "y": None, "b c": True},
        {"choices": ["a", "b c"]},
        '[[3, 9, "a"], [12, 20, "b c"]]',
        [[3, 9, "a"], [12, 20, "b c"]],
        [{"start": 3, "end": 9, "label": "a"}, {"start_offset": 12, "end_offset": 20, "label": "b c"}],
        "[{'value': array(['a', 'b c'], dtype=object), 'status': 'submitted'}\n {'value': None, 'status': 'draft'}]",
        [{"value": ["a", "b c"], "status": "submitted"}, {"value": ["x"], "status": "discarded"}],
    ],
)
def test_a_cell_with_two_labels(cell):
    assert labels(cell) == [("a", "b c")]


def test_cells_that_list_numbers_nothing_or_only_seem_to_list():
    assert labels("[3, 1.10]", "[2 7]", "[]", "[\"don't\", 'a, b']") == [
        ("3", "1.10"),
        ("2", "7"),
        (),
        ("don't", "a, b"),
    ]
    typed = ["[urgent]", "[a, b]", "(other)", "{name}", "['open", "[1] and [2]", '{"a": }', "[" * 400 + "]" * 400]
    assert labels(*typed) == [(cell,) for cell in typed]
    with pytest.raises(DataError, match=r"row 1, column 'label'.*a 0 or a 1"):
        labels({"a": 0.7, "b": 0.3})


@pytest.mark.parametrize(
    "cells", [([1, 0, 0], [0, 1, 1]), ("[1. 0. 0.]", "[0,1,1]"), ([True, False, False], [0.0, 1, 1])]
)
def test_lists_of_zeros_and_ones_need_names(cells):
    with pytest.raises(DataError, match=r"lists of zeros and ones.*--one-hot"):
        labels(*cells)
    table = read_table({"label": cells})
    assert table.answers("label", classes="abc") == [("a",), ("b", "c")]
    with pytest.raises(DataError, match="each of 2 labels"):
        table.answers("label", classes="ab")


def test_class_ids_are_not_zeros_and_ones():
    assert labels([0, 1], [1], [0, 2]) == [("0", "1"), ("1",), ("0", "2")]
    with pytest.raises(DataError, match="--one-hot"):
        labels([0, 1], [1, 0])


def test_one_hot_names_positions_or_columns(saved):
    path = saved('text,late,Broken,vector\na,1,0,"[1,0]"\nb,x,TRUE,"[1,1]"\nc,,0,\n')
    source = TableSource(path, one_hot={"reason": ["late", "broken"], "vector": ["late", "broken"]})
    table = read_table(source, columns=["text", "reason", "vector"])
    assert table.labels("reason") == table.labels("vector") == [("late",), ("late", "broken"), ()]
    with pytest.raises(DataError, match="row 2, column 'reason': Expected a 0 or a 1"):
        read_table(TableSource(path, one_hot={"reason": ["late", "text"]}))
    with pytest.raises(DataError, match="no column 'brokn'"):
        read_table(TableSource(path, one_hot={"reason": ["late", "brokn"]}))


def choice(name, *chosen, **more):
    return {"result": [{"from_name": name, "type": "choices", "value": {"choices": list(chosen)}}], **more}


EXPORTS = {
    "Prodigy": [
        {"text": "a", "label": "late", "answer": "accept"},
        {"text": "b", "label": "late", "answer": "reject"},
        {"text": "c", "label": "dear", "answer": "ignore"},
    ],
    "Label Studio": [
        {"id": 1, "data": {"text": "a"}, "annotations": [choice("label", "late"), choice("label", "late")]},
        {
            "id": 2,
            "data": {"text": "b", "label": "guess"},
            "annotations": [choice("label", "late", was_cancelled=True)],
        },
        {"id": 3, "data": {"text": "c", "label": "guess"}, "annotations": []},
    ],
    "Argilla": [
        {"fields": {"text": "a"}, "responses": {"label": [{"value": "late", "user_id": "u"}]}},
        {"fields": {"text": "b"}, "responses": {"label": [{"value": "late", "status": "discarded"}]}},
        {"fields": {"text": "c"}, "responses": {}, "suggestions": {"label": {"value": "dear"}}},
    ],
    "fastText": "__label__late a\nb\nc\n",
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_an_export_is_read_as_its_authors_mean_it(saved, caplog, tool):
    path = saved(EXPORTS[tool] if tool == "fastText" else json.dumps(EXPORTS[tool]), "export")
    batches = list(iter_table(path, columns=["text", "label"], batch_rows=1))
    rows = [(*batch.texts("text"), *batch.labels("label")) for batch in batches]
    assert rows == [("a", ("late",)), ("b", ()), ("c", ())]
    assert [tool in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("route", ["arrow", "pandas", "pandas.csv", "ours.csv"])
@pytest.mark.parametrize("values", [[["a", "b"], ["c"], None], [[["a"], ["b", "c"]], [["c"]], None]])
def test_argillas_flat_columns(tmp_path, route, values):
    statuses = [["submitted", "draft"], ["discarded"], None]
    data = pa.table({"text": list("xyz"), "q.responses": values, "q.responses.status": statuses})
    if route == "pandas.csv":
        data.to_pandas().to_csv(data := tmp_path / route)
    elif route == "ours.csv":
        write_table(data, data := tmp_path / route)
    table = read_table(data.to_pandas() if route == "pandas" else data)
    assert table.labels("q.responses") == [("a",), (), ()]


ANSWERS = [["late", "dear", "dear"], ["late", "dear"], ["late", "late"]]
DISPUTES = [
    [{"data": {"text": "a"}, "annotations": [choice("q", one) for one in row]} for row in ANSWERS],
    [{"fields": {"text": "a"}, "responses": {"q": [{"value": one} for one in row]}} for row in ANSWERS],
    [{"q.responses": row} for row in ANSWERS],
]


@pytest.mark.parametrize("rows", DISPUTES)
def test_the_majority_answers_a_question_of_one_choice(rows, tmp_path, caplog):
    write_table(read_table(rows), tmp_path / "again.csv")
    for table in (read_table(rows), read_table(tmp_path / "again.csv")):
        assert table.labels("q" if table.has("q") else "q.responses") == [("dear",), (), ("late",)]
    assert "disagree on 2 of the rows 1 to 3. The majority decides, and 1 tie(s)" in caplog.text


def test_a_question_of_several_choices_keeps_every_label():
    assert read_table([{"q.responses": [["a", "b"], ["a"], ["c"]]}]).labels("q.responses") == [("a", "b", "c")]


def test_a_question_of_several_choices_remains_one_in_a_later_batch():
    rows = [{"q.responses": [["a", "b"]]}, {"q.responses": [["a"], ["a"], ["c"]]}]
    assert [batch.labels("q.responses") for batch in iter_table(rows, batch_rows=1)] == [[("a", "b")], [("a", "c")]]


def test_a_list_may_be_typed_with_its_brackets():
    assert labels("[late, broken]", "[late]", "[a], [b]", separator=",") == [
        ("late", "broken"),
        ("late",),
        ("[a]", "[b]"),
    ]


def test_an_answer_of_reject_is_itself_a_label():
    table = read_table([{"answer": "reject", "reason": "out of scope"}])
    assert (table.labels("answer"), table.labels("reason")) == ([("reject",)], [("out of scope",)])


def test_spellings_merge_across_batches_with_one_notice(caplog):
    merge = LabelMerger("reason", known=["Late"])
    assert merge([(" Cold ",), ("late", "LATE")]) == [("Cold",), ("Late",)]
    assert merge([("cold",), ()]) == [("Cold",), ()]
    merge.notify()
    merge.notify()
    assert len(caplog.records) == 1
    assert "'late' → 'Late'" in caplog.text


@pytest.mark.parametrize("gap", ["\xa0", "  ", "\u200b", " \u200b", "\u3000", "\t", "\n", "\u202f", " \u200e", "\xad "])
def test_spaces_that_look_alike_make_one_label(gap):
    assert LabelMerger("reason")([["didn't come"], [f"didn’t{gap}come\ufeff"]]) == [("didn't come",)] * 2


def test_labels_that_differ_stay_apart():
    apart = ["every day", "everyday", "1", "1.0", "1.1", "1.10", "007", "7", "می\u200cرود", "میرود", "x²", "x2"]
    assert LabelMerger("reason")([apart]) == [tuple(apart)]


def test_a_whole_number_joins_the_stored_spelling():
    assert LabelMerger("reason", known=["1", "2"])(labels(1.0, 2.0, None)) == [("1",), ("2",), ()]
    assert LabelMerger("reason", known=["1.0"])(labels("1", 1.0, "10")) == [("1.0",), ("1.0",), ("10",)]
    assert LabelMerger("reason", known=["1", "1.0"])(labels("1", "1.0")) == [("1",), ("1.0",)]


def test_too_many_labels(monkeypatch):
    monkeypatch.setattr(limits, "MAX_LABELS", 2)
    with pytest.raises(DataError, match="may have 2 labels"):
        LabelMerger("id")([("a",), ("b",), ("c",)])

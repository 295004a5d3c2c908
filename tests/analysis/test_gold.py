"""How a table's gold column is read for each kind of head, as a report on a model with a fixed answer shows it."""

from functools import cache

import pytest

import knn_pipeline
from knn_pipeline import KnnPipelineError
from knn_pipeline.analysis.gold import GoldLabels
from knn_pipeline.scoring.heads import Head
from knn_pipeline.tables.table import Table
from tests.analysis.constant import constant

SOFTMAX, NUMBERED = (None, "bad", "good"), (None, "LABEL_0", "LABEL_1")
ASPECTS, SINGLE = ("multi_label_classification", "food", "service", "noise"), ("multi_label_classification", "toxic")
STARS = ("regression", "stars")
TYPED = (None, "Late", "late", "didn't come", "1", "2.0")


@cache
def store_of(problem_type, *names):
    """A regression answers 0, so that its distance from a gold value is that value."""
    return constant([0.0] * len(names), problem_type=problem_type, id2label=dict(enumerate(names)))


def report(head, cells, label_map=None, **options):
    rows = {"text": ["good"] * len(cells), "gold": cells}
    options = {"gold_column": "gold", "label_map": label_map, "check_rows": 0, "evidence": "none"} | options
    return knn_pipeline.report(rows, datastore=store_of(*head), **options)


def read(head, cells, label_map=None, **options):
    """Each cell's gold answer, or None where it has none."""
    return [gold_of(head, report(head, [cell], label_map, **options)) for cell in cells]


def gold_of(head, result):
    if not result.gold_rows:
        return None
    if head == STARS:
        return tuple(one.score for one in result.suspect_gold)
    if head in (ASPECTS, SINGLE):
        return tuple(name for name in head[1:] if any(one.label == name and one.gold_rows for one in result.outputs))
    return tuple(cell.gold for cell in result.label_sets["reason"].cells)


@pytest.mark.parametrize(
    "cell", [["noise", "Food"], '["food", "noise"]', "['food', 'noise']", "food; noise", [1, 0, 1], "[1. 0. 1.]"]
)
def test_several_labels_read_the_same_in_every_form(cell):
    assert read(ASPECTS, [cell]) == [("food", "noise")]


@pytest.mark.parametrize(
    ("head", "cells", "expected"),
    [
        (ASPECTS, [[], "[]", None, " "], [(), (), None, None]),
        (ASPECTS, [[0, 0, 0], [0, 1, 0], None], [(), ("service",), None]),
        (SINGLE, [1, 0, True, "no", 0.0, "Toxic", None], [("toxic",), (), ("toxic",), (), (), ("toxic",), None]),
        (SOFTMAX, ["GOOD", [], None], [("good",), None, None]),
        (NUMBERED, [0, 1.0], [("LABEL_0",), ("LABEL_1",)]),
    ],
)
def test_each_head_has_its_own_gold(head, cells, expected):
    assert read(head, cells) == expected


def test_a_softmax_may_have_several_gold_classes():
    assert report(SOFTMAX, [["bad", "good"], ["good", "bad"], "good", "bad"]).errors == 1


def test_a_regressions_gold_is_a_number():
    assert read(STARS, [1, "4.5", None], tolerance=0.1) == [(1.0,), (4.5,), None]


@pytest.mark.parametrize(
    ("typed", "found"),
    [("late", "late"), ("LATE ", "Late"), ("Didn’t\xa0come", "didn't come"), (1.0, "1"), ("2", "2.0")],
)
def test_a_label_is_found_as_people_and_programs_write_it(typed, found):
    assert read(TYPED, [typed]) == [(found,)]


def test_values_are_mapped():
    assert read(SINGLE, ["spam", "ham", "?"], {"spam": 1, "ham": 0, "?": None}) == [("toxic",), (), None]
    assert read(STARS, ["top", -1], {"top": 5, -1: None}, tolerance=1) == [(5.0,), None]


def test_the_values_that_match_no_class_are_listed():
    table = Table({"gold": ["neg", "GOOD", "pos", None, "neg", "?"]}, name="rows")
    assert GoldLabels("gold", Head("softmax", ("bad", "good")), {"?": None}).unmatched(table) == ["neg", "pos"]


def test_a_regressions_tolerance_is_chosen_once_and_said(caplog):
    gold = GoldLabels("gold", Head("regression", ("stars",)))
    for cells in ([None], [1, 5], [0, 100]):
        gold.read(Table({"gold": cells}, name="rows"))
    assert gold.tolerance == 1
    assert caplog.text.count("--tolerance") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: report(TYPED, ["01"]), "'01' is none of"),
        (lambda: report(SOFTMAX, [0]), r"row 1.*'0'.*'bad', 'good'.*--label-map"),
        (lambda: report(SINGLE, [1, 0.7]), "row 2.*1 or 0"),
        (lambda: report(ASPECTS, ["food;price"]), "'food;price'"),
        (lambda: report(STARS, ["good"]), "a number.*'good'"),
        (lambda: report(STARS, [3, 3]), "--tolerance"),
        (lambda: report(STARS, [3], tolerance=-1), "--tolerance"),
        (lambda: report(SOFTMAX, ["bad"], tolerance=1), "for a regression"),
        (lambda: report(SOFTMAX, ["a"], {"a": "bad"}, gold_column=None), "--gold-column"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(KnnPipelineError, match=message):
        call()


def test_the_majority_of_annotators_is_the_gold():
    def responses(*values):
        return [{"value": value} for value in values]

    assert read(SOFTMAX, [responses("good", "bad", "bad"), responses("good", "bad")]) == [("bad",), None]
    cells = [responses(["food", "noise"], ["food"], []), responses(["food"], []), responses([], [], ["food"])]
    assert read(ASPECTS, [*cells, [{"value": ["food"], "status": "discarded"}]]) == [("food",), None, (), None]

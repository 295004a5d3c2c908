import pytest

from knn_pipeline.analysis.gold import GoldLabels, gold_labels
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.scoring.heads import Head
from knn_pipeline.tables.table import Table

SOFTMAX, NUMBERED = Head("softmax", ("bad", "good")), Head("softmax", ("LABEL_0", "LABEL_1"))
ASPECTS, SINGLE = Head("sigmoid", ("food", "service", "noise")), Head("sigmoid", ("toxic",))
STARS = Head("regression", ("stars",))


def read(head, cells, label_map=None, **options):
    return GoldLabels("gold", head, label_map, **options).read(Table({"gold": cells}, name="rows"))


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
        (SOFTMAX, ["GOOD", ["bad", "good"], [], None], [("good",), ("bad", "good"), None, None]),
        (NUMBERED, [0, 1.0], [("LABEL_0",), ("LABEL_1",)]),
        (STARS, [1, "4.5", None], [(1.0,), (4.5,), None]),
        (Head("generation", ()), ["Any text"], [("Any text",)]),
    ],
)
def test_each_head_has_its_own_gold(head, cells, expected):
    assert read(head, cells) == expected


def test_values_are_mapped():
    assert read(SINGLE, ["spam", "ham", "?"], {"spam": 1, "ham": 0, "?": None}) == [("toxic",), (), None]
    assert read(STARS, ["top", -1], {"top": 5, -1: None}, tolerance=1) == [(5.0,), None]


def test_the_values_that_match_no_class_are_listed():
    table = Table({"gold": ["neg", "GOOD", "pos", None, "neg", "?"]}, name="rows")
    assert GoldLabels("gold", SOFTMAX, {"?": None}).unmatched(table) == ["neg", "pos"]


def test_a_regressions_tolerance_is_chosen_once_and_said(caplog):
    gold = GoldLabels("gold", STARS)
    for cells in ([None], [1, 5], [0, 100]):
        gold.read(Table({"gold": cells}, name="rows"))
    assert gold.tolerance == 1
    assert caplog.text.count("--tolerance") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: read(SOFTMAX, [0]), r"row 1.*'0'.*'bad', 'good'.*--label-map"),
        (lambda: read(SINGLE, [1, 0.7]), "row 2.*1 or 0"),
        (lambda: read(ASPECTS, ["food;price"]), "'food;price'"),
        (lambda: read(STARS, ["good"]), "a number.*'good'"),
        (lambda: read(STARS, [3, 3]), "--tolerance"),
        (lambda: read(STARS, [3], tolerance=-1), "--tolerance"),
        (lambda: read(SOFTMAX, ["bad"], tolerance=1), "for a regression"),
        (lambda: gold_labels(None, SOFTMAX, {"a": "bad"}), "--gold-column"),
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
    assert read(ASPECTS, cells[1:]) == [None, ()]

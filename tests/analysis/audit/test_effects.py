import numpy as np
import pytest

import knn_pipeline
from knn_pipeline import KnnPipelineError
from knn_pipeline.analysis.audit.effects import _of_equal_length
from knn_pipeline.cutting import split
from knn_pipeline.errors import ModelError
from knn_pipeline.types import TextInput
from tests.analysis.audit import classifier
from tests.analysis.audit.lines import build, edits, rows
from tests.helpers import command, save_rows
from tests.views.hostile import page_of

QUICK = {"noise_levels": [1.0], "ratios": [0.2], "device": "cpu"}


@pytest.fixture(scope="module")
def store(model_folder):
    return build(rows(300, 0), model_folder, ["reason", "animal"])


@pytest.fixture(scope="module")
def audits(store):
    table = rows(120, 1)
    return knn_pipeline.audit(table, datastore=store, edits=edits(table), **QUICK)


def test_the_reason_that_decides_passes_both_tests(audits):
    found = audits["reason"]
    assert found.effects.verdict.outcome == found.edits.verdict.outcome == "associated"
    assert (found.edits.edits, found.edits.first_reason_words, found.edits.other_reasons_words) == (240, 1, 1)
    shuffled = found.controls["shuffled_labels"]
    assert shuffled.effects.beyond_rewording.low < 0 < shuffled.effects.beyond_rewording.high
    assert shuffled.edits.difference.high < found.edits.difference.low / 3
    assert found.controls["random_weights"].edits.difference.high < found.edits.difference.low


def test_a_true_reason_that_the_model_ignores_fails(audits):
    """With only animals to choose from, the first reason is right about the text, and sits on the idle line."""
    found = audits["animal"]
    assert found.effects.verdict.outcome == "not associated" and found.edits is None
    assert found.effects.verdict.checks[0].effect.high < 0


@pytest.mark.parametrize("seed", range(3))
def test_random_labels_are_not_associated(model_folder, seed):
    table, inputs = rows(200, [seed, 0]), rows(120, [seed, 1])
    order = np.random.default_rng(seed).permutation(len(table))
    store = build(
        [{"text": row["text"], "reason": table[i]["reason"]} for row, i in zip(table, order, strict=True)],
        model_folder,
        "reason",
    )
    found = knn_pipeline.audit(inputs, datastore=store, edits=edits(inputs), controls=False, **QUICK)["reason"]
    assert found.effects.rows == 120
    for test in (found.effects, found.edits, found.robustness, found.importance):
        assert test.verdict.outcome != "associated"


def test_texts_of_one_passage_decide_nothing(store):
    found = knn_pipeline.audit(classifier.rows(40, 1), datastore=store, label_sets=["reason"], controls=False, **QUICK)
    assert "texts of several passages" in found["reason"].effects.verdict.reason


def test_other_text_is_as_long_as_the_reasons_to_the_end_of_a_word():
    one = TextInput("It broke at once.\nThe box was blue and large.\nNice one.")
    spans = split(one, at_commas=False)
    assert _of_equal_length(one, spans, [0], [2, 1]) == ([0], [2, 1], "was blue and large.")
    assert _of_equal_length(one, spans, [2, 1], [0]) == ([2], [0], "at once.")
    assert _of_equal_length(one, spans, [1], [0]) == ([], [], "")


def test_edits_without_a_reason_or_against_the_prediction_do_not_count(store):
    table = rows(12, 1)
    own = [edit for edit in edits(table) if edit["reason"].startswith("colour")]
    others = [edit | {"reason": f"colour {(int(edit['reason'][-1]) + 1) % 3}"} for edit in own]
    given = [*own, *others, *(edit | {"reason": None} for edit in own)]
    found = knn_pipeline.audit(table, datastore=store, edits=given, label_sets=["reason"], controls=False, **QUICK)
    assert (found["reason"].edits.edits, found["reason"].edits.first_reason_edits) == (12, 12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reason": "size"}, r"labels of 'reason'.*\['size'\]"),
        ({"reason": None}, "names none"),
        ({"edited_text": None}, "in every row it is blank or the same"),
    ],
)
def test_bad_edits(store, change, message):
    with pytest.raises(KnnPipelineError, match=message):
        knn_pipeline.audit(rows(2, 1), datastore=store, edits=[edits(rows(1, 1))[0] | change])


def test_edits_that_change_nothing_are_left_out_with_a_warning(store, caplog):
    table = edits(rows(3, 1))
    table[0]["edited_text"], table[1]["edited_text"], table[4]["edited_text"] = None, table[1]["text"], ""
    found = knn_pipeline.audit(rows(2, 1), datastore=store, edits=table, label_sets=["reason"], controls=False, **QUICK)
    assert found["reason"].edits.edits == 3 and "the same as the text: 3." in caplog.text


def test_without_gradients_the_effects_are_still_tested(store, audits, override):
    def refuse(*_, **__):
        raise ModelError("This model's prediction has no gradient.")

    override(forward=refuse)
    found = knn_pipeline.audit(rows(120, 1), datastore=store, label_sets=["reason"], **QUICK)
    assert (found["reason"].robustness, found["reason"].effects) == (None, audits["reason"].effects)
    assert "were not run. This model&#39;s prediction has no gradient." in page_of(found)
    with pytest.raises(ModelError, match="no gradient"):
        knn_pipeline.audit(rows(2, 1), datastore=store, effects=False)


def test_the_command_and_the_page(store, tmp_path):
    store.save_pretrained(tmp_path / "store")
    save_rows([{"text": row["text"]} for row in rows(40, 2)], tmp_path / "rows.csv")
    save_rows(edits(rows(40, 2)), tmp_path / "edits.csv")
    words = ["audit", tmp_path / "rows.csv", "--datastore", tmp_path / "store", "--edits", tmp_path / "edits.csv"]
    words += ["--label-set", "reason", "--no-controls", "--noise-level", 1, "--ratio", 0.2, "--device", "cpu"]
    shown = command(*words, "--out", tmp_path / "a.html").out
    assert "Edits by people: associated" in shown and "Replacing the first reason" in shown
    assert "Of 80 edits" in (tmp_path / "a.html").read_text()

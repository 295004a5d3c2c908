"""What a build makes of a label column as people fill it in."""

import pytest

from knn_pipeline import Datastore, KnnPipelineError


@pytest.fixture
def build(bert_folder):
    def build(reasons, suggested=None, **options):
        rows = {"text": [f"review {i}" for i in range(len(reasons))], "reason": reasons}
        rows |= {"suggested_reason": suggested} if suggested else {}
        store = Datastore.build(rows, model=bert_folder, label_columns=["reason"], layer=1, k=1, **options)
        return store.label_sets["reason"]

    return build


@pytest.mark.parametrize("null_label", [None, "fine"])
def test_no_reason_is_the_null_label_however_it_is_typed(build, null_label):
    found = build(["No  Reason", None, "late", None], ["late", "no reason", None, "NO REASON"], null_label=null_label)
    assert found["null_label"] == (null_label or "no reason")
    assert found["labels"] == {found["null_label"]: 3, "late": 1}


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["late#broken", "broken#late"], "#"),
        (["late; broken", "late"], ";"),
        (["[late, broken]", "late", "[broken]"], ","),
        (["late,broken", "broken,late"], ","),
    ],
)
def test_a_separator_that_was_not_named_is_asked_for(build, cells, separator):
    with pytest.raises(KnnPipelineError, match=f"--label-separator '{separator}'"):
        build(cells)
    assert set(build(cells, label_separator=separator)["labels"]) == {"late", "broken"}
    assert set(build(cells, label_separator="none")["labels"]) == set(cells)


def test_names_that_hold_a_mark_stay_whole(build):
    names = ["DET,VERB", "DET", "VERB", "C#", "F#", "bug #1", "bug #2", "late, but fine", "late"]
    assert set(build(names)["labels"]) == set(names)

import json

import pytest
from transformers import pipeline

from knn_pipeline import KnnPipelineError, load
from tests.helpers import command
from tests.reviews import TOPICS

TEXT = "Late parcel slow delivery. Broke box broken quality."


def test_a_reason_is_removed_and_the_scores_are_the_models_own(explain):
    answer = explain.what_if(TEXT, remove="delivery")
    assert [edit["text"] for edit in answer["edits"]] == ["Broke box broken quality."]
    stock = pipeline("text-classification", model=explain.model, tokenizer=explain.tokenizer, top_k=None)
    for scores, expected in zip(
        (answer["before"], answer["after"]), stock([TEXT, "Broke box broken quality."]), strict=True
    ):
        assert scores == pytest.approx({one["label"]: one["score"] for one in expected}, abs=1e-5)


@pytest.mark.parametrize(("remove", "start", "end"), [(None, TEXT, ""), ("delivery", "", "Broke box broken quality.")])
def test_an_added_reason_comes_from_stored_passages_and_the_edits_are_averaged(explain, remove, start, end):
    answer = explain.what_if(TEXT, remove=remove, add="price")
    assert len({edit["text"] for edit in answer["edits"]}) == 5
    for edit in answer["edits"]:
        assert edit["text"].startswith(start) and edit["text"].endswith(end)
        added = edit["text"].removeprefix(start).removesuffix(end).lower().strip(" .").split()
        assert len(added) == 4 and set(added) <= set(TOPICS["price"])
    assert answer["after"]["LABEL_0"] == pytest.approx(sum(edit["scores"]["LABEL_0"] for edit in answer["edits"]) / 5)


@pytest.mark.parametrize(
    ("text", "change", "message"),
    [
        (TEXT, {}, "Name a reason"),
        (TEXT, {"add": "prize"}, r"such as 'price'.*'prize' is unknown"),
        (TEXT, {"remove": "nothing"}, "null label"),
        (TEXT, {"remove": "price"}, r"does not hold the reason 'price'.*'delivery', 'quality'"),
        (TEXT, {"add": "price", "label_set": "mood"}, "Expected label_set="),
        (" ", {"add": "price"}, "empty"),
    ],
)
def test_what_cannot_be_done_is_said(explain, text, change, message):
    with pytest.raises(KnnPipelineError, match=message):
        explain.what_if(text, **change)


def test_the_verb_gives_the_same_answer_and_finds_the_label_set(reviews_folder):
    words = ["what-if", "late parcel slow delivery. cheap price value year.", "--datastore", str(reviews_folder)]
    words += ["--remove", "delivery", "--add", "quality"]
    expected = load(reviews_folder).what_if(words[1], remove="delivery", add="quality")
    assert json.loads(command(*words, "--json").out) == expected
    assert "late" not in expected["edits"][0]["text"]
    printed = command(*words).out
    printed = " ".join(printed.split())  # A narrow terminal wraps the texts.
    assert expected["edits"][0]["text"] in printed and f"{expected['after']['LABEL_0']:.3f}" in printed


def test_a_reason_of_no_label_set_is_refused_with_those_that_there_are(reviews_folder):
    with pytest.raises(KnnPipelineError, match=r"no label 'delivry'\. The nearest are 'delivery'"):
        load(reviews_folder).what_if(TEXT, remove="delivry")

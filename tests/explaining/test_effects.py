import json
import math

import numpy as np
import pytest
import torch

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError, load
from knn_pipeline.explaining.ablation import ADDED_WEIGHT
from tests.explaining.conftest import build, long_reviews
from tests.models.reference import modules_called
from tests.reviews import TOPICS, assert_close, reviews
from tests.storage.released import FIXTURES, formula_model
from tests.tiny_models import tiny_classifier, tiny_lm

SENTENCES = ["Late parcel slow delivery.", "Dog cat movie film.", "Broke box broken quality."]
TEXT = " ".join(SENTENCES)


def why(result):
    return result["explanations"]["reason"]


def voting_text(neighbor):
    return neighbor["text"][neighbor["passage"]["start"] : neighbor["passage"]["end"]]


def parts(text, spans):
    return [text[span["start"] : span["end"]] for span in spans]


@pytest.mark.parametrize(
    "config",
    [
        {"num_labels": 3},
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        {"num_labels": 1},
        {"num_labels": 1, "problem_type": "regression"},
    ],
    ids=["softmax", "multi-label", "one output", "regression"],
)
def test_effects_equal_the_formula_on_the_models_own_outputs(config):
    model, tokenizer = tiny_classifier(**config)
    softmax = config == {"num_labels": 3}

    @torch.no_grad()
    def logits(text):
        return torch.zeros(3) if softmax and not text else model(**tokenizer(text, return_tensors="pt")).logits[0]

    def log_odds(text):
        output = logits(TEXT).argmax()
        return float(logits(text).double().softmax(0)[output].logit() if softmax else logits(text)[output])

    found = why(load(build(long_reviews(30), (model, tokenizer), temperature=1.0))(TEXT))
    assert parts(TEXT, found["passages"]) == SENTENCES
    for one, passage in zip(SENTENCES, found["passages"], strict=True):
        lost = log_odds(TEXT) - log_odds(" ".join(other for other in SENTENCES if other != one))
        added = log_odds(one) - log_odds("")
        lost = lost if lost > 0 else min(lost + 0.3 * max(added, 0), 0)
        expected = (1 - ADDED_WEIGHT) * lost + ADDED_WEIGHT * added
        assert passage["effect"] == pytest.approx(expected, abs=1e-3)
    for effect in found["effects"]:
        votes = [sum(v["score"] for v in p["labels"] if v["label"] == effect["label"]) for p in found["passages"]]
        assert effect["effect"] == pytest.approx(np.dot(votes, [p["effect"] for p in found["passages"]]))
    assert found["effects"] == sorted(found["effects"], key=lambda effect: -effect["effect"])


def test_passages_are_named_by_stored_passages_whose_labels_were_inferred(explain):
    rows = long_reviews(40, seed=1)
    pairs = [
        (passage, topic)
        for row, result in zip(rows, explain([row["text"] for row in rows]), strict=True)
        for passage, topic in zip(why(result)["passages"], row["topics"], strict=True)
    ]
    assert np.mean([passage["labels"][0]["label"] == topic for passage, topic in pairs]) > 0.95
    voters = [voter for passage, _ in pairs for voter in passage["neighbors"]]
    assert np.mean([voting_text(v).split()[1] in TOPICS[v["label"]] for v in voters]) > 0.95


def test_the_vote_on_a_passage_equals_brute_force(explain):
    label_set = explain.datastore.contents.label_sets["reason"]
    stored, passage = label_set.passages, why(explain(SENTENCES[0], max_neighbors=99))["passages"][0]
    assert len(passage["neighbors"]) == stored.k
    text = voting_text(passage["neighbors"][0])
    again = why(explain(text, max_neighbors=99))["passages"][0]
    own = next(
        i
        for i, row in enumerate(stored.rows)
        if row == again["neighbors"][0]["id"]
        and stored.encoded.spans[i, 1] == again["neighbors"][0]["passage"]["start"]
    )
    distances = np.square(stored.points.astype(float) - stored.points[own]).sum(axis=1)
    nearest = np.argsort(distances, kind="stable")[: stored.k]
    weights = np.exp(-distances[nearest] / stored.temperature)
    delivery = label_set.labels.ids[stored.rows[nearest]] == label_set.labels.names.index("delivery")
    expected = weights @ (stored.shares[nearest] * delivery).sum(axis=1) / weights.sum()
    assert again["labels"][0] == {"label": "delivery", "score": pytest.approx(expected, abs=1e-3)}


def test_several_reasons_are_each_present_and_the_null_label_is_no_effect(explain):
    found = why(explain(TEXT))
    assert {effect["label"] for effect in found["effects"] if effect["presence"] > 0.8} == {"delivery", "quality"}
    assert "nothing" not in [effect["label"] for effect in why(explain(SENTENCES[1]))["effects"]]
    figures = knn_pipeline.evaluate(long_reviews(120, seed=2), datastore=explain.datastore)["reason"]["effects"]
    assert figures["presence_f1"] > 0.95 and figures["presence_ece"] < 0.05
    assert figures["intervals"]["presence_f1"][0] < figures["intervals"]["presence_f1"][1]


@pytest.mark.parametrize("whole_rows", [False, True])
def test_random_labels_get_no_cause_and_no_warning(whole_rows):
    texts, named, warned = [row["text"] for row in long_reviews(20, seed=99)], 0, 0
    for seed in range(5):
        rows = reviews(100, seed=seed, noise=1) if whole_rows else long_reviews(100, seed=seed, shuffled=True)
        if not whole_rows:  # How many labels a row has must not follow its length either.
            rows = [row | {"reason": other["reason"]} for row, other in zip(rows, rows[::-1], strict=True)]
        results = load(build(rows, temperature=1.0))(texts)
        named += any(
            why(result)["because"] or why(result)["despite"] or "may be" in why(result)["summary"] for result in results
        )
        warned += any("against_prediction" in why(result)["warnings"] for result in results)
    assert named <= 1 and warned <= 1


@pytest.mark.parametrize("evidence", ["passages", "none"])
def test_a_reason_that_goes_with_another_prediction_is_flagged_and_a_topic_never(evidence):
    parts = tiny_classifier()
    rows = reviews(300)
    said = [
        result["label"]
        for result in load(build(rows, parts, temperature=1.0))([r["text"] for r in rows], evidence="none")
    ]
    # Delivery is stored only where the model says one thing, and price where it says the other.
    kept = {("delivery", "LABEL_0"), ("price", "LABEL_1")}
    stored = [row for row, label in zip(rows, said, strict=True) if (row["reason"], label) in kept]
    for label in ("LABEL_0", "LABEL_1"):
        stored += [row for row, s in zip(rows, said, strict=True) if (row["reason"], s) == ("quality", label)][:12]
    explain = load(build(stored, parts, null_label=None, temperature=1.0), evidence=evidence)
    seen = set()
    for result in explain([row["text"] for row in reviews(120, seed=5) if row["reason"] != "nothing"]):
        top = (why(result)["effects"] or why(result)["labels"])[0]
        first = (why(result)["because"] or [top["label"]])[0]
        expected = first != "quality" and (first, result["label"]) not in kept and top.get("presence", 1) >= 0.5
        assert ("against_prediction" in why(result)["warnings"]) == expected
        seen.add((first, expected))
    assert len(seen) >= 5


def test_results_do_not_depend_on_the_batch_and_are_plain_data(explain):
    texts = [TEXT, "", SENTENCES[0], "  ", TEXT + " Cheap price.", "😀"]
    together = explain(texts, evidence="words")
    assert_close(together, [explain(text, evidence="words") for text in texts], 1e-3)
    assert json.loads(json.dumps(together, allow_nan=False)) == together
    assert why(together[1])["passages"] == why(together[1])["effects"] == together[1]["words"] == []


def test_one_passage_takes_one_pass_and_has_all_of_the_log_odds(explain, encoded_texts):
    result = explain(SENTENCES[0])
    assert encoded_texts == SENTENCES[:1]
    assert why(result)["passages"][0]["effect"] == pytest.approx(
        math.log(result["score"] / (1 - result["score"])), abs=1e-3
    )


def test_a_short_text_alone_takes_one_batch_and_gets_the_result_that_it_gets_among_others(explain):
    among_others = explain([TEXT, SENTENCES[0]])[0]
    with modules_called() as calls:
        by_itself = explain(TEXT)
    assert [len(args[0]) for module, args in calls if type(module) is torch.nn.Embedding][:1] == [7]
    assert sum(type(module).__name__ == "BertEmbeddings" for module, _ in calls) == 1
    assert_close(by_itself, among_others)


def test_evidence_none_runs_the_model_once_and_leaves_the_rest_as_it_is(explain, encoded_texts):
    bare = explain(TEXT, evidence="none")
    assert encoded_texts == [TEXT]
    assert (bare["words"], why(bare)["effects"], why(bare)["passages"]) == (None, None, None)
    assert why(bare)["labels"] == why(explain(TEXT))["labels"]


def test_a_long_text_has_a_bounded_cost_and_says_what_was_not_read(explain, encoded_texts):
    text = " ".join([TEXT] * 2_000)
    *read, unread = why(explain(text))["passages"]
    assert len(read) > 90 and all(passage["read"] for passage in read)
    assert (unread["read"], unread["effect"], unread["end"]) == (False, 0, len(text))
    assert 500 <= len(explain.tokenizer(text[: unread["start"]])["input_ids"]) <= 512
    assert sum(map(len, encoded_texts[1:])) < 14 * unread["start"]
    assert "the model did not read the end of the text" in why(explain(text))["summary"].split(".")[0]


def test_words_are_offsets_into_the_callers_string_and_share_their_passages_effect(explain):
    text = "  Cafe\u0301 😀 late parcel.\r\nBroke \ud83d box."
    result = explain(text, evidence="words")
    assert parts(text, result["words"])[:4] == ["Cafe\u0301", "😀", "late", "parcel"]
    assert parts(text, result["words"])[-1] == "box"
    for passage in why(result)["passages"]:
        inside = [word["effect"] for word in result["words"] if passage["start"] <= word["start"] < passage["end"]]
        assert np.abs(inside).sum() == pytest.approx(abs(passage["effect"]))


def test_a_words_effect_follows_what_the_model_loses_without_it(explain):
    words = ["late", "parcel", "slow", "dog"]
    result = explain(" ".join(words), evidence="words")
    rests = explain([" ".join(other for other in words if other != word) for word in words], evidence="none")
    odds = [
        math.log(r["score"] / (1 - r["score"])) * (1 if r["label"] == result["label"] else -1) for r in (result, *rests)
    ]
    lost = odds[0] - np.array(odds[1:])
    assert [word["effect"] for word in result["words"]] == pytest.approx(odds[0] * lost / np.abs(lost).sum(), abs=1e-3)


def test_a_pair_has_passages_in_both_texts():
    rows = [row | {"title": row["topics"][0]} for row in long_reviews(30)]
    explain = load(build(rows, text_pair_column="title", temperature=1.0))
    one = {"text": " ".join(SENTENCES[:2]), "text_pair": "Cheap price. Good value."}
    result = explain(one, evidence="words")
    assert [one[p["field"]][p["start"] : p["end"]] for p in why(result)["passages"]] == [
        *SENTENCES[:2],
        "Cheap price.",
        "Good value.",
    ]
    assert [word["field"] for word in result["words"]] == ["text"] * 8 + ["text_pair"] * 4
    assert explain.what_if(one, add="quality")["edits"][0]["text"].startswith(one["text"])


def test_a_language_model_has_effects_with_and_without_candidates():
    rows, options = long_reviews(20), {"prompt": "review {text} answer", "temperature": 1.0}
    chosen = load(build(rows, tiny_lm(), candidate_labels=["yes", "no"], **options))
    result, rest = chosen([" ".join(SENTENCES[:2]), SENTENCES[1]], top_k=None)
    assert len(why(result)["passages"]) == 2 and why(result)["effects"]
    assert why(result)["passages"][0]["effect"] != 0 and rest["label"] in ("yes", "no")
    free = why(load(build(rows, tiny_lm(), max_new_tokens=2, **options))(TEXT))
    assert free["effects"] and free["passages"] and free["labels"]


def test_a_datastore_of_format_1_has_effects_at_once_and_stored_passages_after_tune():
    store, text = Datastore.from_pretrained(FIXTURES / "format-1" / "sentences"), "late slow parcel. cheap price value."
    before = why(load(store, **formula_model())(text))
    assert before["effects"] and {n["passage"] for p in before["passages"] for n in p["neighbors"]} == {None}
    store.tune()
    assert all(n["passage"] for p in why(load(store)(text))["passages"] for n in p["neighbors"])


def test_passages_are_saved_and_follow_added_renamed_and_removed_rows(explain, tmp_path, encoded_texts):
    explain.datastore.save_pretrained(tmp_path)
    store, model = Datastore.from_pretrained(tmp_path), {"model": explain.model, "tokenizer": explain.tokenizer}
    opened = load(store, **model)
    assert opened(TEXT) == explain(TEXT)

    encoded_texts.clear()
    store.add(
        [{"text": f"Cheap price. Support never {word} helpful.", "reason": ["price", "support"]} for word in TOPICS]
    )
    assert encoded_texts
    assert all("Support" in text or text == "Cheap price." for text in encoded_texts)
    store.rename_labels({"support": "service"})
    store.remove([0, 160])
    voters = why(opened("Support never price helpful.", max_neighbors=32))["passages"][0]["neighbors"]
    assert (voters[0]["label"], voting_text(voters[0])[:13]) == ("service", "Support never")
    assert not {0, 160} & set(store.contents.label_sets["reason"].passages.encoded.ids.tolist())


def test_passages_that_do_not_fit_the_manifest_are_refused(explain, tmp_path):
    explain.datastore.save_pretrained(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text(encoding="utf-8"))
    manifest["label_sets"]["reason"]["passages"]["count"] += 1
    (tmp_path / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")
    with pytest.raises(KnnPipelineError, match=r"damaged.*passages"):
        Datastore.from_pretrained(tmp_path)


def test_it_builds_without_gradients():
    with torch.inference_mode():
        store = build(long_reviews(20), temperature=1.0)
    assert store.manifest["label_sets"]["reason"]["passages"]["count"] > 20

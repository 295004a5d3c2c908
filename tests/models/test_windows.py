"""`long_text`: all of a text is read, in overlapping windows."""

import random
from itertools import pairwise

import numpy as np
import pytest

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError, load
from tests.reviews import FIXED, assert_close, reviews, texts
from tests.tiny_models import save_tiny

SENTENCES = [f"This is sentence number {i}." for i in range(12)]
LONG = " ".join([*SENTENCES, "The parcel came late."])


def windows_of(text, words):
    asked = []
    explain = load(model=lambda texts: asked.extend(texts) or [0.5] * len(texts), long_text="max", max_length=words)
    explain("Hello.", evidence="none")
    asked.clear()
    assert not explain(text, evidence="none")["truncated"]
    return asked


def test_windows_fit_and_hold_every_two_neighbouring_sentences():
    windows = windows_of(" ".join(SENTENCES), 16)
    assert max(len(window.split()) for window in windows) <= 16
    assert all(any(f"{a} {b}" in window for window in windows) for a, b in pairwise(SENTENCES))


@pytest.mark.parametrize("seed", range(5))
def test_no_word_is_lost(seed):
    draw = random.Random(seed)
    words = [f"W{i}x{draw.choice(['', '', '', '.', ',', '!'])}" for i in range(draw.randint(20, 200))]
    windows = windows_of(" ".join(words), size := draw.randint(1, 15))
    assert {word for window in windows for word in window.split()} == set(words)
    assert max(len(window.split()) for window in windows) <= size


@pytest.mark.parametrize("kind", ["single_label_classification", "multi_label_classification", "regression"])
@pytest.mark.parametrize("long_text", ["max", "mean"])
def test_the_scores_are_those_of_the_windows(kind, long_text, tmp_path):
    explain = load(model=save_tiny(tmp_path, problem_type=kind), evidence="none", top_k=None)
    parts = ["The dog runs and the cat sleeps.", "I love it.", "Great value for the price!"]

    def scores(text, **options):
        return [one["score"] for one in sorted(explain(text, **options)["scores"], key=lambda one: one["label"])]

    size = max(len(explain.tokenizer(" ".join(two)).input_ids) for two in (parts[:2], parts[1:]))
    each = np.array([scores(" ".join(two)) for two in (parts[:2], parts[1:])])
    found = scores(" ".join(parts), long_text=long_text, max_length=size)
    if long_text == "max" and kind.startswith("single"):
        assert np.isclose(found, each, atol=1e-5).all(axis=1).any()
    else:
        assert found == pytest.approx(getattr(each, long_text)(axis=0), abs=1e-5)
    assert_close(explain(parts[0], long_text=long_text), explain(parts[0]))


def guardrail(texts):
    """It is surer of a harmless text than of any other."""

    def scores(text):
        bad = {"toxic": 0.8 if "idiot" in text else 0.001, "spam": 0.9 if "prize" in text else 0.001}
        return {name: score / max(1, sum(bad.values())) for name, score in bad.items()} | {
            "ok": max(0, 1 - sum(bad.values()))
        }

    return list(map(scores, texts))


def with_sentences(first, second=""):
    return " ".join([*SENTENCES[:2], first, *SENTENCES[2:10], second, *SENTENCES[10:]])


def strongest(result, text):
    best = max(result["passages"], key=lambda passage: abs(passage["effect"]))
    return text[best["start"] : best["end"]], best["effect"] > 0


@pytest.mark.parametrize(
    "model",
    [
        guardrail,
        lambda texts: [{"toxic": one["toxic"], "ok": 1 - one["toxic"]} for one in guardrail(texts)],
        lambda texts: [{"label": max(one, key=one.get), "score": max(one.values())} for one in guardrail(texts)],
        lambda texts: [max(one, key=one.get) for one in guardrail(texts)],
    ],
)
@pytest.mark.parametrize("target", [None, "Toxic", "ok"])
def test_a_guardrail_flags_a_text_if_it_flags_any_window(model, target):
    explain, text = load(model=model, long_text="max", max_length=16), with_sentences("You idiot.")
    flagged, harmless = explain([text, LONG], target=target)
    assert (flagged["label"], harmless["label"]) == ("toxic", "ok")
    assert (flagged["target"]["predicted"], harmless["target"]["predicted"]) == (target != "ok", target != "Toxic")
    assert strongest(flagged, text) == ("You idiot.", target != "ok")


def test_a_target_is_found_although_another_window_is_surer():
    text = with_sentences("You idiot.", "Claim your prize.")
    explain = load(model=guardrail, long_text="max", max_length=16)
    assert explain(text)["label"] == "spam"
    assert explain(text, target="toxic")["target"] == {"label": "toxic", "score": pytest.approx(0.8), "predicted": True}


def test_without_a_default_class_the_surest_window_decides_or_the_target():
    def mood(texts):
        glad = [0.01 if "hate" in text else 0.9 if "love" in text else 0.6 if "you" in text else 0.4 for text in texts]
        return [{"glad": score, "sad": 1 - score} for score in glad]

    explain = load(model=mood, long_text="max", max_length=16)
    both, glad = with_sentences("I love it.", "I hate it."), with_sentences("I love it.")
    assert [result["label"] for result in explain([both, glad])] == ["sad", "glad"]
    assert explain(both, target="glad")["score"] == pytest.approx(0.9)


@pytest.mark.parametrize("target", [None, "toxic"])
def test_a_comparison_reads_in_windows(target):
    rows = [{"text": with_sentences(f"You idiot, {i}."), "gold": "toxic"} for i in range(12)]

    def deaf(texts):
        return guardrail([text.replace("idiot", "") for text in texts])

    options = {"data": rows, "gold_column": "gold", "max_length": 8, "target": target}
    assert knn_pipeline.compare_models(deaf, guardrail, long_text="max", **options).trend == "lower"
    assert knn_pipeline.compare_models(deaf, guardrail, **options).trend != "lower"


def test_a_cause_past_the_limit_is_found():
    explain = load(model=lambda texts: [{"late": 0.9 if "late" in text else 0.1} for text in texts], max_length=20)
    cut, whole = explain(LONG), explain(LONG, long_text="max")
    assert cut["truncated"] and cut["score"] == pytest.approx(0.1) and not cut["passages"][-1]["read"]
    assert not whole["truncated"] and whole["score"] == pytest.approx(0.9)
    assert [passage["effect"] > 0 for passage in whole["passages"]] == [False] * 12 + [True]


def test_pairs_and_prompts_are_read_whole(bert_folder, tmp_path):
    pair = {"text": LONG, "text_pair": LONG}
    assert not load(model=bert_folder)(pair, long_text="mean", max_length=64, evidence="none")["truncated"]
    explain = load(model=save_tiny(tmp_path, "gpt2", lm=True), prompt="Text: {text} Answer:", max_new_tokens=2)
    result = explain(LONG, long_text="max", max_length=48)
    assert not result["truncated"] and len(result["passages"]) == 13
    with pytest.raises(KnnPipelineError, match="no scores to average"):
        explain(LONG, long_text="mean")


def test_a_function_needs_the_size_of_a_window():
    with pytest.raises(KnnPipelineError, match="max_length="):
        load(model=lambda texts: [0.5] * len(texts), long_text="max")


def test_a_datastore_keeps_its_windows(bert_folder, tmp_path):
    options = {"label_columns": "reason", "long_text": "mean", "max_length": 24, **FIXED}
    Datastore.build([*reviews(40), {"text": LONG, "reason": "delivery"}], model=bert_folder, out=tmp_path, **options)
    explain = load(tmp_path)
    result = explain(LONG)
    assert not result["truncated"]
    nearest = result["explanations"]["reason"]["neighbors"][0]
    assert (nearest["text"], nearest["distance"]) == (LONG, pytest.approx(0, abs=1e-3))
    assert explain(LONG, long_text="truncate")["truncated"]


def test_the_verbs_take_windows(reviews_folder, bert_folder, tmp_path, caplog):
    rows = [
        {"text": f"{text}. {LONG}", "reason": "delivery", "gold": f"LABEL_{i % 2}"} for i, text in enumerate(texts(6))
    ]
    windows = {"long_text": "mean", "max_length": 32, "evidence": "none"}
    said = [result["label"] for result in load(reviews_folder, **windows)([row["text"] for row in rows])]
    wrong = sum(label != row["gold"] for label, row in zip(said, rows, strict=True))
    found = knn_pipeline.report(rows, datastore=reviews_folder, gold_column="gold", **windows)
    assert (found.truncated, found.errors) == (0, wrong)
    assert knn_pipeline.report(rows, datastore=reviews_folder, max_length=32, evidence="none").truncated == 6
    other = save_tiny(tmp_path, "distilbert")
    compared = knn_pipeline.compare_models(
        bert_folder, other, data=rows, datastore=reviews_folder, gold_column="gold", **windows
    )
    assert compared.error_rate.before == pytest.approx(wrong / 6)

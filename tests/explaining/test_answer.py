"""`because`, `despite`, `unexplained` and `summary`, and the spaces in which passages are named."""

import json
import random
from unittest import mock

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification

from knn_pipeline import Datastore, KnnPipelineError, load
from knn_pipeline.models import sentence_encoder
from tests.explaining.conftest import build, long_reviews, sentence
from tests.reviews import reviews
from tests.tiny_models import save_tiny_embedder, tiny_classifier


def why(result):
    return result["explanations"]["reason"]


def sentences(topic, count=40):
    draw = random.Random(7)
    return [sentence(topic, draw) for _ in range(count)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"))


def test_the_summary_says_what_the_other_keys_say(explain):
    texts, kinds = [row["text"] for row in long_reviews(80, seed=3)], set()
    for text, result in zip(texts, explain(texts), strict=True):
        found, passages = why(result), why(result)["passages"]
        assert result["passages"] == [{key: one[key] for key in result["passages"][0]} for one in passages]
        assert set(found["because"]) <= {one["reason"] for one in passages if one["effect"] > 0}
        assert set(found["despite"]) <= {one["reason"] for one in passages if one["effect"] < 0}
        gains = np.array([max(one["effect"], 0) for one in passages])
        unnamed = gains[[one["reason"] is None for one in passages]].sum()
        assert found["unexplained"] == pytest.approx(unnamed / (gains.sum() or 1))
        if found["because"]:
            assert found["summary"].startswith(f"{result['label']}, because of {' and '.join(found['because'])}")
        elif gains.any():
            top = passages[gains.argmax()]
            assert "because" not in found["summary"] and f"“{text[top['start'] : top['end']]}”" in found["summary"]
        assert ("in spite of" in found["summary"]) == bool(found["despite"])
        kinds.add((bool(found["because"]), bool(found["despite"])))
    assert len(kinds) == 4


def test_a_cause_that_the_datastore_has_never_seen_is_not_blamed_on_a_known_one():
    explain = load(build([row for row in long_reviews(240) if "price" not in row["topics"]]))
    assert np.mean([why(result)["because"] == ["delivery"] for result in explain(sentences("delivery"))]) > 0.8
    assert np.mean([bool(why(result)["because"]) for result in explain(sentences("price"))]) < 0.1
    held_out = explain.datastore.label_sets["reason"]["statements"]
    assert held_out["right"] >= 0.9 and held_out["stated"] > 0.8 and held_out["blamed"] <= 0.15


def test_presence_does_not_grow_with_the_number_of_passages(explain):
    filler = sentences("nothing", 60)
    alone = max(effect["presence"] for result in explain(filler) for effect in why(result)["effects"])
    together = why(explain(" ".join(filler)))
    assert max(effect["presence"] for effect in together["effects"]) <= alone + 1e-6
    assert together["because"] == [] and together["unexplained"] == 1


def test_a_small_datastore_claims_only_what_it_could_measure():
    def found(rows):
        return why(load(build(rows, null_label=None))(sentences("delivery")[0]))

    known = [row for row in reviews(200) if row["reason"] != "nothing"]
    assert (found(known[:6])["beats_chance"], found(known[:6])["because"]) == (None, [])
    assert found(known[:18])["beats_chance"] is True
    assert all(found(reviews(18, seed=seed, noise=1))["beats_chance"] is None for seed in range(3))


def test_an_output_that_is_not_predicted_has_no_reason():
    parts = tiny_classifier(num_labels=3, problem_type="multi_label_classification")
    explain, text = load(build(long_reviews(80), parts)), sentences("delivery")[0]
    result = explain(text, target="LABEL_1", threshold=0.999999)
    assert result["target"] == {"label": "LABEL_1", "score": result["target"]["score"], "predicted": False}
    assert why(result)["because"] == [] and why(result)["summary"].startswith("Not LABEL_1 (")
    assert explain(text, target="LABEL_1", threshold=1e-9)["target"]["predicted"]
    with pytest.raises(KnnPipelineError, match=r"target=.*LABEL_2"):
        explain(text, target="threat")


@pytest.mark.parametrize("value", [0.4, 0.7, 1.2])
def test_a_regression_reads_as_a_value_wherever_it_lies(value):
    model, tokenizer = tiny_classifier(num_labels=1, problem_type="regression")
    text = sentences("delivery")[0]
    model.classifier.bias.data += value - model(**tokenizer(text, return_tensors="pt")).logits.item()
    summary = why(load(build(long_reviews(80), (model, tokenizer)))(text))["summary"]
    assert summary.startswith(f"LABEL_0 ({value:.2f}), ") and "because" not in summary


def test_a_second_label_on_one_row_does_not_change_how_inputs_are_cut(tmp_path):
    store, text = build(reviews(40)), "Late parcel slow, broke box quality."
    store.relabel({0: ["delivery", "quality"]})
    store.save_pretrained(tmp_path)
    model = load(store)
    again = load(tmp_path, model=model.model, tokenizer=model.tokenizer)
    assert len(again(text)["passages"]) == 1
    again.datastore.tune()
    assert len(again(text)["passages"]) == 2


def test_a_sentence_encoder_is_recorded_and_follows_edits_without_the_model(embedder, tmp_path):
    store, text = build(long_reviews(120), embedder=embedder), sentences("quality")[0]
    explain = load(store)
    assert why(explain(text))["because"] == ["quality"]
    assert why(explain(text))["labels"] == why(load(build(long_reviews(120)))(text))["labels"]
    store.save_pretrained(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text(encoding="utf-8"))
    assert (manifest["embedder"]["id"], manifest["label_sets"]["reason"]["passages"]["representations"]) == (
        embedder,
        [],
    )

    opened = Datastore.from_pretrained(tmp_path)  # It cannot load its model, which was never saved.
    opened.remove([0, 1])
    assert (
        opened.manifest["label_sets"]["reason"]["passages"]["count"]
        < manifest["label_sets"]["reason"]["passages"]["count"]
    )
    opened.add(
        [{"text": "Dog cat quality broke.", "reason": "quality"}], model=explain.model, tokenizer=explain.tokenizer
    )
    assert why(load(opened)("Dog cat quality broke."))["passages"][0]["neighbors"][0]["id"] == 120
    opened.tune(embedder="model")
    assert opened.manifest["embedder"] is None


def test_a_sentence_encoder_that_has_changed_is_refused(embedder, tmp_path):
    store = build(long_reviews(30), embedder=embedder)
    store.save_pretrained(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text(encoding="utf-8"))
    manifest["embedder"]["id"] = save_tiny_embedder(tmp_path / "other", "roberta")
    (tmp_path / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")
    explain = load(store)
    with pytest.raises(KnnPipelineError, match=r"sentence encoder .* has changed"):
        load(tmp_path, model=explain.model, tokenizer=explain.tokenizer)("It broke.")


def test_a_default_encoder_that_cannot_be_loaded_stops_the_build(monkeypatch, override, tmp_path):
    monkeypatch.delenv("KNN_PIPELINE_EMBEDDER")
    override(default_embedder=str(tmp_path))
    with pytest.raises(KnnPipelineError, match=r"(?s)sentence encoder, which cannot be loaded.*embedder='model'"):
        build(long_reviews(30))


def test_add_fetches_the_sentence_encoder_as_the_model_was_fetched(embedder):
    store = build(long_reviews(30), embedder=embedder)
    load(store, local_files_only=True)
    sentence_encoder._load.cache_clear()
    sentence_encoder._LOADED.clear()
    loader = AutoModelForSequenceClassification
    with mock.patch.object(loader, "from_pretrained", wraps=loader.from_pretrained) as fetch:
        store.add([{"text": "Dog cat quality broke.", "reason": "quality"}])
        load(store)("It is explained by the same copy.")
    assert [call.kwargs["local_files_only"] for call in fetch.call_args_list] == [True]

"""Each kind of model that is no plain classifier, along the whole way from `build` to a saved pipeline."""

import pickle

import pytest
from sentence_transformers import SentenceTransformer
from setfit import SetFitModel
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from transformers import AutoModelForSequenceClassification, pipeline

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.every_model import tiny_of_type
from tests.reviews import assert_close, reviews
from tests.tiny_models import save_tiny, save_tiny_embedder, tiny_nli

ROWS = reviews(60)
TEXT = "The parcel delivery was late and slow. The price was cheap value."
QUICK = {"label_columns": "reason", "layer": 1, "pooling": "mean", "k": 4, "precision": "exact"}


def zero_shot(folder):
    for part in tiny_nli():
        part.save_pretrained(folder)
    asking = {"candidate_labels": ["calm", "cross"], "hypothesis_template": "it is {}", "multi_label": False}
    stock = pipeline("zero-shot-classification", model=str(folder), device="cpu")(TEXT, **asking)
    return {"model": folder, **asking}, dict(zip(stock["labels"], stock["scores"], strict=True))


def sentence_parts(folder, head):
    body = SentenceTransformer(save_tiny_embedder(folder.with_name("body")), device="cpu")
    head.fit(body.encode([row["text"] for row in ROWS]), [row["mood"] for row in ROWS])
    return body, head, dict(zip(head.classes_, head.predict_proba(body.encode([TEXT]))[0], strict=True))


def setfit(folder):
    body, head, scores = sentence_parts(folder, LogisticRegression())
    SetFitModel(body, head).save_pretrained(folder)
    return {"model": folder, "trust_pickle": True}, scores


def forest(folder):
    body, head, scores = sentence_parts(folder, RandomForestClassifier(9, random_state=0))
    return {"model": knn_pipeline.SentenceClassifier(body, head)}, scores


def traced_with_one_site(folder):
    model, tokenizer = tiny_of_type("mobilebert")
    model.config.id2label = {0: "calm", 1: "cross", 2: "other"}
    stock = pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")(TEXT, top_k=None)
    return {"model": model, "tokenizer": tokenizer}, {one["label"]: one["score"] for one in stock}


@pytest.mark.parametrize("kind", [zero_shot, setfit, forest, traced_with_one_site])
def test_from_build_to_a_saved_pipeline(kind, tmp_path):
    options, scores = kind(tmp_path / "model")
    store = Datastore.build(ROWS, **QUICK, **options)
    explain = knn_pipeline.load(store)
    result = explain(TEXT, top_k=None, evidence="words")
    assert {one["label"]: one["score"] for one in result["scores"]} == pytest.approx(scores, abs=1e-5)
    assert len(result["explanations"]["reason"]["passages"]) == 2
    assert result["explanations"]["reason"]["effects"]
    assert explain.what_if(TEXT, add="quality")["before"] == pytest.approx(scores, abs=1e-5)

    fresh = reviews(120, seed=5, noise=0.4)
    assert knn_pipeline.evaluate(fresh[:20], datastore=store)["reason"]["rows"] == 20
    assert knn_pipeline.report(fresh[:40], datastore=store, gold_column="mood").to_dict()["rows"] == 40
    assert knn_pipeline.discover(fresh, gold_column="mood", **options).to_dict()["rows"] == 120
    base = {zero_shot: save_tiny(tmp_path / "base"), setfit: tmp_path / "body"}.get(kind)
    audited = knn_pipeline.audit(fresh[:8], datastore=store, base_model=base, noise_levels=[1], ratios=[0.2])["reason"]
    assert audited.effects.rows == 8 and (audited.robustness is None) == bool(audited.skipped) == (kind is forest)
    assert ("base_model" in audited.controls) == bool(base)
    assert kind is not setfit or "random_weights" in audited.controls
    assert kind is not forest or "RandomForestClassifier" in " ".join(audited.skipped)

    explain.save_pretrained(tmp_path / "saved")
    trust = {"trust_pickle": True} if kind is forest else {}  # skops does not vouch for trees
    loaded = pipeline("knn-explanation", model=str(tmp_path / "saved"), model_kwargs=trust)
    for again in (loaded, pickle.loads(pickle.dumps(explain))):
        assert_close(again(TEXT, top_k=None, evidence="words"), result)


def test_a_model_object_brings_its_tokenizer(tmp_path, bert_folder, reviews_folder):
    body, head, scores = sentence_parts(tmp_path / "model", LogisticRegression())
    model = SetFitModel(body, head)
    explain = pipeline("knn-explanation", model=model, datastore=Datastore.build(ROWS[:12], model=model, **QUICK))
    assert explain(TEXT)["score"] == pytest.approx(max(scores.values()), abs=1e-5)
    plain = AutoModelForSequenceClassification.from_pretrained(bert_folder)
    expected = knn_pipeline.load(reviews_folder)(TEXT)
    assert pipeline("knn-explanation", model=plain, datastore=reviews_folder)(TEXT) == expected


def test_an_nli_model_without_a_hypothesis_gets_a_notice(tmp_path, caplog):
    options, _ = zero_shot(tmp_path)
    Datastore.build(ROWS[:12], **QUICK, **options)
    Datastore.build(ROWS[:12], model=tmp_path, text_pair_column="mood", **QUICK)
    assert "NLI" not in caplog.text
    Datastore.build(ROWS[:12], model=tmp_path, **QUICK)
    assert "--candidate-label" in caplog.text


def test_a_call_may_only_repeat_the_zero_shot_options_of_the_build(tmp_path):
    options, _ = zero_shot(tmp_path)
    explain = knn_pipeline.load(Datastore.build(ROWS[:12], **QUICK, **options))
    assert explain(TEXT, candidate_labels="cross, calm", multi_label=False) == explain(TEXT)
    for other in ({"candidate_labels": ["calm", "sad"]}, {"multi_label": True}, {"hypothesis_template": "so {}"}):
        with pytest.raises(KnnPipelineError, match="was built with"):
            explain(TEXT, **other)
    again = Datastore.build(explain.datastore, model=tmp_path, candidate_labels=["good", "bad"])
    assert knn_pipeline.load(again)(TEXT)["label"] in ("good", "bad")

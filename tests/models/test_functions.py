"""Functions, estimators and stock pipelines as models, with and without a datastore."""

import json
import math
import pickle
import random
import shutil
import sys

import numpy as np
import pytest
import transformers
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError, load
from knn_pipeline.models.interface import Encoded, Predictor
from knn_pipeline.scoring.heads import Head
from knn_pipeline.types import ModelIdentity, Prompt, TextInput
from tests.helpers import command, refusal
from tests.models.reference import encoder_for
from tests.reviews import assert_close, reviews
from tests.tiny_models import save_tiny, save_tiny_embedder, tiny_lm

TEXT = "The box is blue. The parcel came late. We have a dog."
CAUSE = "The parcel came late."
EFFECTS = [0, math.log(9 * 4), 0]  # The odds are 9 with the cause, and 1/4 without it.


def lateness(texts):
    return [{"calm": 0.1, "cross": 0.9} if "late" in text else {"calm": 0.8, "cross": 0.2} for text in texts]


def top_passage(result, text=TEXT):
    best = max(result["passages"], key=lambda passage: passage["effect"])
    return text[best["start"] : best["end"]]


def effects(result):
    return [passage["effect"] for passage in result["passages"]]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def store(embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("function") / "store"
    Datastore.build(reviews(120), model=lateness, label_columns="reason", embedder=embedder, out=folder)
    return folder


def test_a_function_needs_no_datastore_and_three_passages_take_seven_calls(caplog):
    asked = []
    explain = transformers.pipeline("knn-explanation", model=lambda texts: asked.extend(texts) or lateness(texts))
    explain("Hello.")
    asked.clear()
    result = explain(TEXT, evidence="passages")
    assert (result["label"], result["score"], result["explanations"]) == ("cross", pytest.approx(0.9), {})
    assert effects(result) == pytest.approx(EFFECTS, abs=1e-5)
    assert len(asked) <= 7
    assert "Datastore.build" in caplog.text


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        (lambda late: {"yes": float(late), "no": float(not late)}, "yes"),
        (lambda late: {"yes": int(late), "other": 0}, "yes"),
        (lambda late: "yes" if late else "no", "yes"),
        (lambda late: late, "True"),
        (lambda late: np.int64(late), "1"),
        (lambda late: {"label": "yes" if late else "no", "score": 0.8}, "yes"),
        (lambda late: [{"label": "no", "score": 1 - late}, {"label": "yes", "score": int(late)}], "yes"),
        (lambda late: np.array([0.9 - 0.8 * late, 0.1 + 0.8 * late]), "LABEL_1"),
        (lambda late: 0.9 if late else 0.1, "LABEL_0"),
        (lambda late: 40.0 if late else 12.0, "LABEL_0"),
    ],
)
def test_every_form_of_answer_gives_finite_effects(answer, label):
    result = load(model=lambda texts: [answer("late" in text) for text in texts])(TEXT, evidence="words")
    assert result["label"] == label
    assert np.isfinite(effects(result)).all() and effects(result)[1] > 1 and effects(result)[::2] == [0, 0]
    best = max(result["words"], key=lambda word: word["effect"])
    assert TEXT[best["start"] : best["end"]] == "late"


@pytest.mark.parametrize("answer", [{"yes": 1, "no": 0}, {"yes": 0.9, "no": 0.1}, 0.9, "yes"])
def test_a_model_that_ignores_the_text_has_no_effects(answer):
    found = load(model=lambda texts: [answer] * len(texts))([TEXT, CAUSE, TEXT * 3])
    assert {effect for result in found for effect in effects(result)} == {0}


def test_a_label_that_no_probe_showed_is_explained():
    result = load(model=lambda texts: ["pet" if "dog" in text else "other" for text in texts])(TEXT)
    assert (result["label"], top_passage(result)) == ("pet", "We have a dog.")


@pytest.mark.parametrize("head", [LogisticRegression(), LinearSVC(), DecisionTreeClassifier(random_state=0), Ridge()])
def test_estimators_predict_as_they_do_themselves(head):
    texts = [row["text"] for row in reviews(200)]
    classes = [float("late" in text) if isinstance(head, Ridge) else "ny"["late" in text] for text in texts]
    estimator = make_pipeline(TfidfVectorizer(), head).fit(texts, classes)
    explain = load(model=estimator)
    said = [result["score" if isinstance(head, Ridge) else "label"] for result in explain(texts[:20])]
    assert said == pytest.approx(estimator.predict(texts[:20]).tolist(), abs=1e-5)
    text = "The dog. Late late. The cat."
    assert top_passage(explain(text, target=None if isinstance(head, Ridge) else "y"), text) == "Late late."


@pytest.mark.parametrize("head", [OneVsRestClassifier(LinearSVC()), MultiOutputClassifier(LogisticRegression(C=100))])
def test_an_estimator_of_several_labels_decides_each_on_its_own(head):
    texts = [row["text"] for row in reviews(200)]
    estimator = make_pipeline(TfidfVectorizer(), head).fit(texts, [["late" in t, "dog" in t] for t in texts])
    found = load(model=estimator)(texts[:30], top_k=None, evidence="none")
    said = [[one["score"] > 0.5 for one in sorted(result["scores"], key=lambda one: one["label"])] for result in found]
    assert said == estimator.predict(texts[:30]).tolist()


def test_a_new_kind_of_model_is_one_small_class(embedder):
    class Shouting(Predictor):
        head = Head("sigmoid", ("shouting",))
        identity = ModelIdentity(id=None, commit=None, fingerprint="shouting-1")

        def predict(self, inputs, *, precision="exact", batch_size=None):
            logits = np.array([[one.text.count("!") - 0.5] for one in inputs], np.float32).reshape(-1, 1)
            return Encoded.of_logits(self.head, logits, truncated=np.zeros(len(inputs), bool))

    store = Datastore.build(reviews(40), model=Shouting(), label_columns="reason", embedder=embedder)
    assert effects(load(store, model=Shouting())("It is late. Send it now!")) == pytest.approx([0, 1])


def test_a_stock_pipeline_is_its_model_and_a_function_of_it_gives_the_same_effects(bert_folder):
    stock = transformers.pipeline("text-classification", model=str(bert_folder), top_k=None)
    expected = load(model=bert_folder)(TEXT)
    assert_close(load(model=stock)(TEXT), expected)
    assert_close(transformers.pipeline("knn-explanation", model=stock)(TEXT), expected)
    assert_close(load(model=lambda texts: stock(texts))(TEXT), expected, 1e-3)


def test_a_function_of_pairs_and_one_that_fails_on_an_empty_text():
    def of_pairs(pairs):
        return lateness([pair["text"] + pair["text_pair"] for pair in pairs])

    assert top_passage(load(model=of_pairs)({"text": TEXT, "text_pair": "Why?"})) == CAUSE
    assert top_passage(load(model=lambda texts: lateness([text[0] + text for text in texts]))(TEXT)) == CAUSE


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda texts: {"a": 0.5, "b": 0.5}, "an answer for each"),
        (lambda text: text.lower(), "called with a list of texts"),
        (lambda texts: [{"a": 2.5, "b": -1.0} for _ in texts], "from 0 to 1"),
        (lambda texts: [{"a": "high"} for _ in texts], "a dict from each label"),
        (lambda texts: [{"b" if "dog" in text else "a": 0.5} for text in texts], "a score for each of"),
        (lambda texts: [None if "dog" in text else "a" for text in texts], "gave no answer"),
        (lambda texts: [math.nan for _ in texts], "answered none"),
    ],
)
def test_what_is_no_answer_is_refused(function, message):
    with pytest.raises(KnnPipelineError, match=message):
        load(model=function)(TEXT)


def test_a_passage_without_an_answer_gets_no_effect_from_that(caplog):
    def shy(texts):
        return [None if text.startswith("The parcel") else lateness([text])[0] for text in texts]

    found = effects(load(model=shy)(TEXT))
    assert found == pytest.approx([EFFECTS[0], 0.88 * math.log(36), EFFECTS[2]], abs=1e-5)
    assert "no answer" in caplog.text


def test_noise_is_noticed_and_is_no_effect(caplog):
    draw = random.Random(0)

    def noisy(weight):
        return lambda texts: [1 / (1 + math.exp(-draw.gauss(weight * ("late" in t), 0.5))) for t in texts]

    texts = [f"{TEXT} Number {i}." for i in range(30)]
    assert np.count_nonzero([effects(result) for result in load(model=noisy(0))(texts)]) <= 2
    assert "vary" in caplog.text
    assert all(effects(result)[1] > 3 for result in load(model=noisy(6))(texts))


def test_a_datastore_names_reasons_for_its_function_and_never_chooses_code(store):
    explain = load(store, model=lateness)
    found = explain("late parcel delivery slow")["explanations"]["reason"]
    assert found["labels"][0]["label"] == found["effects"][0]["label"] == "delivery"
    assert pickle.loads(pickle.dumps(explain))(TEXT) == explain(TEXT)
    assert "lateness" not in (store / "manifest.json").read_text()
    with pytest.raises(KnnPipelineError, match="Give that again"):
        load(store)
    with pytest.raises(KnnPipelineError, match="Cannot load"):
        load(model=f"{__name__}:lateness")


@pytest.mark.parametrize(
    "other",
    [
        lambda texts: [{"calm": 0.4, "cross": 0.6} if "late" in text else lateness([text])[0] for text in texts],
        lambda texts: lateness([text if "." in text else "" for text in texts]),  # alike on every probe
    ],
)
def test_a_datastore_notices_other_answers(store, other):
    with pytest.raises(KnnPipelineError, match="answers otherwise"):
        load(store, model=other)


def test_a_datastore_refuses_a_model_of_another_kind(store, reviews_folder, bert_folder):
    for folder, model in ((store, bert_folder), (reviews_folder, lateness)):
        with pytest.raises(KnnPipelineError, match="kinds differ"):
            load(folder, model=model)


def test_every_verb_works_or_says_what_it_needs(store, embedder, tmp_path, monkeypatch):
    monkeypatch.setenv("KNN_PIPELINE_EMBEDDER", embedder)
    rows, given = reviews(300, seed=5), {"datastore": store, "model": lateness}
    wrong = sum(row["mood"] != ("cross" if "late" in row["text"] else "calm") for row in rows)
    assert knn_pipeline.report(rows, gold_column="mood", **given).errors == wrong
    assert knn_pipeline.evaluate(rows, **given)["reason"]["accuracy"] > 0.5
    assert knn_pipeline.discover(rows, model=lateness, gold_column="mood").groups
    assert knn_pipeline.explain_table(rows, tmp_path / "out.csv", model=lateness).rows == 300
    better = lambda texts: lateness([text.replace("broke", "late") for text in texts])  # noqa: E731
    assert (
        knn_pipeline.compare_models(lateness, better, data=rows, datastore=store, gold_column="mood").trend == "lower"
    )
    knn_pipeline.select(rows, out=tmp_path / "picked.csv", rows=5, **given)
    assert len((tmp_path / "picked.csv").read_text().splitlines()) == 6
    audited = knn_pipeline.audit(rows[:30], **given)
    assert "needs a transformers model" in str(audited)
    edited = Datastore.from_pretrained(store)
    edited.add(rows[:10], model=lateness)
    edited.tune()
    assert len(edited) == 130
    explain = load(edited)
    assert explain.what_if("We have a dog.", add="delivery")["after"]["cross"] > 0.2
    with pytest.raises(KnnPipelineError, match="needs a transformers model"):
        explain.save_pretrained(tmp_path / "saved")
    with pytest.raises(KnnPipelineError, match="Training needs"):
        knn_pipeline.train_classifier(rows, model=lateness, out=tmp_path / "trained")


def test_a_comparison_leaves_the_datastore_its_own_function(store):
    def nearly(texts):
        return lateness([text.replace("blue", "late") for text in texts])

    opened = load(store, model=lateness).datastore
    knn_pipeline.compare_models(lateness, nearly, data=reviews(20), datastore=opened, gold_column="mood")
    assert load(opened)("It is blue.")["label"] == "calm"


def test_the_command_imports_a_function(tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text("def rule(texts):\n    return ['late' in text for text in texts]\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert top_passage(json.loads(command("explain", TEXT, "--model", "my_rules:rule", "--json").out)) == CAUSE
    assert CAUSE in command("explain", TEXT, "--model", "my_rules:rule").out
    assert "Cannot import" in refusal("explain", TEXT, "--model", "my_rules:no")


def test_no_layer_is_named_for_a_function(store, bert_folder, tmp_path):
    shutil.copytree(store, tmp_path / "function")
    Datastore.build(reviews(40), model=bert_folder, label_columns="reason", out=tmp_path / "bert")
    for name, has_layers in (("function", False), ("bert", True)):
        printed = command("edit", "--datastore", tmp_path / name, "--rename", "delivery=shipping").out
        card = (tmp_path / name / "README.md").read_text()
        assert ("pooling" in printed, "| ffn_" in card, "hidden vector" in card) == (has_layers,) * 3


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "t5"])
def test_a_generated_answer_is_scored_as_by_plain_passes(family, tmp_path):
    import torch

    explain = load(model=save_tiny(tmp_path, family, lm=True), prompt="Review: {text} Answer:", max_new_tokens=3)
    model, tokenizer = explain.model, explain.tokenizer

    def plain(text):
        prompt, answer = tokenizer(f"Review: {text} Answer:").input_ids, tokenizer("very late parcel").input_ids
        ids = prompt if family == "t5" else prompt + answer
        labels = answer if family == "t5" else [-100] * len(prompt) + answer
        with torch.no_grad():
            return -model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * len(answer)

    encoder = encoder_for(model, tokenizer, prompt=Prompt(template="Review: {text} Answer:", max_new_tokens=3))
    texts = [TEXT, "The box is blue.", "The box is blue. We have a dog.", "", CAUSE, TEXT]
    found = encoder.log_odds(list(map(TextInput, texts)), np.array(["very late parcel"] * 6))
    assert found == pytest.approx(list(map(plain, texts)), abs=1e-3)
    result = explain(TEXT, answer="very late parcel")
    assert np.count_nonzero(effects(result)) == 3
    assert result["target"] == {
        "label": "very late parcel",
        "score": pytest.approx(math.exp(plain(TEXT)), rel=1e-3),
        "predicted": False,
    }
    own = explain(TEXT)
    assert own["target"]["label"] == own["label"] == result["label"] and own["target"]["predicted"]


def test_a_causal_model_runs_a_common_beginning_once():
    model, tokenizer = tiny_lm("llama")
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))
    encoder = encoder_for(model, tokenizer, prompt=Prompt(template="the " * 50 + "{text} answer"))
    encoder.predict([TextInput("good")])  # The first call also makes trial passes.
    counts.clear()
    encoder.log_odds([TextInput("good"), TextInput("bad"), TextInput("late")], np.array(["yes"] * 3))
    assert counts == [52, 2, 2]


def test_an_answer_for_the_public_holds_no_stored_text(reviews_folder):
    stored = Datastore.from_pretrained(reviews_folder).to_dataset()["text"]
    explain = load(reviews_folder)
    assert any(text in json.dumps(explain(TEXT)) for text in stored)
    assert not any(text in json.dumps(explain(TEXT, max_neighbors=0)) for text in stored)


def test_what_if_reports_on_the_target(store):
    found = load(store, model=lateness).what_if("late parcel delivery slow", remove="delivery", target="calm")
    assert found["target"] == {"label": "calm", "score": pytest.approx(0.1), "predicted": False}
    assert found["edits"][0]["target"] == {"label": "calm", "score": pytest.approx(0.8), "predicted": True}


def test_the_question_stays_whole(tmp_path):
    explain = load(model=save_tiny(tmp_path, "t5", lm=True), prompt="{text} {text_pair}", max_new_tokens=2)
    for context, question in (("text", "text_pair"), ("text_pair", "text")):
        result = explain({context: TEXT, question: "What came?"})
        assert [passage["field"] for passage in result["passages"]] == [context] * 3


def test_a_comment_that_is_not_flagged_gets_no_reason(embedder):
    def flags(texts):
        return [{"rude": 0.9 if "late" in text else 0.02, "threat": 0.01} for text in texts]

    explain = load(Datastore.build(reviews(120), model=flags, label_columns="reason", embedder=embedder))
    result = explain("broke broken quality box")
    assert result["target"] == {"label": "rude", "score": pytest.approx(0.02), "predicted": False}
    assert result["explanations"]["reason"]["because"] == []
    assert result["explanations"]["reason"]["summary"] == "Not rude (0.02)."
    assert explain("broke broken quality box", threshold=0.01)["target"]["predicted"]


def test_a_regression_is_told_as_a_value(embedder):
    def stars(texts):
        return [0.7 if "late" in text else 4.0 for text in texts]

    explain = load(Datastore.build(reviews(120), model=stars, label_columns="reason", embedder=embedder))
    assert explain("late parcel delivery slow")["explanations"]["reason"]["summary"].startswith("LABEL_0 (0.70)")


def test_a_pair_of_single_sentences_has_effects_with_candidates(tmp_path):
    asking = {"prompt": "{text} question {text_pair} answer", "candidate_labels": ["yes", "no"]}
    result = load(model=save_tiny(tmp_path, "gpt2", lm=True), **asking)({"text": CAUSE, "text_pair": "Was it bad?"})
    assert [passage["field"] for passage in result["passages"]] == ["text", "text_pair"] and all(effects(result))

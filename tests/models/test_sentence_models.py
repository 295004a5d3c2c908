"""SetFit models and sentence-transformers encoders with scikit-learn heads, against their own libraries."""

import copy
import sys

import joblib
import numpy as np
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from setfit import SetFitHead, SetFitModel
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from knn_pipeline import Datastore, SentenceClassifier, load
from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.types import Representation, TextInput
from tests.models.reference import encoder_for, same_model
from tests.tiny_models import SENTENCES, save_tiny_embedder

TEXTS = [*SENTENCES[:6], "", "  GOOD dog ", "good dog " * 300]
INPUTS = [TextInput(text) for text in TEXTS]
TWO, THREE = ["no", "yes"] * 8, [0, 1, 2, 1] * 4
SEVERAL = np.array([[0, 1, 0], [1, 1, 0], [0, 0, 1], [1, 0, 0]] * 4)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def body(base):
    return SentenceTransformer(base, device="cpu")


def fitted(head, body, targets, **options):
    return head.fit(body.encode(SENTENCES, **options), targets)


def scores_of(model, **options):
    encoder = encoder_for(model, device="cpu", **options)
    return encoder.head.scores(encoder.encode(INPUTS, []).logits), encoder


@pytest.mark.parametrize(
    ("head", "targets", "is_layer"),
    [
        (LogisticRegression(), TWO, True),
        (LogisticRegression(fit_intercept=False), THREE, True),
        (OneVsRestClassifier(LogisticRegression()), SEVERAL, True),
        (OneVsRestClassifier(LogisticRegression()), THREE, False),
        (MultiOutputClassifier(LogisticRegression()), SEVERAL, True),
        (ClassifierChain(LogisticRegression()), SEVERAL, False),
        (make_pipeline(StandardScaler(), LogisticRegression()), THREE, False),
        (RandomForestClassifier(5, random_state=0), TWO, False),
        (KNeighborsClassifier(3), SEVERAL, False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_scores_are_the_heads_own_and_survive_a_save_without_a_pickle(body, tmp_path, head, targets, is_layer):
    model = SentenceClassifier(body, fitted(head, body, targets))
    expected = head.predict_proba(body.encode(TEXTS))
    expected = np.stack([table[:, 1] for table in expected], 1) if isinstance(expected, list) else expected
    found, encoder = scores_of(model)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert encoder.head.kind == ("sigmoid" if targets is SEVERAL else "softmax")
    assert encoder.head.names == (("no", "yes") if targets is TWO else ("0", "1", "2"))
    assert isinstance(model.classifier, torch.nn.Linear) == is_layer

    model.save_pretrained(tmp_path)
    assert not list(tmp_path.rglob("*.pkl"))
    again, loaded = scores_of(tmp_path, trust_pickle=not is_layer)
    np.testing.assert_allclose(again, found, atol=1e-6)
    assert same_model(loaded, encoder)
    assert (loaded.identity.id, encoder.identity.id) == (str(tmp_path.resolve()), None)


@pytest.mark.parametrize(
    "kind",
    [
        "first token, dense and unit length",
        "prefix",
        "prefix not pooled",
        "prefix, left",
        "left",
        "short",
        "own length",
        "LoRA",
    ],
)
def test_the_encoders_own_steps_are_kept(base, tmp_path, kind):
    modules, options = [Transformer(base), Pooling(32, include_prompt=kind != "prefix not pooled")], {}
    if kind.startswith("first"):
        torch.manual_seed(0)
        modules[1:] = [Pooling(32, "cls"), Dense(32, 8), Normalize()]
    elif kind.startswith("prefix"):
        options = {"prompts": {"query": "question: "}, "default_prompt_name": "query"}
    body = SentenceTransformer(modules=modules, device="cpu", **options)
    if kind == "short":
        body.truncate_dim, body.max_seq_length = 8, 9
    elif kind == "own length":
        body[0].processing_kwargs = {"text": {"max_length": 5}}
    elif kind.endswith("left"):
        body.max_seq_length, body.tokenizer.truncation_side = 8, "left"
    elif kind == "LoRA":
        body.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", r=2, init_lora_weights=False))
    head = fitted(LogisticRegression(C=100), body, THREE, normalize_embeddings=True)
    model = SentenceClassifier(body, head, labels=["a", "b", "c"], normalize_embeddings=True)
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        found, encoder = scores_of(given)
        np.testing.assert_allclose(found, head.predict_proba(body.encode(TEXTS, normalize_embeddings=True)), atol=1e-4)
        assert encoder.head.names == ("a", "b", "c")
        assert same_model(encoder, encoder_for(model))
        assert encoder.default_pooling == ("first" if kind.startswith("first") else "mean")


def test_the_keys_are_the_transformers_hidden_states(body):
    wanted = Representation(2, "ffn_output", "mean")
    encoder = encoder_for(SentenceClassifier(body, fitted(LogisticRegression(), body, TWO)))
    np.testing.assert_allclose(encoder.encode(INPUTS, [wanted]).vectors[wanted], body.encode(TEXTS), atol=1e-5)
    assert encoder.encode(INPUTS, []).truncated.tolist() == [False] * 8 + [True]
    assert encoder.forward(encoder.tokenize(INPUTS), [])[0].requires_grad
    with pytest.raises(DataError, match="single texts"):
        encoder.encode([TextInput("good", "bad")], [])


@pytest.mark.parametrize("kind", ["logistic", "multi-label", "torch", "torch multi-label"])
def test_a_setfit_model_as_an_object_and_as_a_folder(body, tmp_path, kind):
    if kind.startswith("torch"):
        torch.manual_seed(0)
        head = SetFitHead(32, 3, temperature=0.5, device="cpu", multitarget="multi" in kind)
    else:
        head = OneVsRestClassifier(LogisticRegression()) if "multi" in kind else LogisticRegression()
        fitted(head, body, SEVERAL if "multi" in kind else THREE, normalize_embeddings=True)
    model = SetFitModel(body, head, labels=["a", "b", "c"], normalize_embeddings=True)
    expected = model.predict_proba(TEXTS, as_numpy=True)
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        found, encoder = scores_of(given, trust_pickle=True)
        np.testing.assert_allclose(found, expected, atol=1e-5)
        assert encoder.head.names == ("a", "b", "c")


def test_a_pickle_is_opened_only_for_a_model_that_the_user_trusts(body, tmp_path, monkeypatch, override):
    SetFitModel(body, fitted(LogisticRegression(), body, TWO)).save_pretrained(tmp_path / "model")
    opened, load = [], joblib.load
    override(trusted_heads=set())
    monkeypatch.setattr(joblib, "load", lambda path: opened.append(path) or load(path))
    for value in ("", "1", "owner/name", str(tmp_path)):
        monkeypatch.setenv("KNN_PIPELINE_TRUST_PICKLE", value)
        with pytest.raises(ModelError, match=r"can run any code.*trust_pickle=True.*KNN_PIPELINE_TRUST_PICKLE="):
            encoder_for(tmp_path / "model")
    assert not opened
    monkeypatch.setenv("KNN_PIPELINE_TRUST_PICKLE", f"owner/name, {tmp_path / 'model'}")
    assert encoder_for(tmp_path / "model").head.names == ("no", "yes")
    pickled = tmp_path / "model" / "model_head.pkl"
    monkeypatch.delenv("KNN_PIPELINE_TRUST_PICKLE")
    assert encoder_for(tmp_path / "model").head.names == ("no", "yes")  # the same bytes again
    pickled.write_bytes(pickled.read_bytes()[:200])
    with pytest.raises(ModelError, match="can run any code"):
        encoder_for(tmp_path / "model")
    with pytest.raises(ModelError, match=r"model_head\.pkl cannot be read"):
        encoder_for(tmp_path / "model", trust_pickle=True)


def test_a_head_that_setfit_saves_later_replaces_ours(body, tmp_path):
    SentenceClassifier(body, fitted(LogisticRegression(), body, TWO)).save_pretrained(tmp_path)
    later = SetFitModel(body, fitted(LogisticRegression(), body, THREE))
    later.save_pretrained(tmp_path)
    np.testing.assert_allclose(scores_of(tmp_path, trust_pickle=True)[0], later.predict_proba(TEXTS), atol=1e-5)


@pytest.mark.parametrize("head", [LogisticRegression(), RandomForestClassifier(5, random_state=0)], ids=str)
def test_another_head_is_another_model(body, head):
    first, again, other = (
        encoder_for(SentenceClassifier(body, fitted(copy.deepcopy(head), body, targets)))
        for targets in (TWO, TWO, TWO[::-1])
    )
    assert (same_model(first, again), same_model(first, other)) == (True, False)


def test_what_cannot_classify_is_refused_with_its_cause(body, tmp_path, monkeypatch):
    for head, options, message in [
        (fitted(LinearSVC(), body, TWO), {}, "no probabilities"),
        (LogisticRegression(), {}, "not fitted"),
        (LogisticRegression().fit(np.eye(2), [0, 1]), {}, "32 dimensions"),
        (fitted(LogisticRegression(), body, THREE), {"labels": ["a", "b"]}, "by position"),
    ]:
        with pytest.raises(ModelError, match=message):
            SentenceClassifier(body, head, **options)
    body.save(str(tmp_path), create_model_card=False)
    for given in (body, tmp_path):
        with pytest.raises(ModelError, match=r"only embeds texts.*SentenceClassifier"):
            encoder_for(given)
    forest = encoder_for(SentenceClassifier(body, fitted(RandomForestClassifier(2), body, TWO)))
    with pytest.raises(ModelError, match="no gradient, since its head is a RandomForestClassifier"):
        forest.forward(forest.tokenize(INPUTS), [])
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ModelError, match=r"knn_pipeline\[sentence-transformers\]"):
        SentenceClassifier(str(tmp_path), LogisticRegression())


def test_the_same_weights_with_a_default_prompt_are_another_model(base, body):
    head, rows = fitted(LogisticRegression(), body, TWO), {"text": SENTENCES, "reason": TWO}
    store = Datastore.build(rows, model=SentenceClassifier(body, head), label_columns="reason", layer=1)
    prompted = SentenceTransformer(base, prompts={"query": "question: "}, default_prompt_name="query")
    with pytest.raises(ModelError, match="prompt"):
        load(store, model=SentenceClassifier(prompted, head))

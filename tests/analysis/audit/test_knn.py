import json
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
import torch

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.analysis.audit import classifier
from tests.analysis.audit.world import ANIMALS, COLOURS
from tests.helpers import command, refusal, save_rows
from tests.tiny_models import SENTENCES, save_tiny, tiny_classifier, tiny_lm

SMALL = {"noise_levels": [1.0], "ratios": [0.2], "device": "cpu"}


@pytest.fixture(scope="module")
def audits(store, tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    model, tokenizer = classifier.untrained(0)
    for part in (model.bert, tokenizer):
        part.save_pretrained(base)
    options = {"base_model": base, "control_rows": 300, "effects": False, "noise_levels": [0.5, 1, 4], "device": "cpu"}
    return knn_pipeline.audit(classifier.rows(400, 2), datastore=store, **options)


def outcomes(found):
    return found.robustness.verdict.outcome, found.importance.verdict.outcome


def assert_told_apart(store, audits):
    assert all(label_set["quality"]["accuracy"] > 0.95 for label_set in store.label_sets.values())
    assert outcomes(audits["colour"]) == ("associated", "associated")
    assert outcomes(audits["animal"]) == ("not associated", "not associated")


def test_a_right_explanation_passes_only_if_it_shares_the_predictions_evidence(store, audits):
    assert_told_apart(store, audits)
    assert audits["colour"].agreement.value > 0.95
    assert audits["animal"].agreement.low < 1 / 3 < audits["animal"].agreement.high


def test_the_failure_is_for_the_right_reason(audits):
    """Noise breaks both outputs alike and both attributions work, but on other rows and at other words."""
    found = audits["animal"]
    assert found.robustness.curve[-1].prediction_changed.low > 0.4 < found.robustness.curve[-1].explanation_changed.low
    assert found.importance.prediction_validity.low > 0.3 < found.importance.explanation_validity.low
    tops = Counter(
        (
            one.tokens[np.argmax(one.prediction_scores)] in np.ravel(COLOURS),
            one.tokens[np.argmax(one.explanation_scores)] in np.ravel(ANIMALS),
        )
        for one in found.heat_maps
    )
    assert tops[True, True] > len(found.heat_maps) / 2  # By chance it would be one in a hundred.


def test_noise_that_changes_no_prediction_decides_nothing(store):
    quiet = {"noise_levels": [1e-6], "effects": False, "controls": False, "label_sets": ["colour"]}
    verdict = knn_pipeline.audit(classifier.rows(40, 2), datastore=store, **SMALL | quiet)["colour"].robustness.verdict
    assert "changed only 0 predictions" in verdict.reason and {one.result for one in verdict.checks} == {"undecided"}


def test_controls(audits):
    found = audits["colour"]
    sizes = {name: control.stored_rows for name, control in found.controls.items()}
    assert sizes == {
        "shuffled_labels": 400,
        "stored_sample": 300,
        "base_model": 300,
        "random_weights": 300,
        "tfidf": 300,
    }
    for name in ("shuffled_labels", "random_weights", "base_model"):
        assert found.controls["stored_sample"].agreement.low - found.controls[name].agreement.high > 0.2
        assert found.controls[name].robustness.correlation.high < found.robustness.correlation.low / 2
    assert outcomes(found.controls["stored_sample"]) == ("associated", "associated")
    assert found.controls["shuffled_labels"].robustness.verdict is None
    assert found.controls["tfidf"].robustness is None
    assert found.controls["tfidf"].agreement.value > 0.8  # here the colour is a matter of one word
    assert found.controls["tfidf"].importance.explanation_validity.low > 0


@pytest.mark.parametrize("projection", ["lda", "whiten"])
def test_it_audits_what_users_are_told(model_folder, projection):
    table = classifier.rows(60, 3)
    for row in table[::3]:
        row["animal"] = [row["animal"], "pet"]
    for row in table[1::5]:
        row["animal"] = None
    settings = {
        "layer": 1,
        "site": "ffn_input",
        "k": 5,
        "projection": projection,
        "precision": "exact",
        "device": "cpu",
    }
    store = Datastore.build(table, model=model_folder, label_columns=["colour", "animal"], **settings)
    rows = classifier.rows(8, 4)
    found = knn_pipeline.audit(rows, datastore=store, label_sets=["animal"], **SMALL)["animal"]
    told = knn_pipeline.load(store, device="cpu")([row["text"] for row in rows])
    assert [(one.prediction, one.explanation) for one in found.heat_maps] == [
        (one["label"], one["explanations"]["animal"]["labels"][0]["label"]) for one in told
    ]
    assert (found.stored_rows, outcomes(found)) == (48, ("inconclusive", "inconclusive"))
    own = knn_pipeline.audit(table, datastore=store, controls=False, **SMALL)
    assert (own["colour"].own_rows, own["animal"].own_rows) == (60, 48)
    measured = knn_pipeline.evaluate(table, datastore=store, device="cpu")
    assert own["colour"].agreement.value == pytest.approx(measured["colour"]["agreement"])


@pytest.mark.parametrize("family", ["roberta", "gpt2", "bart", "llama-lm", "t5-lm"])
def test_other_architectures_are_audited_and_left_unchanged(family):
    model, tokenizer = tiny_lm(family[:-3]) if family.endswith("-lm") else tiny_classifier(family)
    options = {"candidate_labels": ["yes", "no"]} if family == "t5-lm" else {}
    rows = [{"text": text, "topic": "ab"[i % 2]} for i, text in enumerate(SENTENCES)]
    settings = {"layer": 2, "site": "ffn_input", "k": 3, "temperature": 1.0, "precision": "exact"}
    store = Datastore.build(rows, model=model, tokenizer=tokenizer, label_columns="topic", **settings, **options)
    before = [weight.clone() for weight in model.parameters()]
    found = knn_pipeline.audit(rows, datastore=store, noise_levels=[1e-6, 8], ratios=[0.3])["topic"]
    quiet, loud = found.robustness.curve
    assert quiet.prediction_changed.value == quiet.explanation_changed.value == 0
    assert loud.prediction_changed.value > 0 < loud.explanation_changed.value
    assert {(max(one.prediction_scores), max(one.explanation_scores)) for one in found.heat_maps} == {(1, 1)}
    assert all(torch.equal(old, new) and new.grad is None for old, new in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratios": [20]}, "--ratio"),
        ({"noise_levels": [float("nan")]}, "--noise-level"),
        ({"max_rows": 0}, "--max-rows"),
        ({"label_sets": ["size"]}, "--label-set"),
        ({"text_column": "body"}, "body"),
    ],
)
def test_bad_options(store, options, message):
    with pytest.raises(KnnPipelineError, match=message):
        knn_pipeline.audit(classifier.rows(4, 0), datastore=store, **options)


def test_bad_data_and_base_models(store, model_folder, tmp_path):
    with pytest.raises(KnnPipelineError, match="has none"):
        knn_pipeline.audit({"text": []}, datastore=store)
    for family, reason in (("roberta", "type roberta"), ("bert", "num_hidden_layers is 2")):
        with pytest.raises(KnnPipelineError, match=reason):
            knn_pipeline.audit(["red"], datastore=store, base_model=save_tiny(tmp_path / family, family))
    rows = [{"text": text, "same": "a", "two": text, "group": "g"} for text in ("red", "blue")]
    small = Datastore.build(rows, model=model_folder, label_columns=["same", "two"], group_column="group")
    for name, reason in (("same", "one label"), ("two", "no neighbours")):
        with pytest.raises(KnnPipelineError, match=reason):
            knn_pipeline.audit(rows, datastore=small, label_sets=[name])


def test_the_page_states_the_rule_and_keeps_text_as_text(audits, tmp_path):
    knn_pipeline.save_report({"<b>kind</b>": audits["animal"]}, tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;kind" in page and "<b>kind" not in page
    assert page.count("<svg") == 3 and "src=" not in page
    for words in ("not associated</bdi>", "not sufficient", "reaches the margin", "TF-IDF", "--depth: 60%"):
        assert words in page


def test_the_command(store, tmp_path):
    store.save_pretrained(tmp_path / "store")
    save_rows(rows := classifier.rows(40, 5), tmp_path / "rows.csv")
    page = tmp_path / "audit.html"
    words = ["audit", str(tmp_path / "rows.csv"), "--datastore", str(tmp_path / "store"), "--label-set", "colour"]
    words += ["--noise-level", "1", "--ratio", "0.2", "--device", "cpu"]
    printed = json.loads(command(*words, "--json", "--out", page).out)
    expected = knn_pipeline.audit(rows, datastore=store, label_sets=["colour"], **SMALL)
    assert printed == json.loads(json.dumps({"colour": asdict(expected["colour"])}))
    assert set(printed["colour"]["controls"]) == {"shuffled_labels", "random_weights", "tfidf"}
    assert "Robustness equivalence" in page.read_text()
    assert "--overwrite" in refusal(*words, "--out", page)
    verdict = f"Robustness equivalence: {expected['colour'].robustness.verdict.outcome}\n"
    assert verdict in command(*words, "--no-controls").out


@pytest.mark.cuda
def test_on_cuda(store, model_folder):
    assert_told_apart(
        store, knn_pipeline.audit(classifier.rows(400, 2), datastore=store, base_model=model_folder, device="cuda")
    )

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from knn_pipeline import KnnPipelineError, rationales, save_report
from knn_pipeline.rationales.auditing import output_spans, rank_tokens
from knn_pipeline.rationales.examples import input_examples
from knn_pipeline.rationales.models import ModelSet
from knn_pipeline.rationales.training import FineTuning
from tests.analysis.audit.differences import finite_difference_norms
from tests.rationales import world

SIZES = {"noise_levels": (1, 2), "ratios": (0.1, 0.2), "batch_size": 400, "device": "cpu"}
ROWS = world.table("test", 300)


def outcomes(found):
    return found.robustness.verdict.outcome, found.importance.verdict.outcome


def assert_sound(found):
    """The model is right on clean rows, noise breaks both outputs, and each attribution finds what its output needs."""
    assert found.quality_curve[0].accuracy.value > 0.95 and found.quality_curve[0].quality.value > -0.05
    loudest = found.robustness.curve[-1]
    assert loudest.prediction_changed.low > 0.2 < loudest.explanation_changed.low
    assert found.importance.prediction_validity.low > 0 < found.importance.explanation_validity.low


def test_a_rationale_that_shares_the_labels_evidence_passes(models, tmp_path):
    found = rationales.audit(ROWS, models=models, **SIZES)
    assert_sound(found)
    assert (found.judged_by, *outcomes(found)) == ("simulator", "associated", "associated")
    assert (found.importance.method, found.importance_at_inference) == ("occlusion at inference", None)
    weights = AutoModelForSeq2SeqLM.from_pretrained(models / "i-or").shared.weight
    assert found.quality_curve[-1].variance == pytest.approx(4 * weights.square().mean().item())
    assert all(len(one.tokens) == 10 and "input:" not in one.tokens for one in found.heat_maps)
    hostile = replace(found, heat_maps=(replace(found.heat_maps[0], explanation="<script>"),))
    save_report(hostile, tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and page.count("<svg") == 4
    assert "was not retrained" in page and "not sufficient" in page


def test_an_equally_good_rationale_from_other_evidence_fails(models, separate):
    found = rationales.audit(ROWS, models=[models, separate], **SIZES)
    assert_sound(found)
    assert (found.judged_by, *outcomes(found)) == ("simulator", "not associated", "not associated")


@pytest.mark.slow
def test_wording_judges_where_the_simulator_ignores_rationales(base, models, separate, tmp_path):
    deaf = world.train_separate(tmp_path, base, roles=["ir-o"])
    found = rationales.audit(ROWS, models=[models, separate, deaf], **SIZES)
    assert (found.judged_by, *outcomes(found)) == ("wording", "not associated", "not associated")
    assert outcomes(rationales.audit(ROWS, models=[models, deaf], **SIZES)) == ("associated", "associated")


@pytest.mark.slow
def test_retraining(models, tmp_path, monkeypatch):
    trained_on, fit = [], FineTuning.fit

    def watched(self, model, sources, *rest):
        trained_on.append(sources.columns["input_ids"] == model.tokenizer.mask_token_id)
        return fit(self, model, sources, *rest)

    monkeypatch.setattr(FineTuning, "fit", watched)
    request = rationales.Retraining(data=world.table("shared", 1000), ratios=[0.3])
    found = rationales.audit(ROWS, models=models, retrain=request, cache=tmp_path, **SIZES)
    assert (found.importance.method, found.importance.verdict.outcome) == ("remove and retrain", "associated")
    assert found.importance_at_inference.method == "occlusion at inference"
    assert rationales.audit(ROWS, models=models, retrain=request, cache=tmp_path, **SIZES) == found
    assert len(trained_on) == 3 and all((hidden.sum(dim=1) == 3).all() for hidden in trained_on)
    assert not torch.equal(trained_on[0], trained_on[2])


def test_retraining_needs_training_rows(models):
    with pytest.raises(KnnPipelineError, match="--train-data"):
        rationales.audit(ROWS, models=models, retrain=True)


def test_on_another_machine_retraining_asks_for_a_local_base_model(models, tmp_path, monkeypatch):
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(tmp_path))
    with pytest.raises(KnnPipelineError, match="--base-model"):
        rationales.audit(ROWS, models=models, retrain=rationales.Retraining(data=ROWS))


def test_attributions_match_finite_differences(models):
    joint = ModelSet(models, {"device": "cpu", "batch_size": None}).load("i-or")[0]
    joint.network.double()
    sources = joint.sources(input_examples(["red w1 cat", ROWS[0]["input"]], joint.task))
    scores, written = rank_tokens(joint, sources, 0), torch.from_numpy(joint.generate(sources)[0, :4]).long()
    assert joint.tokenizer.decode(written[2]) == "explanation:"
    batch = sources.take(np.array([0]), torch.device("cpu"))
    for ranking, step in enumerate((0, 2)):

        def logit(copies, step=step):
            prefix = written[:-1].expand(len(copies["input_ids"]), -1)
            return joint.network(**copies, decoder_input_ids=prefix).logits[:, step, written[step + 1]]

        slow = finite_difference_norms(joint.embeddings, batch, logit, step=1e-2)
        assert scores[ranking][0, : len(slow)] == pytest.approx(slow, rel=0.02, abs=1e-3)


def test_spans_leave_out_the_separator(models):
    joint = ModelSet(models, {"device": "cpu", "batch_size": None}).load("i-or")[0]
    texts = ["[PAD] one two explanation: first explanation:", "[PAD] one first", "[PAD]"]
    spans = output_spans(joint, np.array(joint.tokenizer(texts, padding=True)["input_ids"]))
    assert [[np.flatnonzero(row).tolist() for row in span] for span in spans] == [[[0, 1], [0], []], [[3, 4], [1], []]]


@pytest.mark.cuda
def test_on_cuda(base, tmp_path):
    rationales.train(
        rows := world.table("shared", 1000), model=base, out=tmp_path, options=world.options(), device="cuda"
    )
    request = rationales.Retraining(data=rows, ratios=[0.3])
    found = rationales.audit(ROWS, models=tmp_path, retrain=request, **SIZES | {"device": "cuda"})
    assert outcomes(found) == ("associated", "associated")

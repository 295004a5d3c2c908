"""The whole experiment of Wiegreffe, Marasović and Smith (EMNLP 2021) on one data set."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

from knn_pipeline.analysis.audit.perturbing import AuditSettings
from knn_pipeline.analysis.results import Estimate
from knn_pipeline.corpora.rationales import PublicSet, has_split, public_set
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.files.drafts import write_text
from knn_pipeline.options import Location, RationaleReproduceOptions, TrainingOptions, with_options
from knn_pipeline.rationales.auditing import RationaleAudit, Retraining, audit
from knn_pipeline.rationales.evaluation import Evaluation, evaluate
from knn_pipeline.rationales.training import TrainedModel, train
from knn_pipeline.tables.reader import Data

# For t5-base, from secondary sources: the paper's own tables were not at hand.
_REPORTED: dict[PublicSet, dict[str, str]] = {
    "esnli": {"gap": "1.1"},
    "cose": {"joint": "62.0", "pipeline": "53.5", "holds": "15"},
    "cose-v1.11": {"gap": "12.2"},
}
HOLDS = 0.9


@dataclass(frozen=True)
class ReportedFinding:
    """One finding, as reported (None if we know of no figure) and as measured here."""

    measure: str
    reported: str | None
    ours: str


@dataclass(frozen=True)
class Reproduction:
    dataset: PublicSet
    models: list[TrainedModel]
    evaluation: Evaluation
    audit: RationaleAudit
    comparison: list[ReportedFinding]


@with_options
def reproduce(
    data: Data, *, out: Location, training: TrainingOptions | None = None, **options: Unpack[RationaleReproduceOptions]
) -> Reproduction:
    """Train the five models, evaluate them and run both tests. A rerun resumes where this one stopped.

    Args:
        data: "esnli", "cose" or "cose-v1.11" for the Hub's copy, or a folder with one of them.
        out: The folder for the models and `results.json`.
        training: Its seed serves every stage.
    """
    if not ((dataset := public_set(data)) and has_split(data, dataset, "test")):
        raise DataError(
            f"Expected esnli, cose, cose-v1.11 or a folder with all splits of one, but got {str(data)[:200]!r}. For "
            "other data, use `rationales train`, `evaluate` and `audit`."
        )
    seed, folder = (training or TrainingOptions()).seed, Path(out).expanduser()
    settings, overwrite = AuditSettings.of(options, seed), options["overwrite"]
    ratios = settings.ratios if options["retrain_ratios"] is None else options["retrain_ratios"]
    taken, models = [name for name in ("results.json", "audit.html") if (folder / name).exists()], folder / "models"
    if taken and not overwrite and not (models / "i-or").is_dir():
        raise KnnPipelineError(
            f"{folder} holds {taken[0]}, but no earlier run to resume. Choose another out= (--out), or set "
            "overwrite=True (--overwrite)."
        )
    base, device = options["model"], options["device"]
    trained = train(data, model=base, out=models, options=training, device=device, overwrite=overwrite)
    shared: dict[str, Any] = {"batch_size": options["batch_size"], "device": device, "cache": folder / "cache"}
    evaluation = evaluate(data, models=models, max_rows=options["max_test_rows"], seed=seed, **shared)
    retrain = bool(ratios) and Retraining(ratios=ratios, base_model=base)
    audited = audit(data, models=models, retrain=retrain, **asdict(settings), **shared)
    result = Reproduction(dataset, trained, evaluation, audited, _compare(dataset, evaluation, audited))
    write_text(folder / "results.json", json.dumps(asdict(result), indent=2, allow_nan=False), "--out")
    return result


def _points(share: Estimate) -> str:
    return f"{100 * share.value:.1f} [{100 * share.low:.1f}, {100 * share.high:.1f}]"


def _compare(dataset: PublicSet, evaluation: Evaluation, audited: RationaleAudit) -> list[ReportedFinding]:
    reported, scores, curve = _REPORTED[dataset], evaluation.rationales, audited.quality_curve
    falls = [index for index, point in enumerate(curve) if point.accuracy.value < HOLDS * curve[0].accuracy.value]
    held = curve[falls[0] - 1 if falls else -1]
    verdicts = [test.verdict.outcome if test.verdict else "" for test in (audited.robustness, audited.importance)]
    return [
        ReportedFinding("Accuracy of I→OR", None, _points(evaluation.accuracy["joint"])),
        ReportedFinding("I→OR minus the pipeline", "above 0", _points(evaluation.joint_advantage["pipeline"])),
        ReportedFinding("I→OR minus I→O", "a little under 0", _points(evaluation.joint_advantage["i-o"])),
        ReportedFinding("R→O on I→OR's rationales", reported.get("joint"), _points(scores["joint"].indicative)),
        ReportedFinding("R→O on I→R's rationales", reported.get("pipeline"), _points(scores["pipeline"].indicative)),
        ReportedFinding("Sufficiency gap", reported.get("gap"), _points(evaluation.sufficiency_gap)),
        ReportedFinding(
            "Accuracy holds up to σ² (the scale is the checkpoint's own)",
            reported.get("holds"),
            f"{held.variance:.3g}{'' if falls else ' or more'} (σ = {held.level:g} × RMS)",
        ),
        ReportedFinding("Robustness equivalence", "associated", verdicts[0]),
        ReportedFinding(f"Feature importance agreement ({audited.importance.method})", "associated", verdicts[1]),
    ]

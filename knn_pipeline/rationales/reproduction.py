"""The whole experiment of Wiegreffe, Marasović and Smith (EMNLP 2021) on one data set."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

from knn_pipeline.analysis.audit.settings import AuditSettings
from knn_pipeline.analysis.audit.verdicts import Estimate
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.files.drafts import write_text
from knn_pipeline.options import Location, RationaleReproduceOptions, TrainingOptions, with_options
from knn_pipeline.rationales.auditing import RationaleAudit, audit
from knn_pipeline.rationales.evaluation import Evaluation, evaluate
from knn_pipeline.rationales.examples import PUBLIC_TASKS, PublicSet, read_examples, whole_public_set
from knn_pipeline.rationales.occlusion import Retraining
from knn_pipeline.rationales.training import TrainedModel, train
from knn_pipeline.tables.reader import Data

# For t5-base, from secondary sources: the paper's own tables were not at hand.
_REPORTED: dict[PublicSet, dict[str, str]] = {
    "esnli": {"gap": "1.1"},
    "cose": {"joint": "62.0", "pipeline": "53.5", "holds": "15"},
    "cose-v1.11": {"gap": "12.2"},
}
HOLDS = 0.9
_FILES = ("training.json", "evaluation.json", "results.json", "audit.html")


@dataclass(frozen=True)
class ReportedFinding:
    """One finding, as reported (None if we know of no figure) and as measured here."""

    measure: str
    reported: str | None
    ours: str


@dataclass(frozen=True, kw_only=True)
class Reproduction:
    dataset: PublicSet
    models: list[TrainedModel]
    evaluation: Evaluation
    audit: RationaleAudit
    comparison: list[ReportedFinding]


@with_options
def reproduce(
    data: Data,
    *,
    out: Location,
    training: TrainingOptions | None = None,
    on_result: Callable[[Reproduction], object] | None = None,
    **options: Unpack[RationaleReproduceOptions],
) -> Reproduction:
    """Train the five models, evaluate them and run both tests. A rerun resumes where this one stopped.

    `out` gets the models, and `training.json`, `evaluation.json` and `results.json` as each stage ends.

    Args:
        data: "esnli", "cose" or "cose-v1.11" for the Hub's copy, or a folder with one of them.
        training: Its seed serves every stage.
        on_result: Called with the results before ROAR, which takes longest, and again after it.
    """
    if (dataset := whole_public_set(data)) is None:
        raise DataError(
            f"Expected esnli, cose, cose-v1.11 or a folder with all splits of one, but got {str(data)[:200]!r}. For "
            "other data, use `rationales train`, `evaluate` and `audit`."
        )
    seed, folder = (training or TrainingOptions()).seed, Path(out)
    settings, overwrite = AuditSettings.of(options, seed), options["overwrite"]
    ratios = settings.ratios if options["retrain_ratios"] is None else options["retrain_ratios"]
    retraining = Retraining(ratios=ratios, base_model=options["model"])
    stages: list[Retraining | bool] = [False, retraining] if ratios else [False]
    taken = [name for name in _FILES if (folder / name).exists()]
    if taken and not overwrite and not (folder / "models" / "i-or").is_dir():
        raise KnnPipelineError(
            f"{folder} holds {taken[0]}, but no earlier run to resume. Choose another out= (--out), or set "
            "overwrite=True (--overwrite)."
        )
    # A missing test split should show before the training, not after it.
    read_examples(data, PUBLIC_TASKS[dataset], split="test", labels=True, rationales=True)

    models, device = folder / "models", options["device"]
    trained = train(data, model=options["model"], out=models, options=training, device=device, overwrite=overwrite)
    _write([asdict(one) for one in trained], folder / "training.json")
    shared: dict[str, Any] = {"batch_size": options["batch_size"], "device": device, "cache": folder / "cache"}
    evaluation = evaluate(data, models=models, max_rows=options["max_test_rows"], seed=seed, **shared)
    _write(asdict(evaluation), folder / "evaluation.json")
    for retrain in stages:  # the second stage finds the work of the first in the cache
        audited = audit(data, models=models, retrain=retrain, **asdict(settings), **shared)
        comparison = _compare(dataset, evaluation, audited)
        result = Reproduction(
            dataset=dataset, models=trained, evaluation=evaluation, audit=audited, comparison=comparison
        )
        _write(asdict(result), folder / "results.json")
        if on_result:
            on_result(result)
    return result


def _write(value: object, path: Path) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False), "--out")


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

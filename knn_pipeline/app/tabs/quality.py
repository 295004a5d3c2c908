"""The Quality tab: whether to trust the reasons, in words, and the figures behind that."""

from dataclasses import dataclass
from typing import Literal

from knn_pipeline.analysis.report.results import LabelCheck, LabelSetCheck
from knn_pipeline.app.replies import fragment
from knn_pipeline.app.visit import Visit
from knn_pipeline.app.work.checks import check_of, open_doubts
from knn_pipeline.scoring.labels import RARE_BELOW
from knn_pipeline.storage.contents import LabelSet
from knn_pipeline.views import charts, quality

Trust = Literal["high", "fair", "low", "none", "unknown"]

# The lower end of the accuracy's interval has to reach these.
_HIGH, _FAIR = 0.8, 0.55
_WEAK_BY = 0.1
_NAMED = 3


@dataclass(frozen=True)
class Verdict:
    """`confused` holds pairs of reasons, and `weak` those that most need more rows."""

    trust: Trust
    confused: list[tuple[str, str]]
    weak: list[LabelCheck]


def draw(visit: Visit) -> str:
    explainer, state = visit.workspace.explainer, visit.workspace.state
    checks = {name: check_of(explainer.store, name) for name in explainer.contents.label_sets}
    doubts = {name: open_doubts(explainer.store, name, state.settled(name)) for name in checks}
    return fragment(
        "quality",
        "tab",
        label_sets=explainer.store.label_sets,
        verdicts={name: verdict(one, checks[name]) for name, one in explainer.contents.label_sets.items()},
        unsettled={name: len(suspects) + len(conflicts) for name, (suspects, conflicts) in doubts.items()},
        merged=[name for name in checks if state.has_merged(name)],
        info=explainer.contents.info,
        can_label=visit.site.allow_label,
        charts=charts,
        words=quality,
    )


def verdict(label_set: LabelSet, check: LabelSetCheck) -> Verdict:
    """Where the reasons do no better than a guess, no reason is worse than another, and so none is named."""
    measured = label_set.quality
    if measured is None or check.accuracy is None or (interval := measured.intervals["accuracy"]) is None:
        return Verdict("unknown", [], [])
    if interval[0] <= measured.baseline.accuracy:
        return Verdict("none", [], [])
    behind = check.accuracy - _WEAK_BY
    weak = [
        one for one in check.labels if one.rows < RARE_BELOW or (one.accuracy is not None and one.accuracy < behind)
    ]
    weak = sorted((one for one in weak if one.label != label_set.null_label), key=lambda one: one.accuracy or 0)[
        :_NAMED
    ]
    confused = [(pair.first, pair.second) for pair in check.confusions[:2]]
    confused = confused or [(one.label, one.taken_for) for one in weak if one.taken_for and one.rows >= RARE_BELOW][:1]
    return Verdict("high" if interval[0] >= _HIGH else "fair" if interval[0] >= _FAIR else "low", confused, weak)

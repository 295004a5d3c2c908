"""How well a method's scores for the reasons match what people's edits did to a sentiment model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import spearmanr

from benchmarks.effects.cebab import reason
from knn_pipeline.analysis.results import Bootstrap


def figure(statistic, groups) -> list[float]:
    """`statistic(rows)` on all rows, and its 95% interval when whole groups are drawn again."""
    rows = np.arange(len(groups))
    value, *drawn = (statistic(rows.repeat(times.astype(int))) for times in Bootstrap(np.asarray(groups)).counts)
    return [round(float(v), 3) for v in (value, *np.nanquantile(drawn, [0.025, 0.975]))]


def mean(values, groups) -> list[float]:
    values = np.asarray(values, float)
    return figure(lambda rows: values[rows].mean(), groups)


@dataclass
class Judge:
    """`texts` have an `id`, an `original_id`, `reasons`, and the model's `logit` of POSITIVE."""

    texts: pd.DataFrame
    edits: pd.DataFrame | None = None

    def __post_init__(self) -> None:
        self.texts = self.texts.set_index("id")
        self.texts["held"] = [set(filter(None, cell.split(";"))) for cell in self.texts.reasons]
        self.texts["polarity"] = np.where(self.texts.logit > 0, "positive", "negative")

    def removals(self) -> pd.DataFrame:
        edits = self.edits[self.edits.counterfactual_value == "unknown"]
        base, edited = self.texts.loc[edits.base_id], self.texts.loc[edits.counterfactual_id]
        moved = np.abs(expit(base.logit.to_numpy()) - expit(edited.logit.to_numpy())) > 0.5
        fits = edits.base_value.str.lower().to_numpy() == base.polarity.to_numpy()
        return edits.assign(
            reason=list(map(reason, edits.aspect, edits.base_value)),
            change=base.logit.to_numpy() - edited.logit.to_numpy(),
            sign=np.sign(base.logit.to_numpy()),
            decisive=moved & fits & (base.held.map(len).to_numpy() >= 2),
        )

    def first_reasons(self, scores: dict[str, dict[str, float]]) -> dict[str, object]:
        """`scores` holds each text's reasons, the first one first."""
        texts = self.texts.loc[list(scores)]
        texts = texts[
            [any(one.endswith(p) for one in held) for held, p in zip(texts.held, texts.polarity, strict=True)]
        ]
        first = [next(iter(scores[name]), "") for name in texts.index]
        rows = list(zip(first, texts.held, texts.polarity, strict=True))
        other = {"positive": "negative", "negative": "positive"}
        return {
            "texts": len(rows),
            "right": mean([one in held and one.endswith(p) for one, held, p in rows], texts.original_id),
            "against": mean([one.endswith(other[p]) for one, _, p in rows], texts.original_id),
        }

    def decisive(self, scores: dict[str, dict[str, float]]) -> dict[str, object]:
        edits = self.removals().query("decisive")
        named = [next(iter(scores[base]), "") == one for base, one in zip(edits.base_id, edits.reason, strict=True)]
        return {"decisive_edits": len(edits), "decisive": mean(named, edits.original_id)}

    def correlation(self, scores: dict[str, dict[str, float]]) -> dict[str, object]:
        """Spearman's ρ with the true change in logit, as a mean over the removed reason's two polarities."""
        edits = self.removals()
        estimates = edits.sign.to_numpy() * [
            scores[b].get(r, 0.0) for b, r in zip(edits.base_id, edits.reason, strict=True)
        ]
        changes, positive = edits.change.to_numpy(), (edits.base_value == "Positive").to_numpy()

        def rho(rows: np.ndarray) -> float:
            return np.mean(
                [spearmanr(estimates[part], changes[part])[0] for part in (rows[positive[rows]], rows[~positive[rows]])]
            )

        return {"removals": len(edits), "rho": figure(rho, edits.original_id)}

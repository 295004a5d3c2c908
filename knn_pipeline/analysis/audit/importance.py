"""Feature importance agreement: do prediction and explanation rest on the same input tokens?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from knn_pipeline.analysis.audit.robustness import Damage
from knn_pipeline.analysis.audit.tokens import RANKINGS, PaddedTokens, Ranking, top_tokens
from knn_pipeline.analysis.audit.verdicts import Bootstrap, Check, Estimate, Samples, Verdict, check, decide, estimate
from knn_pipeline.models.transformer.variants import Vocabulary

MARGIN = 0.02
_RULE = (
    "Each figure is a difference between two shares of the inputs. The first two are averaged over all the amounts of "
    "text that were hidden, and the third uses only the smallest. A check can fail only if hiding an output's most "
    "important tokens was shown to harm that output itself more than hiding random ones."
)

Method = Literal["occlusion at inference", "remove and retrain"]
HEAT_MAPS = 8
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True, kw_only=True)
class Occlusions:
    """Each ranking's token scores, (rows, width), and the damage from hiding its top tokens, (ratios, rows)."""

    scores: Mapping[Ranking, NDArray[np.float32]]
    damage: Mapping[Ranking, Damage]


@dataclass(frozen=True, kw_only=True)
class OcclusionPoint:
    """The damage from hiding `ratio` of the tokens, chosen by `ranking`."""

    ratio: float
    ranking: Ranking
    prediction_damage: Estimate
    explanation_damage: Estimate


@dataclass(frozen=True, kw_only=True)
class Importance:
    """The outcome of the test with hidden tokens.

    Attributes:
        verdict: None where this is itself the control.
        cross_effect: The mean of the two cross-occlusion effects: the damage beyond that of random occlusion.
        prediction_validity: How much more than random tokens the prediction's own top tokens hurt the prediction.
        explanation_validity: Likewise for the explanation.
        rank_correlation: Spearman's ρ of the two attributions, averaged over the rows.
        top_overlap: The share of top tokens that they have in common, averaged over the ratios.
        chance_overlap: That share for a random ranking.
    """

    method: Method
    verdict: Verdict | None
    cross_effect: Estimate
    prediction_validity: Estimate
    explanation_validity: Estimate
    rank_correlation: Estimate
    top_overlap: Estimate
    chance_overlap: Estimate
    curve: tuple[OcclusionPoint, ...]


def _effects(evidence: Occlusions, bootstrap: Bootstrap, ratios: slice = slice(None)) -> Samples:
    """Damage beyond that of random occlusion, averaged over these of the ratios.

    The first axis says whose tokens were hidden, and the second which output was harmed: prediction, then explanation.
    """
    *hidden, chance = (np.array(evidence.damage[ranking]) for ranking in RANKINGS)
    return bootstrap.means((np.array(hidden) - chance)[:, :, ratios].mean(axis=2))


def _cross(effects: Samples) -> Samples:
    """The mean harm to one output from hiding the tokens of the other."""
    return np.asarray((effects[0, 1] + effects[1, 0]) / 2)


def _check(claim: str, effect: Samples, *own_effects: Samples, margin: float = MARGIN) -> Check:
    """A check that can fail only if each ranking was shown to harm its own output."""
    doubt = "the tokens that the gradient ranked highest were not shown to matter more than random ones"
    is_valid = all(estimate(own).low > 0 for own in own_effects)
    return check(claim, estimate(effect), margin=margin, cannot_fail=None if is_valid else doubt)


def _specificity_check(evidence: Occlusions, shuffled: Occlusions | None, bootstrap: Bootstrap) -> Check:
    """Whether the cross effects are more than a shared encoder brings about.

    Such an encoder lends some gradient to every token that either output uses. So even where the two rest on separate
    tokens, each ranking puts the other's evidence next after its own, and a large ratio hides both. Only at the
    smallest ratio do the rankings have to choose.
    """
    effects = _effects(evidence, bootstrap, slice(1))
    own = effects[0, 0], effects[1, 1]
    if shuffled is None:
        claim = "the tokens that matter most to the prediction or the explanation matter over half as much to the other"
        return _check(claim, _cross(effects) - np.mean(own, axis=0) / 2, *own, margin=0.0)
    claim = "prediction and explanation rest on the same few tokens more than they do with shuffled labels"
    return _check(claim, _cross(effects) - _cross(_effects(shuffled, bootstrap, slice(1))), *own)


def measure_importance(
    evidence: Occlusions,
    shuffled: Occlusions | None,
    *,
    tokens: PaddedTokens,
    ratios: Sequence[float],
    bootstrap: Bootstrap,
    method: Method = "occlusion at inference",
) -> Importance:
    """Judge cross-occlusion against random occlusion, and against `shuffled` labels where there are any."""
    scores, content = evidence.scores, tokens.content
    effects = _effects(evidence, bootstrap)
    claim = "hiding the {}'s most important tokens harms the {} more than hiding random tokens".format
    checks = [
        _check(claim("prediction", "explanation"), effects[0, 1], effects[0, 0]),
        _check(claim("explanation", "prediction"), effects[1, 0], effects[1, 1]),
        _specificity_check(evidence, shuffled, bootstrap),
    ]

    def overlap(other: Ranking) -> Estimate:
        shares = [top_overlap(scores["prediction"], scores[other], content, ratio) for ratio in ratios]
        return bootstrap.mean(np.mean(shares, axis=0))

    return Importance(
        method=method,
        verdict=decide(checks, units=bootstrap.units, rule=_RULE),
        cross_effect=estimate(_cross(effects)),
        prediction_validity=estimate(effects[0, 0]),
        explanation_validity=estimate(effects[1, 1]),
        rank_correlation=bootstrap.mean(rank_correlation(scores["prediction"], scores["explanation"], content)),
        top_overlap=overlap("explanation"),
        chance_overlap=overlap("random"),
        curve=tuple(
            OcclusionPoint(
                ratio=ratio,
                ranking=ranking,
                prediction_damage=bootstrap.mean(damage.prediction[index]),
                explanation_damage=bootstrap.mean(damage.explanation[index]),
            )
            for ranking, damage in evidence.damage.items()
            for index, ratio in enumerate(ratios)
        ),
    )


def rank_correlation(
    first: NDArray[np.floating], second: NDArray[np.floating], content: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Spearman's ρ over each row's content tokens, (rows, width) to (rows,); 0 where either ranking is flat."""
    middle = (content.sum(axis=1, keepdims=True) + 1) / 2
    a, b = ((rankdata(np.where(content, scores, np.inf), axis=1) - middle) * content for scores in (first, second))
    scale = np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1))
    correlation: NDArray[np.float64] = (a * b).sum(axis=1) / np.where(scale > 0, scale, 1)
    return correlation


def top_overlap(
    first: NDArray[np.floating], second: NDArray[np.floating], content: NDArray[np.bool_], ratio: float
) -> NDArray[np.float64]:
    """The share of each row's top tokens that the two rankings have in common."""
    a, b = top_tokens(first, content, ratio), top_tokens(second, content, ratio)
    overlap: NDArray[np.float64] = (a & b).sum(axis=1) / np.maximum(1, a.sum(axis=1))
    return overlap


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    """One input's content tokens with both attributions, each scaled so that its largest is 1.

    Tokens that share the bytes of one character are joined, and get the largest of their scores.
    """

    prediction: str
    explanation: str
    tokens: tuple[str, ...]
    prediction_scores: tuple[float, ...]
    explanation_scores: tuple[float, ...]


def heat_maps(
    scores: Mapping[Ranking, NDArray[np.float32]],
    tokens: PaddedTokens,
    vocabulary: Vocabulary,
    outputs: Sequence[tuple[str, str]],
) -> tuple[HeatMap, ...]:
    """Evenly spaced rows, so that none is picked for its looks. `outputs` holds each row's two answers."""

    def heat_map(row: int) -> HeatMap:
        content = tokens.content[row]
        pieces = _whole_characters(tokens.columns["input_ids"][row].numpy()[content].tolist(), vocabulary)

        def scaled(ranking: Ranking) -> tuple[float, ...]:
            values = np.array([scores[ranking][row, content][where].max() for _, where in pieces])
            return tuple(round(float(value), 3) for value in values / (values.max(initial=0) or 1))

        return HeatMap(
            prediction=outputs[row][0],
            explanation=outputs[row][1],
            tokens=tuple(text for text, _ in pieces),
            prediction_scores=scaled("prediction"),
            explanation_scores=scaled("explanation"),
        )

    return tuple(map(heat_map, np.unique(np.linspace(0, len(tokens) - 1, HEAT_MAPS).astype(int)).tolist()))


def _whole_characters(ids: list[int], vocabulary: Vocabulary) -> list[tuple[str, slice]]:
    """The shortest runs of tokens that end on a whole character. What truncation left of a last one is dropped."""
    pieces, start = [], 0
    for end in range(1, len(ids) + 1):
        text = vocabulary.decode(ids[start:end])
        if not text.endswith(_INCOMPLETE) or (end == len(ids) and (text := text.rstrip(_INCOMPLETE))):
            pieces.append((text.strip(), slice(start, end)))
            start = end
    return pieces

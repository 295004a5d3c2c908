"""The two tests of whether a prediction and its explanation move together.

Robustness equivalence asks whether they hold and fail on the same rows under growing noise. Feature importance
agreement asks whether they rest on the same tokens. Both read arrays of damage, in which 0 is no change and 1 a total
loss. The last two axes of such an array are the outputs, prediction first and explanation second, and the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from knn_pipeline.analysis.audit.perturbing import RANKINGS, PaddedTokens, Ranking, Scores
from knn_pipeline.analysis.audit.verdicts import Check, Verdict, check, decide, too_few_changed
from knn_pipeline.analysis.rates import Bootstrap, Samples, estimate
from knn_pipeline.analysis.results import Estimate
from knn_pipeline.models.transformer.variants import Vocabulary
from knn_pipeline.scoring.vote import Floats

ROBUSTNESS_MARGIN, IMPORTANCE_MARGIN = 0.1, 0.02
HEAT_MAPS = 8
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class NoisePoint:
    """The shares that changed at one level of noise, which is σ as a multiple of the embeddings' root mean square."""

    level: float
    prediction_changed: Estimate
    explanation_changed: Estimate


@dataclass(frozen=True)
class Robustness:
    """The outcome of the test with noise.

    Attributes:
        verdict: None for the control with shuffled labels, against which the others are judged.
        correlation: Of "the prediction changed" with "the explanation changed", within noise levels.
    """

    verdict: Verdict | None
    correlation: Estimate
    curve: tuple[NoisePoint, ...]


def measure_robustness(
    damage: Floats, shuffled: Floats | None, levels: Sequence[float], bootstrap: Bootstrap
) -> Robustness:
    """Judge (levels, 2 draws, 2 outputs, rows) damage, and compare it with that under shuffled labels if there are any.

    Some rows are fragile under any noise, which makes even unrelated outputs correlate. So the correlation under one
    draw of noise is set against that of the prediction under one draw with the explanation under the other.
    """

    def correlations(damage: Floats) -> list[Samples]:
        return [_correlation(damage[:, :, 0], other, bootstrap) for other in (damage[:, :, 1], damage[:, ::-1, 1])]

    together, apart = correlations(damage)
    effects = {
        "noise changes the prediction and the explanation on the same inputs": together,
        "prediction and explanation change together more under shared noise than when each gets its own noise": (
            together - apart
        ),
    }
    if shuffled is not None:
        claim = "shared noise ties prediction and explanation more closely than it does with shuffled labels"
        effects[claim] = together - apart - np.subtract(*correlations(shuffled))
    checks = [check(claim, effect, ROBUSTNESS_MARGIN) for claim, effect in effects.items()]
    verdict = decide(checks, bootstrap, too_few_changed(damage[:, :, 0].any(axis=(0, 1)).sum(), "The noise"))
    changed = zip(levels, bootstrap.means(damage.mean(axis=1)), strict=True)
    curve = tuple(NoisePoint(level, *map(estimate, both)) for level, both in changed)
    return Robustness(verdict, estimate(together), curve)


def _correlation(a: Floats, b: Floats, bootstrap: Bootstrap) -> Samples:
    """The correlation of two (levels, draws, rows) arrays within levels, from -1 to 1; 0 if either never varies.

    Across levels any two things that noise breaks would correlate. Within a level they do so only if they break on
    the same rows. Variances are pooled over the levels, so breaking at different levels lowers the figure too.
    """
    mean_a, mean_b, mean_ab, mean_aa, mean_bb = bootstrap.means(np.mean([a, b, a * b, a * a, b * b], axis=2))
    covariance = (mean_ab - mean_a * mean_b).sum(axis=0)
    variances = np.array([(mean_aa - mean_a**2).sum(axis=0), (mean_bb - mean_b**2).sum(axis=0)])
    varies = (variances > 1e-6).all(axis=0)  # The means are summed in float32, so a constant has a tiny variance.
    return np.where(varies, covariance / np.sqrt(np.where(varies, variances.prod(axis=0), 1)), 0.0).clip(-1, 1)


@dataclass(frozen=True)
class OcclusionPoint:
    """The damage from hiding `ratio` of the tokens, chosen by `ranking`."""

    ratio: float
    ranking: Ranking
    prediction_damage: Estimate
    explanation_damage: Estimate


@dataclass(frozen=True, kw_only=True)
class Importance:
    """The outcome of the test with hidden tokens. Each figure is damage beyond that from hiding random tokens.

    Attributes:
        verdict: None for the control with shuffled labels, against which the others are judged.
        cross_effect: The mean damage to either output from hiding the other's most important tokens.
        prediction_validity: The damage to the prediction from hiding its own.
        explanation_validity: Likewise for the explanation.
    """

    method: Literal["occlusion at inference", "remove and retrain"] = "occlusion at inference"
    verdict: Verdict | None
    cross_effect: Estimate
    prediction_validity: Estimate
    explanation_validity: Estimate
    curve: tuple[OcclusionPoint, ...]


def measure_importance(
    damage: Floats, shuffled: Floats | None, ratios: Sequence[float], bootstrap: Bootstrap
) -> Importance:
    """Judge (`RANKINGS`, ratios, 2 outputs, rows) damage, and compare it with that under shuffled labels, if any.

    The third check uses only the smallest ratio. A shared encoder lends some gradient to every token that either output
    uses, so each ranking puts the other's tokens right after its own, and a large ratio hides both.
    """

    def beyond_random(damage: Floats) -> Samples:
        """`[a, b]` is the damage to output b from hiding the tokens of output a, averaged over the ratios."""
        return bootstrap.means((damage[:2] - damage[2]).mean(axis=1))

    def crossed(effects: Samples) -> Samples:
        return np.asarray((effects[0, 1] + effects[1, 0]) / 2)

    every, fewest = beyond_random(damage), beyond_random(damage[:, :1])
    own = fewest[0, 0], fewest[1, 1]
    if shuffled is None:
        claim = "the tokens that matter most to the prediction or the explanation matter over half as much to the other"
        third = _check(claim, crossed(fewest) - np.mean(own, axis=0) / 2, *own, margin=0.0)
    else:
        claim = "prediction and explanation rest on the same few tokens more than they do with shuffled labels"
        third = _check(claim, crossed(fewest) - crossed(beyond_random(shuffled[:, :1])), *own)
    hiding = "hiding the {}'s most important tokens harms the {} more than hiding random tokens".format
    first = _check(hiding("prediction", "explanation"), every[0, 1], every[0, 0])
    second = _check(hiding("explanation", "prediction"), every[1, 0], every[1, 1])
    return Importance(
        verdict=decide([first, second, third], bootstrap),
        cross_effect=estimate(crossed(every)),
        prediction_validity=estimate(every[0, 0]),
        explanation_validity=estimate(every[1, 1]),
        curve=tuple(
            OcclusionPoint(ratio, ranking, *map(estimate, both))
            for ranking, by_ratio in zip(RANKINGS, bootstrap.means(damage), strict=True)
            for ratio, both in zip(ratios, by_ratio, strict=True)
        ),
    )


def _check(claim: str, effect: Samples, *own_effects: Samples, margin: float = IMPORTANCE_MARGIN) -> Check:
    """A check that can fail only if each ranking was shown to harm its own output."""
    doubt = "The tokens that the gradient ranked highest were not shown to matter more than random ones."
    return check(claim, effect, margin, "" if all(estimate(own).low > 0 for own in own_effects) else doubt)


@dataclass(frozen=True)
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
    scores: Sequence[Scores], tokens: PaddedTokens, vocabulary: Vocabulary, outputs: Sequence[tuple[str, str]]
) -> tuple[HeatMap, ...]:
    """Evenly spaced rows, so that none is picked for its looks. The prediction comes first in each pair."""
    maps = []
    for row in np.unique(np.linspace(0, len(tokens) - 1, HEAT_MAPS).astype(int)).tolist():
        content, scaled = tokens.content[row], []
        pieces = _whole_characters(tokens.columns["input_ids"][row].numpy()[content].tolist(), vocabulary)
        for ranking in scores:
            values = np.array([ranking[row, content][where].max() for _, where in pieces], np.float64)
            scaled.append(tuple((values / (values.max(initial=0) or 1)).round(3).tolist()))
        prediction, explanation = outputs[row]
        maps.append(HeatMap(prediction, explanation, tuple(text for text, _ in pieces), *scaled))
    return tuple(maps)


def _whole_characters(ids: list[int], vocabulary: Vocabulary) -> list[tuple[str, slice]]:
    """The shortest runs of tokens that end on a whole character. What truncation left of a last one is dropped."""
    pieces, start = [], 0
    for end in range(1, len(ids) + 1):
        text = vocabulary.decode(ids[start:end])
        if not text.endswith(_INCOMPLETE) or (end == len(ids) and (text := text.rstrip(_INCOMPLETE))):
            pieces.append((text.strip(), slice(start, end)))
            start = end
    return pieces

"""Whether a prediction and its explanation move together: how figures become a verdict, and the two tests.

Robustness equivalence asks whether they hold and fail on the same rows under growing noise. Feature importance
agreement asks whether they rest on the same tokens. Both read arrays of damage, in which 0 is no change and 1 a total
loss. The last two axes of such an array are the outputs, prediction first and explanation second, and the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from transformers import PreTrainedTokenizerBase

from knn_pipeline.analysis.audit.perturbing import RANKINGS, PaddedTokens, Ranking, Scores
from knn_pipeline.analysis.results import Bootstrap, Estimate, Samples, estimate
from knn_pipeline.scoring.vote import Floats

# Percentile intervals from fewer independent inputs than this are too narrow to trust.
MIN_INDEPENDENT = 30
MIN_CHANGED = 10
ROBUSTNESS_MARGIN, IMPORTANCE_MARGIN = 0.1, 0.02
HEAT_MAPS = 8
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Check:
    """One claim that association needs. `margin` is the smallest effect that counts, and `reason` words the result."""

    claim: str
    effect: Estimate
    margin: float
    result: Literal["passed", "failed", "undecided"]
    reason: str


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["associated", "not associated", "inconclusive"]
    reason: str
    checks: tuple[Check, ...]


def check(claim: str, samples: Samples, margin: float, cannot_fail: str = "") -> Check:
    """It passes if the interval is above zero and the figure reaches the margin, and fails if the interval is under it.

    Args:
        cannot_fail: A sentence that says why finding nothing would mean nothing.
    """
    effect = estimate(samples)
    figure = f"the figure is {effect.value:.3f}, with an interval from {effect.low:.3f} to {effect.high:.3f}"
    if effect.low > 0 and effect.value >= margin:
        return Check(claim, effect, margin, "passed", f"The data show that {claim}.")
    if effect.high < margin and not cannot_fail:
        reason = f"If {claim} at all, then by less than the margin of {margin:g}: {figure}."
        return Check(claim, effect, margin, "failed", reason)
    reason = f"It remains open whether {claim}, by the margin of {margin:g}: {figure}. {cannot_fail}"
    return Check(claim, effect, margin, "undecided", reason.strip())


def decide(checks: Sequence[Check], bootstrap: Bootstrap, obstacle: str | None = None) -> Verdict:
    """Combine checks. `obstacle` is a reason why the data cannot answer the question at all."""
    if (inputs := bootstrap.independent()) < MIN_INDEPENDENT:
        obstacle = f"A verdict needs {MIN_INDEPENDENT} independent inputs or more, and there are {inputs}."
    if obstacle:
        checks = [replace(one, result="undecided", reason=obstacle) for one in checks]
    if failed := [one for one in checks if one.result == "failed"]:
        return Verdict("not associated", failed[0].reason, tuple(checks))
    if undecided := [one for one in checks if one.result == "undecided"]:
        return Verdict("inconclusive", undecided[0].reason, tuple(checks))
    return Verdict("associated", " ".join(one.reason for one in checks), tuple(checks))


def too_few_changed(count: int, by_what: str) -> str | None:
    """The obstacle to a verdict where a perturbation hardly moved the model."""
    obstacle = f"{by_what} changed only {count} predictions, and a verdict needs {MIN_CHANGED}. Use more inputs."
    return obstacle if count < MIN_CHANGED else None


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
    scores: Sequence[Scores],
    tokens: PaddedTokens,
    tokenizer: PreTrainedTokenizerBase,
    outputs: Sequence[tuple[str, str]],
) -> tuple[HeatMap, ...]:
    """Evenly spaced rows, so that none is picked for its looks. The prediction comes first in each pair."""
    maps = []
    for row in np.unique(np.linspace(0, len(tokens) - 1, HEAT_MAPS).astype(int)).tolist():
        content, scaled = tokens.content[row], []
        pieces = _whole_characters(tokens.columns["input_ids"][row].numpy()[content].tolist(), tokenizer)
        for ranking in scores:
            values = np.array([ranking[row, content][where].max() for _, where in pieces], np.float64)
            scaled.append(tuple((values / (values.max(initial=0) or 1)).round(3).tolist()))
        prediction, explanation = outputs[row]
        maps.append(HeatMap(prediction, explanation, tuple(text for text, _ in pieces), *scaled))
    return tuple(maps)


def _whole_characters(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, slice]]:
    """The shortest runs of tokens that end on a whole character. What truncation left of a last one is dropped."""
    pieces, start = [], 0
    for end in range(1, len(ids) + 1):
        text = str(tokenizer.decode(ids[start:end]))
        if not text.endswith(_INCOMPLETE) or (end == len(ids) and (text := text.rstrip(_INCOMPLETE))):
            pieces.append((text.strip(), slice(start, end)))
            start = end
    return pieces

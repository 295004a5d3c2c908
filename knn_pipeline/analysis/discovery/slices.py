"""Groups that a plain rule picks out: a property of the text, a prediction, a column's value or a reason.

The rules are drawn up without a look at the errors, so every row can test them. The test is Fisher's, with Bonferroni's
correction.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.stats import hypergeom

from knn_pipeline.analysis.discovery.regions import (
    FALSE_ALARMS,
    SLICES_SHARE,
    Found,
    Mask,
    likelihood_ratio,
    notable_rate,
)
from knn_pipeline.analysis.discovery.results import GroupKind, Rule
from knn_pipeline.analysis.discovery.space import EmbeddedTable
from knn_pipeline.scoring.vote import Floats, Ids

_FEWEST_ROWS, _LARGEST_SHARE = 5, 0.7
# In log-likelihood: what a slice pays for naming a prediction too, and what a region must add to a better slice.
_COMPOUND, _ADDED = 3.0, 10.0
_SMALLEST_P = 1e-12  # below this, rounding decides
_TAILS = np.array([0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5])
_PREDICTIONS_WITH_RULES = 3
_SCRIPTS = ("Latin", "Cyrillic", "Greek", "Arabic", "Hebrew", "Devanagari", "Thai", "Hangul", "Han")
_PATTERNS = {
    "a word in capitals": r"\p{Lu}{3}",
    "digits": r"\p{Nd}",
    "a negation": r"(?i)\b(not|no|never|none|nothing|nobody|nowhere|neither|nor|cannot)\b|n['’]t\b",
    "a question mark": r"[?？؟]",
    "an exclamation mark": r"[!！]",
    "a link": r"https?://|www\.",
    "an emoji": r"[\x{1F300}-\x{1FAFF}\x{2600}-\x{27BF}]",
    "kana": r"[\p{Hiragana}\p{Katakana}]",
    **{f"{script} script": rf"\p{{{script}}}" for script in _SCRIPTS},
}


def measures_of(table: EmbeddedTable) -> dict[str, Floats]:
    """Each row's length, and 1 or 0 for each property that a `Rule` can name."""
    texts = pa.array([" ".join(filter(None, one)) for one in table.inputs], pa.large_string())

    def count(pattern: str) -> Floats:
        return np.asarray(pc.count_substring_regex(texts, pattern), np.float64)

    found = {f"with {name}": pc.match_substring_regex(texts, pattern) for name, pattern in _PATTERNS.items()}
    upper, lower = count(r"\p{Lu}"), count(r"\p{Ll}")
    found |= {"in capitals": upper > lower, "in lower case": (upper == 0) & (lower > 0), "truncated": table.truncated}
    found |= {"words": count(r"\S+"), "characters": pc.utf8_length(texts)}
    return {name: np.asarray(values, np.float64) for name, values in found.items()}


def follows(rule: Rule, measures: Mapping[str, Floats], predictions: Sequence[str]) -> Mask:
    inside = np.ones(len(predictions), bool)
    if rule.measure is not None:
        inside = measures[rule.measure] > rule.limit if rule.above else measures[rule.measure] <= rule.limit
    return inside if rule.prediction is None else inside & (np.array(predictions, object) == rule.prediction)


def slices_of(table: EmbeddedTable, columns: Sequence[Sequence[str]], flagged: Mask, independent: Ids) -> list[Found]:
    """All that are worth a test, the simplest first. `columns` has each row's values, such as "shop = B"."""
    measures, predictions, slices = measures_of(table), np.array(table.predictions, object), dict[bytes, Found]()

    def add(name: str, kind: GroupKind, inside: Mask, rule: Rule | None = None, is_compound: bool = False) -> None:
        if _FEWEST_ROWS <= inside.sum() <= _LARGEST_SHARE * len(table):
            one = Found(kind, inside, independent[inside[independent]], 1, name, rule, is_compound)
            slices.setdefault(np.packbits(inside).tobytes(), one)

    for name, rule in _rules(measures):
        add(name, "property", follows(rule, measures, table.predictions), rule)
    tagged: dict[GroupKind, Sequence[Sequence[str]]] = {"column": columns, "reason": table.reasons}
    for kind, cells in tagged.items():
        for value, rows in Counter(value for cell in cells for value in cell).items():
            if rows >= _FEWEST_ROWS:
                add(value, kind, np.array([value in cell for cell in cells]))
    # The direction of an error is told by the prediction. The gold label would make a group of label noise alone.
    plain = list(slices.values())
    for rank, (name, rows) in enumerate(Counter(table.predictions).most_common()):
        if rows >= _FEWEST_ROWS:
            add(f"predicted {name}", "prediction", inside := predictions == name, Rule(prediction=name))
            for one in plain if rank < _PREDICTIONS_WITH_RULES else ():
                both = one.rule and one.rule.model_copy(update={"prediction": name})
                add(f"{one.name}, predicted {name}", one.kind, one.inside & inside, both, True)
    return [replace(one, p_value=_p_value(one, flagged, independent, len(slices))) for one in slices.values()]


def with_slices(
    regions: list[Found], slices: Sequence[Found], predictions: Sequence[str], flagged: Mask, independent: Ids
) -> list[Found]:
    """The slices that pass, and the regions that are more than a blurred copy of one. They share no rows."""
    free, kept = np.ones(len(flagged), bool), []
    for region in regions:
        alone, left = _passing(slices, flagged, independent, free), independent[free[independent]]
        expected = np.full(len(flagged), flagged[left].mean())
        for one in alone:
            expected[one.inside] = flagged[one.counted].mean()
        hits = (rows := region.counted)[flagged[region.counted]]
        rivals = [_worth(one, flagged, left) for one in alone if one.inside[hits].mean() >= 1 / 3]
        added = likelihood_ratio(len(hits), len(rows), min(expected[rows].mean(), 0.999))
        # A slice may keep to one prediction, so the region competes in that form too. A rule wins a close contest.
        usual = mode(predictions[row] for row in hits)
        one_way = replace(region, counted=rows[[predictions[row] == usual for row in rows]], is_compound=True)
        worth = max(_worth(one, flagged, left) for one in (region, one_way))
        if added >= _ADDED or worth > max(rivals, default=-np.inf) + _COMPOUND:
            kept.append(region)
            free &= ~region.inside
    return kept + _passing(slices, flagged, independent, free)


def _passing(slices: Sequence[Found], flagged: Mask, independent: Ids, free: Mask) -> list[Found]:
    """The best slice first. Each must pass on all rows, and again on the `free` rows that better ones leave."""
    found, left = list[Found](), [one for one in slices if one.p_value <= FALSE_ALARMS]
    while True:
        rows = independent[free[independent]]
        left = [one for one in left if _p_value(one, flagged, rows, len(slices)) <= FALSE_ALARMS]
        worth = {one: _worth(one, flagged, rows) for one in left}
        if not left or worth[best := max(left, key=worth.__getitem__)] <= 0:
            return found
        found.append(replace(best, inside=best.inside & free, counted=rows[best.inside[rows]]))
        free = free & ~best.inside


def _p_value(one: Found, flagged: Mask, rows: Ids, tests: int) -> float:
    return min(max(fisher(one.inside[rows], flagged[rows]), _SMALLEST_P) * tests / SLICES_SHARE, 1)


def _worth(one: Found, flagged: Mask, rows: Ids) -> float:
    """The evidence that its rows among these are flagged notably more often than the others, less its cost."""
    own = flagged[np.intersect1d(one.counted, rows)]
    evidence = likelihood_ratio(int(own.sum()), len(own), notable_rate(flagged[rows], len(own)))
    return float(evidence) - _COMPOUND * one.is_compound


def fisher(inside: Mask, flagged: Mask) -> float:
    """Fisher's exact test, one-sided: the chance of so many flagged rows inside, were they spread at random."""
    return float(hypergeom.sf((inside & flagged).sum() - 1, len(flagged), flagged.sum(), inside.sum()))


def _rules(measures: Mapping[str, Floats]) -> Iterator[tuple[str, Rule]]:
    for name in ("truncated", "in capitals", "in lower case"):
        yield name, Rule(measure=name)
    for name in _PATTERNS:
        yield f"with {name}", Rule(measure=f"with {name}")
        yield f"without {name}", Rule(measure=f"with {name}", above=False)
    # Text without spaces has few, long runs, so there the characters are counted.
    unit = "characters" if np.median(measures["characters"] / measures["words"].clip(1)) > 12 else "words"
    for limit in np.quantile(measures[unit], 1 - _TAILS, method="lower"):
        yield f"over {limit:,.0f} {unit}", Rule(measure=unit, limit=limit)
    for limit in np.quantile(measures[unit], _TAILS, method="lower"):
        yield f"under {limit + 1:,.0f} {unit}", Rule(measure=unit, limit=limit, above=False)

"""Groups that a plain rule picks out: a property of the text, a prediction or a column's value.

The rules are drawn up without a look at the errors, so every row can test them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_pipeline.analysis.discovery.regions import Mask
from knn_pipeline.analysis.discovery.results import GroupKind, Rule
from knn_pipeline.analysis.discovery.space import EmbeddedTable
from knn_pipeline.scoring.vote import Floats

_FEWEST_ROWS, _LARGEST_SHARE = 5, 0.7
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


@dataclass(frozen=True, eq=False)
class Slice:
    """`rule` is None where other texts cannot be held to it, as with a column's value."""

    name: str
    kind: GroupKind
    inside: Mask
    rule: Rule | None = None
    is_compound: bool = False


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


def slices_of(table: EmbeddedTable, columns: Mapping[str, Sequence[Sequence[str]]]) -> list[Slice]:
    """All that are worth a test, the simplest first. `columns` has each row's values in each column."""
    measures, said = measures_of(table), Counter(table.predictions)
    rules = dict(_rules(measures))
    slices = [Slice(name, "property", follows(rule, measures, table.predictions), rule) for name, rule in rules.items()]
    for column, cells in columns.items():
        for value, rows in Counter(value for cell in cells for value in cell).items():
            if rows >= _FEWEST_ROWS:
                slices.append(Slice(f"{column} = {value}", "column", np.array([value in cell for cell in cells])))
    # The direction of an error is told by the prediction. The gold label would make a group of label noise alone.
    plain, predictions = slices.copy(), np.array(table.predictions, object)
    for rank, (name, rows) in enumerate(said.most_common()):
        if rows >= _FEWEST_ROWS:
            slices.append(
                Slice(f"predicted {name}", "prediction", inside := predictions == name, Rule(prediction=name))
            )
            for one in plain if rank < _PREDICTIONS_WITH_RULES else ():
                rule = one.rule and one.rule.model_copy(update={"prediction": name})
                slices.append(Slice(f"{one.name}, predicted {name}", one.kind, one.inside & inside, rule, True))
    distinct: dict[bytes, Slice] = {}
    for one in slices:
        if _FEWEST_ROWS <= one.inside.sum() <= _LARGEST_SHARE * len(table):
            distinct.setdefault(np.packbits(one.inside).tobytes(), one)
    return list(distinct.values())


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

"""What a model's outputs mean, for each kind of head: its answers, their uncertainty, and when they are wrong.

| Head | Its answer | Wrong when | Uncertainty |
|---|---|---|---|
| softmax | the likeliest class | that is none of the gold classes | 1 less its probability |
| sigmoid | every output above 0.5 | a label is false or missed | the chance that any of its decisions is wrong |
| regression | the values | one is further from gold than a tolerance | none |
| generation | the text | that is none of the gold texts, in any case | 1 less its probability |
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.text import KnownLabels

HeadKind = Literal["softmax", "sigmoid", "regression", "generation"]
# The classes that hold, the accepted texts, or a regression's values. An empty one is a row with no class.
Answer = tuple[str, ...] | tuple[float, ...]
NO_LABEL = "(no label)"


@dataclass(frozen=True)
class Head:
    """`names` are the outputs, in the order of the logits. A model that generates freely has none.

    A softmax chooses one of its outputs. A sigmoid head, which is multi-label or has a single output, decides each
    on its own.
    """

    kind: HeadKind
    names: tuple[str, ...]

    def scores(self, logits: NDArray[Any]) -> Floats:
        """The (n, outputs) probabilities, or the values of a regression."""
        wide = logits.astype(np.float64)
        if self.kind == "regression":
            return wide
        rivals = np.logaddexp(0, wide) if self.kind == "sigmoid" else np.logaddexp.reduce(wide, axis=1, keepdims=True)
        return np.asarray(np.exp(wide - rivals))

    def log_odds(self, logits: NDArray[Any], outputs: Ids) -> Floats:
        """For each row of logits, the log-odds of one of its outputs. For a regression, that output's value."""
        wide, rows = logits.astype(np.float64), np.arange(len(logits))
        own = wide[rows, outputs]
        if self.kind != "softmax" or wide.shape[1] == 1:
            return np.asarray(own)
        wide[rows, outputs] = -np.inf
        return np.asarray(own - np.logaddexp.reduce(wide, axis=1))

    def all_log_odds(self, logits: NDArray[Any]) -> Floats:
        """(n, outputs): `log_odds` of every output."""
        if self.kind != "softmax":
            return logits.astype(np.float64)
        scores = self.scores(logits).clip(1e-12, 1 - 1e-12)
        return np.asarray(np.log(scores) - np.log1p(-scores))

    def from_logits(self, logits: NDArray[Any]) -> "Predictions":
        """Read (n, outputs) logits."""
        wide = logits.astype(np.float64)
        if self.kind == "regression":
            return Predictions(self, [tuple(row) for row in wide.tolist()], np.full(len(wide), np.nan))
        if self.kind == "softmax":
            best = wide.argmax(axis=1)
            margins, held = self.log_odds(wide, best)[:, None], best[:, None].tolist()
        else:
            margins, held = np.abs(wide), [np.flatnonzero(row > 0).tolist() for row in wide]
        # 1 less a probability would round to 0 for every sure row. Logarithms keep those rows apart.
        uncertainty = -np.expm1(-np.logaddexp(0, -margins).sum(axis=1))
        return Predictions(self, [tuple(self.names[output] for output in row) for row in held], uncertainty)

    def name(self, answer: Answer) -> str:
        """An answer or a gold label, for people to read."""
        if self.kind == "regression":
            return ", ".join(f"{value:.4g}" for value in answer)
        if answer:
            return (" + " if self.kind == "sigmoid" else " or ").join(map(str, answer))
        return f"not {self.names[0]}" if len(self.names) == 1 else NO_LABEL

    def is_right(self, answer: Answer, gold: Answer, tolerance: float | None = None) -> bool:
        """A regression needs the `tolerance`. A head that gives one answer may give any of several gold ones."""
        if self.kind == "regression":
            assert tolerance is not None
            # Logits are float32, so a distance that equals the tolerance may come out a hair above it.
            return bool((abs(np.array(answer, float) - np.array(gold, float)) <= tolerance * (1 + 1e-6)).all())
        if self.kind == "generation":
            return KnownLabels(list(map(str, gold))).find(str(answer[0])) is not None
        return set(answer) == set(gold) if self.kind == "sigmoid" else answer[0] in gold


@dataclass(frozen=True, eq=False)
class Predictions:
    """A model's answers to n inputs. `uncertainty` is the chance, by its own scores, that one is wrong, or NaN."""

    head: Head
    answers: Sequence[Answer]
    uncertainty: Floats

    @cached_property
    def names(self) -> list[str]:
        """For people to read. Outside a regression, two answers are the same exactly when their names are."""
        return [self.head.name(answer) for answer in self.answers]

    def errors(self, gold: Sequence[Answer | None], tolerance: float | None = None) -> Floats:
        """(n,): 1 where the answer is wrong, 0 where it is right, and NaN where there is no gold."""
        pairs = zip(self.answers, gold, strict=True)
        return np.array([np.nan if g is None else not self.head.is_right(a, g, tolerance) for a, g in pairs], float)

    def agrees(self, other: "Predictions") -> NDArray[np.bool_]:
        """(n,): whether `other` gives the same answers. A regression has the default tolerance of these values."""
        tolerance = default_tolerance(self.answers) if self.head.kind == "regression" else None
        return np.asarray(other.errors(self.answers, tolerance) == 0)


def default_tolerance(values: Sequence[Answer]) -> float:
    """Half the standard deviation of a regression's values, to two digits."""
    return float(f"{np.array(values, np.float64).std(axis=0).mean() / 2:.2g}") if len(values) else 0.0

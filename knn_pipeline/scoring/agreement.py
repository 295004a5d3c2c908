"""Simulatability: can the model's answer be told from the explanation alone?"""

from dataclasses import dataclass

import numpy as np

from knn_pipeline.scoring.vote import Floats, Ids, label_shares, normalised


@dataclass(frozen=True, eq=False)
class Simulator:
    """`table[c, y]` is P(model says y | label c). `commonest` is the answer to give without an explanation."""

    table: Floats
    commonest: int

    @classmethod
    def fit(cls, labels: Ids, answers: Ids, n_labels: int) -> "Simulator":
        """Estimate from rows' (n, m) padded label ids and the ids of the model's (n,) answers to them."""
        rows, slots = np.nonzero(labels >= 0)
        counts = np.zeros((n_labels, int(answers.max()) + 1))
        np.add.at(counts, (labels[rows, slots], answers[rows]), label_shares(labels)[rows, slots])
        overall = normalised(counts.sum(axis=0))
        # One imagined row per label gives labels outside the sample the overall shares.
        return cls(normalised(counts + overall), int(overall.argmax()))

    def guess(self, probabilities: Floats) -> Ids:
        """argmax over y of Σ_c p(c | x) · P(model says y | c)."""
        return np.asarray((probabilities @ self.table).argmax(axis=1))

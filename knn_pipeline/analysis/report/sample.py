"""A few numbers for each row, for what running sums cannot give: tests, honest intervals and paired comparisons."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from knn_pipeline.analysis.report.results import Mistake, Outcomes
from knn_pipeline.analysis.results import design_effect
from knn_pipeline.analysis.stream import Batch, Reasons
from knn_pipeline.datastore.search.identity import RowIdentity, scrambled
from knn_pipeline.scoring.vote import Floats, Ids

SAMPLE_ROWS = 50_000
_FEWEST_UNITS = 10


@dataclass(frozen=True, eq=False)
class Sample:
    """Up to `SAMPLE_ROWS` rows, as one label set explains them.

    Those with a gold label are kept first, and the rest is up to the texts' hashes. So two reports on one table keep
    the same rows, in whatever order they come.
    """

    identity: RowIdentity
    rows: Ids
    errors: Floats
    presence: sparse.csr_array
    decided_by: Ids

    @classmethod
    def extended(cls, earlier: "Sample | None", batch: Batch, reasons: Reasons | None = None) -> "Sample":
        """The `earlier` sample with the rows of one more batch."""
        presence = sparse.csr_array((len(batch.rows), 1) if reasons is None else reasons.presence)
        decided_by = np.full(len(batch.rows), -1) if reasons is None else reasons.decided_by
        new = cls(batch.identity, np.array(batch.rows), batch.errors, presence, decided_by)
        parts = [new] if earlier is None else [earlier, new]
        whole = cls(
            RowIdentity.joined([part.identity for part in parts]),
            np.concatenate([part.rows for part in parts]),
            np.concatenate([part.errors for part in parts]),
            sparse.vstack([part.presence for part in parts], format="csr"),
            np.concatenate([part.decided_by for part in parts]),
        )
        if len(whole.rows) <= SAMPLE_ROWS:
            return whole
        return whole[np.sort(np.lexsort((scrambled(whole.identity.plain_forms), ~whole.has_gold))[:SAMPLE_ROWS])]

    def __getitem__(self, kept: Ids) -> "Sample":
        return Sample(*(getattr(self, field.name)[kept] for field in fields(self)))

    @property
    def has_gold(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.errors)

    @cached_property
    def with_gold(self) -> "Sample":
        return self if self.has_gold.all() else self[np.flatnonzero(self.has_gold)]

    @cached_property
    def by_label(self) -> sparse.csc_array:
        return self.presence.tocsc()

    def presence_of(self, label: int) -> Floats:
        return np.asarray(self.by_label[:, [label]].toarray()[:, 0])

    def holders(self, names: Sequence[str], *, by_vote: bool) -> dict[str, Ids]:
        """Each label's rows, where it must be all or nothing: those in which it is likelier than not.

        Args:
            by_vote: The presences are shares of a vote on the whole text, whose winner counts too.
        """
        cells = self.presence.tocoo()
        kept = (cells.data > 0.5) | by_vote & (cells.data == self.presence.max(axis=1).toarray().ravel()[cells.row])
        held = sparse.csc_array((np.ones(kept.sum(), bool), (cells.row[kept], cells.col[kept])), shape=cells.shape)
        return {n: rows for n, rows in zip(names, np.split(held.indices, held.indptr[1:-1]), strict=True) if len(rows)}

    def design_effect(self, weights: Floats | None = None, *, of_errors: bool = False) -> float:
        """For a rate over the rows with these weights, or over all.

        Near-copies count as one row, and so does a group. For errors, a group counts as more, as far as its rows'
        errors are seen to differ.
        """
        if not self.has_units:
            return 1.0
        weights = np.ones(len(self.rows)) if weights is None else weights
        if not of_errors:
            return design_effect(weights, self.identity.units)
        weights = weights * self.has_gold
        by_unit = 1 + self._error_correlation * (design_effect(weights, self.identity.units) - 1)
        return max(by_unit, design_effect(weights, self._forms))

    @cached_property
    def overall_design_effect(self) -> float:
        return self.design_effect()

    @cached_property
    def error_design_effect(self) -> float:
        return self.design_effect(of_errors=True)

    @cached_property
    def has_units(self) -> bool:
        """Whether any two rows are near-copies or of one group."""
        return len(np.unique(self.identity.units)) < len(self.rows)

    @cached_property
    def _forms(self) -> Ids:
        return np.unique(self.identity.plain_forms, return_inverse=True)[1]

    @cached_property
    def _error_correlation(self) -> float:
        """How alike the errors within a unit are, from 0 to 1. It is taken to be 1 where too few units can tell."""
        errors, units = self.errors[self.has_gold], self.identity.units[self.has_gold]
        if ((sizes := np.bincount(units)) > 1).sum() < _FEWEST_UNITS or not (variance := errors.var()):
            return 1.0
        residuals = errors - errors.mean()
        products = (np.bincount(units, residuals) ** 2).sum() - residuals @ residuals
        return float(np.clip(products / (sizes @ (sizes - 1) * variance), 0, 1))

    def outcomes(self, holders: Mapping[str, Mapping[str, Ids]], mistakes: list[Mistake]) -> Outcomes:
        """`holders` has, per label set and label, the positions of the rows that hold it."""

        def packed(values: NDArray[np.integer], dtype: str = "<u4") -> str:
            return base64.b64encode(values.astype(dtype).tobytes()).decode()

        return Outcomes(
            texts=packed(self.identity.texts, "<i8"),
            rows=packed(self.rows),
            units=packed(self.identity.units),
            wrong=packed(np.packbits(self.errors == 1), "u1"),
            reasons={name: {label: packed(rows) for label, rows in one.items()} for name, one in holders.items()},
            mistakes=mistakes,
        )

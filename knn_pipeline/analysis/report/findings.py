"""Which reasons, alone or in pairs, may be named as causes of errors, and the sample of rows that they are tested on.

A finding must pass two tests: its rows err more often than others, and its reason's stored rows are alike. The sample
keeps a few numbers for each row, for what running sums cannot give: tests, honest intervals and paired comparisons.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.stats import pearson3, skew

from knn_pipeline.analysis.report.results import Mistake, Outcomes
from knn_pipeline.analysis.results import design_effect
from knn_pipeline.analysis.stream import Batch, Reasons
from knn_pipeline.datastore.search.identity import RowIdentity, pair_hashes, scrambled
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.scoring.vote import Floats, Ids

SAMPLE_ROWS = 50_000
_FEWEST_UNITS = 10
_LEAST_RATIO = 1.2
_SHUFFLES = 1_000
_NEIGHBORS = 10
_OWN_ROWS, _OTHER_ROWS, _FEWEST_OTHER_ROWS = 100, 400, 3
LEVEL = 0.05
FEWEST_ROWS = 5
MOST_FINDINGS = 10
# The test of distinctness is stricter than `LEVEL`, because tuning chose the layer at which labels look most distinct.
_DISTINCT_LEVEL = 0.01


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


@dataclass(frozen=True, eq=False)
class ErrorTest:
    """Whether some rows are wrong more often than others.

    Attributes:
        errors: 0 or 1 for each row.
        units: Rows of one unit are not independent.
        inflation: A further factor on the variance.
    """

    errors: Floats
    units: Ids
    inflation: float = 1.0

    def p_value(self, weights: Floats, among: Floats) -> float:
        """One-sided, for the rows with these `weights` against the rest of those `among` which they lie.

        It is the score test for a sum of weighted errors, with its skew and a continuity correction, so that it holds
        far into the tail for few rows too. An error rate under 1.2 times that of the rest gives 1.
        """
        inside, total = weights.sum(), among.sum()
        if inside <= 0 or total - inside < 1:
            return 1.0
        hits, all_hits = weights @ self.errors, among @ self.errors
        base = all_hits / total
        if not 0 < base < 1 or hits / inside < _LEAST_RATIO * (all_hits - hits) / (total - inside):
            return 1.0
        contrast = weights - among * inside / total
        squares, cubes = float(contrast @ contrast), contrast**3
        if squares < 1e-9:
            return 1.0
        factor = self.inflation * design_effect(contrast * (self.errors - base), self.units)
        step, spread = factor * np.abs(cubes).sum() / squares, math.sqrt(base * (1 - base) * squares * factor)
        skewness = (1 - 2 * base) * base * (1 - base) * cubes.sum() * factor**2 / spread**3
        return _tail((contrast @ self.errors - step / 2) / spread, skewness)


def distinctness(label_set: LabelSet, label: int, seed: int) -> tuple[float, int | None]:
    """Whether a reason's stored rows lie nearer to each other than to the other reasons' rows.

    It is a permutation test, on keys as the model gives them: neither k, the temperature nor a projection has a part.
    Rows of the null label are left out, since errors differ from ordinary rows however they are tagged.

    Returns:
        The p-value, which is 0 where there are no other reasons, and any reason that it cannot be told from.
    """
    labels, random = label_set.labels, np.random.default_rng(seed)
    rows = random.permutation(labels.labelled)
    rows = rows[labels.ids[rows, 0] != label_set.null]
    holds = (labels.ids[rows] == label).any(axis=1)
    # A group's rows may have been tagged together, so each group gives one row with the label and one without it.
    distinct = np.sort(np.unique(pair_hashes(label_set.identity.units[rows], holds.astype(np.int64)), True)[1])
    own, others = rows[distinct][holds[distinct]][:_OWN_ROWS], rows[distinct][~holds[distinct]]
    if len(others) < _FEWEST_OTHER_ROWS:
        return 0.0, None
    rows = np.concatenate([own, others[:_OTHER_ROWS]])
    links = _links(label_set, rows)
    nearness = np.repeat(links[: len(own), len(own) :].sum(axis=0), labels.ids.shape[1])
    rival = int(np.bincount(labels.ids[others[:_OTHER_ROWS]].ravel() + 1, nearness)[1:].argmax())
    rivals = others[(labels.ids[others] == rival).any(axis=1)][:_OWN_ROWS]
    apart = len(rivals) < _FEWEST_OTHER_ROWS or (
        _cohesion(_links(label_set, np.concatenate([own, rivals])), len(own), random) < 0.05
    )
    return _cohesion(links, len(own), random), None if apart else rival


def _links(label_set: LabelSet, rows: Ids) -> NDArray[np.float32]:
    """(n, n): 1 / rank for each row's nearest rows outside its own unit."""
    keys = label_set.index.keys.take(rows).astype(np.float32)
    keys -= keys.mean(axis=0)
    keys /= keys.std(axis=0) + 1e-6 * keys.std() + 1e-12
    keys /= np.linalg.norm(keys, axis=1, keepdims=True) + 1e-12
    units = label_set.identity.units[rows]
    apart = units[:, None] != units
    # Noise breaks the ties between equal keys. Their order would favour rows with the label, which come first.
    similarity = keys @ keys.T + np.random.default_rng(0).uniform(0, 1e-5, apart.shape)
    nearest = np.argsort(np.where(apart, -similarity, np.inf), axis=1)[:, :_NEIGHBORS]
    links = np.zeros(apart.shape, np.float32)
    np.put_along_axis(links, nearest, 1 / np.arange(1, nearest.shape[1] + 1), axis=1)
    return np.asarray(links * apart)


def _cohesion(links: NDArray[np.float32], count: int, random: np.random.Generator) -> float:
    """The chance that `count` rows drawn at random are as closely linked as the first `count`."""
    first = (np.arange(len(links)) < count).astype(np.float32)
    drawn = random.permuted(np.tile(first, (_SHUFFLES, 1)), axis=1)
    chance = ((drawn @ links) * drawn).sum(axis=1).astype(np.float64)
    if chance.std() < 1e-4:
        return 1.0
    return _tail((first @ links @ first - chance.mean()) / chance.std(), float(skew(chance)))


def _tail(z: float, skewness: float) -> float:
    """The upper tail of Pearson's type III distribution, and never less than that of the normal one."""
    return float(pearson3.sf(z, max(skewness, 0.0)))


@dataclass(frozen=True)
class Hypothesis:
    """That the model errs more often on the rows that hold these labels, or that the one label decides."""

    labels: tuple[int, ...]
    counted_by: Literal["presence", "effect"]

    def weights(self, sample: Sample) -> Floats:
        """How far each row counts. A text holds two reasons only if each is likelier than not: a split vote is none."""
        if self.counted_by == "effect":
            return np.asarray(sample.decided_by == self.labels[0], np.float64)
        each = np.array([sample.presence_of(label) for label in self.labels])
        return np.asarray(each[0] if len(each) == 1 else np.where(each > 0.5, each, 0).prod(axis=0))


@dataclass(frozen=True)
class Cause:
    """A hypothesis that passed. `confused_with` holds the reasons that its labels cannot be told from."""

    hypothesis: Hypothesis
    p_value: float
    confused_with: tuple[int, ...]


@dataclass(frozen=True)
class Search:
    """What was tested, on how many `rows` and `errors`, and what came of it."""

    rows: int
    errors: int
    tested: int
    causes: list[Cause]
    indistinct: list[int]


def search(sample: Sample, label_set: LabelSet, *, label_sets: int = 1, seed: int = 0) -> Search:
    """If no reason has to do with the errors, the chance of a cause in any of the `label_sets` is at most 5%."""
    sample, test = _fresh(sample.with_gold, label_set)
    families = _families(sample, label_set)
    everyone, passed = np.ones(len(sample.rows)), {}
    # Bonferroni's correction, with an equal part of the level for each family.
    factors = {one: label_sets * len(families) * len(family) for family in families for one in family}
    for one, factor in factors.items():
        weights = one.weights(sample)
        # A pair must also say more than each of its reasons alone.
        scopes = [everyone, *(sample.presence_of(label) for label in one.labels if len(one.labels) > 1)]
        if (overall := factor * test.p_value(weights, everyone)) <= LEVEL and (
            worst := max(factor * test.p_value(weights, among) for among in scopes)
        ) <= LEVEL:
            passed[one] = overall, worst

    real = {label: distinctness(label_set, label, seed) for one in passed for label in one.labels}
    indistinct = [label for label, (p_value, _) in real.items() if p_value * len(real) * label_sets > _DISTINCT_LEVEL]
    causes: list[Cause] = []
    for one in sorted(passed, key=lambda one: (one.counted_by == "effect", passed[one][0], one.labels)):
        if len(causes) == MOST_FINDINGS or set(one.labels) & set(indistinct):
            continue
        if factors[one] * _beyond(one, [cause.hypothesis for cause in causes], sample, test) <= LEVEL:
            alike = {other for label in one.labels if (other := real[label][1]) is not None}
            causes.append(Cause(one, passed[one][1], tuple(sorted(alike.difference(one.labels)))))
    return Search(len(sample.rows), int(sample.errors.sum()), len(factors), causes, sorted(indistinct))


def _fresh(sample: Sample, label_set: LabelSet) -> tuple[Sample, ErrorTest]:
    """The rows that tuned nothing: the datastore lacks them, or holds them among its calibration rows."""
    tuning = label_set.labels.labelled
    stored = label_set.identity[tuning].count_matches(sample.identity) > 0
    if label_set.calibration is not None:
        tuning = np.setdiff1d(tuning, label_set.calibration.rows)
    kept = np.flatnonzero(label_set.identity[tuning].count_matches(sample.identity) == 0)
    fresh = sample[kept]
    # If two tested errors are both stored, each votes on the other, and a chance likeness between them counts twice.
    # The variance is raised by the share of the errors that can be in such a pair.
    voters = label_set.labels.labelled[label_set.labels.ids[label_set.labels.labelled, 0] != label_set.null]
    mutual = (fresh.identity.count_matches(label_set.identity[voters]) > 0).sum() / max(len(voters), 1)
    inflation = 1 + mutual * float(fresh.errors @ stored[kept]) / max(fresh.errors.sum(), 1)
    return fresh, ErrorTest(fresh.errors, fresh.identity.units if len(kept) else kept, inflation)


def _families(sample: Sample, label_set: LabelSet) -> list[list[Hypothesis]]:
    """The hypotheses that have rows enough. The errors have no say in that, so the choice costs the test nothing."""
    is_reason = np.arange(len(label_set.labels.names)) != label_set.null
    present = sample.presence.sum(axis=0).round() * is_reason
    decided = np.bincount(sample.decided_by[sample.decided_by >= 0], minlength=len(is_reason))
    likely = sparse.csr_array(sample.presence.multiply(sample.presence > 0.5))
    both = sparse.triu(likely.T @ likely, k=1).tocoo()
    common = (both.data.round() >= FEWEST_ROWS) & is_reason[both.row] & is_reason[both.col]
    families = [
        [Hypothesis((label,), "presence") for label in np.flatnonzero(present >= FEWEST_ROWS).tolist()],
        [Hypothesis((label,), "effect") for label in np.flatnonzero(decided >= FEWEST_ROWS).tolist()],
        [Hypothesis((a, b), "presence") for a, b in np.column_stack([both.row, both.col])[common].tolist()],
    ]
    return [family for family in families if family]


def _beyond(one: Hypothesis, earlier: Sequence[Hypothesis], sample: Sample, test: ErrorTest) -> float:
    """The p-value outside the rows of the `earlier` causes, so a reason is not named for occurring with them."""
    if any(other.labels == one.labels for other in earlier):
        return 1.0
    outside = np.ones(len(sample.rows))
    for other in earlier:
        if not set(other.labels) < set(one.labels):  # A pair was tested against its own reasons already.
            outside *= 1 - np.minimum(2 * other.weights(sample), 1)
    return test.p_value(one.weights(sample) * outside, outside)

"""Expected calibration error (Naeini et al., 2015; Guo et al., 2017).

    ECE = Σ over bins of (share of items in the bin) · |accuracy in the bin − mean confidence in the bin|

This file also ships beside the published metric script, so it imports nothing but NumPy and the standard library.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Binning = Literal["equal-width", "equal-mass"]
Floats = NDArray[np.float64]

# A float32 softmax can leave [0, 1] by an ulp or two, and a bfloat16 row can miss a sum of 1 by about 1%.
_RANGE_TOLERANCE = 1e-6
_SUM_TOLERANCE = 0.02
_MAX_BINS = 100_000


def expected_calibration_error(
    confidences: ArrayLike, correct: ArrayLike, n_bins: int = 10, *, binning: Binning = "equal-width"
) -> float:
    """The mean gap between confidence and accuracy, from 0 (calibrated) to 1.

    Args:
        confidences: Shape (n,), in [0, 1]: the probability given to each predicted label.
        correct: Shape (n,), booleans or 0/1: whether that label was right.
        n_bins: The number of bins. Each is (lower, upper], and the first also holds 0.
        binning: "equal-width" cuts at i / n_bins. "equal-mass" cuts at quantiles, and never parts equal confidences.
    """
    scores, hits = _checked(confidences, correct)
    bins = np.searchsorted(_edges(scores, n_bins, binning)[1:-1], scores, side="left")
    return float(np.abs(np.bincount(bins, weights=hits - scores)).sum() / len(scores))


def calibration_bins(
    confidences: ArrayLike, correct: ArrayLike, n_bins: int = 10, *, binning: Binning = "equal-width"
) -> list[dict[str, Any]]:
    """The table behind `expected_calibration_error`, which takes the same arguments.

    Returns:
        A dict per bin: `lower`, `upper`, `count`, and the bin's mean `confidence` and `accuracy` (None if it is empty).
    """
    scores, hits = _checked(confidences, correct)
    edges = _edges(scores, n_bins, binning)
    bins = np.searchsorted(edges[1:-1], scores, side="left")
    counts, score_sums, hit_sums = (np.bincount(bins, weights, minlength=n_bins) for weights in (None, scores, hits))
    return [
        {
            "lower": float(edges[i]),
            "upper": float(edges[i + 1]),
            "count": int(count),
            "confidence": float(score_sums[i] / count) if count else None,
            "accuracy": float(hit_sums[i] / count) if count else None,
        }
        for i, count in enumerate(counts)
    ]


def top_label(probabilities: ArrayLike, references: ArrayLike) -> tuple[Floats, NDArray[np.bool_]]:
    """Each row's highest probability, and whether it belongs to the reference. A tie goes to the lowest label id.

    Args:
        probabilities: Shape (n, labels); each row sums to 1.
        references: Shape (n,): label ids, from 0.
    """
    rows = _probabilities(_numbers(probabilities, "probabilities", dimensions=(2,)), "probabilities")
    ids = _numbers(references, "references", dimensions=(1,))
    _same_length(rows, ids)
    sums = rows.sum(axis=1)
    advice = "Give every label's probability; if these are logits, apply softmax first."
    _refuse(np.abs(sums - 1) > _SUM_TOLERANCE, sums, "each row of probabilities to sum to 1", advice)
    wrong = (ids != np.floor(ids)) | (ids < 0) | (ids >= rows.shape[1])
    expected = f"references to be whole label ids from 0 to {rows.shape[1] - 1}"
    _refuse(wrong, ids, expected, "Leave out the rows that have no label.")
    return rows.max(axis=1), rows.argmax(axis=1) == ids


def confidences_and_hits(predictions: ArrayLike, references: ArrayLike) -> tuple[Floats, NDArray[np.bool_]]:
    """Bring either form of input, probability rows with label ids or confidences with right/wrong, to the second."""
    values = _numbers(predictions, "predictions", dimensions=(1, 2))
    if values.ndim == 2:
        return top_label(values, references)
    scores, hits = _checked(values, references)
    return scores, hits == 1


def _edges(scores: Floats, n_bins: int, binning: Binning) -> Floats:
    if isinstance(n_bins, bool) or not isinstance(n_bins, int | np.integer) or not 1 <= n_bins <= _MAX_BINS:
        raise ValueError(f"Expected n_bins to be a whole number from 1 to {_MAX_BINS:,}, but got {n_bins!r}.")
    if binning == "equal-width":
        # Division gives the very float that the literal 0.3 or 0.7 does; linspace multiplies, and misses them.
        return np.arange(n_bins + 1, dtype=np.float64) / n_bins
    if binning == "equal-mass":
        last_of_each_bin = (np.arange(1, n_bins) * len(scores) - 1) // n_bins
        return np.concatenate(([0.0], np.sort(scores)[last_of_each_bin], [1.0]))
    raise ValueError(f"Expected binning to be 'equal-width' or 'equal-mass', but got {binning!r}.")


def _checked(confidences: ArrayLike, correct: ArrayLike) -> tuple[Floats, Floats]:
    scores = _probabilities(_numbers(confidences, "confidences", dimensions=(1,)), "confidences")
    hits = _numbers(correct, "right/wrong marks", dimensions=(1,))
    _same_length(scores, hits)
    expected = "each confidence to be marked right (1 or True) or wrong (0 or False)"
    _refuse((hits != 0) & (hits != 1), hits, expected, "Label ids go with whole rows of probabilities.")
    return scores, hits


def _numbers(values: Any, name: str, *, dimensions: tuple[int, ...]) -> Floats:
    if hasattr(values, "detach"):  # a torch tensor: NumPy cannot read one on a GPU, in bfloat16 or with a gradient
        values = values.detach().cpu().double()
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        ragged = "inhomogeneous" in str(error) or "with a sequence" in str(error)
        found = "ragged rows. Give every row one probability per label" if ragged else f"something else ({error})"
        raise ValueError(f"Expected the {name} to be numbers in a regular array, but got {found}.") from None
    if array.size == 0:
        raise ValueError(f"Expected at least one row of {name}, but got no rows.")
    if array.ndim not in dimensions:
        shapes = " or ".join("(n,)" if count == 1 else "(n, labels)" for count in dimensions)
        raise ValueError(f"Expected the {name} to have shape {shapes}, but got shape {array.shape}.")
    _refuse(~np.isfinite(array), array, f"finite {name}", "Mend or leave out rows with NaN, None or infinity.")
    return array


def _probabilities(values: Floats, name: str) -> Floats:
    outside = (values < -_RANGE_TOLERANCE) | (values > 1 + _RANGE_TOLERANCE)
    _refuse(outside, values, f"{name} between 0 and 1", "If these are logits, apply softmax first.")
    return np.clip(values, 0.0, 1.0)


def _same_length(predictions: Floats, references: Floats) -> None:
    if len(predictions) != len(references):
        raise ValueError(f"Expected one reference per prediction, but got {len(references)} for {len(predictions)}.")


def _refuse(wrong: NDArray[np.bool_], values: Floats, expected: str, advice: str) -> None:
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0])
        raise ValueError(f"Expected {expected}, but got {values[first]:.7g} at index {first[0]}. {advice}")

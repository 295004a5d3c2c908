"""Expected calibration error as an `evaluate` metric."""

import datasets
import evaluate

from .ece_core import calibration_bins, confidences_and_hits, expected_calibration_error

_DESCRIPTION = """\
Expected calibration error (ECE) is the mean gap between how sure a classifier is of its top label and how often that
label is right. Items are put in bins by confidence, and each bin's gap is weighted by its share of the items.
"""

_INPUTS = """
Args:
    predictions: Rows of probabilities, shape (n, labels); or the top label's confidence, shape (n,).
    references: With rows, the true label ids. With confidences, 1 where the top label was right and 0 where it was not.
    n_bins: The number of bins (10). Each is closed on the right, and the first also holds 0.
    binning: "equal-width" (the default) or "equal-mass".
    return_bins: Whether to add the per-bin table.

Returns:
    ece: From 0 (calibrated) to 1.
    bins: With `return_bins`, a dict per bin: lower, upper, count, confidence and accuracy.
"""

_CITATION = """\
@inproceedings{guo2017calibration,
  title={On Calibration of Modern Neural Networks},
  author={Guo, Chuan and Pleiss, Geoff and Sun, Yu and Weinberger, Kilian Q.},
  booktitle={International Conference on Machine Learning},
  year={2017}
}
"""


class ECE(evaluate.Metric):
    """Top-label expected calibration error. Options given to `evaluate.load` become the defaults of `compute`."""

    def __init__(self, *args, n_bins=10, binning="equal-width", return_bins=False, **kwargs):
        super().__init__(*args, **kwargs)
        self._defaults = {"n_bins": n_bins, "binning": binning, "return_bins": return_bins}

    def _info(self):
        # float32 would round 0.3 up and 0.7 down, and so move them to other bins.
        features = {"predictions": datasets.Value("float64"), "references": datasets.Value("bool")}
        return evaluate.MetricInfo(
            description=_DESCRIPTION,
            citation=_CITATION,
            inputs_description=_INPUTS,
            features=datasets.Features(features),
        )

    def add_batch(self, *, predictions=None, references=None, **kwargs):
        """Check a batch and keep its confidences and hits."""
        # Checked here because the base class would first cast a reference of 1.7 to 1.
        confidences, hits = confidences_and_hits(predictions, references)
        super().add_batch(predictions=confidences.tolist(), references=hits.tolist(), **kwargs)

    def add(self, *, prediction=None, reference=None, **kwargs):
        """Check one item and keep its confidence and hit."""
        batches = (value[None] if hasattr(value, "detach") else [value] for value in (prediction, reference))
        self.add_batch(**dict(zip(("predictions", "references"), batches, strict=True)), **kwargs)

    def _compute(self, predictions, references, **options):
        return _result(predictions, references, **{**self._defaults, **options})


def _result(confidences, hits, *, n_bins, binning, return_bins):
    result = {"ece": expected_calibration_error(confidences, hits, n_bins, binning=binning)}
    if return_bins:
        result["bins"] = calibration_bins(confidences, hits, n_bins, binning=binning)
    return result

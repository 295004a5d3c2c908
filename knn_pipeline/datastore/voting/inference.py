"""Which of its row's labels each stored passage holds.

Rows are labelled, and their passages are not. This is multiple-instance learning with a noisy-or (Maron and
Lozano-Pérez, 1998): a linear probe gives each passage one reason or none, and a row holds a reason if any of its
passages does.
"""

import numpy as np
import torch

from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.scoring.vote import Floats, Ids

_WEIGHT_DECAY = 0.2
_STEPS = 30
_SUREST = 0.999
# No passage is quite without its row's labels, so that a vote always has something to rank.
_LEAST_SHARE = 1e-4


def infer_labels(keys: Vectors, rows: Ids, labels: Ids, n_labels: int, null: int | None) -> tuple[Vectors, Floats]:
    """The (d, n_labels + 1) probe, scaled so that its scores have a spread of 1, and each passage's (n, m) shares.

    Args:
        keys: (n, d), one for each passage.
        rows: (n,), any numbers that say which passages share a row.
        labels: (n, m), the padded label ids of each passage's row.
        null: The label that stands for no reason, in which no passage has a share.
    """
    _, first, row_of = np.unique(rows, return_index=True, return_inverse=True)
    reasons = np.where(labels == null, -1, labels)
    held = np.zeros((len(first), n_labels + 1), np.float32)
    held[np.arange(len(first))[:, None], reasons[first]] = 1  # Padding lands in the last column.
    probe, probabilities = _fit(keys, row_of, held[:, :-1])

    missed = np.zeros((len(first), n_labels + 1))
    np.add.at(missed, row_of, np.log1p(-_SUREST * probabilities))
    # Given that the row does hold a reason, some passage must hold it, however unlikely the probe finds that.
    odds = np.take_along_axis(probabilities / np.maximum(-np.expm1(missed[row_of]), 1e-12), reasons, axis=1)
    odds = np.where(reasons >= 0, odds + _LEAST_SHARE, 0.0)
    sole = np.bincount(row_of)[row_of] == 1
    no_reason = np.where(sole, 0.0, probabilities[:, -1])
    shares = odds / np.maximum(odds.sum(axis=1) + no_reason, 1e-12)[:, None]
    spread = np.sqrt((keys @ probe).var(axis=0).sum())
    return np.asarray(probe / max(spread, 1e-6), np.float32), shares


@torch.inference_mode(False)
@torch.enable_grad()
def _fit(keys: Vectors, row_of: Ids, held: Vectors) -> tuple[Vectors, Floats]:
    """The weights that make the rows' labels likeliest, and the (n, labels + 1) probabilities that they give."""
    inputs, rows, targets = (torch.tensor(array, device="cpu") for array in (keys, row_of, held))
    weights = inputs.new_zeros(keys.shape[1], held.shape[1] + 1).requires_grad_()
    bias = inputs.new_zeros(held.shape[1] + 1).requires_grad_()
    optimizer = torch.optim.LBFGS([weights, bias], max_iter=_STEPS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        reasons = torch.addmm(bias, inputs, weights).softmax(1)[:, :-1]
        missed = torch.zeros_like(targets).index_add(0, rows, torch.log1p(-_SUREST * reasons))
        likelihood = targets * torch.log(1e-6 - torch.expm1(missed)) + (1 - targets) * missed
        total = _WEIGHT_DECAY * weights.square().sum() - likelihood.sum()
        total.backward()  # type: ignore[no-untyped-call]
        return total.detach()

    with torch.autocast("cpu", enabled=False):
        optimizer.step(loss)  # type: ignore[no-untyped-call]
        return weights.detach().numpy(), torch.addmm(bias, inputs, weights).detach().double().softmax(1).numpy()

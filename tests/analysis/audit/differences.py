"""Attributions the slow way."""

from functools import partial

import torch


def nudged(nudges, calls, _module, _inputs, clean):
    """Only the first look-up is changed. A later one is a decoder's."""
    calls.append(clean)
    return clean + nudges if len(calls) == 1 else clean


@torch.no_grad()
def finite_difference_norms(embeddings, batch, score, step):
    """The L1 norm of central differences at each token of a batch of one row. `score` maps a batch to (rows,)."""
    width, size = batch["input_ids"].shape[1], embeddings.weight.shape[1]
    nudges = step * torch.eye(width * size).reshape(-1, width, size)
    copies = {name: column.expand(len(nudges), -1) for name, column in batch.items()}
    sides = []
    for sign in (1, -1):
        with embeddings.register_forward_hook(partial(nudged, sign * nudges, [])):
            sides.append(torch.as_tensor(score(copies)))
    return ((sides[0] - sides[1]) / (2 * step)).reshape(width, size).abs().sum(dim=1).numpy()

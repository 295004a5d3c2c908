"""Gaussian noise on a model's token embeddings."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from knn_pipeline.analysis.audit.embeddings import intercepted


@dataclass(frozen=True)
class Noise:
    """One draw of N(0, std²) for a pass over many batches. Equal seeds give equal draws, up to the scale."""

    std: float
    seed: tuple[int, ...]

    def added_to(self, embeddings: torch.nn.Module, batch_number: int) -> AbstractContextManager[None]:
        """A context for the forward pass of one batch."""

        def add(clean: torch.Tensor) -> torch.Tensor:
            seed = int(np.random.SeedSequence([*self.seed, batch_number]).generate_state(1)[0])
            generator = torch.Generator(clean.device).manual_seed(seed)
            draw = torch.randn(clean.shape, generator=generator, device=clean.device)
            return (clean + self.std * draw).to(clean.dtype)

        return intercepted(embeddings, add) if self.std else nullcontext()


NO_NOISE = Noise(0.0, ())


@torch.no_grad()
def embedding_rms(embeddings: torch.nn.Module) -> float:
    """The root mean square over the vocabulary, of what the module returns: some scale their table."""
    table = next(embeddings.parameters())
    parts = torch.split(torch.arange(len(table), device=table.device), 16_384)
    squares = torch.cat([embeddings(ids[None])[0].float().square().mean(dim=-1) for ids in parts])
    return float(squares.mean().sqrt())

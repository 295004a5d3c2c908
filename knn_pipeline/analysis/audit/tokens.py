"""Tokenized inputs and the three things done to them: adding noise, taking gradients, and hiding tokens."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.settings import AuditSettings
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.runner import batch_tokens
from knn_pipeline.models.transformer.tokens import TokenBatch
from knn_pipeline.models.transformer.variants import Vocabulary
from knn_pipeline.progress import progress
from knn_pipeline.types import TextInput

Targets = Callable[[NDArray[np.int64], TokenBatch], Sequence[torch.Tensor]]
"""Runs the model on a batch, given its row indexes too, and returns scores to explain, each of shape (batch,)."""
Ranking = Literal["prediction", "explanation", "random"]
RANKINGS: tuple[Ranking, ...] = ("prediction", "explanation", "random")


@dataclass(frozen=True)
class PaddedTokens:
    """A model's inputs for many rows, padded on the right.

    Attributes:
        columns: `input_ids`, `attention_mask` and whatever else the model reads, each (rows, width), on the CPU.
        content: (rows, width). True for the user's own tokens; False for padding, special tokens and the prompt.
        truncated: (rows,). Whether the input was cut to fit.
    """

    columns: Mapping[str, torch.Tensor]
    content: NDArray[np.bool_]
    truncated: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.content)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.columns["attention_mask"].sum(dim=1).numpy()

    def take(self, rows: NDArray[np.int64], device: torch.device) -> TokenBatch:
        """These rows on the device, cut to the longest of them."""
        index = torch.from_numpy(rows)
        width = int(self.columns["attention_mask"][index].sum(dim=1).max())
        return {name: c[index, :width].to(device, torch.long) for name, c in self.columns.items()}

    def batches(
        self, size: int | None, device: torch.device, description: str
    ) -> Iterator[tuple[NDArray[np.int64], TokenBatch]]:
        """Row indexes with their batch, under a progress bar: longest first, so that a lack of memory shows at once.

        Without a `size`, a batch has as many tokens as suit the device.
        """
        lengths = self.lengths
        order = np.argsort(-lengths, kind="stable")
        with progress(description, len(order)) as advance:
            while len(order):
                rows, order = np.split(order, [size or max(1, batch_tokens(device) // max(1, lengths[order[0]]))])
                yield rows, self.take(rows, device)
                advance(len(rows))

    def select(self, rows: NDArray[np.int64]) -> Self:
        columns = {name: column[torch.from_numpy(rows)] for name, column in self.columns.items()}
        return replace(self, columns=columns, content=self.content[rows], truncated=self.truncated[rows])


def tokenize(encoder: TransformersModel, inputs: Sequence[TextInput]) -> PaddedTokens:
    columns = {name: column.cpu() for name, column in encoder.tokenize(inputs).items()}
    truncated = columns["attention_mask"].sum(dim=1) >= encoder.max_length
    return PaddedTokens(columns, (columns["special_tokens_mask"] == 0).numpy(), truncated.numpy())


@contextmanager
def intercepted(embeddings: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Pass the next output of `embeddings` in this thread through `change`.

    Only the next, because a decoder may share its encoder's module. Only in this thread, because a server may be
    explaining with the same model.
    """
    waiting = {threading.get_ident()}

    def hook(_module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        if threading.get_ident() not in waiting:
            return output
        waiting.clear()
        return change(output)

    with embeddings.register_forward_hook(hook):
        yield


@dataclass(frozen=True)
class Noise:
    """One draw of Gaussian noise for a pass over many batches. Equal seeds give equal draws, up to the scale.

    Its σ is `level` times the root mean square of the embeddings that it is added to.
    """

    level: float
    seed: tuple[int, ...]

    def added_to(self, embeddings: torch.nn.Module, rms: float, batch_number: int) -> AbstractContextManager[None]:
        """A context for the forward pass of one batch."""

        def add(clean: torch.Tensor) -> torch.Tensor:
            seed = int(np.random.SeedSequence([*self.seed, batch_number]).generate_state(1)[0])
            generator = torch.Generator(clean.device).manual_seed(seed)
            draw = torch.randn(clean.shape, generator=generator, device=clean.device)
            return (clean + self.level * rms * draw).to(clean.dtype)

        return intercepted(embeddings, add) if self.level else nullcontext()


NO_NOISE = Noise(0.0, ())


def noise_draws(options: AuditSettings) -> list[list[Noise]]:
    """Two draws at each level."""
    return [[Noise(level, (options.seed, i, draw)) for draw in (0, 1)] for i, level in enumerate(options.noise_levels)]


@torch.no_grad()
def embedding_rms(embeddings: torch.nn.Module) -> float:
    """The root mean square over the vocabulary, of what the module returns: some scale their table."""
    table = next(embeddings.parameters())
    parts = torch.split(torch.arange(len(table), device=table.device), 16_384)
    squares = torch.cat([embeddings(ids[None])[0].float().square().mean(dim=-1) for ids in parts])
    return float(squares.mean().sqrt())


def attribute(
    embeddings: torch.nn.Module, tokens: PaddedTokens, targets: Targets, *, batch_size: int | None
) -> NDArray[np.float32]:
    """Attributions of shape (targets, rows, width), from one forward pass and one backward pass a target."""
    leaves: list[torch.Tensor] = []
    parts = []

    def watch(output: torch.Tensor) -> torch.Tensor:
        leaves[:] = [output.detach().requires_grad_()]
        return leaves[0].clone()  # some models add the positions in place

    for rows, batch in tokens.batches(batch_size, next(embeddings.parameters()).device, "Attributing"):
        with torch.enable_grad(), intercepted(embeddings, watch):
            # Rows do not interact, so the gradient of a sum over the batch holds each row's own.
            gradients = [torch.autograd.grad(one.sum(), leaves, retain_graph=True)[0] for one in targets(rows, batch)]
        norms = torch.stack(gradients).float().abs().sum(dim=-1)
        parts.append((rows, norms[..., : batch["input_ids"].shape[1]].cpu().numpy()))
    scores = np.zeros((len(gradients), *tokens.content.shape), dtype=np.float32)
    for rows, part in parts:
        scores[:, rows, : part.shape[-1]] = part
    return scores


def top_tokens(scores: NDArray[np.floating], content: NDArray[np.bool_], ratio: float) -> NDArray[np.bool_]:
    """Mark the best `ratio` of each row's content tokens: rounded, but at least one. All shapes are (rows, width)."""
    counts = np.maximum(1, np.floor(ratio * content.sum(axis=1) + 0.5))
    order = np.argsort(np.where(content, -scores, np.inf), axis=1, kind="stable")
    marked: NDArray[np.bool_] = content & (np.argsort(order, axis=1) < counts[:, None])
    return marked


def random_scores(tokens: PaddedTokens, seed: int) -> NDArray[np.float32]:
    """A ranking that knows nothing: the baseline of every occlusion."""
    return np.random.default_rng([seed, 1]).random(tokens.content.shape, dtype=np.float32)


def occlude(tokens: PaddedTokens, scores: NDArray[np.floating], ratio: float, vocabulary: Vocabulary) -> PaddedTokens:
    """A copy in which the best `ratio` of each row's content tokens are hidden."""
    hidden = torch.from_numpy(top_tokens(scores, tokens.content, ratio))
    input_ids = tokens.columns["input_ids"].masked_fill(hidden, vocabulary.mask_id)
    return replace(tokens, columns={**tokens.columns, "input_ids": input_ids})

"""Adding noise to tokenized inputs, taking their gradients and hiding tokens, and the readers of such inputs.

A reader turns them into outputs, vectors and gradients. It is a model, or TF-IDF as a control.
"""

import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer
from transformers import PreTrainedTokenizerBase

from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.models.interface import Embeddings
from knn_pipeline.models.transformer.loading import without_wrapper
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.runner import batch_tokens
from knn_pipeline.models.transformer.tokens import TokenBatch
from knn_pipeline.options import Perturbing
from knn_pipeline.progress import progress
from knn_pipeline.scoring.heads import Head
from knn_pipeline.scoring.vote import Floats, Ids, Vectors
from knn_pipeline.types import Representation, TextInput

Targets = Callable[[Ids, TokenBatch], Sequence[torch.Tensor]]
"""Runs the model on a batch, given its row indexes too, and returns scores to explain, each of shape (batch,)."""
Ranking = Literal["prediction", "explanation", "random"]
RANKINGS: tuple[Ranking, ...] = ("prediction", "explanation", "random")
Scores = NDArray[np.float32]
"""(rows, width): how much each token matters."""
Outputs = NDArray[np.float32]
"""(rows, outputs) logits. For a model that generates freely, one column with the id of its first token."""
TFIDF_TERMS = 4_096


@dataclass(frozen=True)
class AuditSettings:
    """The options that an audit ran with, which its result records."""

    max_rows: int
    noise_levels: tuple[float, ...]
    ratios: tuple[float, ...]
    seed: int

    @classmethod
    def of(cls, options: Perturbing, seed: int) -> Self:
        levels, ratios = (tuple(sorted(set(one))) for one in (options["noise_levels"], options["ratios"]))
        if not (levels and ratios):
            name = "ratios= (--ratio)" if levels else "noise_levels= (--noise-level)"
            raise KnnPipelineError(f"Expected {name} to hold one or more numbers, but it is empty.")
        return cls(options["max_rows"], levels, ratios, seed)

    @property
    def noise_draws(self) -> list[list["Noise"]]:
        """Two draws at each level."""
        return [[Noise(level, (self.seed, i, draw)) for draw in (0, 1)] for i, level in enumerate(self.noise_levels)]


def sample_rows(total: int, size: int | None, seed: int) -> Ids:
    """The indexes, in order, of `size` rows drawn without replacement; all of them if there are no more."""
    if size is None or total <= size:
        return np.arange(total)
    return np.sort(np.random.default_rng(seed).choice(total, size, replace=False))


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

    @classmethod
    def of(cls, encoder: TransformersModel, inputs: Sequence[TextInput]) -> Self:
        columns = {name: column.cpu() for name, column in encoder.tokenize(inputs).items()}
        truncated = columns["attention_mask"].sum(dim=1) >= encoder.max_length
        return cls(columns, (columns["special_tokens_mask"] == 0).numpy(), truncated.numpy())

    def __len__(self) -> int:
        return len(self.content)

    @property
    def lengths(self) -> Ids:
        return self.columns["attention_mask"].sum(dim=1).numpy()

    def take(self, rows: Ids, device: torch.device) -> TokenBatch:
        """These rows on the device, cut to the longest of them."""
        index = torch.from_numpy(rows)
        width = int(self.columns["attention_mask"][index].sum(dim=1).max())
        return {name: c[index, :width].to(device, torch.long) for name, c in self.columns.items()}

    def batches(self, size: int | None, device: torch.device, description: str) -> Iterator[tuple[Ids, TokenBatch]]:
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

    def select(self, rows: Ids) -> Self:
        columns = {name: column[torch.from_numpy(rows)] for name, column in self.columns.items()}
        return replace(self, columns=columns, content=self.content[rows], truncated=self.truncated[rows])

    def random_scores(self, seed: int) -> Scores:
        """A ranking that knows nothing: the baseline of every occlusion."""
        return np.random.default_rng([seed, 1]).random(self.content.shape, dtype=np.float32)

    def occluded(self, tokenizer: PreTrainedTokenizerBase, scores: Scores, ratio: float) -> Self:
        """A copy in which the best `ratio` of each row's content tokens are hidden: rounded, but at least one."""
        counts = np.maximum(1, np.floor(ratio * self.content.sum(axis=1) + 0.5))
        order = np.argsort(np.where(self.content, -scores, np.inf), axis=1, kind="stable")
        hidden = torch.from_numpy(self.content & (np.argsort(order, axis=1) < counts[:, None]))
        input_ids = self.columns["input_ids"].masked_fill(hidden, _mask_id(tokenizer))
        return replace(self, columns={**self.columns, "input_ids": input_ids})


def _mask_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """What takes a hidden token's place: the mask token or, failing that, another special token."""
    for name in ("mask", "unk", "pad", "eos"):
        if (token_id := getattr(tokenizer, f"{name}_token_id", None)) is not None:
            return int(token_id)
    raise ModelError("Occlusion needs a mask, unknown, padding or end token, but the tokenizer has none. Give it one.")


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

        return intercepted(embeddings, add)


@torch.no_grad()
def embedding_rms(embeddings: torch.nn.Module) -> float:
    """The root mean square over the vocabulary, of the module's output, since some models scale their table."""
    table = next(embeddings.parameters())
    parts = torch.split(torch.arange(len(table), device=table.device), 16_384)
    squares = torch.cat([embeddings(ids[None])[0].float().square().mean(dim=-1) for ids in parts])
    return float(squares.mean().sqrt())


def attribute(embeddings: torch.nn.Module, tokens: PaddedTokens, targets: Targets, batch_size: int | None) -> Scores:
    """Attributions of shape (targets, rows, width), from one forward pass and one backward pass a target."""
    leaves: list[torch.Tensor] = []
    parts = []

    def watch(output: torch.Tensor) -> torch.Tensor:
        leaves[:] = [output.detach().requires_grad_()]
        return leaves[0].clone()  # Some models add the positions in place, which a leaf does not allow.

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


def changed(head: Head, clean: Outputs, other: Outputs) -> Floats:
    """(rows,): 1 where the prediction is no longer the clean one."""
    if head.kind == "generation":
        return np.asarray(clean[:, 0] != other[:, 0], float)
    return np.asarray(~head.from_logits(clean).agrees(head.from_logits(other)), float)


class ModelReader:
    """Runs a model on tokens. All label sets and controls ask for the same passes, so each row is run only once.

    Args:
        predicts: Without it the outputs have no columns, and each pass stops at the last layer that is read.
    """

    def __init__(
        self,
        encoder: TransformersModel,
        representations: Sequence[Representation],
        batch_size: int | None,
        *,
        predicts: bool = True,
    ) -> None:
        self.encoder, self.representations, self.batch_size = encoder, representations, batch_size
        self.embeddings = without_wrapper(encoder.model).get_input_embeddings()
        self._rms, self._predicts = embedding_rms(self.embeddings), predicts
        self._outputs: dict[Hashable, Outputs] = {}
        self._vectors: dict[Hashable, dict[Representation, Vectors]] = {}

    def vectors(self, tokens: PaddedTokens, noise: Noise | None = None) -> Embeddings:
        rows = [self._vectors[key] for key in self._run(tokens, self.representations, noise)]
        return {r: np.array([row[r] for row in rows]) for r in self.representations}

    def outputs(self, tokens: PaddedTokens, noise: Noise | None = None) -> Outputs:
        return np.array([self._outputs[key] for key in self._run(tokens, (), noise)])

    def encode(self, inputs: Sequence[TextInput]) -> Embeddings:
        return self.encoder.embed(inputs, self.representations, batch_size=self.batch_size)

    @torch.no_grad()
    def _run(self, tokens: PaddedTokens, wanted: Sequence[Representation], noise: Noise | None) -> list[Hashable]:
        """Run the rows that are not known yet, and return the key under which each row is kept.

        Different rankings often hide the same tokens, so equal rows share a key, unless each gets noise of its own.
        """
        ids = np.concatenate([column.numpy() for column in tokens.columns.values()], axis=1)
        digests = [hashlib.blake2b(row.tobytes(), digest_size=16).digest() for row in ids]
        keys: list[Hashable] = [(digest, noise and (noise, row)) for row, digest in enumerate(digests)]
        known = self._vectors if wanted else self._outputs
        new = np.array(list({key: row for row, key in enumerate(keys) if key not in known}.values()), np.int64)
        batches = tokens.select(new).batches(self.batch_size, self.encoder.device, "Encoding")
        for number, (rows, batch) in enumerate(batches):
            with noise.added_to(self.embeddings, self._rms, number) if noise else nullcontext():
                logits, found = self.encoder.forward(batch, wanted, predict=self._predicts)
            if self._predicts and self.encoder.head.kind == "generation":
                logits = logits.argmax(dim=1, keepdim=True).float()
            outputs, vectors = logits.cpu().numpy(), {r: found[r].cpu().numpy().copy() for r in wanted}
            if not all(np.isfinite(table).all() for table in (outputs, *vectors.values())):
                raise ModelError("The model gave NaN or infinity. Use float32 or lower noise_levels (--noise-level).")
            for i, row in enumerate(new[rows]):
                self._outputs[keys[row]] = outputs[i]
                if wanted:
                    self._vectors[keys[row]] = {r: vectors[r][i] for r in wanted}
        return keys

    def prediction_scores(self, tokens: PaddedTokens) -> Scores:
        """Attributions of the prediction, (rows, width)."""
        kind = self.encoder.head.kind

        def prediction(_rows: Ids, batch: TokenBatch) -> Sequence[torch.Tensor]:
            logits = self.encoder.forward(batch, ())[0]
            if kind == "regression":
                return logits.unbind(dim=1)
            if kind == "sigmoid":  # The answer changes when any output does, so those nearest to 0 count most.
                return [(-logits.abs()).logsumexp(dim=1)]
            return [logits.max(dim=1).values]

        return np.asarray(attribute(self.embeddings, tokens, prediction, self.batch_size).sum(axis=0))

    def vector_scores(self, tokens: PaddedTokens, wanted: Sequence[Representation], gradients: list[Vectors]) -> Scores:
        """Attributions, (len(gradients), rows, width), of functions with these gradients at the rows' keys."""

        def linearised(rows: Ids, batch: TokenBatch) -> list[torch.Tensor]:
            vectors = self.encoder.forward(batch, wanted, predict=False)[1]
            keys = torch.cat([vectors[representation] for representation in wanted], dim=1)
            return [(keys * torch.from_numpy(one[rows]).to(keys.device)).sum(dim=1) for one in gradients]

        return attribute(self.embeddings, tokens, linearised, self.batch_size)


class TfidfReader:
    """Unit-length TF-IDF vectors over the commonest of the model's own tokens. It knows nothing else of the model."""

    def __init__(
        self, encoder: TransformersModel, stored: Sequence[TextInput], representations: Sequence[Representation]
    ) -> None:
        self._encoder, self._representations = encoder, representations
        self._tfidf = TfidfVectorizer(analyzer=list, max_features=TFIDF_TERMS, dtype=np.float32).fit(self._ids(stored))

    def _ids(self, inputs: Sequence[TextInput]) -> Iterator[list[int]]:
        for start in range(0, len(inputs), 2048):  # Padding all rows to the longest would take much memory.
            yield from _content(PaddedTokens.of(self._encoder, inputs[start : start + 2048]))

    def vectors(self, tokens: PaddedTokens, noise: Noise | None = None) -> Embeddings:
        """One vector serves for every representation. Counts have no embeddings that noise could reach."""
        return dict.fromkeys(self._representations, self._tfidf.transform(_content(tokens)).toarray())

    def encode(self, inputs: Sequence[TextInput]) -> Embeddings:
        return dict.fromkeys(self._representations, self._tfidf.transform(self._ids(inputs)).toarray())

    def vector_scores(self, tokens: PaddedTokens, wanted: Sequence[Representation], gradients: list[Vectors]) -> Scores:
        """The size of the gradient with respect to each token's count, holding the vector's length fixed."""
        columns = np.vectorize(self._tfidf.vocabulary_.get)(tokens.columns["input_ids"].numpy(), -1)
        sizes = np.take_along_axis(np.abs(np.stack(gradients)) * self._tfidf.idf_, columns[None], axis=2)
        return np.asarray(sizes * (columns >= 0), np.float32)


def _content(tokens: PaddedTokens) -> list[list[int]]:
    return [ids[own].tolist() for ids, own in zip(tokens.columns["input_ids"].numpy(), tokens.content, strict=True)]


Reader = ModelReader | TfidfReader

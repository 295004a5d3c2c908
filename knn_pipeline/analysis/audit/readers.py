"""What turns perturbed tokens into outputs, vectors and gradients: a model, or TF-IDF as a control."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from knn_pipeline.analysis.audit.tokens import NO_NOISE, Noise, PaddedTokens, attribute, embedding_rms, tokenize
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.errors import ModelError
from knn_pipeline.models.interface import Embeddings
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.tokens import TokenBatch
from knn_pipeline.models.transformer.variants import Vocabulary, token_embeddings
from knn_pipeline.progress import progress
from knn_pipeline.scoring.heads import Head
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import Representation, TextInput

Outputs = NDArray[np.float32]
"""(rows, outputs) logits. For a model that generates freely, one column with the id of its first token."""
TFIDF_TERMS = 4_096


@dataclass(frozen=True)
class ModelOutputs:
    """One pass over the inputs."""

    outputs: Outputs
    vectors: dict[Representation, Vectors]


def changed(head: Head, clean: Outputs, other: Outputs) -> Floats:
    """(rows,): 1 where the prediction is no longer the clean one."""
    if head.kind == "generation":
        return np.asarray(clean[:, 0] != other[:, 0], float)
    return np.asarray(~head.from_logits(clean).agrees(head.from_logits(other)), float)


class ModelReader:
    """Runs a model on tokens. Different rankings often hide the same tokens, so a row without noise is run only once.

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
        self._predicts = predicts
        self._outputs: dict[bytes, Outputs] = {}
        self._vectors: dict[bytes, dict[Representation, Vectors]] = {}

    @property
    def embeddings(self) -> torch.nn.Module:
        return token_embeddings(self.encoder)

    @cached_property
    def rms(self) -> float:
        return embedding_rms(self.embeddings)

    def read(self, tokens: PaddedTokens, noise: Noise = NO_NOISE) -> ModelOutputs:
        if noise.std:
            return self._run(tokens, self.representations, noise)
        digests = self._remember(tokens, self.representations)
        vectors = {r: np.array([self._vectors[digest][r] for digest in digests]) for r in self.representations}
        return ModelOutputs(np.array([self._outputs[digest] for digest in digests]), vectors)

    def vectors(self, tokens: PaddedTokens, noise: Noise = NO_NOISE) -> dict[Representation, Vectors]:
        return self.read(tokens, noise).vectors

    def outputs(self, tokens: PaddedTokens) -> Outputs:
        return np.array([self._outputs[digest] for digest in self._remember(tokens, ())])

    def encode(self, inputs: Sequence[TextInput]) -> Embeddings:
        return self.encoder.embed(inputs, self.representations, batch_size=self.batch_size)

    def _remember(self, tokens: PaddedTokens, wanted: Sequence[Representation]) -> list[bytes]:
        """Run the rows that are not known yet, and return every row's digest."""
        digests, known = _digests(tokens), self._vectors if wanted else self._outputs
        if new := {digest: row for row, digest in enumerate(digests) if digest not in known}:
            reading = self._run(tokens.select(np.array(list(new.values()))), wanted, NO_NOISE)
            self._outputs.update(zip(new, reading.outputs, strict=True))
            if wanted:
                self._vectors |= {digest: {r: reading.vectors[r][i] for r in wanted} for i, digest in enumerate(new)}
        return digests

    @torch.no_grad()
    def _run(self, tokens: PaddedTokens, wanted: Sequence[Representation], noise: Noise) -> ModelOutputs:
        order, outputs, parts = [], [], []
        generates = self._predicts and self.encoder.head.kind == "generation"
        with progress("Encoding", len(tokens)) as advance:
            for number, (rows, batch) in enumerate(tokens.batches(self.batch_size, self.encoder.device)):
                with noise.added_to(self.embeddings, number):
                    logits, vectors = self.encoder.forward(batch, wanted, predict=self._predicts)
                order.append(rows)
                outputs.append(logits.argmax(dim=1, keepdim=True).float() if generates else logits)
                parts.append(vectors)
                advance(len(rows))
        back = np.argsort(np.concatenate(order))
        joined = {r: torch.cat([part[r] for part in parts]).cpu().numpy()[back] for r in wanted}
        reading = ModelOutputs(torch.cat(outputs).cpu().numpy()[back], joined)
        if not all(np.isfinite(table).all() for table in (reading.outputs, *joined.values())):
            raise ModelError("The model computed NaN or infinity. Use float32, or lower noise_levels (--noise-level).")
        return reading

    def prediction_scores(self, tokens: PaddedTokens) -> NDArray[np.float32]:
        """Attributions of the prediction, (rows, width)."""
        kind = self.encoder.head.kind

        def prediction(_rows: Ids, batch: TokenBatch) -> Sequence[torch.Tensor]:
            logits = self.encoder.forward(batch, ())[0]
            if kind == "regression":
                return logits.unbind(dim=1)
            if kind == "sigmoid":  # The answer changes when any output does, so those nearest to 0 count most.
                return [(-logits.abs()).logsumexp(dim=1)]
            return [logits.max(dim=1).values]

        return np.asarray(attribute(self.embeddings, tokens, prediction, batch_size=self.batch_size).sum(axis=0))

    def vector_scores(
        self, tokens: PaddedTokens, wanted: Sequence[Representation], gradients: Sequence[Vectors]
    ) -> NDArray[np.float32]:
        """Attributions, (len(gradients), rows, width), of functions with these gradients at the rows' keys."""

        def linearised(rows: Ids, batch: TokenBatch) -> list[torch.Tensor]:
            vectors = self.encoder.forward(batch, wanted, predict=False)[1]
            keys = torch.cat([vectors[representation] for representation in wanted], dim=1)
            return [(keys * torch.from_numpy(one[rows]).to(keys.device)).sum(dim=1) for one in gradients]

        return attribute(self.embeddings, tokens, linearised, batch_size=self.batch_size)


def _digests(tokens: PaddedTokens) -> list[bytes]:
    rows = np.concatenate([column.numpy() for column in tokens.columns.values()], axis=1)
    return [hashlib.blake2b(row.tobytes(), digest_size=16).digest() for row in rows]


class TfidfReader:
    """Unit-length TF-IDF vectors over the commonest of the model's own tokens. It knows nothing else of the model."""

    def __init__(
        self, encoder: TransformersModel, stored: Sequence[TextInput], representations: Sequence[Representation]
    ) -> None:
        self._encoder, self._representations, self._size = encoder, representations, len(Vocabulary.of(encoder))
        parts = (tokenize(encoder, stored[start : start + 2048]) for start in range(0, len(stored), 2048))
        counts = vstack([self._counts(part) for part in parts])
        rows_with = np.asarray((counts > 0).sum(axis=0)).ravel()
        self._terms = np.argsort(-rows_with, kind="stable")[: max(1, min(TFIDF_TERMS, np.count_nonzero(rows_with)))]
        self._idf = (1 + np.log((1 + len(stored)) / (1 + rows_with[self._terms]))).astype(np.float32)
        self.keys = self._vectors(counts)

    def _counts(self, tokens: PaddedTokens) -> csr_array:
        ids = tokens.columns["input_ids"].numpy()[tokens.content]
        places = (np.nonzero(tokens.content)[0], ids)
        return csr_array((np.ones(len(ids), np.float32), places), shape=(len(tokens), self._size))

    def _vectors(self, counts: csr_array) -> Vectors:
        weights = counts[:, self._terms].toarray() * self._idf
        return np.asarray(weights / np.maximum(np.linalg.norm(weights, axis=1, keepdims=True), 1e-12), np.float32)

    def vectors(self, tokens: PaddedTokens) -> dict[Representation, Vectors]:
        """One vector serves for every representation."""
        return dict.fromkeys(self._representations, self._vectors(self._counts(tokens)))

    def encode(self, inputs: Sequence[TextInput]) -> dict[Representation, Vectors]:
        return self.vectors(tokenize(self._encoder, inputs))

    def vector_scores(
        self, tokens: PaddedTokens, wanted: Sequence[Representation], gradients: Sequence[Vectors]
    ) -> NDArray[np.float32]:
        """The size of the gradient with respect to each token's count, holding the vector's length fixed."""
        column = np.full(self._size, -1)
        column[self._terms] = np.arange(len(self._terms))
        columns = column[tokens.columns["input_ids"].numpy()]
        sizes = np.take_along_axis(np.abs(np.stack(gradients)) * self._idf, np.maximum(columns, 0)[None], axis=2)
        return np.asarray(sizes * (columns >= 0), np.float32)

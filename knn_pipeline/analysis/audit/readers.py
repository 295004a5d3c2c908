"""What turns perturbed tokens into outputs, vectors and gradients: a model, or TF-IDF as a control."""

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer

from knn_pipeline.analysis.audit.perturbing import Noise, PaddedTokens, Scores, attribute, embedding_rms
from knn_pipeline.datastore.search.keys import Vectors
from knn_pipeline.errors import ModelError
from knn_pipeline.models.interface import Embeddings
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.tokens import TokenBatch
from knn_pipeline.models.transformer.variants import Vocabulary, token_embeddings
from knn_pipeline.scoring.heads import Head
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import Representation, TextInput

Outputs = NDArray[np.float32]
"""(rows, outputs) logits. For a model that generates freely, one column with the id of its first token."""
TFIDF_TERMS = 4_096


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
        self.embeddings, self.vocabulary = token_embeddings(encoder), Vocabulary.of(encoder)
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

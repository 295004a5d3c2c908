"""Encodes rows on demand: each text once, in pieces on disk from which a killed run resumes."""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import safetensors.numpy
from numpy.typing import NDArray

from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.rows import TEXT, Rows
from knn_pipeline.errors import DatastoreError, ModelError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.drafts import write_errors
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.models.interface import Encoder
from knn_pipeline.progress import progress
from knn_pipeline.scoring.vote import Ids, Vectors
from knn_pipeline.types import Precision, Representation

# Asked for among the representations, this gives the log-odds of all the model's outputs.
LOG_ODDS = Representation(0, "ffn_output", "first")
_PIECE_ROWS = {"cpu": 512, "accelerator": 4_096}
_PIECES = 256
_MOST_PIECE_BYTES = 2**27


class KeyCache:
    """The vectors of texts, found by their hashes.

    Attributes:
        rows: They gain the model's answers as those become known.
    """

    def __init__(self, rows: Rows, encoder: Encoder, precision: Precision, folder: Path | None = None) -> None:
        """`folder` holds the pieces. Without one they go to the package's cache, unless there is only one."""
        self.rows, self.encoder, self.precision, self._folder = rows, encoder, precision, folder
        self._keys: dict[Representation, list[tuple[Ids, Keys]]] = {}
        self._checkpoints: list[tuple[Ids, Path]] = []

    @classmethod
    def of_datastore(cls, contents: DatastoreContents, encoder: Encoder) -> "KeyCache":
        """A cache for the rows of `contents` that knows the keys which it holds."""
        cache = cls(contents.rows, encoder, contents.info.precision)
        cache._keys = {name: [(contents.rows.identity.texts, keys)] for name, keys in contents.stored_keys.items()}
        return cache

    def for_rows(self, rows: Rows) -> "KeyCache":
        """A cache for other rows, which shares this one's keys and checkpoints."""
        other = copy.copy(self)
        other.rows = rows
        return other

    def for_model(self, encoder: Encoder) -> "KeyCache":
        """An empty cache for another model, whose checkpoints are discarded with this one's."""
        other = KeyCache(self.rows, encoder, self.precision)
        other._checkpoints = self._checkpoints
        return other

    def adopt(self, other: "KeyCache") -> None:
        """Use the keys and answers that another cache of the same model has. Its checkpoints stay its own."""
        for representation, known in other._keys.items():
            self._keys.setdefault(representation, []).extend(known)
        answers = other.rows.answers
        answered = np.flatnonzero(answers.ids >= 0)
        self._record(other.rows.identity.texts[answered], [answers.names[i] for i in answers.ids[answered]])

    def remember(self, texts: Ids, representation: Representation, vectors: Vectors) -> None:
        self._keys.setdefault(representation, []).append((texts, Keys([vectors])))

    def has(self, representations: Sequence[Representation]) -> NDArray[np.bool_]:
        """Which rows have been encoded at all of these."""
        found = np.ones(len(self.rows), bool)
        for representation in representations:
            known = [texts for texts, _ in self._keys.get(representation, [])]
            found &= np.isin(self.rows.identity.texts, np.concatenate([np.empty(0, np.int64), *known]))
        return found

    def keys(self, representation: Representation, rows: Ids) -> Keys:
        """The keys of rows that have been encoded. Equal texts get the very same key."""
        return _find(self._keys[representation], self.rows.identity.texts[rows])

    def read(self, representation: Representation) -> Vectors:
        """A copy of all rows' vectors from `folder`, which leaves none of the files' pages in the process's memory."""
        name = str(representation)
        pieces = [(texts, Keys([Blob.mapped(path).arrays()[name]])) for texts, path in self._checkpoints]
        return _find(pieces, self.rows.identity.texts).take(np.arange(len(self.rows)))

    def encode(self, rows: Ids, representations: Sequence[Representation], *, predict: bool) -> None:
        """Encode those of `rows` that lack one of the representations or, with `predict`, the model's answer."""
        texts = self.rows.identity.texts
        # A regression has no answers that an explanation could agree with.
        predict = predict and self.encoder.head.kind != "regression"
        lacking = predict & (self.rows.answers.ids[rows] < 0) | ~self.has(representations)[rows]
        if not lacking.any():
            return
        todo = rows[lacking][np.unique(texts[rows[lacking]], return_index=True)[1]]
        # Pieces of like length need almost no padding.
        todo = todo[np.argsort(pc.binary_length(self.rows.table[TEXT]).to_numpy()[todo], kind="stable")]
        pieces = [blob.arrays() for blob in self._pieces(todo, sorted(representations), predict)]
        for name in representations:
            self._keys.setdefault(name, []).append((texts[todo], Keys([piece[str(name)] for piece in pieces])))
        if predict:
            self._record(texts[todo], [answer for piece in pieces for answer in json.loads(piece["answers"].tobytes())])

    def discard_checkpoints(self) -> None:
        """The cache is empty afterwards, since Windows cannot delete a file that is mapped."""
        self._keys.clear()
        for _, path in self._checkpoints:
            with suppress(OSError):
                path.unlink()

    def _record(self, texts: Ids, answers: Sequence[str]) -> None:
        """Give these answers to every row that has one of the texts."""
        answer_of, stored = dict(zip(texts.tolist(), answers, strict=True)), self.rows.identity.texts
        rows = np.flatnonzero(np.isin(stored, texts))
        updated = self.rows.answers.updated(rows, [answer_of[text] for text in stored[rows].tolist()])
        self.rows = replace(self.rows, answers=updated)

    def _pieces(self, todo: Ids, representations: list[Representation], predict: bool) -> Iterator[Blob]:
        usual = _PIECE_ROWS["cpu" if self.encoder.device.type == "cpu" else "accelerator"]
        most = max(1, _MOST_PIECE_BYTES // (4 * self.encoder.hidden_size * len(representations)))
        size = min(max(usual, len(todo) // _PIECES), most)
        make = self._checkpointed if len(todo) > size or self._folder else self._piece
        with progress("Encoding", len(todo)) as advance:
            for piece in np.split(todo, range(size, len(todo), size)):
                yield make(piece, representations, predict)
                advance(len(piece))

    def _checkpointed(self, rows: Ids, representations: list[Representation], predict: bool) -> Blob:
        recipe = (self.encoder.vector_fingerprint, self.encoder.head, self.precision, representations, predict)
        texts = self.rows.identity.texts[rows]
        digest = hashlib.sha256(repr(recipe).encode() + texts.tobytes()).hexdigest()
        path = (self._folder or cache_folder() / "unfinished") / f"{digest[:32]}.safetensors"
        self._checkpoints.append((texts, path))
        while True:  # A build of the same rows in another process may discard the file at any time.
            with suppress(FileNotFoundError):
                return Blob.mapped(path)
            piece = self._piece(rows, representations, predict)
            with write_errors(path.parent, "KNN_PIPELINE_CACHE", error=DatastoreError):
                piece.write(path)

    def _piece(self, rows: Ids, representations: list[Representation], predict: bool) -> Blob:
        inputs = self.rows.inputs(rows)
        hidden = [name for name in representations if name != LOG_ODDS]
        scores = len(hidden) < len(representations)
        encoded = self.encoder.encode(inputs, hidden, predict=predict or scores, precision=self.precision)
        for representation, vectors in encoded.vectors.items():
            if not (finite := np.isfinite(vectors).all(axis=1)).all():
                raise ModelError(
                    f"The model gave NaN or infinity at {representation} on {inputs[int(finite.argmin())].text!r:.80}. "
                    'Load it in float32, and pass precision="exact" (--precision exact).'
                )
        names = self.encoder.predictions(encoded).names if predict else None
        arrays = {str(name): np.ascontiguousarray(keys) for name, keys in encoded.vectors.items()}
        if scores and encoded.logits is not None:
            arrays[str(LOG_ODDS)] = self.encoder.head.all_log_odds(encoded.logits).astype(np.float32)
        return Blob(safetensors.numpy.save({"answers": np.frombuffer(json.dumps(names).encode(), np.uint8), **arrays}))


def _find(known: Sequence[tuple[Ids, Keys]], texts: Ids) -> Keys:
    """The keys of the texts with these hashes. `known` pairs hashes with their keys, of which none is a selection."""
    hashes, first = np.unique(np.concatenate([hashes for hashes, _ in known]), return_index=True)
    places = np.searchsorted(hashes, texts)
    assert np.array_equal(hashes[places], texts), "some of these rows have not been encoded"
    return Keys([shard for _, keys in known for shard in keys.shards], first[places])

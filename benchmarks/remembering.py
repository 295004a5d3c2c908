"""Keeps what the models made of each text on disk, so that a benchmark's many datastores run each text once."""

import atexit
import hashlib
import pickle
from pathlib import Path

from knn_pipeline.models.interface import Encoded
from knn_pipeline.models.transformer.model import TransformersModel


def remember_in(folder: Path) -> None:
    """From now on every transformers model looks a text up before it runs it. Time nothing after this."""
    folder.mkdir(parents=True, exist_ok=True)
    encode, tables = TransformersModel.encode, dict[str, dict]()

    def remembered(self, inputs, representations, *, predict=True, **options):
        name = hashlib.sha256(self.vector_fingerprint.encode()).hexdigest()[:16]
        if name not in tables:
            path = folder / f"{name}.pickle"
            tables[name] = pickle.loads(path.read_bytes()) if path.exists() else {}
        known, wanted = tables[name], set(representations)

        def has(one):
            return one in known and wanted <= known[one].vectors.keys() and (known[one].labels or not predict)

        if new := [one for one in dict.fromkeys(inputs) if not has(one)]:
            also = wanted.union(*(known[one].vectors for one in new if one in known))
            scored = predict or any(known[one].labels for one in new if one in known)
            found = encode(self, new, sorted(also), predict=scored, **options)
            known.update((one, found.take([place])) for place, one in enumerate(new))
        if not inputs:
            return encode(self, inputs, representations, predict=predict, **options)
        unwanted = {} if predict else {"labels": None, "scores": None, "logits": None}
        rows = (known[one] for one in inputs)
        return Encoded.joined(
            [Encoded(**vars(row) | unwanted | {"vectors": {r: row.vectors[r] for r in wanted}}) for row in rows]
        )

    def save():
        for name, known in tables.items():
            (folder / f"{name}.draft").write_bytes(pickle.dumps(known))
            (folder / f"{name}.draft").replace(folder / f"{name}.pickle")

    TransformersModel.encode = remembered
    atexit.register(save)

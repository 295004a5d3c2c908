"""Keeps what the models made of each text on disk, so that a benchmark's many datastores run each text once."""

import json
import pickle
import sqlite3
from pathlib import Path

from knn_pipeline.models.interface import Encoded
from knn_pipeline.models.transformer.model import TransformersModel


def remember_in(folder: Path) -> None:
    """From now on every transformers model looks a text up before it runs it. Time nothing after this."""
    folder.mkdir(parents=True, exist_ok=True)
    encode = TransformersModel.encode
    table = sqlite3.connect(folder / "outputs.sqlite", timeout=60, check_same_thread=False)
    table.execute("create table if not exists outputs (input text primary key, output blob)")

    def remembered(self, inputs, representations, *, predict=True, **options):
        keys, wanted = {one: json.dumps([self.vector_fingerprint, *one]) for one in inputs}, set(representations)
        rows = {one: table.execute("select output from outputs where input = ?", [keys[one]]) for one in keys}
        known = {one: pickle.loads(output) for one, found in rows.items() for (output,) in found}

        def has(one):
            return one in known and wanted <= known[one].vectors.keys() and (known[one].labels or not predict)

        if new := [one for one in keys if not has(one)]:
            also = wanted.union(*(known[one].vectors for one in new if one in known))
            scored = predict or any(known[one].labels for one in new if one in known)
            found = encode(self, new, sorted(also), predict=scored, **options)
            known.update((one, found.take([place])) for place, one in enumerate(new))
            with table:
                table.executemany(
                    "replace into outputs values (?, ?)", [(keys[x], pickle.dumps(known[x])) for x in new]
                )
        if not inputs:
            return encode(self, inputs, representations, predict=predict, **options)
        unwanted = {} if predict else {"labels": None, "scores": None, "logits": None}
        rows = (known[one] for one in inputs)
        return Encoded.joined(
            [Encoded(**vars(row) | unwanted | {"vectors": {r: row.vectors[r] for r in wanted}}) for row in rows]
        )

    TransformersModel.encode = remembered

"""Texts that have a line with a colour and a line with an animal. The classifier decides by the colour."""

import numpy as np

from knn_pipeline import Datastore
from tests.analysis.audit.world import ANIMALS, COLOURS, FILLERS

NAMES = [f"{kind} {number}" for kind in ("colour", "animal") for number in range(3)]


def rows(size, seed):
    generator, table = np.random.default_rng(seed), []
    for colour, animal in generator.integers(3, size=(size, 2)):
        words = generator.choice(COLOURS[colour]), generator.choice(ANIMALS[animal])
        lines = [" ".join(np.insert(generator.choice(FILLERS, 4).astype("U5"), 2, word)) for word in words]
        table.append(
            {
                "text": "\n".join(generator.permutation(lines)),
                "reason": [NAMES[colour], NAMES[3 + animal]],
                "animal": NAMES[3 + animal],
            }
        )
    return table


def edits(table):
    """Each text twice: with another colour, and with another animal."""
    swaps = [{word: kinds[i - 1][0] for i, kind in enumerate(kinds) for word in kind} for kinds in (COLOURS, ANIMALS)]
    return [
        {"text": row["text"], "edited_text": " ".join(swap.get(w, w) for w in row["text"].split(" ")), "reason": reason}
        for row in table
        for swap, reason in zip(swaps, row["reason"], strict=True)
    ]


def build(table, model, columns, **options):
    settings = {"layer": 1, "site": "ffn_output", "k": 8, "temperature": 5.0, "precision": "exact", "device": "cpu"}
    return Datastore.build(table, model=model, label_columns=columns, **settings, **options)

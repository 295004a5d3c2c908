"""Starve three intents of Banking77, mend the model with 200 more rows, and count the errors that go."""

from functools import cache

import numpy as np
import pandas as pd

from benchmarks.discovery.finetuning import Tuner
from knn_pipeline import discover, select
from knn_pipeline.models.transformer.model import TransformersModel

TRAINING_SIZES, VALIDATION, POOL, ADDED = (2_500, 5_000), 2_500, 2_500, 200
STARVED, ROWS_OF_A_STARVED = 3, 2


@cache
def tuner_of(files):
    tuner = Tuner(files.banking("test")["label"], files.cached)
    for split in ("train", "test"):
        tuner.prepare(split, files.banking(split)["text"].tolist())
    return tuner


def starved_split(files, seed, size=TRAINING_SIZES[0]):
    """The starved intents, and three tables cut from the training file. The test file only measures."""
    rows = files.banking("train").sample(frac=1, random_state=seed)
    training, validation, pool = rows[:size], rows[-POOL - VALIDATION : -POOL], rows[-POOL:]
    sizes = rows["label"].value_counts().sort_index()
    starved = np.random.default_rng(seed).choice(sizes.index[sizes >= 100], STARVED, replace=False).tolist()
    kept = ~training["label"].isin(starved) | (training.groupby("label").cumcount() < ROWS_OF_A_STARVED)
    return starved, training[kept], validation, pool


def first_model(files, seed, size=TRAINING_SIZES[0]):
    tuner = tuner_of(files)
    model = files.cached(f"model-{seed}-{size}", lambda: tuner.train(starved_split(files, seed, size)[1], seed))
    return TransformersModel(model, tuner.tokenizer)


def digest(*tables):
    return pd.util.hash_pandas_object(pd.concat(tables)).sum()


def errors_removed(files, seeds):
    for size in TRAINING_SIZES:
        for seed in seeds:
            yield from _run(files, seed, size)


def _run(files, seed, size):
    starved, training, validation, pool = starved_split(files, seed, size)
    test, tuner, encoder = files.banking("test"), tuner_of(files), first_model(files, seed, size)

    def errors(model):
        said = np.array(tuner.labels)[tuner.probabilities(model, test["text"].tolist()).argmax(axis=1)]
        return said != test["label"].to_numpy()

    found = discover(validation, model=encoder, gold_column="label")
    evaluation = pd.concat([validation, test])
    picks = {
        "select": select(pool[["text"]], discovery=found, rows=ADDED, exclude=evaluation, model=encoder).rows,
        "least confident": np.argsort(tuner.probabilities(encoder.model, pool["text"].tolist()).max(axis=1))[:ADDED],
        "random": np.random.default_rng(seed).choice(len(pool), ADDED, replace=False),
    }
    before, is_starved = errors(encoder.model), test["label"].isin(starved).to_numpy()
    for way, rows in picks.items():
        more = pd.concat([training, pool.iloc[rows]])
        after = files.cached(f"errors-{seed}-{digest(more)}", lambda more=more: errors(tuner.train(more, seed)))
        yield {
            "of": f"{size:,} training rows, {way}",
            "groups": len(found.groups),
            "errors before": before.sum(),
            "starved before": before[is_starved].sum(),
            "starved rows picked": pool.iloc[rows]["label"].isin(starved).sum(),
            "errors removed": before.sum() - after.sum(),
            "of starved intents": before[is_starved].sum() - after[is_starved].sum(),
        }

"""Label the 150 rows of `--to-label` with their intents. How accurate is their datastore on other rows?"""

from dataclasses import replace

import numpy as np

from benchmarks.discovery import planted, whole_way
from knn_pipeline import Datastore, evaluate
from knn_pipeline.analysis.discovery.discovering import find_groups
from knn_pipeline.analysis.discovery.labelling import first_rows

LABELLED, TESTED = 150, 500


def accuracy(files, seeds):
    """The intent model's sheet is made with gold, and the sentiment model's without."""
    table, unseen = files.banking("test"), whole_way.starved_split(files, 0)[-1]
    for model in ("intents", "sentiment"):
        encoder, seen = planted.encoder_of(files, model), planted.embedded(files, "banking77", model)
        if model == "intents":
            seen = replace(
                planted.with_errors(seen, table["label"].to_numpy() != seen.predictions), gold=table["label"]
            )
        for seed in seeds:
            groups = [one for one in find_groups(seen, seed=seed).groups if one.kind == "similar"]
            sheet = first_rows(seen, groups, LABELLED, seed=seed)
            ways = {
                "--to-label": list(sheet),
                "random": np.random.default_rng(seed).choice(len(table), LABELLED, replace=False),
            }
            tested = unseen.sample(TESTED, random_state=seed)
            figures = {way: _accuracy(files, model, encoder, table.iloc[rows], tested) for way, rows in ways.items()}
            yield {"of": f"{model} model", **figures}


def _accuracy(files, model, encoder, stored, tested):
    def measure():
        store = Datastore.build(stored, model=encoder, label_columns="label")
        return evaluate(tested, datastore=store, model=encoder)["label"]["accuracy"]

    return files.cached(f"accuracy-{model}-{whole_way.digest(stored, tested)}", measure)

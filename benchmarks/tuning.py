"""What `build` reaches with no settings given, on rows that it never saw.

python -m benchmarks.tuning goemotions|banking77|blimp DATA [--model MODEL] [--projection none|whiten|lda]

DATA is the folder of the authors' files. Without --projection, tuning chooses between plain and half-whitened keys.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.goemotions import load_goemotions
from knn_pipeline import Datastore, evaluate
from knn_pipeline.corpora.acceptability import ACCEPTABLE
from knn_pipeline.datastore.store import encoder_for
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.types import Projection, TextInput
from knn_pipeline.views.terminal import print_json

app = typer.Typer()
_FIGURES = ("rows", "accuracy", "ece", "ece_if_calibrated", "agreement", "intervals", "baseline")


def figures(store: Datastore, test: Any) -> dict[str, Any]:
    ((name, found),) = evaluate(test, datastore=store, evidence="none").items()
    return {"settings": store.label_sets[name]["settings"]} | {key: found[key] for key in _FIGURES}


def probes(store: Datastore, train: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    """The accuracy of a logistic regression on each vector that the keys hold, and on all of them together."""
    places, inputs = store.contents.label_sets["category"].settings.representations, [*train["text"], *test["text"]]
    encoded = encoder_for(store).encode([TextInput(text) for text in inputs], places, predict=False)
    tables = {str(place): encoded.vectors[place] for place in places}
    if len(places) > 1:
        tables["joined"] = np.hstack(list(tables.values()))
    return {
        name: make_pipeline(StandardScaler(), LogisticRegression(max_iter=1_000))
        .fit(vectors[: len(train)], train["category"])
        .score(vectors[len(train) :], test["category"])
        for name, vectors in tables.items()
    }


@app.command()
def goemotions(data: Path, model: str = EXAMPLE_MODEL, projection: Projection | None = None) -> None:
    """The comments with one positive or negative emotion."""
    store = Datastore.build(load_goemotions(data), model=model, label_columns="emotion", projection=projection)
    print_json(figures(store, load_goemotions(data, split="test")))


@app.command()
def banking77(data: Path, model: str = EXAMPLE_MODEL, projection: Projection | None = None, seed: int = 0) -> None:
    """Ten random training rows of each intent, beside logistic probes that are fitted to the same rows."""
    train = pd.read_csv(data / "train.csv").groupby("category").sample(10, random_state=seed)
    test = pd.read_csv(data / "test.csv")
    store = Datastore.build(train, model=model, label_columns="category", projection=projection)
    print_json(figures(store, test) | {"probes": probes(store, train, test)})


@app.command()
def blimp(data: Path, model: str = EXAMPLE_MODEL, projection: Projection | None = None, pairs: int = 950) -> None:
    """The 67 paradigms, on the reproduction's reporting half, from the first of its stored pairs of each."""
    table = pd.concat(pd.read_json(path, lines=True) for path in sorted(data.glob("*.jsonl*")))
    table["pair"] = table["UID"] + "/" + table["pairID"].astype(str)
    good = table.assign(text=table["sentence_good"], paradigm=ACCEPTABLE)
    rows = pd.concat([good, table.assign(text=table["sentence_bad"], paradigm=table["UID"])])
    train, test = (
        rows.loc[rows["pairID"].between(first, last), ["text", "paradigm", "pair"]]
        for first, last in ((50, 49 + pairs), (25, 49))
    )
    options = {"label_columns": "paradigm", "null_label": ACCEPTABLE, "group_column": "pair"}
    print_json(figures(Datastore.build(train, model=model, projection=projection, **options), test))


if __name__ == "__main__":
    app()

"""python -m benchmarks.names {cebab,example,banking,nli} --data FOLDER --work FOLDER

Reasons from names alone, and the curve of accuracy against rows labelled, with and without names. The names and
descriptions were written once, by a model, and the method was chosen on training rows.
"""

import argparse
import json
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from scipy.special import logit
from transformers import pipeline

from benchmarks.effects import cebab
from benchmarks.effects.measures import Judge, mean
from benchmarks.remembering import remember_in
from knn_pipeline import Datastore, load
from knn_pipeline.registration import EXAMPLE_MODEL

ROOT = Path(__file__).parents[1]
TEXTS, UNLABELLED, NLI_TEXTS = 200, 300, 30
NLI_MODEL = "facebook/bart-large-mnli"
CEBAB = {
    "food positive": ("good food", "The food was tasty, fresh and well cooked."),
    "food negative": ("bad food", "The food was bland, cold or badly cooked."),
    "service positive": ("good service", "The staff were friendly, quick and attentive."),
    "service negative": ("bad service", "The staff were rude, slow or careless."),
    "ambiance positive": ("pleasant ambiance", "The decor and the atmosphere were lovely."),
    "ambiance negative": ("unpleasant ambiance", "The decor and the atmosphere were dreary."),
    "noise positive": ("pleasantly quiet", "It was quiet enough to enjoy a conversation."),
    "noise negative": ("too noisy", "It was so loud that we could not talk."),
}


def answers(store: Datastore, texts: pd.Series, **options) -> list[dict]:
    return load(store, **options)(list(texts), max_neighbors=0)


def figures(results: list[dict], held: list[set[str]]) -> dict[str, object]:
    """How often the first candidate is right, a reason is stated, and all that is stated is then right."""
    found = [result["explanations"]["reason"] for result in results]
    first = [bool(one["effects"]) and one["effects"][0]["label"] in own for one, own in zip(found, held, strict=True)]
    right = [set(one["because"]) <= own for one, own in zip(found, held, strict=True) if one["because"]]
    shares = {"first": first, "stated": [bool(one["because"]) for one in found], "stated_right": right}
    return {name: mean(values, np.arange(len(values))) if values else None for name, values in shares.items()}


def without_names(rows: pd.DataFrame, model) -> Datastore:
    """Built from codes in place of the labels, which get their names back afterwards."""
    lists = rows.reason.map(lambda cell: [cell] if isinstance(cell, str) else cell)
    codes = {name: f"c{i}" for i, name in enumerate(sorted(set(lists.sum())))}
    coded = rows[["text"]].assign(reason=[[codes[name] for name in cell] for cell in lists])
    store = Datastore.build(coded, model=model, label_columns="reason")
    store.rename_labels({code: name for name, code in codes.items()})
    return store


def on_cebab(data: Path):
    """All decisive edits, and a random sample for the first reason."""
    train, texts, edits = cebab.read(data / "cebab", "dev")
    renamed = {name: label for label, (name, _) in CEBAB.items()}
    train = train[train.reasons != ""].sample(frac=1, random_state=0)
    train["reason"] = [[CEBAB[label][0] for label in cell.split(";")] for cell in train.reasons]
    several = edits.base_id.isin(texts.id[texts.reasons.str.contains(";")])
    removals = edits[(edits.counterfactual_value == "unknown") & several]
    sample = list(texts.id.sample(TEXTS, random_state=0))
    texts = texts[texts.id.isin([*removals.base_id, *removals.counterfactual_id, *sample])]
    said = load(model=EXAMPLE_MODEL)(list(texts.text), evidence="none", max_neighbors=0)
    texts = texts.assign(logit=[logit(one["score"]) * (1 if one["label"] == "POSITIVE" else -1) for one in said])
    judge = Judge(texts, removals)
    asked = judge.texts.loc[list(dict.fromkeys([*sample, *judge.removals().query("decisive").base_id]))]

    def measured(store: Datastore) -> dict[str, object]:
        results = dict(zip(asked.index, answers(store, asked.text), strict=True))
        ranked = {
            name: {renamed[one["label"]]: one["effect"] for one in result["explanations"]["reason"]["effects"]}
            for name, result in results.items()
        }
        with_reason = [name for name in sample if asked.held[name]]
        held = [{CEBAB[label][0] for label in asked.held[name]} for name in with_reason]
        stated = figures([results[name] for name in with_reason], held)
        return judge.decisive(ranked) | judge.first_reasons({name: ranked[name] for name in sample}) | stated

    names = list(renamed)
    yield "names", measured(Datastore.from_reasons(names, model=EXAMPLE_MODEL))
    yield "descriptions", measured(Datastore.from_reasons(dict(CEBAB.values()), model=EXAMPLE_MODEL))
    for count in (50, 200):
        rows, store = train[["text", "reason"]][:count], Datastore.from_reasons(names, model=EXAMPLE_MODEL)
        store.add(rows)
        yield f"names and {count} rows", measured(store)
        yield f"{count} rows and no names", measured(without_names(rows, EXAMPLE_MODEL))


def on_example(data: Path):
    train, texts = (
        pd.read_csv(ROOT / path, sep="\t", quoting=3)
        for path in ("knn_pipeline/example/reviews.tsv", "tests/example/held_out.tsv")
    )
    texts = texts[texts.reason != "no reason"]
    names, held = sorted(set(texts.reason)), [{reason} for reason in texts.reason]
    three = train[train.reason.isin(names)].sample(frac=1, random_state=0).groupby("reason").head(3)
    examples = three.groupby("reason").text.agg(list).to_dict()
    for title, store in {
        "names": Datastore.from_reasons(names, model=EXAMPLE_MODEL),
        "names and texts": Datastore.from_reasons(
            names, model=EXAMPLE_MODEL, data=train.sample(UNLABELLED, random_state=0)
        ),
        "names and 3 examples each": Datastore.from_reasons(examples, model=EXAMPLE_MODEL),
        "3 rows each": Datastore.build(three, model=EXAMPLE_MODEL, label_columns="reason"),
        "3 rows each and no names": without_names(three, EXAMPLE_MODEL),
    }.items():
        yield title, figures(answers(store, texts.text), held)


def on_banking(data: Path):
    """The model is a function that prefers longer texts, so it knows no intent and only the names can tell them."""

    def model(texts: list[str]) -> list[dict[str, float]]:
        return [{"query": (score := 0.95 + 0.049 * min(len(text) / 300, 1)), "other": 1 - score} for text in texts]

    train, texts = (pd.read_csv(data / "banking77" / f"{split}.csv") for split in ("train", "test"))
    names, texts = sorted(set(train.category)), texts.sample(TEXTS, random_state=0)
    train = train.sample(500, random_state=0).rename(columns={"category": "reason"})

    def measured(store: Datastore) -> dict[str, object]:
        return figures(answers(store, texts.text, model=model), [{reason} for reason in texts.category])

    yield "names", measured(Datastore.from_reasons(names, model=model))
    store, done = Datastore.from_reasons(names, model=model, data=train), 0
    yield "names and texts", measured(store)
    for count in (50, 200, 500):
        offered, done = store.to_confirm(count - done), count
        sources = [train[train.text.str.contains(row["text"][1:-1], regex=False)] for row in offered]
        store.relabel({row["id"]: own.reason.iloc[0] for row, own in zip(offered, sources, strict=True) if len(own)})
        yield f"names, texts and {count} corrections", measured(store)
        yield f"{count} rows and no names", measured(without_names(train[:count], model))


def beside_nli(data: Path):
    """Banking77's names, beside `zero-shot-classification` with its default model. Times leave out the loading."""
    texts = pd.read_csv(data / "banking77" / "test.csv")
    names, texts = sorted(set(texts.category)), texts.sample(TEXTS, random_state=0)[:NLI_TEXTS]
    explain = load(Datastore.from_reasons(names, model=EXAMPLE_MODEL))
    nli, spaced = pipeline("zero-shot-classification", NLI_MODEL), [name.replace("_", " ") for name in names]
    for title, first in {
        "names": lambda asked: [one["explanations"]["reason"]["effects"][0]["label"] for one in explain(asked)],
        "nli": lambda asked: [names[spaced.index(one["labels"][0])] for one in nli(asked, spaced, batch_size=77)],
    }.items():
        start, right = perf_counter(), first(list(texts.text)) == texts.category.to_numpy()
        yield title, {"seconds": round(perf_counter() - start, 1), "first": mean(right, np.arange(len(right)))}


if __name__ == "__main__":
    parts = {"cebab": on_cebab, "example": on_example, "banking": on_banking, "nli": beside_nli}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    arguments = parser.parse_args()
    if "nli" not in arguments.parts:
        remember_in(arguments.work / "outputs")
    for part in arguments.parts:
        for title, found in parts[part](arguments.data):
            print(json.dumps({"data": part, "from": title} | found), flush=True)

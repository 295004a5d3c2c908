"""python -m benchmarks.effects {cebab,captum,what-if,stars,mams} --data FOLDER --work FOLDER

`--data` holds `cebab/` and `mams/`. Datastores, results and the trained model are kept in `--work` and used again.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.metrics import f1_score

import knn_pipeline
from benchmarks.effects import cebab, counterfactuals
from benchmarks.effects.measures import Judge, mean
from benchmarks.remembering import remember_in
from knn_pipeline.registration import EXAMPLE_MODEL

EDITS = {"what-if": 600, "stars": 300}


def pipeline_for(rows: pd.DataFrame, model: str | Path, folder: Path, precision: str):
    if not folder.exists():
        table = rows.loc[rows.reasons != "", ["text", "reasons"]]
        knn_pipeline.Datastore.build(table, model=model, label_columns="reasons", label_separator=";", out=folder)
    return knn_pipeline.load(folder, precision=precision)


def explained(explain, texts: pd.DataFrame, path: Path) -> dict[str, dict]:
    """Each text's result. `texts` gains the model's logit."""
    if not path.exists():
        path.write_text(json.dumps(dict(zip(texts.id, explain(list(texts.text), max_neighbors=1), strict=True))))
    results = json.loads(path.read_text())
    texts["logit"] = [logit(r["score"]) * (1 if r["label"] == "POSITIVE" else -1) for r in results.values()]
    return results


def scores(results: dict[str, dict], key: str, value: str) -> dict[str, dict[str, float]]:
    return {
        name: {one["label"]: one[value] for one in r["explanations"]["reasons"][key]} for name, r in results.items()
    }


def presence(results: dict[str, dict], texts: pd.DataFrame) -> dict[str, float]:
    """A reason that is not listed counts as a presence of 0."""
    held = texts.reasons.str.get_dummies(";")
    said = pd.DataFrame(scores(results, "effects", "presence").values()).reindex(columns=held.columns).fillna(0)
    held, said = (table.to_numpy()[held.any(axis=1)].ravel() for table in (held, said))
    return {
        "f1": round(f1_score(held, said > 0.5), 3),
        "ece": round(knn_pipeline.expected_calibration_error(said, held), 3),
    }


def warning_and_errors(results: dict[str, dict], texts: pd.DataFrame) -> dict[str, object]:
    """How often the model is wrong with and without the warning `against_prediction`."""
    warned = np.array(["against_prediction" in r["explanations"]["reasons"]["warnings"] for r in results.values()])
    wrong, known = np.array([r["label"] for r in results.values()]) != texts.sentiment, texts.sentiment != ""
    return {
        name: {"rows": int(rows.sum()), "wrong": mean(wrong[rows], texts.original_id[rows])}
        for name, rows in (("warned", known & warned), ("others", known & ~warned))
    }


def run(part: str, data: Path, work: Path, split: str, precision: str) -> dict[str, object]:
    if part == "mams":
        stored, texts = (pd.read_csv(data / "mams" / f"{name}.csv") for name in ("train", "val"))
        texts = texts.assign(id=texts.index.map(str), original_id=texts.index)
        name, edits = "mams", None
    else:
        stored, texts, edits = cebab.read(data / "cebab", split)
        name = f"{'stars' if part == 'stars' else 'cebab'}-{split}"
    model = work / "stars" if part == "stars" else EXAMPLE_MODEL
    if part == "stars" and not model.exists():
        rated = stored.loc[stored.stars.str.isdigit(), ["text", "stars"]]
        recipe = {"epochs": 2, "batch_size": 16, "learning_rate": 5e-5}
        knn_pipeline.train_classifier(
            rated, model="google-bert/bert-base-uncased", out=model, label_column="stars", **recipe
        )
    explain = pipeline_for(stored, model, work / f"{name}-store", precision)
    if part in ("what-if", "stars"):
        return counterfactuals.measure(explain, stored, texts, edits.sample(EDITS[part], random_state=0), precision)

    results = explained(explain, texts, work / f"{name}-{precision}.json")
    judge = Judge(texts, edits)
    methods = {"effects": scores(results, "effects", "effect"), "whole text": scores(results, "labels", "score")}
    if part == "captum":
        from benchmarks.effects.attribution import by_integrated_gradients

        methods["integrated gradients"] = {
            base: by_integrated_gradients(
                explain.model, explain.tokenizer, judge.texts.text[base], results[base], "reasons"
            )
            for base in dict.fromkeys(judge.removals().query("decisive").base_id)
        }
        return {method: judge.decisive(found) for method, found in methods.items()}
    figures = {method: judge.first_reasons(found) for method, found in methods.items()}
    if edits is not None:
        figures = {m: figures[m] | judge.decisive(found) | judge.correlation(found) for m, found in methods.items()}
        figures["against_prediction"] = warning_and_errors(results, texts)
    return figures | {"presence": presence(results, texts)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cebab", "captum", "what-if", "stars", "mams"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--split", choices=["dev", "train"], default="dev")
    parser.add_argument("--precision", choices=["exact", "fast"], default="exact")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    remember_in(arguments.work / "outputs")
    print(json.dumps(run(**vars(arguments))))

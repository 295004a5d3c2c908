"""Does the report find what it should, and nothing else? Prints its figures as JSON.

    python -m benchmarks.report --data FOLDER --only errors cebab
    python -m benchmarks.report --only random flipped scale

errors   GoEmotions: how well the risk tells the model's errors with no gold, and how many of the first suspect gold
         labels were flipped on purpose. The method was chosen with `--split train`.
cebab    The findings on CEBaB's dev split, each beside the error rate on the rows that people gave those reasons.
random   How often a tiny model's errors, tagged at random and stored with a background, give a finding.
flipped  Gives 5% of the example's single-reason rows a wrong reason, and scores the datastore's check of itself.
scale    Peak memory and page size for a tenth of --rows and for all, on a tiny model (Linux only).

FOLDER holds `goemotions` (the authors' TSV files) and `cebab` (as `benchmarks.effects` reads it).
"""

import argparse
import json
import logging
import multiprocessing
import random
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import knn_pipeline
from benchmarks.effects import cebab as cebab_data
from benchmarks.goemotions import load_goemotions
from knn_pipeline.example import REVIEWS, SETTINGS
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.tables.reader import read_table
from tests.analysis.report.reviews import FAULT, reviews, trained

STORED_ROWS = 3_000
TUNING_ROWS = 2_000
FLIPPED_SHARE = 0.05
OTHER_CLASS = {"positive": "negative", "negative": "positive"}


def with_mean(runs):
    return {"mean": pd.DataFrame(runs).mean().round(3).to_dict(), "runs": runs}


def errors(options, work):
    train, test = (load_goemotions(options.data / "goemotions", split=s).to_pandas() for s in ("train", "test"))
    runs = []
    for seed in range(options.seeds):
        shuffled = train.sample(frac=1, random_state=seed)
        store = knn_pipeline.Datastore.build(shuffled[:STORED_ROWS], model=EXAMPLE_MODEL, label_columns="emotion")
        rows = (test if options.split == "test" else shuffled[-TUNING_ROWS:]).reset_index(drop=True)
        quick = {"datastore": store, "evidence": "none", "check_rows": 0}
        listed = knn_pipeline.report(rows[["text"]], review_rows=len(rows), **quick).likely_errors
        risk = pd.Series({one.row - 1: one.score for one in listed})  # Near-copies are listed once.
        said = pd.DataFrame(knn_pipeline.load(store)(list(rows.text), evidence="none", max_neighbors=0))
        wrong = said.label.str.lower() != rows.sentiment

        flips = np.random.default_rng(seed).random(len(rows)) < FLIPPED_SHARE
        gold = rows.sentiment.where(~flips, rows.sentiment.map(OTHER_CLASS))
        suspects = knn_pipeline.report(rows.assign(gold=gold), gold_column="gold", **quick).suspect_gold
        surest = said.score[said.label.str.lower() != gold].nlargest(len(suspects)).index
        runs.append(
            {
                "rows": len(risk),
                "error_rate": wrong.mean(),
                "auroc": roc_auc_score(wrong[risk.index], risk),
                "auroc_of_confidence": roc_auc_score(wrong[risk.index], -said.score[risk.index]),
                "wrong_of_first_50": wrong[risk.index[:50]].mean(),
                "wrong_of_least_confident_50": wrong[said.score.nsmallest(50).index].mean(),
                "flipped_of_50_suspects": flips[[one.row - 1 for one in suspects]].mean(),
                "flipped_of_50_surest_errors": flips[surest].mean(),
            }
        )
    return with_mean(runs)


def cebab(options, work):
    stored, texts, _ = cebab_data.read(options.data / "cebab", "dev")
    store = options.datastore or knn_pipeline.Datastore.build(
        stored[stored.reasons != ""], model=EXAMPLE_MODEL, label_columns="reasons", label_separator=";"
    )
    rows = texts[texts.sentiment != ""]
    found = knn_pipeline.report(rows, datastore=store, gold_column="sentiment", group_column="original_id")
    if options.pages:
        knn_pipeline.save_report(found, options.pages / "cebab.html", overwrite=True)
    said = knn_pipeline.load(store)(list(rows.text), evidence="none", max_neighbors=0)
    wrong, held = rows.sentiment != [one["label"] for one in said], rows.reasons.str.get_dummies(";")
    findings = [
        {
            **one.model_dump(include={"labels", "counted_by", "rows", "p_value"}),
            "error_rate": one.error_rate.value,
            "other_error_rate": one.other_error_rate.value,
            "rows_by_peoples_labels": int((inside := held[one.labels].all(axis=1)).sum()),
            "error_rate_by_peoples_labels": wrong[inside].mean(),
            "other_error_rate_by_peoples_labels": wrong[~inside].mean(),
        }
        for one in found.findings
    ]
    return {"rows": found.rows, "errors": found.errors, "findings": findings}


def random_tags(options, work):
    model, named = TransformersModel.load(trained(work, FAULT)), 0
    for seed in range(options.runs):
        draw, rows = random.Random(seed), reviews(180, seed=seed)
        tagged = [{"text": row["text"], "reason": draw.choice("abc")} for row in rows if row["reason"] == FAULT]
        background = [row["text"] for row in rows if row["reason"] != FAULT][:60]
        store = knn_pipeline.Datastore.build(tagged, model=model, label_columns="reason", background=background)
        table = rows + reviews(120, seed=options.runs + seed)
        named += bool(knn_pipeline.report(table, datastore=store, gold_column="gold", check_rows=0).findings)
    return {"runs": options.runs, "with_a_finding": named}


def flipped(options, work):
    clean = [row for row in read_table(REVIEWS).arrow.to_pylist() if ";" not in row["reason"]]
    names, runs = sorted({row["reason"] for row in clean}), []
    for seed in range(options.seeds):
        rows, draw = [dict(row) for row in clean], random.Random(seed)
        wrong = set(draw.sample(range(len(rows)), round(FLIPPED_SHARE * len(rows))))
        for i in sorted(wrong):
            rows[i]["reason"] = draw.choice([name for name in names if name != rows[i]["reason"]])
        store = knn_pipeline.Datastore.build(rows, model=EXAMPLE_MODEL, label_columns="reason", **SETTINGS)
        hits = [one.row.id in wrong for one in knn_pipeline.check_datastore(store).label_sets["reason"].suspects]
        runs.append(
            {
                "rows": len(rows),
                "flipped": len(wrong),
                "findings": len(hits),
                "precision": sum(hits) / max(len(hits), 1),
                "recall": sum(hits) / len(wrong),
                "precision_of_first_20": sum(hits[:20]) / max(len(hits[:20]), 1),
            }
        )
    return with_mean(runs)


def scale(options, work):
    model, runs = trained(work / "model", FAULT), []
    knn_pipeline.Datastore.build(reviews(600, seed=0), model=model, label_columns="reason", out=work / "store")
    for count in (options.rows // 10, options.rows):
        pd.DataFrame(reviews(count, seed=1)).to_csv(table := work / f"{count}.csv", index=False)
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            runs.append(process.submit(measured_report, table, work / "store").result())
    return runs


def measured_report(table, store):
    found = knn_pipeline.report(table, datastore=store, gold_column="gold", slice_columns="shop")
    knn_pipeline.save_report(found, page := table.with_suffix(".html"))
    # Unlike getrusage's, this peak does not start from the parent's.
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return {"rows": found.rows, "peak_mb": round(peak / 1e6), "page_mb": round(page.stat().st_size / 1e6, 1)}


def main():
    parts = {"errors": errors, "cebab": cebab, "random": random_tags, "flipped": flipped, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--split", choices=["train", "test"], default="test", help="the rows that errors judges")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=int, default=100, help="of random")
    parser.add_argument("--rows", type=int, default=100_000, help="of scale")
    parser.add_argument("--datastore", help="for cebab, one that was built already from train_exclusive")
    parser.add_argument("--pages", type=Path, help="a folder in which to keep cebab's page")
    options = parser.parse_args()
    if {"errors", "cebab"} & set(options.only) and not options.data:
        parser.error("errors and cebab need --data")
    logging.getLogger("knn_pipeline").setLevel(logging.ERROR)
    figures = {}
    for name in options.only:
        with tempfile.TemporaryDirectory() as work:
            figures[name] = parts[name](options, Path(work))
        print(f"{name}: {json.dumps(figures[name])}", file=sys.stderr)
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()

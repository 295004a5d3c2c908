"""`what_if_table` on a shortcut that is planted in a tiny model, and beside people's edits of CEBaB."""

import random

import numpy as np
import pandas as pd
import torch

from benchmarks.effects import cebab
from knn_pipeline import Datastore, what_if_table
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.types import TextInput
from tests.analysis.report.reviews import WORDS
from tests.tiny_models import tiny_classifier

SHORTCUT, IGNORED, BACKGROUND = "fun", "late", "cheap"
TRAINING_ROWS, TEST_ROWS, STEPS, TABLES = 1_000, 100, 120, 10
SETTINGS = {"layer": 1, "site": "ffn_input", "pooling": "mean", "k": 12, "temperature": 5.0, "embedder": "model"}


def planted(files, seeds):
    """Only bad reviews have the shortcut's sentence. The ignored reason and the background come with either class."""
    for seed in seeds:
        draw = random.Random(seed)
        training = _reviews(draw, TRAINING_ROWS, shortcut=0.5)
        store, edited = _store(training, draw, seed), files.work / "edited.csv"
        tests = [_reviews(draw, TEST_ROWS, shortcut=0) for _ in range(TABLES)]
        before = what_if_table(tests[0], datastore=store, add=SHORTCUT)
        ignored = [what_if_table(rows, datastore=store, add=IGNORED, seed=i) for i, rows in enumerate(tests)]
        more = []
        for edit in ("add", "remove"):
            what_if_table(training, datastore=store, output=edited, overwrite=True, **{edit: SHORTCUT})
            more += pd.read_csv(edited).to_dict("records")
        mended = _store(training + more, draw, seed)
        after = what_if_table(tests[0], datastore=mended, add=SHORTCUT)
        yield {
            "of": "a tiny model",
            "caught": before.matters,
            "changed": before.changed.value,
            "control": before.control.value,
            "matters after training": after.matters,
            "changed after training": after.changed.value,
            "the ignored reason matters": np.mean([one.matters for one in ignored]),
            "it changes": np.mean([one.changed.value for one in ignored]),
        }


def cebab_explainer(files):
    if not (folder := files.work / "cebab-dev-store").exists():
        stored, options = (
            cebab.read(files.data / "cebab", "dev")[0],
            {"label_columns": "reasons", "label_separator": ";"},
        )
        Datastore.build(stored, model=EXAMPLE_MODEL, **options).save_pretrained(folder)
    return Explainer.open(folder)


def aspects(files, seeds):
    """The mean change of the positive score when a review gains an aspect, by `what_if_table` and by people's edits."""
    explainer, edits = cebab_explainer(files), cebab.read(files.data / "cebab", "dev")[2]
    gained = edits[(edits.base_value == "unknown") & edits.counterfactual_value.isin(["Positive", "Negative"])]
    for (aspect, value), pairs in gained.groupby(["aspect", "counterfactual_value"]):
        pairs = pairs.drop_duplicates("base_text")
        ours = what_if_table(
            pairs.base_text.tolist(), datastore=explainer, add=cebab.reason(aspect, value), seed=seeds[0]
        )
        before, after = (
            explainer.encoder.head.scores(explainer.encoder.predict(list(map(TextInput, texts))).logits)[:, 1]
            for texts in (pairs.base_text, pairs.counterfactual_text)
        )
        people = {"people": (after - before).mean(), "its standard error": pd.Series(after - before).sem()}
        yield {
            "of": cebab.reason(aspect, value),
            "rows": ours.rows,
            "what-if": ours.score_changes["POSITIVE"],
            **people,
        }


def _sentence(draw, *reasons):
    return " ".join(draw.choice(WORDS[reason]) for reason in reasons).capitalize() + "."


def _reviews(draw, count, *, shortcut):
    """Three words of opinion, each of which fits the class four times in five, and some sentences on other things."""
    rows = []
    for label in draw.choices((0, 1), k=count):
        opinion = [("broken", "tasty")[label == (draw.random() < 0.8)] for _ in range(3)]
        chances = {IGNORED: 0.3, BACKGROUND: 0.3, SHORTCUT: shortcut * (label == 0)}
        sentences = [_sentence(draw, *[reason] * 3) for reason, chance in chances.items() if draw.random() < chance]
        sentences.insert(draw.randint(0, len(sentences)), _sentence(draw, *opinion))
        rows.append({"text": " ".join(sentences), "label": label})
    return rows


def _store(training, draw, seed):
    model, tokenizer = tiny_classifier(id2label={0: "bad", 1: "good"}, initializer_range=0.05)
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"], batch = 2e-3 * (1 - step / STEPS), draw.sample(training, 32)
        tokens = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        model(**tokens, labels=torch.tensor([row["label"] for row in batch])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    rows = [{"text": _sentence(draw, *[one] * 3), "reason": one} for one in (SHORTCUT, IGNORED, BACKGROUND) * 30]
    options = {"label_columns": "reason", "null_label": BACKGROUND, **SETTINGS}
    return Datastore.build(rows, model=model.eval(), tokenizer=tokenizer, **options)

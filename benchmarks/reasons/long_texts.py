"""One sentence that matters among many that do not, in made-up reviews, in contracts and in Chinese reviews."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import knn_pipeline
from benchmarks.reasons.unknown import explanations, pipeline_for, share, stated_and_right
from knn_pipeline.models.sentence_encoder import MULTILINGUAL_EMBEDDER
from knn_pipeline.models.transformer.model import TransformersModel

COMPLAINTS = Path(__file__).with_name("complaints.tsv")
WINDOW = 8


def reviews(explain, sentences: int, count: int, *, deciding: bool = False) -> list[tuple[str, str, str]]:
    """(text, complaint, reason): a complaint at a random place in background, where the model says NEGATIVE.

    The model says that of most background too. With `deciding`, it says POSITIVE of the text without the complaint.
    """

    def label(parts: list[str]) -> str:
        return explain(" ".join(parts), evidence="none")["label"]

    background = Path(__file__).with_name("background.txt").read_text(encoding="utf-8").splitlines()
    if deciding:
        background += Path(__file__).with_name("more_background.txt").read_text(encoding="utf-8").splitlines()
        background = [one for one in background if label([one]) == "POSITIVE"]
    rows, draw, made = pd.read_csv(COMPLAINTS, sep="\t", quoting=3), random.Random(sentences), []
    for complaint, reason in rows.sample(frac=1, random_state=0).itertuples(index=False):
        parts = (rest := draw.sample(background, sentences - 1)).copy()
        parts.insert(draw.randrange(sentences), complaint)
        if len(made) < count and label(parts) == "NEGATIVE" and (not deciding or label(rest) == "POSITIVE"):
            made.append((" ".join(parts), complaint, reason))
    return made


def one_complaint(_: Path) -> dict[str, object]:
    explain = knn_pipeline.load()
    made = reviews(explain, 20, 48)
    found = list(zip(explanations(explain, [text for text, *_ in made]), made, strict=True))
    tops = [(max(one["passages"], key=lambda passage: passage["effect"]), row) for one, row in found]
    return {
        "just its reason": share(one["because"] == [reason] for one, (*_, reason) in found),
        "another reason": share(bool(set(one["because"]) - {reason}) for one, (*_, reason) in found),
        "top passage": share(text[top["start"] : top["end"]] in complaint for top, (text, complaint, _) in tops),
    }


def search(_: Path, *, deciding: bool = False) -> dict[str, object]:
    """Beside leaving each passage out in turn. Tokens are counted as the model is asked, before any are remembered."""
    explain, encode, asked, found = knn_pipeline.load(), TransformersModel.encode, set(), []

    def counted(self, inputs, *arguments, **options):
        asked.update(one.text for one in inputs if self.model is explain.model)
        return encode(self, inputs, *arguments, **options)

    TransformersModel.encode = counted
    for text, complaint, _ in reviews(explain, 40, 20 if deciding else 34, deciding=deciding):
        asked.clear()
        passages = explain(text)["passages"]
        whole, *parts = map(len, explain.tokenizer([text, *asked])["input_ids"])
        rests = [f"{text[: one['start']]}{text[one['end'] :].lstrip()}".strip() for one in passages]
        scores = logit([one["target"]["score"] for one in explain([text, *rests], evidence="none", target="NEGATIVE")])
        lost, planted = scores[0] - scores[1:], [text[one["start"] : one["end"]] in complaint for one in passages]
        top = np.argmax([one["effect"] for one in passages])
        found.append((lost.argmax() == top, planted[top], planted[lost.argmax()], sum(parts) / whole))
    TransformersModel.encode = encode
    same, by_effects, by_leaving_out, passes = zip(*found, strict=True)
    return {
        "same top passage": share(same),
        "the complaint is top": {"effects": share(by_effects), "leaving out": share(by_leaving_out)},
        "passes": round(float(np.mean(passes)), 1),
    }


def contracts(data: Path) -> dict[str, object]:
    """Windows of sentences from terms of service, classified as unfair or fair. Fold 0 is held out."""
    rows = pd.read_csv(data / "unfair_tos" / "sentences.csv.gz").fillna("")
    windows = rows.groupby(["document", rows.position // WINDOW]).agg(
        text=("text", " ".join),
        fold=("fold", "first"),
        unfair=("unfair", "max"),
        reasons=("reasons", lambda cells: {one for cell in cells for one in cell.split(";") if one}),
    )
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), min_df=2), LogisticRegression(C=30))
    train, test = windows[windows.fold != 0], windows[windows.fold == 0]
    model.fit(train.text, train.unfair.map({0: "fair", 1: "unfair"}))
    unfair, fair = (rows[(rows.fold != 0) & (rows.unfair == flag)] for flag in (1, 0))
    stored = pd.concat([unfair.sample(400, random_state=0), fair.sample(200, random_state=0).assign(reasons="none")])
    flagged = test[(model.predict(test.text) == "unfair") & (test.unfair == 1)].sample(50, random_state=0)
    found = explanations(pipeline_for(stored, model, null_label="none"), flagged.text)
    return stated_and_right(found, flagged.reasons) | {"words": int(flagged.text.str.split().str.len().median())}


def chinese(data: Path) -> dict[str, object]:
    """Restaurant reviews with aspects, and a classifier of five stars against fewer, on characters and their pairs."""
    rows = pd.read_csv(data / "asap_zh" / "reviews.csv").dropna(subset="reasons").sample(frac=1, random_state=0)
    coarse = rows.reasons.str.replace(r"_\S+", "", regex=True)
    rows["reasons"] = coarse.map(lambda cell: ";".join(sorted(set(cell.split(";")))))
    train, test = rows[60:], rows[:60]
    model = make_pipeline(TfidfVectorizer(analyzer="char", ngram_range=(1, 2)), LogisticRegression(C=30))
    model.fit(train.text, np.where(train.stars == 5, "five stars", "fewer"))
    found = explanations(pipeline_for(train, model, embedder=MULTILINGUAL_EMBEDDER), test.text)
    held = [set(cell.split(";")) for cell in test.reasons]
    first = share(one["effects"][0]["label"] in own for one, own in zip(found, held, strict=True))
    return stated_and_right(found, held) | {"first held": first}

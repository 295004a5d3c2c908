"""python -m benchmarks.any_model {function,moderation,xquad,hotpotqa} --data FOLDER --work FOLDER [--rows N]

Effects for a bare function, for one output of a moderation model, and for generated answers. Rows are drawn at random
with a fixed seed. `--data` holds `cebab/`, `toxic_spans/`, `xquad/` and `hotpotqa/`. The models' outputs are kept in
`--work`, so a run that was interrupted resumes.
"""

import argparse
import json
import re
import shelve
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit
from scipy.stats import binomtest
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler

import knn_pipeline
from benchmarks.effects import cebab
from benchmarks.effects.measures import Judge, figure, mean
from benchmarks.remembering import remember_in
from knn_pipeline.cutting import split
from knn_pipeline.pipeline import explainer_of
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.types import TextInput

OUTPUTS = {"insult": "insult", "threat": "threat", "identity": "identity_hate", "profan": "obscene"}
PROMPT = "Read the text and answer the question.\n\n{text}\n\nQuestion: {text_pair}"
ABLATIONS = 64


def share(hits) -> dict[str, object]:
    """With Wilson's 95% interval."""
    low, high = binomtest(int(sum(hits)), len(hits)).proportion_ci(method="wilson")
    return {"hits": int(sum(hits)), "of": len(hits), "interval": [round(low, 2), round(high, 2)]}


def top(result) -> tuple[int, int]:
    best = max(result["passages"], key=lambda passage: passage["effect"])
    return best["start"], best["end"]


def overlaps(part, spans) -> bool:
    return any(start < part[1] and part[0] < end for start, end in spans)


def function(data: Path, **_) -> dict[str, object]:
    """The stored rows and decisive edits of `benchmarks.effects cebab`, with the model itself and only its scores."""
    stored, texts, edits = cebab.read(data / "cebab", "dev")
    stored = stored.loc[stored.reasons != "", ["text", "reasons"]]
    classifier = explainer_of(knn_pipeline.load(model=EXAMPLE_MODEL)).encoder

    def scores(batch: list[str]) -> list[dict[str, float]]:
        table = classifier.head.scores(classifier.predict(list(map(TextInput, batch))).logits)
        return [dict(zip(classifier.head.names, row, strict=True)) for row in table]

    texts["logit"] = [logit(one["POSITIVE"]) for one in scores(list(texts.text))]
    judge = Judge(texts, edits)
    decisive, right = judge.removals().query("decisive"), {}
    for name, model in (("local", EXAMPLE_MODEL), ("function", scores)):
        store = knn_pipeline.Datastore.build(stored, model=model, label_columns="reasons", label_separator=";")
        found = knn_pipeline.load(store)(list(judge.texts.text[decisive.base_id]))
        first = [[effect["label"] for effect in one["explanations"]["reasons"]["effects"]][:1] for one in found]
        right[name] = np.array([one == [reason] for one, reason in zip(first, decisive.reason, strict=True)], float)
    right["difference"] = right["function"] - right["local"]
    return {"edits": len(decisive)} | {name: mean(hits, decisive.original_id) for name, hits in right.items()}


def moderation(data: Path, rows: int, **_) -> dict[str, object]:
    """For each type of span, comments of several passages that have one. `chance` is that of a random passage."""
    comments = pd.read_json(data / "toxic_spans" / "comments.jsonl.gz", lines=True).sample(frac=1, random_state=0)
    explain, figures, everything = knn_pipeline.load(model="unitary/toxic-bert"), {}, []
    for kind, target in OUTPUTS.items():
        hits, chances = [], []
        for text, spans in zip(comments.text, comments.spans, strict=True):
            spans = [(span["start"], span["end"]) for span in spans if kind in span["type"]]
            if spans and len(hits) < rows and len(split(TextInput(text), at_commas=False)) > 1:
                result = explain(text, target=target)
                hits.append(overlaps(top(result), spans))
                chances.append(np.mean([overlaps((one["start"], one["end"]), spans) for one in result["passages"]]))
        figures[target], everything = share(hits) | {"chance": round(np.mean(chances), 2)}, everything + hits
    return figures | {"all": share(everything)}


def questions(data: Path, name: str):
    """Each as its context, its question, its answer, and where the supporting parts lie."""
    table = pd.read_json(next((data / name).glob("*.jsonl.gz")), lines=True).sample(frac=1, random_state=0)
    for row in table.itertuples():
        if name == "xquad":
            one = row.questions[row.Index % len(row.questions)]
            yield row.context, one["question"], one["answer"], [(one["start"], one["start"] + len(one["answer"]))]
        elif row.answer not in ("yes", "no"):
            sentences = [sentence.strip() for sentence in row.sentences]
            starts = np.cumsum([0, *(len(sentence) + 1 for sentence in sentences)])
            yield (
                " ".join(sentences),
                row.question,
                row.answer,
                [(starts[i], starts[i + 1] - 1) for i in row.supporting],
            )


def answers(data: Path, work: Path, rows: int, part: str, model: str, left_out: int, lasso: int) -> dict[str, object]:
    """`rows` right answers. The first `left_out` and `lasso` also get those methods, on the same passages.

    Passages are also left out wherever the effects miss, since only there can that method be ahead.
    """
    explain = knn_pipeline.load(model=model, prompt=PROMPT, chat="Instruct" in model, max_length=4_096)
    encoder, draw = explainer_of(explain).encoder, np.random.default_rng(0)
    run, scored, found, asked = encoder.log_odds, set(), [], 0

    def log_odds(inputs, targets, **options):
        scored.update(inputs)
        keys = [json.dumps([model, *one, target]) for one, target in zip(inputs, targets, strict=True)]
        with shelve.open(work / "answers") as known:
            if new := [i for i, key in enumerate(keys) if key not in known]:
                scores = run([inputs[i] for i in new], targets[new], **options)
                known.update(zip([keys[i] for i in new], scores, strict=True))
            return np.array([known[key] for key in keys])

    def tokens(inputs) -> int:
        """Of the distinct prompts, with nothing taken off for their common beginnings."""
        return sum(
            len(explain.tokenizer(PROMPT.format(**one._asdict()), verbose=False).input_ids) for one in set(inputs)
        )

    encoder.log_odds = log_odds
    for context, question, gold, spans in questions(data, part):
        if len(found) == rows:
            break
        asked, answer = asked + 1, encoder.predict([TextInput(context, question)]).labels[0]
        if re.findall(r"\w+", answer.lower()) != re.findall(r"\w+", gold.lower()):
            continue
        scored.clear()
        result = explain({"text": context, "text_pair": question})
        if len(parts := [(passage["start"], passage["end"]) for passage in result["passages"]]) < 2:
            continue

        def kept(masks, parts=parts, context=context, question=question):
            texts = (" ".join(context[a:b] for (a, b), keep in zip(parts, mask, strict=True) if keep) for mask in masks)
            return [TextInput(text, question) for text in texts]

        masks = draw.random((ABLATIONS, len(parts))) < 0.5
        row = {"passages": len(parts), "ours": tokens(scored), "theirs": tokens(kept(masks))}
        row["effects"] = overlaps(top(result), spans)
        if len(found) < left_out or not row["effects"]:
            without = log_odds(kept(~np.eye(len(parts), dtype=bool)), np.array([answer] * len(parts)))
            row["left out"] = overlaps(parts[without.argmin()], spans)
        if len(found) < lasso:
            # ContextCite (Cohen-Wang et al., 2024): a lasso from random halves of the passages to the answer's logit.
            logits = logit(np.exp(log_odds(kept(masks), np.array([answer] * ABLATIONS))).clip(1e-300, 1 - 1e-9))
            scaler, length = StandardScaler().fit(masks), len(explain.tokenizer(answer).input_ids)
            weights = Lasso(alpha=0.01).fit(scaler.transform(masks), logits / length).coef_ / scaler.scale_
            row["lasso"] = overlaps(parts[weights.argmax()], spans)
        print(json.dumps(row), file=sys.stderr, flush=True)
        found.append(row)
    table = pd.DataFrame(found)
    figures = {"asked": asked, "passages": table.passages.mean(), "effects": share(table.effects)}
    for name, first in (("left out", table[:left_out]), ("lasso", table[:lasso])):
        figures[name] = {"effects": share(first.effects), "theirs": share(first[name])} if len(first) else None
    figures["misses that leaving out gets"] = sum(row["left out"] for row in found if not row["effects"])
    return figures | {"tokens": figure(lambda rows: table.ours[rows].sum() / table.theirs[rows].sum(), table.index)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["function", "moderation", "xquad", "hotpotqa"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=25)
    parser.add_argument("--left-out", type=int, default=25)
    parser.add_argument("--lasso", type=int, default=25)
    parser.add_argument("--model", default="google/flan-t5-small")
    arguments = parser.parse_args()
    remember_in(arguments.work / "outputs")
    print(json.dumps({"function": function, "moderation": moderation}.get(arguments.part, answers)(**vars(arguments))))

"""python -m benchmarks.any_model {function,moderation,xquad,hotpotqa} --data FOLDER [--rows N]

Effects for a bare function, for one output of a moderation model, and for generated answers. Rows are drawn at random
with a fixed seed. `--data` holds `cebab/`, `toxic_spans/`, `xquad/` and `hotpotqa/`.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import transformers
from scipy.special import logit
from scipy.stats import binomtest
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler

import knn_pipeline
from benchmarks.effects import cebab
from benchmarks.effects.measures import Judge, mean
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


def function(data: Path, rows: int, **_) -> dict[str, object]:
    """The same stored rows, once with the model itself and once with only its scores."""
    stored, texts, edits = cebab.read(data / "cebab", "dev")
    stored = stored.loc[stored.reasons != "", ["text", "reasons"]].sample(rows, random_state=0)
    stock = transformers.pipeline("text-classification", model=EXAMPLE_MODEL, top_k=None)
    removals = edits[edits.counterfactual_value == "unknown"]
    removals = removals[removals.base_id.isin(texts.id[texts.reasons.str.contains(";")])]
    texts = texts[texts.id.isin({*removals.base_id, *removals.counterfactual_id})].copy()
    said = knn_pipeline.load(model=stock)(list(texts.text), evidence="none")
    texts["logit"] = [logit(one["score"]) * (1 if one["label"] == "POSITIVE" else -1) for one in said]
    judge = Judge(texts, removals)
    decisive, right = judge.removals().query("decisive"), {}
    for name, model in (("local", stock), ("function", lambda batch: stock(batch))):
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
            if spans and len(hits) < rows and len((result := explain(text, target=target))["passages"]) > 1:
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


def answers(data: Path, rows: int, part: str, model: str, compared: int) -> dict[str, object]:
    """`rows` right answers, of which the first `compared` also get the other methods, on the same passages."""
    explain = knn_pipeline.load(model=model, prompt=PROMPT, chat="Instruct" in model, max_length=4_096)
    encoder, draw = explainer_of(explain).encoder, np.random.default_rng(0)
    hits, tokens, counted, asked = {"ours": [], "left out": [], "contextcite": []}, [], [], 0
    score = encoder.log_odds

    def counting(inputs, targets, **options):
        """The tokens of the distinct prompts, with nothing taken off for their common beginnings."""
        counted.append(sum(len(explain.tokenizer(PROMPT.format(**one._asdict())).input_ids) for one in set(inputs)))
        return score(inputs, targets, **options)

    encoder.log_odds = counting
    for context, question, gold, spans in questions(data, part):
        if len(tokens) == rows:
            break
        one, asked = {"text": context, "text_pair": question}, asked + 1
        answer = encoder.predict([TextInput(context, question)]).labels[0]
        if re.findall(r"\w+", answer.lower()) != re.findall(r"\w+", gold.lower()):
            continue
        counted.clear()
        result = explain(one)
        if len(parts := [(passage["start"], passage["end"]) for passage in result["passages"]]) < 2:
            continue
        hits["ours"].append(overlaps(top(result), spans))
        masks = draw.random((ABLATIONS, len(parts))) < 0.5

        def kept(masks, parts=parts, context=context, question=question):
            texts = (" ".join(context[a:b] for (a, b), keep in zip(parts, mask, strict=True) if keep) for mask in masks)
            return [TextInput(text, question) for text in texts]

        theirs = sum(len(explain.tokenizer(PROMPT.format(**one._asdict())).input_ids) for one in kept(masks))
        tokens.append((sum(counted), theirs, len(parts)))
        if len(tokens) <= compared:
            without = score(kept(~np.eye(len(parts), dtype=bool)), np.array([answer] * len(parts)))
            hits["left out"].append(overlaps(parts[without.argmin()], spans))
            # ContextCite (Cohen-Wang et al., 2024): a lasso from random halves of the passages to the answer's logit.
            logits = logit(np.exp(score(kept(masks), np.array([answer] * ABLATIONS))).clip(1e-300, 1 - 1e-9))
            scaler, length = StandardScaler().fit(masks), len(explain.tokenizer(answer).input_ids)
            weights = Lasso(alpha=0.01).fit(scaler.transform(masks), logits / length).coef_ / scaler.scale_
            hits["contextcite"].append(overlaps(parts[weights.argmax()], spans))
    ours, theirs, passages = np.array(tokens).T
    hits["ours, compared"] = hits["ours"][:compared]
    figures = {name: share(found) for name, found in hits.items() if found}
    return figures | {"asked": asked, "passages": passages.mean(), "tokens": mean(ours / theirs, range(len(ours)))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["function", "moderation", "xquad", "hotpotqa"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=30)
    parser.add_argument("--compared", type=int, default=30)
    parser.add_argument("--model", default="google/flan-t5-small")
    arguments = parser.parse_args()
    print(json.dumps({"function": function, "moderation": moderation}.get(arguments.part, answers)(**vars(arguments))))

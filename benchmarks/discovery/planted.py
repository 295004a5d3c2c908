"""Make the rows of one kind wrong 70% of the time and the rest 8%. Is the first group of that kind?"""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from sklearn.cluster import KMeans
from transformers import AutoModel, AutoTokenizer

from benchmarks.discovery import finetuning, shortcuts, whole_way
from knn_pipeline.analysis.discovery.discovering import find_groups
from knn_pipeline.analysis.discovery.space import embed, with_sentences
from knn_pipeline.analysis.stream import read_all
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.registration import EXAMPLE_MODEL

PLANTED, REST, SHOWN = 0.7, 0.08, 10
FEWEST_OF_A_KIND, SMALLEST_CLUSTER = 40, 10
CLUSTERS = (25, 50, 100)
TABLES = [
    ("banking77", "intents"),
    ("banking77", "sentiment"),
    ("goemotions", "sentiment"),
    ("cebab", "sentiment"),
    ("cebab", "explained sentiment"),  # with a datastore of the training reviews, and evidence="passages"
]


def embedded(files, name, model):
    def run():
        source = shortcuts.cebab_explainer(files) if model.startswith("explained") else encoder_of(files, model)
        return embed(source, read_all(files.kinds(name)[0], Columns()), {"precision": "fast", "evidence": "passages"})

    return files.cached(f"embedded-{name}-{model}", run)


def encoder_of(files, model):
    return whole_way.first_model(files, 0) if model == "intents" else TransformersModel.load(EXAMPLE_MODEL)


def with_errors(seen, wrong):
    return replace(seen, gold_column="gold", errors=wrong.astype(float))


def plantings(kinds, seeds):
    """For each seed, the rows of the planted kind and the rows that are wrong. The kinds take turns."""
    sizes = Counter(kind for own in kinds for kind in own)
    names = np.random.default_rng(seeds[0]).permutation(sorted(k for k in sizes if sizes[k] >= FEWEST_OF_A_KIND))
    for seed in seeds:
        planted = np.array([names[seed % len(names)] in own for own in kinds])
        yield planted, np.random.default_rng(seed).random(len(kinds)) < np.where(planted, PLANTED, REST)


def tables(files):
    """Each table's description, its rows as `discover` sees them, and its kinds."""
    for name, model in TABLES:
        if not files.tables or {name, f"{name}, {model}"} & set(files.tables):
            seen = files.cached(
                f"joined-{name}-{model}",
                lambda name=name, model=model: with_sentences(embedded(files, name, model), encoder_of(files, model)),
            )
            yield f"{name}, {model} model", seen, name


def precision(files, seeds):
    """Every method puts the errors first, so each is judged on which errors it shows."""
    for title, seen, name in tables(files):
        texts, kinds = files.kinds(name)
        sentences = files.cached(f"sentences-{name}", lambda texts=texts: _sentence_embeddings(texts))
        clusterings = {count: KMeans(count, n_init=1, random_state=0).fit_predict(sentences) for count in CLUSTERS}
        for planted, wrong in plantings(kinds, seeds):
            groups = find_groups(with_errors(seen, wrong)).groups
            shown = {
                "discover": groups[0].rows if groups else [],
                **{f"k-means, {k}": _worst_cluster(sentences, own, wrong) for k, own in clusterings.items()},
                "least confident": np.lexsort((-seen.uncertainty, ~wrong)),
            }
            figures = {way: planted[rows[:SHOWN]].sum() / SHOWN for way, rows in shown.items()}
            yield {"of": title, **figures, "F1": _f1(planted, shown["discover"]), "found a group": bool(groups)}


def properties(files, seeds):
    """The planted rows are defined here, and not by the rules that `discover` tries."""
    for title, seen, _ in tables(files):
        words = [re.findall(r"[\w']+", one.text.replace("’", "'")) for one in seen.inputs]
        sizes = np.array([len(one.text) for one in seen.inputs])
        capitals = np.array([any(word.isupper() and len(word) > 1 for word in own) for own in words])
        negated = np.array([any(re.fullmatch(r"not|no|never|\w+n't", word.lower()) for word in own) for own in words])
        for seed in seeds:
            draw = np.random.default_rng(seed)
            long = sizes > np.quantile(sizes, draw.uniform(0.8, 0.95))
            for kind, planted in {"length": long, "capitals": capitals, "negation": negated}.items():
                wrong = draw.random(len(seen)) < np.where(planted, PLANTED, REST)
                f1 = max((_f1(planted, one.rows) for one in find_groups(with_errors(seen, wrong)).groups), default=0)
                yield {"of": f"{title}: {kind}", "rows": planted.sum(), "F1": f1, "F1 of 0.7 or more": f1 >= 0.7}


def false_alarms(files, seeds):
    for title, seen, _ in tables(files):
        for seed in seeds:
            wrong = np.random.default_rng(seed).random(len(seen)) < (0.05, 0.1, 0.2)[seed % 3]
            yield {"of": title, "found a group": bool(find_groups(with_errors(seen, wrong)).groups)}


def _f1(planted, rows):
    return 2 * planted[rows].sum() / (len(rows) + planted.sum())


def _worst_cluster(points, clusters, wrong):
    sizes = np.bincount(clusters)
    rows = np.flatnonzero(clusters == np.argmax(np.bincount(clusters, wrong) / sizes * (sizes >= SMALLEST_CLUSTER)))
    return rows[np.lexsort((-points[rows] @ points[rows[wrong[rows]]].mean(axis=0), ~wrong[rows]))]


@torch.inference_mode()
def _sentence_embeddings(texts):
    tokenizer, model = AutoTokenizer.from_pretrained(finetuning.BASE), AutoModel.from_pretrained(finetuning.BASE)
    order, sums = np.argsort([len(text) for text in texts]), []
    for batch in np.array_split(order, len(texts) // 64):
        tokens = tokenizer([texts[i] for i in batch], padding=True, truncation=True, return_tensors="pt")
        sums.append((model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums)).numpy()[np.argsort(order)]

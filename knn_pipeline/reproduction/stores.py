"""This package's own rule: build a datastore as any user would, and measure it on the reporting half."""

from typing import Any

import pyarrow as pa
from scipy.stats import mannwhitneyu

from knn_pipeline.analysis.evaluation import evaluate
from knn_pipeline.building.fitting import build
from knn_pipeline.building.key_cache import KeyCache
from knn_pipeline.corpora.blimp import NULL_LABELS
from knn_pipeline.datastore import Datastore
from knn_pipeline.explaining.explainer import Explainer, Options
from knn_pipeline.models.interface import Encoder
from knn_pipeline.options import BuildOptions, options_of
from knn_pipeline.reproduction import paper
from knn_pipeline.reproduction.corpus import Corpus, identity_of, inputs_of
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.types import TextInput

STORES: dict[str, dict[str, Any]] = {
    "tuned": {"projection": "none"},
    "whitened": {"projection": "whiten"},
    "lda": {"projection": "lda"},
    "paper-layer4": {**paper.SETTINGS["paradigm"]._asdict(), "pooling": "first", "projection": "none"},
}


def build_store(name: str, corpus: Corpus, encoder: Encoder, known: KeyCache | None, *, seed: int) -> Datastore:
    """Only the stored rows are seen, so tuning cannot have used a held-out one."""
    options = {
        "label_columns": list(NULL_LABELS),
        "null_label": NULL_LABELS,
        "group_column": "pair",
        "keep_columns": "twin",
        "source": "BLiMP (Warstadt et al., 2020), with error types by ERRANT",
        "license": "cc-by-4.0",
        "seed": seed,
    }
    contents, _, cache = build(corpus.stored, encoder, options_of(BuildOptions, options | STORES[name]), known=known)
    cache.discard_checkpoints()
    return Datastore(contents, encoder=encoder)


def measure_store(
    store: Datastore, encoder: Encoder, corpus: Corpus, cola_dev: pa.Table, *, seed: int
) -> dict[str, Any]:
    """For each label set: what `evaluate` gives, the settings, the case studies, and how `support` treats CoLA."""
    reporting, explainer = corpus.held_out.filter(corpus.reporting), Explainer(store, encoder)
    figures = evaluate(reporting, datastore=store, model=encoder, seed=seed)
    support = _support(explainer, reporting, cola_dev)
    explained = explainer.explain([TextInput(text) for text in paper.CASE_STUDIES], Options(max_neighbors=0))
    for name, label_set in store.label_sets.items():
        cases = {
            text: {entry["label"]: entry["score"] for entry in result["explanations"][name]["labels"][:4]}
            for text, result in zip(paper.CASE_STUDIES, explained, strict=True)
        }
        extra = {"settings": label_set["settings"], "part": "reporting", "cases": cases, "support": support[name]}
        figures[name] = extra | figures[name]
    return figures


def _support(explainer: Explainer, blimp: pa.Table, cola: pa.Table) -> dict[str, dict[str, float] | None]:
    """The AUROC is the chance that a BLiMP sentence has more support than a CoLA one, with ties counted half."""
    label_sets = explainer.contents.choose(None)
    near, far = explainer.encode(inputs_of(blimp), label_sets), explainer.encode(inputs_of(cola), label_sets)
    found: dict[str, dict[str, float] | None] = {}
    for label_set in label_sets:
        inside = explainer.vote(label_set, near, own=identity_of(blimp)).support
        outside = explainer.vote(label_set, far).support
        found[label_set.name] = None
        if inside is not None and outside is not None:
            found[label_set.name] = {
                "auroc": float(mannwhitneyu(inside, outside).statistic) / (len(inside) * len(outside)),
                "low_on_blimp": float((inside < LOW_SUPPORT).mean()),
                "low_on_cola": float((outside < LOW_SUPPORT).mean()),
            }
    return found

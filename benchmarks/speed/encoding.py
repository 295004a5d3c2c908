"""The parts that run the model: explaining in bulk and one sentence at a time, and building."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import pipeline

from benchmarks.speed import baselines
from benchmarks.speed.timing import Race, race
from benchmarks.speed.workload import Workload
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.models.transformer.precision import fast_dtype
from knn_pipeline.scoring.ece import expected_calibration_error
from knn_pipeline.types import Precision, TextInput

_PRECISIONS: tuple[Precision, ...] = ("exact", "fast")
_WARM_UP_ROWS = 32


def _classifier(work: Workload) -> Any:
    encoder = work.encoder
    return pipeline("text-classification", model=encoder.model, tokenizer=encoder.tokenizer, device=encoder.device)


def _timed(contenders: dict[str, Callable[[Any], object]], rows: list[Any], rounds: int, **most_rows: int) -> Race:
    """A contender named in `most_rows` gets only the first so many."""
    for contender in contenders.values():
        contender(rows[:_WARM_UP_ROWS])
    given = {name: rows[: most_rows.get(name)] for name in contenders}
    calls = {name: lambda _, name=name: contenders[name](given[name]) for name in contenders}
    return race(calls, rounds=rounds, items={name: len(own) for name, own in given.items()})


def bulk(work: Workload) -> dict[str, Any]:
    """Many sentences in one call, beside classifying them, the by-hand recipe and the device's rate of products."""
    encoder, settings, texts = work.encoder, work.label_set.settings, work.sentences(work.options.sentences)
    store = baselines.flat_store(Dataset(work.contents.rows.table.select(["text", work.label_set.name])), work.keys)
    vote = {"column": work.label_set.name, "k": settings.k, "temperature": settings.temperature}
    contenders: dict[str, Callable[[Any], object]] = {
        "text_classification": partial(_classifier(work), batch_size=baselines.BATCH),
        "by_hand": partial(baselines.ByHand(encoder, settings.layer).explain, store=store, **vote),
        **{precision: partial(work.explain, precision=precision) for precision in _PRECISIONS},
    }
    fast_is = work.fast_becomes([work.representation])
    dtypes = {"exact": torch.float32, "fast": (fast_is == "fast" and fast_dtype(encoder.model)) or torch.float32}
    rates = {dtype: baselines.product_rate(encoder, dtype) for dtype in set(dtypes.values())}
    timed = _timed(contenders, texts, work.options.rounds)
    # The best of two moments: a shared machine can be slow for all of one.
    rates = {dtype: max(rate, baselines.product_rate(encoder, dtype)) for dtype, rate in rates.items()}
    result = timed.to_json() | {"fast_is": fast_is}
    for precision, dtype in dtypes.items():
        limit = 1000 * baselines.operations(encoder, texts) / rates[dtype]
        result[precision] = {
            "times_by_hand": timed.speedup(precision, over="by_hand"),
            "times_text_classification": timed.speedup(precision, over="text_classification"),
            "products": str(dtype),
            "device_gflops": rates[dtype] / 1e9,
            "limit_ms_per_item": limit,
            "share_of_limit": limit / timed.milliseconds()[precision],
        }
    return result


def single(work: Workload) -> dict[str, Any]:
    """One sentence a call, in exact precision. Each round is another sentence."""
    texts, classify = work.sentences(work.options.singles), _classifier(work)
    classify(texts[0]), work.explain(texts[0])
    contenders = {"text_classification": lambda i: classify(texts[i]), "exact": lambda i: work.explain(texts[i])}
    timed = race(contenders, rounds=len(texts))
    return timed.to_json() | {"share_of_text_classification": 1 / timed.speedup("exact", over="text_classification")}


def agreement(work: Workload) -> dict[str, Any]:
    """Whether fast precision changes the answers."""
    rows = work.held_out.slice(0, work.options.agreement_sentences)
    texts, name = rows["text"].to_pylist(), work.label_set.name
    results = {precision: work.explain(texts, precision=precision) for precision in _PRECISIONS}
    tops = {precision: [r["explanations"][name]["labels"][0] for r in found] for precision, found in results.items()}
    figures: dict[str, Any] = {
        "sentences": len(texts),
        "fast_is": work.fast_becomes([work.representation]),
        "predictions_changed": sum(a["label"] != b["label"] for a, b in zip(*results.values(), strict=True)),
        "largest_score_change": max(abs(a["score"] - b["score"]) for a, b in zip(*results.values(), strict=True)),
        "top_reasons_changed": sum(a["label"] != b["label"] for a, b in zip(*tops.values(), strict=True)),
    }
    for precision, top in tops.items():
        right = [said["label"] == gold for said, gold in zip(top, rows[name].to_pylist(), strict=True)]
        ece = expected_calibration_error([said["score"] for said in top], right)
        figures[precision] = {"accuracy": float(np.mean(right)), "ece": ece}
    return figures | {f"{key}_change": figures["fast"][key] - figures["exact"][key] for key in ("accuracy", "ece")}


def build(work: Workload) -> dict[str, Any]:
    """`Datastore.build` with given settings, beside the by-hand recipe, whose time does not depend on the layer.

    A build also checks its precision, calibrates and measures itself, for which it runs some rows through the whole
    model. That weighs on a small table, so it gets `--build-rows`. The recipe and the encoding alone cost the same for
    each row of any table, and get only `--sentences` of them.
    """
    encoder, settings, rows = work.encoder, work.label_set.settings, work.stored_rows(work.options.build_rows)
    given = {name: getattr(settings, name) for name in ("site", "pooling", "k", "temperature")}
    given |= {"model": encoder.model, "tokenizer": encoder.tokenizer, "label_columns": work.label_set.name}
    contenders: dict[str, Callable[[Any], object]] = {"by_hand": baselines.ByHand(encoder, settings.layer).build}
    precisions = {}

    def encode(chosen: list[dict[str, Any]], layer: int) -> object:
        inputs, wanted = [TextInput(row["text"]) for row in chosen], [replace(work.representation, layer=layer)]
        return encoder.encode(inputs, wanted, predict=False, precision=precisions[layer])

    for layer in work.options.build_layers:
        precisions[layer] = work.fast_becomes([replace(work.representation, layer=layer)])
        contenders[f"build_layer_{layer}"] = partial(Datastore.build, layer=layer, device=encoder.device, **given)
        contenders[f"encode_layer_{layer}"] = partial(encode, layer=layer)
    sampled = {name: work.options.sentences for name in contenders if not name.startswith("build")}
    timed = _timed(contenders, rows, work.options.rounds, **sampled)
    speedups = {name: timed.speedup(name, over="by_hand") for name in contenders if name != "by_hand"}
    return dict(timed.to_json(), times_by_hand=speedups, fast_is=precisions)


def captum(work: Workload) -> dict[str, Any]:
    """Captum over a few stored rows, whose number its time grows with, beside explaining over all of them."""
    if find_spec("captum") is None:
        return {"skipped": "captum is not installed"}
    stored = [row["text"] for row in work.stored_rows(work.options.captum_rows)]
    stored = stored[: len(stored) - len(stored) % baselines.BATCH] or stored  # it fails on a batch of fewer than k
    settings = work.label_set.settings
    with tempfile.TemporaryDirectory() as folder:
        search = baselines.captum_search(work.encoder, settings.layer, stored, Path(folder), settings.k)
        timed = _timed({"captum": search, "exact": work.explain}, work.sentences(64), work.options.rounds)
    return dict(timed.to_json(), captum_rows=len(stored), times_captum=timed.speedup("exact", over="captum"))

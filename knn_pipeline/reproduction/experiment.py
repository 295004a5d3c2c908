"""The stages of the experiment: the classifier, the paper's grid, and datastores that this package tunes."""

import hashlib
import json
import os
import platform
import shutil
import sys
import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu
from sklearn.metrics import matthews_corrcoef

from knn_pipeline.analysis.evaluation import evaluate
from knn_pipeline.corpora.blimp import NULL_LABELS, load_blimp
from knn_pipeline.corpora.cola import LABELS, load_cola
from knn_pipeline.datastore.building.fitting import build
from knn_pipeline.datastore.building.key_cache import KeyCache
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.models.interface import Encoder
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.options import BuildOptions, Location, PipelineOptions, ReproduceOptions, options_of, with_options
from knn_pipeline.reproduction import paper
from knn_pipeline.reproduction.corpus import Corpus, identity_of, inputs_of
from knn_pipeline.reproduction.grid import Grid, ablations, by_setting, transfer
from knn_pipeline.reproduction.stages import Stages, write_json
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.tables.writer import write_table
from knn_pipeline.text import KnownLabels
from knn_pipeline.training.classifier import train_classifier
from knn_pipeline.types import DeviceLike, Representation, TextInput

_QUICK_PAIRS = 40
_QUICK_TRAINING_ROWS = 1_000

_BLIMP = {
    "label_columns": list(NULL_LABELS),
    "null_label": NULL_LABELS,
    "group_column": "pair",
    "keep_columns": "twin",
    "source": "BLiMP (Warstadt et al., 2020), with error types by ERRANT",
    "license": "cc-by-4.0",
}
STORES: dict[str, dict[str, Any]] = {
    "tuned": {"projection": "none"},
    "whitened": {"projection": "whiten"},
    "lda": {"projection": "lda"},
    "paper-layer4": {**paper.SETTINGS["paradigm"]._asdict(), "pooling": "first", "projection": "none"},
}


@with_options
def reproduce(out: Location, **options: Unpack[ReproduceOptions]) -> dict[str, Any]:
    """Rerun the experiment of Goto et al. (2024), and measure this package's tuning on the same data.

    Args:
        out: The folder for the results, the model and the datastores. Calling again with it resumes.

    Returns:
        What `results.json` holds.
    """
    model, device, quick, seed = options["model"], options["device"], options["quick"], options["seed"]
    encoder = None if model is None else _load(model, device)
    dev = load_cola(options["cola"], split="validation")
    corpus = Corpus.split(load_blimp(options["blimp"], max_pair_id=_QUICK_PAIRS if quick else None))
    recipe = {
        "model": os.fspath(options["base_model"]) if encoder is None else _digest(encoder.identity.fingerprint),
        "data": _digest([table.to_pydict() for table in (corpus.stored, corpus.held_out, dev)]),
        "quick": quick,
        "seed": seed,
    }
    stages = Stages(Path(out).expanduser(), recipe, overwrite=options["overwrite"])
    seconds = {}
    if encoder is None:
        folder = stages.out.resolve() / "model"
        seconds["training"] = stages.run("training", partial(_train, folder, options))["seconds"]
        encoder = _load(folder, device)
    results = _Experiment(stages, encoder, corpus, dev, seed).results()
    results["seconds"] = seconds | results["seconds"]
    results = {"quick": quick, "seed": seed, **results}
    write_json(results, stages.out / "results.json")
    return results


def _load(model: Location, device: DeviceLike) -> Encoder:
    encoder = TransformersModel.load(model, device=device)
    layers = max(setting.layer for setting in paper.SETTINGS.values())
    if encoder.is_language_model or len(encoder.head.names) != 2 or encoder.num_layers < layers:
        raise ModelError(
            f"Expected a classifier with two classes and {layers} layers or more, but this model has the classes "
            f"{list(encoder.head.names)} and {encoder.num_layers} layers. "
            "Leave out model= (--model) to train one on CoLA."
        )
    return encoder


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _train(folder: Path, options: ReproduceOptions) -> dict[str, Any]:
    rows = load_cola(options["cola"], split="train")
    if options["quick"]:
        rows = rows.take(list(range(0, rows.num_rows, max(1, rows.num_rows // _QUICK_TRAINING_ROWS))))
    device = None if options["device"] is None else str(options["device"])
    train_classifier(rows, model=options["base_model"], out=folder, device=device, seed=options["seed"], overwrite=True)
    return {"rows": rows.num_rows}


@dataclass
class _Experiment:
    stages: Stages
    encoder: Encoder
    corpus: Corpus
    cola_dev: pa.Table
    seed: int

    def results(self) -> dict[str, Any]:
        run = self.stages.run
        done = {"classifier": run("classifier", self._assess), "grid": run("grid", self._grid)}
        table = by_setting(done["grid"]["rows"])
        done["rules"] = run("rules", lambda: {"rules": Grid(self.corpus, self._cache).measure_rules(table, self.seed)})
        self._write_tables(done["grid"]["rows"])
        with ThreadPool(_stores_at_once(self.encoder.device)) as pool:  # its threads do not hold up Ctrl-C
            stores = pool.map(lambda name: run(name, partial(self._store, name)), STORES, chunksize=1)
        done |= zip(STORES, stores, strict=True)
        vars(self).pop("_cache", None)  # Windows cannot delete a file that is mapped.
        shutil.rmtree(self.stages.folder / "vectors", ignore_errors=True)
        measured = done["rules"]["rules"] | {name: done[name]["label_sets"] for name in STORES}
        return {
            "model": {"id": self.encoder.identity.id}
            | {key: value for key, value in done["classifier"].items() if key != "seconds"},
            "data": self._data(),
            "paper": {
                "matthews_correlation": paper.MATTHEWS_CORRELATION,
                "ece": paper.ECE,
                "settings": {name: setting._asdict() for name, setting in paper.SETTINGS.items()},
                "cases": paper.CASE_STUDIES,
            },
            "rules": measured,
            "transfer": transfer(table),
            "ablations": ablations(table),
            "grid": done["grid"]["cost"],
            "seconds": {name: stage["seconds"] for name, stage in done.items()},
        }

    @cached_property
    def _representations(self) -> list[Representation]:
        layers = range(1, self.encoder.num_layers + 1)
        return [Representation(layer, site, "first") for layer in layers for site in paper.SITES]

    @cached_property
    def _cache(self) -> KeyCache:
        """Every sentence at every representation, from one pass: for BERT and BLiMP, 10 GB on disk for each pooling."""
        corpus, wanted, folder = self.corpus, list(self._representations), self.stages.folder / "vectors"
        precision = self.encoder.resolve_precision("fast", inputs_of(corpus.stored), wanted)
        if self._builds_from_cache:
            wanted += [replace(one, pooling="mean") for one in wanted]
        sentences = pa.concat_tables(part.select(["text", "pair"]) for part in (corpus.stored, corpus.held_out))
        _check_room(folder, 4 * len(sentences) * self.encoder.hidden_size * len(wanted))
        cache = KeyCache(Rows.unanswered(sentences, identity_of(sentences)), self.encoder, precision, folder)
        cache.encode(np.arange(len(sentences)), wanted, predict=True)
        return cache

    @property
    def _builds_from_cache(self) -> bool:
        """On a CPU, three more passes would take longer than all the rest. An accelerator outruns the disk."""
        return self.encoder.device.type == "cpu"

    def _grid(self) -> dict[str, Any]:
        start, resumed = time.perf_counter(), (self.stages.folder / "vectors").exists()
        cache = self._cache
        encoded = time.perf_counter()
        rows = Grid(self.corpus, cache).rows(self._representations)
        end, one_pass = time.perf_counter(), None if resumed else cache.model_seconds
        cost = {
            "settings": len(rows),
            "precision": cache.precision,
            "hardware": _hardware(self.encoder.device),
            "encoding_pass_seconds": one_pass,
            "search_and_scoring_seconds": end - encoded,
            "total_seconds": one_pass and end - start,
            "total_in_encoding_passes": one_pass and (end - start) / one_pass,
            "peak_memory_bytes": _peak_memory(),
        }
        return {"rows": rows, "cost": cost}

    def _assess(self) -> dict[str, Any]:
        truth, held_out = np.array(self.cola_dev["label"].to_pylist()) == LABELS[1], self.corpus.held_out
        return {
            "matthews_correlation": float(matthews_corrcoef(truth, _accepts(self.encoder, self.cola_dev))),
            "cola_dev_rows": self.cola_dev.num_rows,
            "blimp_accuracy": float(np.mean(_accepts(self.encoder, held_out) == held_out["acceptable"].to_numpy())),
        }

    def _store(self, name: str) -> dict[str, Any]:
        """Only the stored rows are seen, so tuning cannot have used a held-out one."""
        options = options_of(BuildOptions, {**_BLIMP, **STORES[name], "seed": self.seed, "embedder": "model"})
        known = self._cache if self._builds_from_cache else None
        contents, _, cache = build(self.corpus.stored, self.encoder, options, known=known)
        cache.discard_checkpoints()
        store = Datastore(contents, encoder=self.encoder)
        store.save_pretrained(self.stages.out / "datastores" / name, overwrite=True)
        return {"label_sets": self._measure(store)}

    def _measure(self, store: Datastore) -> dict[str, Any]:
        """For each label set: what `evaluate` gives, the settings, the case studies, and how `support` treats CoLA."""
        reporting, explainer = self.corpus.held_out.filter(self.corpus.reporting), Explainer(store, self.encoder)
        figures = evaluate(reporting, datastore=store, model=self.encoder, seed=self.seed)
        support = _support(explainer, reporting, self.cola_dev)
        options = options_of(PipelineOptions, {"max_neighbors": 0})
        explained = explainer.explain([TextInput(text) for text in paper.CASE_STUDIES], options)
        for name, label_set in store.label_sets.items():
            cases = {
                text: {entry["label"]: entry["score"] for entry in result["explanations"][name]["labels"][:4]}
                for text, result in zip(paper.CASE_STUDIES, explained, strict=True)
            }
            extra = {"settings": label_set["settings"], "part": "reporting", "cases": cases, "support": support[name]}
            figures[name] = extra | figures[name]
        return figures

    def _write_tables(self, grid: list[dict[str, Any]]) -> None:
        held_out = self.corpus.held_out
        gold = pa.array([LABELS[acceptable] for acceptable in held_out["acceptable"].to_pylist()])
        write_table(held_out.append_column("label", gold), self.stages.out / "held-out.csv", overwrite=True)
        write_table(grid, self.stages.out / "grid.csv", overwrite=True)

    def _data(self) -> dict[str, Any]:
        corpus = self.corpus
        repeated = identity_of(corpus.stored).count_matches(identity_of(corpus.held_out))
        return {
            "stored": corpus.stored.num_rows,
            "held_out": corpus.held_out.num_rows,
            "reporting": int(corpus.reporting.sum()),
            "held_out_also_stored": int((repeated > 0).sum()),
            "labels": {name: len(labels.names) - 1 for name, labels in corpus.labels.items()},
        }


def _check_room(folder: Path, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    needed = size - sum(path.stat().st_size for path in folder.iterdir())
    if (free := shutil.disk_usage(folder).free) < needed:
        raise KnnPipelineError(
            f"The vectors need {needed / 1e9:.1f} GB in {folder}, which has {free / 1e9:.1f} GB free. "
            "Free some space, or choose another folder with out= (--out)."
        )


def _stores_at_once(device: torch.device) -> int:
    """Beside a GPU, tuning waits mostly on one core's scoring, so the builds can share the machine."""
    return len(STORES) if device.type == "cuda" and (os.cpu_count() or 1) >= 8 else 1


def _hardware(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"
    return f"{name}, {torch.get_num_threads()} CPU threads"


def _peak_memory() -> int | None:
    """The most resident memory that this process has had, training included."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _accepts(encoder: Encoder, rows: pa.Table) -> NDArray[np.bool_]:
    """Where the classes are not named as CoLA's are, class 1 means acceptable, as in GLUE."""
    name = KnownLabels(encoder.head.names).find(LABELS[1])
    logits = encoder.predict(inputs_of(rows)).logits
    assert logits is not None
    return np.asarray(logits.argmax(axis=1) == (1 if name is None else encoder.head.names.index(name)))


def _support(explainer: Explainer, blimp: pa.Table, cola: pa.Table) -> dict[str, dict[str, float] | None]:
    """The AUROC is the chance that a BLiMP sentence has more support than a CoLA one, with ties counted half."""
    label_sets = explainer.contents.choose(None)
    options = options_of(PipelineOptions, {"evidence": "none"})
    near, far = (explainer.run(inputs_of(rows), options).encoded for rows in (blimp, cola))
    found: dict[str, dict[str, float] | None] = {}
    for label_set in label_sets:
        inside = explainer.vote(label_set, near, leave_out=identity_of(blimp)).support
        outside = explainer.vote(label_set, far).support
        found[label_set.name] = None
        if inside is not None and outside is not None:
            found[label_set.name] = {
                "auroc": float(mannwhitneyu(inside, outside).statistic) / (len(inside) * len(outside)),
                "low_on_blimp": float((inside < LOW_SUPPORT).mean()),
                "low_on_cola": float((outside < LOW_SUPPORT).mean()),
            }
    return found

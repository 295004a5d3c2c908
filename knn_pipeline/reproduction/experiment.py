"""The stages of the experiment: the classifier, the paper's grid, and datastores that this package tunes."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
from scipy.stats import mannwhitneyu
from sklearn.metrics import matthews_corrcoef

from knn_pipeline.analysis.evaluation import evaluate
from knn_pipeline.corpora.acceptability import LABELS, NULL_LABELS, load_blimp, load_cola
from knn_pipeline.datastore.building.fitting import build
from knn_pipeline.datastore.building.key_cache import KeyCache
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.files.drafts import TEMPORARY_PREFIX, write_text
from knn_pipeline.models.interface import Encoder
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.options import BuildOptions, Location, PipelineOptions, ReproduceOptions, options_of, with_options
from knn_pipeline.reproduction import paper
from knn_pipeline.reproduction.grid import Corpus, Grid, ablation, as_table, identity_of, inputs_of, transfer
from knn_pipeline.scoring.conformal import LOW_SUPPORT
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.tables.writer import write_table
from knn_pipeline.text import KnownLabels
from knn_pipeline.training.classifier import train_classifier
from knn_pipeline.types import DeviceLike, Representation, TextInput

logger = logging.getLogger(__name__)

# All that a run writes beside its stages, and so all that starting afresh may delete.
_OUTPUTS = ("model", "datastores", "results.json", "report.html", "grid.csv", "held-out.csv")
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
    folder, stages = Path(out).expanduser(), {}
    _claim(folder, recipe, options["overwrite"])
    if encoder is None:
        stages["training"] = _stage(folder, "training", partial(_train, folder.resolve() / "model", options))
        encoder = _load(folder.resolve() / "model", device)
    experiment = _Experiment(folder, encoder, corpus, dev, seed)
    stages["classifier"] = _stage(folder, "classifier", experiment.assess)
    stages["grid"] = _stage(folder, "grid", lambda: {"rows": list(experiment.grid().rows(experiment.representations))})
    table = as_table(stages["grid"]["rows"])
    stages["rules"] = _stage(folder, "rules", lambda: {"rules": experiment.grid().measure_rules(table, seed)})
    gold = pa.array([LABELS[acceptable] for acceptable in corpus.held_out["acceptable"].to_pylist()])
    write_table(corpus.held_out.append_column("label", gold), folder / "held-out.csv", overwrite=True)
    write_table(stages["grid"]["rows"], folder / "grid.csv", overwrite=True)
    stages |= {name: _stage(folder, name, partial(experiment.store, name)) for name in STORES}
    vars(experiment).pop("vectors", None)  # Windows cannot delete a file that is mapped.
    shutil.rmtree(folder / "stages" / "vectors", ignore_errors=True)
    seconds = {name: stage.pop("seconds") for name, stage in stages.items()}
    results = {
        "quick": quick,
        "seed": seed,
        "model": {"id": encoder.identity.id, **stages["classifier"]},
        "data": {
            "stored": corpus.stored.num_rows,
            "held_out": corpus.held_out.num_rows,
            "reporting": int(corpus.parts["reporting"].sum()),
            "labels": {name: len(labels.names) - 1 for name, labels in corpus.labels.items()},
        },
        "paper": {
            "matthews_correlation": paper.MATTHEWS_CORRELATION,
            "ece": paper.ECE,
            "settings": {name: setting._asdict() for name, setting in paper.SETTINGS.items()},
            "cases": paper.CASE_STUDIES,
        },
        "rules": stages["rules"]["rules"] | {name: stages[name]["label_sets"] for name in STORES},
        "transfer": {rule: transfer(table, rule) for rule in ("paper_rule", "brier_on_selection")},
        "ablations": {factor: ablation(table, factor) for factor in paper.Setting._fields},
        "seconds": seconds,
    }
    _write_json(results, folder / "results.json")
    return results


def _claim(out: Path, recipe: dict[str, Any], overwrite: bool) -> None:
    """Refuse a folder with other files, or with a run of another `recipe`, which is what the results depend on."""
    if out.exists() and not out.is_dir():
        raise KnnPipelineError(f"{out} is a file. Name a folder with out= (--out).")
    marker = out / "stages" / "recipe.json"
    # Stages come before their outputs, so that a kill in the middle of deleting them leaves a run that resumes.
    taken = [path for path in marker.parent.glob("*") if path != marker and not path.name.startswith(TEMPORARY_PREFIX)]
    taken += [out / name for name in _OUTPUTS if (out / name).exists()]
    if taken and not marker.is_file():
        name = taken[0].relative_to(out).as_posix()
        raise KnnPipelineError(f"{out} holds {name}, which no reproduction wrote. Name another with out= (--out).")
    if overwrite:
        for path in taken:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    elif marker.is_file() and (earlier := json.loads(marker.read_bytes())) != recipe:
        changed = ", ".join(key for key in recipe if recipe[key] != earlier.get(key))
        raise KnnPipelineError(
            f"{out} holds a run that differs in: {changed}. Name another folder with out= (--out), "
            "or start afresh with overwrite=True (--overwrite)."
        )
    _write_json(recipe, marker)


def _stage(out: Path, name: str, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A stage's JSON-ready result with its `seconds`, from this run or from an interrupted one."""
    path, start = out / "stages" / f"{name}.json", time.perf_counter()
    logger.info("Stage %r%s", name, " was done earlier" if path.is_file() else "")
    if not path.is_file():
        _write_json({**work(), "seconds": time.perf_counter() - start}, path)
    return dict(json.loads(path.read_bytes()))


def _write_json(value: object, path: Path) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n", "--out")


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
    out: Path
    encoder: Encoder
    corpus: Corpus
    cola_dev: pa.Table
    seed: int

    @property
    def representations(self) -> list[Representation]:
        layers = range(1, self.encoder.num_layers + 1)
        return [Representation(layer, site, "first") for layer in layers for site in paper.SITES]

    @cached_property
    def vectors(self) -> KeyCache:
        """Every sentence at every representation, from one pass: for BERT and BLiMP, 10 GB on disk for each pooling.

        On a CPU the datastores are built from these too, since a pass for each would take longer than all the rest.
        """
        corpus, wanted, folder = self.corpus, self.representations, self.out / "stages" / "vectors"
        precision = self.encoder.resolve_precision("fast", inputs_of(corpus.stored), wanted)
        wanted += [replace(one, pooling="mean") for one in wanted if self.encoder.device.type == "cpu"]
        sentences = pa.concat_tables(part.select(["text", "pair"]) for part in (corpus.stored, corpus.held_out))
        size = 4 * len(sentences) * self.encoder.hidden_size * len(wanted)
        needed = size - sum(path.stat().st_size for path in folder.glob("*"))
        if (free := shutil.disk_usage(self.out).free) < needed:
            raise KnnPipelineError(
                f"The vectors need {needed / 1e9:.1f} GB in {folder}, which has {free / 1e9:.1f} GB free. "
                "Free some space, or choose another folder with out= (--out)."
            )
        cache = KeyCache(Rows.unanswered(sentences, identity_of(sentences)), self.encoder, precision, folder)
        cache.encode(np.arange(len(sentences)), wanted, predict=True)
        return cache

    def grid(self) -> Grid:
        return Grid(self.corpus, self.vectors)

    def assess(self) -> dict[str, Any]:
        """Where the classes are not named as CoLA's are, class 1 means acceptable, as in GLUE."""
        names, dev, blimp = self.encoder.head.names, self.cola_dev, self.corpus.held_out
        acceptable = KnownLabels(names).find(LABELS[1]) or names[1]
        on_dev, on_blimp = (np.array(self.encoder.predict(inputs_of(one)).labels) == acceptable for one in (dev, blimp))
        return {
            "matthews_correlation": float(matthews_corrcoef(np.array(dev["label"].to_pylist()) == LABELS[1], on_dev)),
            "cola_dev_rows": dev.num_rows,
            "blimp_accuracy": float(np.mean(on_blimp == blimp["acceptable"].to_numpy())),
        }

    def store(self, name: str) -> dict[str, Any]:
        """Build a datastore from the stored rows alone, and measure each of its label sets on the reporting half."""
        options = options_of(BuildOptions, {**_BLIMP, **STORES[name], "seed": self.seed, "embedder": "model"})
        known = self.vectors if self.encoder.device.type == "cpu" else None
        contents, _, cache = build(self.corpus.stored, self.encoder, options, known=known)
        cache.discard_checkpoints()
        store = Datastore(contents, encoder=self.encoder)
        store.save_pretrained(self.out / "datastores" / name, overwrite=True)
        blimp, explainer = self.corpus.held_out.filter(self.corpus.parts["reporting"]), Explainer(store, self.encoder)
        figures = evaluate(blimp, datastore=store, model=self.encoder, seed=self.seed)
        asked = options_of(PipelineOptions, {"evidence": "none", "max_neighbors": 0})
        cases = explainer.explain([TextInput(text) for text in paper.CASE_STUDIES], asked)
        near, far = (explainer.run(inputs_of(rows), asked).encoded for rows in (blimp, self.cola_dev))
        for one in contents.choose(None):
            tops = [{x["label"]: x["score"] for x in case["explanations"][one.name]["labels"][:4]} for case in cases]
            support = explainer.vote(one, near, leave_out=identity_of(blimp)).support, explainer.vote(one, far).support
            figures[one.name] |= {
                "settings": store.label_sets[one.name]["settings"],
                "part": "reporting",
                "cases": dict(zip(paper.CASE_STUDIES, tops, strict=True)),
                "support": _support(*support),
            }
        return {"label_sets": figures}


def _support(blimp: Floats | None, cola: Floats | None) -> dict[str, float] | None:
    """The AUROC is the chance that a BLiMP sentence has more support than a CoLA one, with ties counted half."""
    if blimp is None or cola is None:
        return None
    return {
        "auroc": float(mannwhitneyu(blimp, cola).statistic) / (len(blimp) * len(cola)),
        "low_on_blimp": float((blimp < LOW_SUPPORT).mean()),
        "low_on_cola": float((cola < LOW_SUPPORT).mean()),
    }

"""Fine-tunes a classifier on a table, and saves it as a model folder with a card and a record of its training."""

import hashlib
import json
import logging
import math
import os
import shutil
import time
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import compress
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from sklearn.metrics import matthews_corrcoef
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase, set_seed
from transformers.trainer_pt_utils import get_length_grouped_indices

from knn_pipeline import cards
from knn_pipeline.datastore.search.identity import form_hashes
from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.files.drafts import check_writable, draft_in, write_errors
from knn_pipeline.models.transformer.loading import (
    choose_device,
    load_config,
    load_tokenizer,
    loading_errors,
    without_load_report,
)
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.precision import has_bfloat16
from knn_pipeline.options import Location, TrainOptions, with_options
from knn_pipeline.tables.labels import LabelMerger
from knn_pipeline.tables.reader import Data, read_table
from knn_pipeline.training.loop import run, work_folder
from knn_pipeline.types import TextInput

logger = logging.getLogger(__name__)

_CHECKPOINT_FORMAT = 2
LabelledTexts = list[tuple[TextInput, str]]
_RECORD = "training.json"


class Recipe(NamedTuple):
    """The options that decide the weights. A run's checkpoints are found by a hash of its `repr`."""

    epochs: int
    batch_size: int
    learning_rate: float
    max_length: int | None
    seed: int


@dataclass(frozen=True, kw_only=True)
class TrainedClassifier:
    """A finished run. The three measures are None without `eval_data`; `majority_accuracy` is accuracy's baseline."""

    folder: str
    labels: tuple[str, ...]
    train_rows: int
    eval_rows: int
    accuracy: float | None = None
    majority_accuracy: float | None = None
    matthews_correlation: float | None = None
    arithmetic: str
    seconds: float


@with_options
@torch.inference_mode(False)
def train_classifier(
    data: Data, *, model: Location, out: Location, eval_data: Data | None = None, **options: Unpack[TrainOptions]
) -> TrainedClassifier:
    """Fine-tune `model` to predict one label a row, and save it as an ordinary model folder with a card.

    The same call resumes an interrupted run. The defaults are a recipe for BERT on CoLA.

    Args:
        data: The rows to learn from. Those without a text or a label are left out.
        model: A pretrained model's folder or Hub id.
        eval_data: Rows with the same columns, on which the finished model is measured. They choose nothing.
            Copies and near-copies of training rows are left out.
    """
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"Training needs a checkpoint's Hub id or folder as model=, and got a {type(model).__name__}.")
    started, folder, base = time.monotonic(), Path(out).resolve(), os.fspath(model)
    recipe = Recipe(*itemgetter(*Recipe._fields)(options))
    _check_folder(folder, options["overwrite"])
    place, merger = choose_device(options["device"]), LabelMerger(options["label_column"])
    columns = options["text_column"], options["text_pair_column"]
    rows = _read_rows(data, *columns, merger)
    held_out = [] if eval_data is None else _read_rows(eval_data, *columns, merger)
    labels = _class_names(rows, held_out, merger.column)
    held_out = _unseen(held_out, rows)

    set_seed(options["seed"])
    network, tokenizer = _untrained(base, labels)
    encoder = TransformersModel(network, tokenizer, max_length=options["max_length"])
    identity = _CHECKPOINT_FORMAT, encoder.identity.fingerprint, recipe, rows
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    work = work_folder(folder.with_name(f".{folder.name}.training"), key[:12])
    network.to(place)
    _fit(network, encoder, rows, recipe, work)
    result = TrainedClassifier(
        folder=str(folder),
        labels=encoder.head.names,
        train_rows=len(rows),
        eval_rows=len(held_out),
        **_measure(encoder, held_out),
        arithmetic="bfloat16 products, float32 weights" if has_bfloat16(place) else "float32",
        seconds=round(time.monotonic() - started, 1),
    )
    tokenizer.model_max_length = encoder.max_length
    _save(encoder, _card(base, recipe, result, pairs=columns[1] is not None), recipe, result)
    shutil.rmtree(work)
    return result


def _untrained(base: str, labels: list[str]) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model in float32 with a head for `labels`. A head that has these very labels is kept, in its order."""
    with loading_errors(base), without_load_report():
        config = load_config(base, {"trust_remote_code": False})
        own = {int(i): label for i, label in (config.id2label or {}).items()}
        config.id2label = names = own if sorted(own.values()) == labels else dict(enumerate(labels))
        config.label2id = {label: i for i, label in names.items()}
        config.problem_type = "single_label_classification"
        tokenizer = load_tokenizer(base)
        if config.pad_token_id is None:  # a decoder's head finds the end of a text by its padding
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            config.pad_token_id = tokenizer.pad_token_id
        model = AutoModelForSequenceClassification.from_pretrained(
            base, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, trust_remote_code=False
        )
    return model, tokenizer


def _batches(rows: LabelledTexts, recipe: Recipe) -> list[list[int]]:
    """Every step's rows, drawn beforehand so that a resumed run sees the same: shuffled, and of similar length."""
    generator, size = torch.Generator().manual_seed(recipe.seed), recipe.batch_size
    lengths = [len(item.text) + len(item.text_pair or "") for item, _ in rows]
    steps = []
    for _ in range(recipe.epochs):
        order = get_length_grouped_indices(lengths, size, generator=generator)  # type: ignore[no-untyped-call]
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        steps += [batches[i] for i in torch.randperm(len(batches), generator=generator)]
    return steps


def _fit(network: PreTrainedModel, encoder: TransformersModel, rows: LabelledTexts, recipe: Recipe, work: Path) -> None:
    steps, device, in_bfloat16 = _batches(rows, recipe), network.device, has_bfloat16(network.device)
    ids = {label: i for i, label in enumerate(encoder.head.names)}
    warm_up = math.ceil(len(steps) / 10)

    def loss(step: int) -> torch.Tensor:
        inputs, labels = zip(*(rows[i] for i in steps[step]), strict=True)
        batch = {name: c.to(device) for name, c in encoder.tokenize(inputs).items() if name != "special_tokens_mask"}
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
            output = network(**batch, labels=torch.tensor([ids[label] for label in labels], device=device))
        return torch.as_tensor(output.loss)

    def schedule(step: int) -> float:
        return step / warm_up if step < warm_up else (len(steps) - step) / max(1, len(steps) - warm_up)

    logger.info("Training on %d rows for %d steps, on %s", len(rows), len(steps), device)
    options: dict[str, Any] = {"learning_rate": recipe.learning_rate, "weight_decay": 0.01, "seed": recipe.seed}
    run(network, loss, steps=len(steps), schedule=schedule, work=work, description="Training", **options)


def _measure(encoder: TransformersModel, rows: LabelledTexts) -> dict[str, float]:
    if not rows:
        return {}
    inputs, gold = zip(*rows, strict=True)
    said = encoder.predict(inputs).labels or []
    return {
        "accuracy": sum(a == b for a, b in zip(said, gold, strict=True)) / len(gold),
        "majority_accuracy": max(Counter(gold).values()) / len(gold),
        "matthews_correlation": float(matthews_corrcoef(gold, said)),
    }


def _read_rows(data: Data, text_column: str, pair_column: str | None, merger: LabelMerger) -> LabelledTexts:
    table = read_table(data, columns=filter(None, [text_column, pair_column, merger.column]))
    pairs = table.texts(pair_column) if pair_column else [None] * len(table)
    cells = zip(table.texts(text_column), pairs, merger(table.labels(merger.column)), strict=True)
    rows = []
    for i, (text, pair, labels) in enumerate(cells):
        if len(labels) > 1:
            raise DataError(f"{table.name}, row {table.row_number(i)}: expected one label, but got {list(labels)}.")
        if text and labels:
            rows.append((TextInput(text, pair), labels[0]))
    merger.notify()
    if not rows:
        raise DataError(f"{table.name} has no row with both {text_column!r} and {merger.column!r} filled in.")
    if len(rows) < len(table):
        logger.warning("Left out %d rows of %s that have no text or no label.", len(table) - len(rows), table.name)
    return rows


def _class_names(rows: LabelledTexts, held_out: LabelledTexts, column: str) -> list[str]:
    labels = sorted({label for _, label in rows})
    if len(labels) < 2:
        raise DataError(
            f"Expected two or more labels in {column!r} (label_column= or --label-column), but got {labels}."
        )
    if unknown := sorted({label for _, label in held_out}.difference(labels)):
        raise DataError(
            f"eval_data= (--eval-data) has labels that no training row has: {unknown[:5]}. Rename or drop them."
        )
    return labels


def _unseen(evaluation: LabelledTexts, training: LabelledTexts) -> LabelledTexts:
    """The evaluation rows that are no copy or near-copy of a training row. The others would flatter the model."""
    is_seen = np.isin(form_hashes([one for one, _ in evaluation]), form_hashes([one for one, _ in training]))
    if evaluation and is_seen.all():
        raise DataError(
            "Expected eval_data= (--eval-data) to hold rows that the model is not trained on, but all of its texts "
            "are among the training rows. Name another table or split."
        )
    if is_seen.any():
        logger.warning("Left out %d evaluation rows that are copies or near-copies of training rows.", is_seen.sum())
    return list(compress(evaluation, ~is_seen))


def _check_folder(folder: Path, overwrite: bool) -> None:
    if (folder / _RECORD).is_file():
        if not overwrite:
            raise KnnPipelineError(
                f"{folder} holds a model. Choose another out= (--out), or set overwrite=True (--overwrite)."
            )
    elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise KnnPipelineError(f"{folder} holds something that training did not write. Choose another out= (--out).")
    check_writable(folder.parent, "--out")


def _save(encoder: TransformersModel, card: str, recipe: Recipe, result: TrainedClassifier) -> None:
    """Write a whole draft, and only then replace the files of an earlier run. Other files in the folder stay."""
    folder = Path(result.folder)
    with write_errors(folder, "--out"), draft_in(folder.parent) as draft:
        encoder.model.save_pretrained(draft)
        encoder.tokenizer.save_pretrained(draft)
        (draft / "README.md").write_text(card, encoding="utf-8")
        files = sorted(path.name for path in draft.iterdir())
        record = recipe._asdict() | {name: value for name, value in asdict(result).items() if name != "folder"}
        (draft / _RECORD).write_text(json.dumps(record | {"files": files}, indent=1) + "\n", encoding="utf-8")
        if folder.exists():
            _replace_files(draft, folder, files)
        else:
            draft.rename(folder)


def _replace_files(draft: Path, folder: Path, files: list[str]) -> None:
    earlier = json.loads((folder / _RECORD).read_text(encoding="utf-8"))["files"] if (folder / _RECORD).exists() else []
    for path in folder.iterdir():
        if path.name in earlier:
            path.unlink()
    for name in (_RECORD, *files):
        shutil.move(draft / name, folder / name)


def _card(base: str, recipe: Recipe, result: TrainedClassifier, *, pairs: bool) -> str:
    """The card shows none of the user's rows or paths."""
    is_local = Path(base).is_dir()
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification",
        "base_model": None if is_local else base,
        "tags": ["knn-pipeline"],
    }
    name = Path(base).resolve().name if is_local else base
    return cards.render(
        "classifier_model.md", metadata, marked=False, base=name, recipe=recipe, result=result, pairs=pairs
    )

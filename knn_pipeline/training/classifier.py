"""Fine-tunes a classifier on a table, and saves it as a model folder with a card and a record of its training."""

import json
import logging
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import compress
from pathlib import Path
from typing import Any, Unpack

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
from knn_pipeline.training.loop import fit, work_folder
from knn_pipeline.types import TextInput

logger = logging.getLogger(__name__)

LabelledTexts = list[tuple[TextInput, str]]
_RECIPE = ("epochs", "batch_size", "learning_rate", "max_length", "seed")  # the options that decide the weights
_RECORD = "training.json"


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
    started, folder, base = time.monotonic(), Path(out).expanduser().resolve(), os.fspath(model)
    recipe = {name: value for name, value in options.items() if name in _RECIPE}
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
    work = work_folder(folder.with_name(f".{folder.name}.training"), encoder.identity.fingerprint, recipe, rows)
    ids, in_bfloat16 = {label: i for i, label in enumerate(encoder.head.names)}, has_bfloat16(place)

    def loss(numbers: list[int]) -> torch.Tensor:
        inputs, gold = zip(*(rows[i] for i in numbers), strict=True)
        batch = {name: c.to(place) for name, c in encoder.tokenize(inputs).items() if name != "special_tokens_mask"}
        with torch.autocast(place.type, torch.bfloat16, enabled=in_bfloat16):
            return torch.as_tensor(network(**batch, labels=torch.tensor([ids[one] for one in gold], device=place)).loss)

    epochs = [*_epochs(rows, options["epochs"], options["batch_size"], options["seed"])]
    rate, warm_up, seed = options["learning_rate"], math.ceil(sum(map(len, epochs)) / 10), options["seed"]
    fit(network.to(place), loss, epochs, work, learning_rate=rate, warmup_steps=warm_up, weight_decay=0.01, seed=seed)
    result = TrainedClassifier(
        folder=str(folder),
        labels=encoder.head.names,
        train_rows=len(rows),
        eval_rows=len(held_out),
        **_measure(encoder, held_out),
        arithmetic="bfloat16 products, float32 weights" if in_bfloat16 else "float32",
        seconds=round(time.monotonic() - started, 1),
    )
    tokenizer.model_max_length = encoder.max_length
    record = recipe | {name: value for name, value in asdict(result).items() if name != "folder"}
    _save(encoder, _card(base, recipe, result, pairs=columns[1] is not None), record, folder)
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


def _epochs(rows: LabelledTexts, count: int, size: int, seed: int) -> Iterator[list[list[int]]]:
    """Shuffled batches of rows of similar length, which need little padding."""
    generator, lengths = torch.Generator().manual_seed(seed), [len("".join(filter(None, one))) for one, _ in rows]
    for _ in range(count):
        order = get_length_grouped_indices(lengths, size, generator=generator)  # type: ignore[no-untyped-call]
        starts = size * torch.randperm(math.ceil(len(rows) / size), generator=generator)
        yield [order[start : start + size] for start in starts.tolist()]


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


def _save(encoder: TransformersModel, card: str, record: dict[str, Any], folder: Path) -> None:
    """Write a whole draft, and only then replace the files of an earlier run. Other files in the folder stay."""
    with write_errors(folder, "--out"), draft_in(folder.parent) as draft:
        encoder.model.save_pretrained(draft)
        encoder.tokenizer.save_pretrained(draft)
        (draft / "README.md").write_text(card, encoding="utf-8")
        files = sorted(path.name for path in draft.iterdir())
        (draft / _RECORD).write_text(json.dumps(record | {"files": files}, indent=1) + "\n", encoding="utf-8")
        if not folder.exists():
            draft.rename(folder)
            return
        earlier = json.loads((folder / _RECORD).read_bytes())["files"] if (folder / _RECORD).exists() else []
        for path in [path for path in folder.iterdir() if path.name in earlier]:
            path.unlink()
        for name in (_RECORD, *files):
            shutil.move(draft / name, folder / name)


def _card(base: str, recipe: dict[str, object], result: TrainedClassifier, *, pairs: bool) -> str:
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

"""Fine-tunes a classifier on a table."""

import hashlib
import logging
import math
import os
import shutil
import time
from collections import Counter
from pathlib import Path

import torch
from sklearn.metrics import matthews_corrcoef
from transformers import AutoModelForSequenceClassification, set_seed
from transformers.trainer_pt_utils import get_length_grouped_indices

from knn_pipeline.encoder import Encoder
from knn_pipeline.encoder.loading import choose_device, load_config, load_tokenizer, loading_errors, without_load_report
from knn_pipeline.encoder.precision import has_bfloat16
from knn_pipeline.tables import Data, LabelMerger
from knn_pipeline.training.folder import check_folder, save
from knn_pipeline.training.loop import Plan, run, work_folder
from knn_pipeline.training.recipe import Recipe, TrainedClassifier
from knn_pipeline.training.rows import LabelledTexts, class_names, read_rows, unseen

logger = logging.getLogger(__name__)

_CHECKPOINT_FORMAT = 2


@torch.inference_mode(False)
def train_classifier(
    data: Data,
    *,
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    text_column: str = "text",
    text_pair_column: str | None = None,
    label_column: str = "label",
    eval_data: Data | None = None,
    epochs: int = 2,
    batch_size: int = 32,
    learning_rate: float = 3e-5,
    max_length: int | None = None,
    device: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> TrainedClassifier:
    """Fine-tune `model` to predict one label a row, and save it as an ordinary model folder with a card.

    The same call resumes an interrupted run. The defaults are a recipe for BERT on CoLA.

    Args:
        data: The rows to learn from. Those without a text or a label are left out.
        model: A pretrained model's folder or Hub id.
        eval_data: Rows with the same columns, on which the finished model is measured. They choose nothing.
            Copies and near-copies of training rows are left out.
        overwrite: Whether to replace a model that an earlier run saved in `out`.
    """
    started, folder, base = time.monotonic(), Path(out).resolve(), os.fspath(model)
    recipe = Recipe(epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, max_length=max_length, seed=seed)
    check_folder(folder, overwrite)
    place, merger = choose_device(device), LabelMerger(label_column)
    rows = read_rows(data, text_column, text_pair_column, merger)
    held_out = [] if eval_data is None else read_rows(eval_data, text_column, text_pair_column, merger)
    labels = class_names(rows, held_out, label_column)
    held_out = unseen(held_out, rows)

    set_seed(seed)
    encoder = _untrained(base, labels, max_length)
    key = hashlib.sha256(repr((_CHECKPOINT_FORMAT, encoder.identity.fingerprint, recipe, rows)).encode()).hexdigest()
    work = work_folder(folder.with_name(f".{folder.name}.training"), key[:12])
    encoder.model.to(place)
    plan = _plan(encoder, rows, recipe, place)
    logger.info("Training on %d rows for %d steps, on %s", len(rows), plan.steps, place)
    run(encoder.model, plan, work, "Training")
    result = TrainedClassifier(
        folder=str(folder),
        labels=encoder.task_labels or (),
        train_rows=len(rows),
        eval_rows=len(held_out),
        **_measure(encoder, held_out),
        arithmetic="bfloat16 products, float32 weights" if has_bfloat16(place) else "float32",
        seconds=round(time.monotonic() - started, 1),
    )
    save(encoder, base, recipe, result, pairs=text_pair_column is not None)
    shutil.rmtree(work)
    return result


def _untrained(base: str, labels: list[str], max_length: int | None) -> Encoder:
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
    return Encoder(model, tokenizer, max_length=max_length)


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


def _plan(encoder: Encoder, rows: LabelledTexts, recipe: Recipe, device: torch.device) -> Plan:
    steps, in_bfloat16 = _batches(rows, recipe), has_bfloat16(device)
    ids = {label: i for i, label in enumerate(encoder.head.names)}
    warm_up = math.ceil(len(steps) / 10)

    def loss(step: int) -> torch.Tensor:
        inputs, labels = zip(*(rows[i] for i in steps[step]), strict=True)
        batch = {name: c.to(device) for name, c in encoder.tokenize(inputs).items() if name != "special_tokens_mask"}
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
            output = encoder.model(**batch, labels=torch.tensor([ids[label] for label in labels], device=device))
        return torch.as_tensor(output.loss)

    def schedule(step: int) -> float:
        return step / warm_up if step < warm_up else (len(steps) - step) / max(1, len(steps) - warm_up)

    return Plan(
        steps=len(steps),
        loss=loss,
        learning_rate=recipe.learning_rate,
        schedule=schedule,
        weight_decay=0.01,
        seed=recipe.seed,
    )


def _measure(encoder: Encoder, rows: LabelledTexts) -> dict[str, float]:
    if not rows:
        return {}
    inputs, gold = zip(*rows, strict=True)
    said = encoder.encode(inputs, []).labels or []
    return {
        "accuracy": sum(a == b for a, b in zip(said, gold, strict=True)) / len(gold),
        "majority_accuracy": max(Counter(gold).values()) / len(gold),
        "matthews_correlation": float(matthews_corrcoef(gold, said)),
    }

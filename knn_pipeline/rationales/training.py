"""Fine-tuning the five models, each from the same checkpoint, and saving each with its card."""

import logging
import math
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import GenerationConfig

from knn_pipeline import cards
from knn_pipeline.analysis.audit.tokens import PaddedTokens
from knn_pipeline.corpora import cose, esnli
from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.files.drafts import check_writable, replacing, write_errors, write_text
from knn_pipeline.models.transformer.loading import choose_device
from knn_pipeline.options import Location, RationaleTrainOptions, Role, TrainingOptions, with_options
from knn_pipeline.rationales.examples import (
    Example,
    Task,
    copy_groups,
    has_validation_split,
    read_examples,
    read_task,
    sample,
)
from knn_pipeline.rationales.models import CONFIG_KEY, TrainingRecord, base_model_note, load_checkpoint, load_config
from knn_pipeline.rationales.prompts import ROLES, SEPARATOR, SEPARATOR_PATTERN, arrow, source_text, target_text
from knn_pipeline.rationales.seq2seq import RationaleModel, digest
from knn_pipeline.tables import Data
from knn_pipeline.training.loop import EarlyStopping, TrainingSteps, run, work_folder

logger = logging.getLogger(__name__)

WARM_UP = 0.05
_DATASETS = {
    "esnli": (esnli.HUB_ID, "e-SNLI (Camburu, Rocktäschel, Lukasiewicz and Blunsom, NeurIPS 2018)"),
    "cose": (cose.HUB_ID, "CoS-E v1.0 (Rajani, McCann, Xiong and Socher, ACL 2019)"),
    "cose-v1.11": (cose.HUB_ID, "CoS-E v1.11 (Rajani, McCann, Xiong and Socher, ACL 2019)"),
}


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    """One finished model. `losses` holds the validation loss after each epoch; `reused` says it was there already."""

    role: Role
    folder: str
    train_rows: int
    validation_rows: int
    losses: tuple[float, ...]
    seconds: float
    reused: bool


@with_options
@torch.inference_mode(False)
def train(
    data: Data,
    *,
    model: Location,
    out: Location,
    validation: Data | None = None,
    options: TrainingOptions | None = None,
    **keywords: Unpack[RationaleTrainOptions],
) -> list[TrainedModel]:
    """Fine-tune a sequence-to-sequence checkpoint once for each role, into `out/<role>`.

    Running it again skips the finished models and resumes an interrupted one.

    Args:
        data: "esnli", "cose" or "cose-v1.11" for the Hub's copy; a folder or file with one of them; or any table.
        model: The checkpoint's folder or Hub id.
        validation: The rows to stop on. By default e-SNLI's dev rows, or else rows held out of `data`.
        options: How each model is fine-tuned.
    """
    options, overwrite = options or TrainingOptions(), keywords["overwrite"]
    roles: Sequence[Role] = np.atleast_1d(keywords["roles"]).tolist()
    if not roles:
        raise KnnPipelineError(f"Expected roles= (--role) to name some of {', '.join(ROLES)}, but it is empty.")
    task, examples = read_task(data, **keywords)
    learn, stop = training_rows(data, examples, validation, task, options)
    base = str(Path(model).resolve()) if Path(model).is_dir() else os.fspath(model)
    setup = _TrainingSetup(
        base, task, learn, stop, options, choose_device(keywords["device"]), digest(base, task, learn, stop, options)
    )
    folders = {role: Path(out, role) for role in roles}
    finished = {role: _finished(folder, setup.key, overwrite) for role, folder in folders.items()}
    check_writable(Path(out), "--out")
    return [
        _summary(folder, finished[role] or _train_one(setup, role, folder), reused=bool(finished[role]))
        for role, folder in folders.items()
    ]


def training_rows(
    data: Data, examples: Sequence[Example], validation: Data | None, task: Task, options: TrainingOptions
) -> tuple[list[Example], list[Example]]:
    """The rows to learn from, and those to stop on. An input that is held out is held out with its near-copies."""
    if validation is None and has_validation_split(data):
        validation = data
    if validation is not None:
        stop = read_examples(validation, task, split="validation", labels=True, rationales=True)
    else:
        inputs = list(dict.fromkeys(tuple(example.inputs.values()) for example in examples))
        if len(inputs) < 2:
            raise DataError(f"Training needs two different inputs or more, but the table has {len(inputs)}.")
        count = min(options.max_validation_rows, max(1, len(inputs) // 10))
        held = {inputs[index] for index in np.random.default_rng(options.seed).permutation(len(inputs))[:count]}
        groups = copy_groups(examples)
        is_held = np.isin(groups, groups[[tuple(example.inputs.values()) in held for example in examples]])
        if is_held.all():
            raise DataError("Training needs two different inputs or more, but the table holds only copies of one.")
        stop, examples = list(compress(examples, is_held)), list(compress(examples, ~is_held))
    learn = sample(examples, options.max_train_rows, options.seed)
    return learn, sample(stop, options.max_validation_rows, options.seed)


def untrained(base: str, role: Role, task: Task, options: TrainingOptions, device: torch.device) -> RationaleModel:
    """The checkpoint, ready to be fine-tuned for a role."""
    network, tokenizer = load_checkpoint(base, device)
    # A summariser's beams, least length and ban on repeats would spoil greedy labels.
    names = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")
    kept = {name: getattr(network.generation_config, name) for name in names}
    network.generation_config = GenerationConfig(**kept)  # type: ignore[no-untyped-call]
    positions = getattr(network.config, "max_position_embeddings", None) or options.max_length
    return RationaleModel(
        network=network,
        tokenizer=tokenizer,
        role=role,
        task=task,
        max_length=min(options.max_length, positions),
        max_new_tokens=options.max_target_length,
    )


@dataclass(frozen=True)
class _TrainingSetup:
    base: str
    task: Task
    learn: list[Example]
    stop: list[Example]
    options: TrainingOptions
    device: torch.device
    key: str


def _finished(folder: Path, key: str, overwrite: bool) -> TrainingRecord | None:
    """The record of the model in `folder`, if it was trained on these very rows with these options."""
    if not folder.exists():
        return None
    try:
        record: TrainingRecord = getattr(load_config(folder), CONFIG_KEY)
    except (ModelError, AttributeError):
        raise ModelError(
            f"{folder} exists and is not a rationale model. Move it, or choose another out (--out)."
        ) from None
    if record["key"] == key:
        return record
    if overwrite:
        return None
    raise ModelError(
        f"{folder} was trained on other data or with other options. Choose another out (--out), or set "
        "overwrite=True (--overwrite) to replace it."
    )


def _train_one(setup: _TrainingSetup, role: Role, folder: Path) -> TrainingRecord:
    logger.info("Training %s on %d rows", arrow(role), len(setup.learn))
    started = time.monotonic()
    model, rows = untrained(setup.base, role, setup.task, setup.options, setup.device), [*setup.learn, *setup.stop]
    _check_labels(model, rows)
    pairs = Pairs(model.sources(rows), model.targets(rows), len(setup.learn))
    work = work_folder(folder.with_name(f".{role}"), setup.key)
    losses = fit(model, pairs, setup.options, work)
    # Some room beyond the longest target, for labels and rationales that training did not show.
    model = replace(model, max_new_tokens=min(model.max_new_tokens, int(pairs.targets.lengths.max()) + 4))
    record: TrainingRecord = {
        "role": role,
        "task": asdict(setup.task),
        "max_length": model.max_length,
        "max_new_tokens": model.max_new_tokens,
        "base_model": None if Path(setup.base).is_absolute() else setup.base,
        "options": asdict(setup.options),
        "train_rows": len(setup.learn),
        "validation_rows": len(setup.stop),
        "losses": losses,
        "seconds": round(time.monotonic() - started, 1),
        "key": setup.key,
    }
    _save(model, record, folder, setup.base)
    if record["base_model"] is None:
        with suppress(KnnPipelineError):  # Without the note, retraining asks for the path.
            write_text(base_model_note(record), setup.base)
    shutil.rmtree(work)
    return record


def _check_labels(model: RationaleModel, examples: Sequence[Example]) -> None:
    if label := next((e.label for e in examples if SEPARATOR_PATTERN.search(e.label)), None):
        raise DataError(
            f"The label {label!r} holds {SEPARATOR!r}, which separates a label from its rationale. Rename it."
        )
    written = model.as_written(model.task.labels)
    if lost := [label for label, text in written.items() if not text or list(written.values()).count(text) > 1]:
        raise ModelError(
            f"The model's tokenizer cannot write the labels {lost[:5]} so that they differ. Rename them, or choose a "
            "model (--model) for their language."
        )


def _save(model: RationaleModel, record: TrainingRecord, folder: Path, base: str) -> None:
    setattr(model.network.config, CONFIG_KEY, record)
    model.network.generation_config.max_length = 1 + model.max_new_tokens
    with write_errors(folder, "--out"), replacing(folder) as draft:
        model.network.save_pretrained(draft)
        model.tokenizer.save_pretrained(draft)
        (draft / "README.md").write_text(model_card(model, record, base), encoding="utf-8")


def _summary(folder: Path, record: TrainingRecord, *, reused: bool) -> TrainedModel:
    return TrainedModel(
        role=record["role"],
        folder=str(folder),
        train_rows=record["train_rows"],
        validation_rows=record["validation_rows"],
        losses=tuple(record["losses"]),
        seconds=record["seconds"],
        reused=reused,
    )


@dataclass(frozen=True)
class Pairs:
    """Sources with their targets: the first `train_rows` to learn from, and the rest to stop on."""

    sources: PaddedTokens
    targets: PaddedTokens
    train_rows: int


def fit(model: RationaleModel, pairs: Pairs, options: TrainingOptions, work: Path) -> list[float]:
    """Train in place, with checkpoints in `work`. Returns the validation loss after each epoch."""
    per_epoch = math.ceil(pairs.train_rows / options.batch_size)
    total = per_epoch * options.epochs
    batches = lru_cache(1)(lambda epoch: _epoch_batches(pairs, options, epoch))

    def loss(step: int) -> torch.Tensor:
        # Seeded by the step, so that dropout after a resume is what it would have been, on any device.
        seed = int(np.random.SeedSequence([options.seed, step]).generate_state(1)[0])
        (torch.default_generator.manual_seed if model.device.type == "cpu" else torch.manual_seed)(seed)
        return _loss(model, pairs, batches(step // per_epoch)[step % per_epoch])

    plan = TrainingSteps(
        steps=total,
        loss=loss,
        learning_rate=options.learning_rate,
        schedule=lambda step: min((step + 1) / math.ceil(WARM_UP * total), 1 - step / total),
    )
    stopping = EarlyStopping(
        model.network,
        lambda: _validation_loss(model, pairs, options.batch_size),
        epoch_steps=per_epoch,
        patience=options.patience,
    )
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        run(model.network, plan, work, f"Training {arrow(model.role)}", [stopping])
    return stopping.losses


def _epoch_batches(pairs: Pairs, options: TrainingOptions, epoch: int) -> list[NDArray[np.int64]]:
    """Shuffled batches of rows of similar length, which need little padding."""
    generator = np.random.default_rng([options.seed, epoch])
    order, size = generator.permutation(pairs.train_rows), options.batch_size
    # Targets count only coarsely: a bare label's exact length would sort the batches by label.
    lengths = (pairs.sources.lengths[order], pairs.targets.lengths[order] // 12)
    order = order[np.lexsort((*lengths, np.arange(len(order)) // (32 * size)))]
    return [order[start : start + size] for start in generator.permutation(np.arange(0, len(order), size))]


def _loss(model: RationaleModel, pairs: Pairs, rows: NDArray[np.int64]) -> torch.Tensor:
    target = pairs.targets.take(rows, model.device)
    labels = target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)
    with model.arithmetic():
        loss: torch.Tensor = model.network(
            **pairs.sources.take(rows, model.device), labels=labels, use_cache=False
        ).loss
    return loss


def _validation_loss(model: RationaleModel, pairs: Pairs, batch_size: int) -> float:
    """Cross-entropy per target token."""
    held_out, lengths = np.arange(pairs.train_rows, len(pairs.sources)), pairs.targets.lengths
    batches = np.array_split(held_out, math.ceil(len(held_out) / batch_size))
    sums = [_loss(model, pairs, rows).float() * int(lengths[rows].sum()) for rows in batches]
    return float(torch.stack(sums).sum()) / int(lengths[held_out].sum())


def model_card(model: RationaleModel, record: TrainingRecord, base: str) -> str:
    """The card shows the form of the prompt, and none of the user's rows or paths."""
    task = model.task
    hub_dataset, credit = _DATASETS.get(task.dataset or "", (None, None))
    metadata = {
        "library_name": "transformers",
        "base_model": record["base_model"],
        "datasets": hub_dataset and [hub_dataset],
        "tags": ["knn-pipeline", "free-text-rationales", *(["self-rationalization"] if model.role == "i-or" else [])],
    }
    form = Example(
        id="",
        inputs=dict.fromkeys(task.input_columns, "..."),
        choices=("...", "...") if task.choices_column else (),
        label="LABEL",
        rationale="RATIONALE",
    )
    return cards.render(
        "rationale_model.md",
        metadata,
        marked=False,
        name=arrow(model.role),
        job=ROLES[model.role],
        base=record["base_model"] or Path(base).name,
        credit=credit,
        source=source_text(model.role, form),
        target=target_text(model.role, form),
        pipeline_input={**form.inputs, **({task.choices_column: list(form.choices)} if task.choices_column else {})},
        record=record,
    )

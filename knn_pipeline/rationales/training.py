"""Fine-tuning the five models, each from the same checkpoint."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from transformers import GenerationConfig

from knn_pipeline.encoder.loading import choose_device
from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.files.drafts import check_writable, replacing, write_errors
from knn_pipeline.rationales.cache import digest
from knn_pipeline.rationales.card import model_card
from knn_pipeline.rationales.examples import Example, Task, copy_groups
from knn_pipeline.rationales.fitting import Pairs, TrainingOptions, fit
from knn_pipeline.rationales.models import CONFIG_KEY, TrainingRecord, load_checkpoint, load_config
from knn_pipeline.rationales.prompts import ROLES, SEPARATOR, SEPARATOR_PATTERN, Role, arrow
from knn_pipeline.rationales.reading import has_validation_split, read_examples, read_task, sample
from knn_pipeline.rationales.seq2seq import RationaleModel
from knn_pipeline.tables import Data
from knn_pipeline.training.loop import work_folder

logger = logging.getLogger(__name__)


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


@torch.inference_mode(False)
def train(
    data: Data,
    *,
    model: str | Path,
    out: str | Path,
    validation: Data | None = None,
    input_columns: Sequence[str] = (),
    label_column: str | None = None,
    rationale_column: str | None = None,
    choices_column: str | None = None,
    roles: Sequence[Role] = tuple(ROLES),
    options: TrainingOptions | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> list[TrainedModel]:
    """Fine-tune a sequence-to-sequence checkpoint once for each role, into `out/<role>`.

    Running it again skips the finished models and resumes an interrupted one.

    Args:
        data: "esnli", "cose" or "cose-v1.11" for the Hub's copy; a folder or file with one of them; or any table.
        model: The checkpoint's folder or Hub id.
        validation: The rows to stop on. By default e-SNLI's dev rows, or else rows held out of `data`.
        input_columns: By default `input`, beside the columns `label`, `rationale` and, if it is there, `choices`.
        overwrite: Whether to replace models in `out` that were trained on other data or with other options.
    """
    options = options or TrainingOptions()
    if not roles or any(role not in ROLES for role in roles):
        raise KnnPipelineError(f"roles (--role) must be among {', '.join(ROLES)}, but got {list(roles)}.")
    task, examples = read_task(
        data,
        input_columns=input_columns,
        label_column=label_column,
        rationale_column=rationale_column,
        choices_column=choices_column,
    )
    learn, stop = training_rows(data, examples, validation, task, options)
    base = str(Path(model).resolve()) if Path(model).is_dir() else str(model)
    job = _Job(base, task, learn, stop, options, choose_device(device), digest(base, task, learn, stop, options))
    folders = {role: Path(out, role) for role in roles}
    finished = {role: _finished(folder, job.key, overwrite) for role, folder in folders.items()}
    check_writable(Path(out), "--out")
    return [
        _summary(folder, finished[role] or _train_one(job, role, folder), reused=bool(finished[role]))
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
class _Job:
    base: str
    task: Task
    learn: list[Example]
    stop: list[Example]
    options: TrainingOptions
    device: torch.device
    key: str


def _finished(folder: Path, key: str, overwrite: bool) -> TrainingRecord | None:
    """The record of the model in `folder`, if this very job made it."""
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


def _train_one(job: _Job, role: Role, folder: Path) -> TrainingRecord:
    logger.info("Training %s on %d rows", arrow(role), len(job.learn))
    started = time.monotonic()
    model, rows = untrained(job.base, role, job.task, job.options, job.device), [*job.learn, *job.stop]
    _check_labels(model, rows)
    pairs = Pairs(model.sources(rows), model.targets(rows), len(job.learn))
    work = work_folder(folder.with_name(f".{role}"), job.key)
    losses = fit(model, pairs, job.options, work)
    # Some room beyond the longest target, for labels and rationales that training did not show.
    model = replace(model, max_new_tokens=min(model.max_new_tokens, int(pairs.targets.lengths.max()) + 4))
    record: TrainingRecord = {
        "role": role,
        "task": asdict(job.task),
        "max_length": model.max_length,
        "max_new_tokens": model.max_new_tokens,
        "base_model": job.base,
        "options": asdict(job.options),
        "train_rows": len(job.learn),
        "validation_rows": len(job.stop),
        "losses": losses,
        "seconds": round(time.monotonic() - started, 1),
        "key": job.key,
    }
    _save(model, record, folder)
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


def _save(model: RationaleModel, record: TrainingRecord, folder: Path) -> None:
    setattr(model.network.config, CONFIG_KEY, record)
    model.network.generation_config.max_length = 1 + model.max_new_tokens
    with write_errors(folder, "--out"), replacing(folder) as draft:
        model.network.save_pretrained(draft)
        model.tokenizer.save_pretrained(draft)
        (draft / "README.md").write_text(model_card(model, record), encoding="utf-8")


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

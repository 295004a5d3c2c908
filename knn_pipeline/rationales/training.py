"""Fine-tuning the five models, each from the same checkpoint, and saving each with its card."""

import logging
import math
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Self, Unpack

import numpy as np
import torch
from pydantic import TypeAdapter
from transformers import GenerationConfig

from knn_pipeline import cards
from knn_pipeline.analysis.audit.perturbing import PaddedTokens
from knn_pipeline.corpora.rationales import HUB, has_split, public_set
from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.files.drafts import check_writable, replacing, write_errors, write_text
from knn_pipeline.models.transformer.loading import choose_device
from knn_pipeline.options import Location, RationaleTrainOptions, Role, TrainingOptions, with_options
from knn_pipeline.rationales.examples import (
    ROLES,
    SEPARATOR,
    SEPARATOR_PATTERN,
    Example,
    Task,
    arrow,
    copy_groups,
    prompt,
    read_examples,
    read_task,
    sample,
    target_text,
)
from knn_pipeline.rationales.models import (
    CONFIG_KEY,
    RationaleModel,
    TrainingRecord,
    base_model_note,
    digest,
    load_checkpoint,
    load_config,
)
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.tables.reader import Data
from knn_pipeline.training.loop import fit, work_folder

logger = logging.getLogger(__name__)

WARM_UP = 0.05
_CREDITS = {
    "esnli": "e-SNLI (Camburu, Rocktäschel, Lukasiewicz and Blunsom, NeurIPS 2018)",
    "cose": "CoS-E v1.0 (Rajani, McCann, Xiong and Socher, ACL 2019)",
    "cose-v1.11": "CoS-E v1.11 (Rajani, McCann, Xiong and Socher, ACL 2019)",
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


_SUMMARY = TypeAdapter(TrainedModel)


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
    task, examples = read_task(data, keywords)
    base = str(Path(model).resolve()) if Path(model).is_dir() else os.fspath(model)
    tuning = FineTuning.of(base, data, examples, task, options, validation)
    device, folders = choose_device(keywords["device"]), {role: Path(out, role).expanduser() for role in roles}
    finished = {role: _finished(folder, tuning.key, overwrite) for role, folder in folders.items()}
    check_writable(Path(out).expanduser(), "--out")
    records = {role: finished[role] or tuning.train(role, folder, device) for role, folder in folders.items()}
    return [
        _SUMMARY.validate_python({**records[role], "folder": str(folder), "reused": bool(finished[role])})
        for role, folder in folders.items()
    ]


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


@dataclass(frozen=True)
class FineTuning:
    """A checkpoint, with the rows that it learns from and those that it stops on."""

    base: str
    task: Task
    learn: list[Example]
    stop: list[Example]
    options: TrainingOptions

    @classmethod
    def of(
        cls, base: str, data: Data, rows: list[Example], task: Task, options: TrainingOptions, stop: Data | None = None
    ) -> Self:
        """Without a table to `stop` on, some inputs of `rows` are held out, each with its near-copies."""
        # Only e-SNLI has a validation split to spare, since CoS-E's is the one to report on.
        if stop is None and public_set(data) == "esnli" and has_split(data, "esnli", "dev"):
            stop = data
        if stop is not None:
            held_out = read_examples(stop, task, "validation")
        else:
            inputs, groups = [tuple(example.inputs.values()) for example in rows], copy_groups(rows)
            distinct = list(dict.fromkeys(inputs))
            count = min(options.max_validation_rows, max(1, len(distinct) // 10))
            held = {distinct[i] for i in np.random.default_rng(options.seed).permutation(len(distinct))[:count]}
            if (is_held := np.isin(groups, groups[[one in held for one in inputs]])).all():
                raise DataError("Training needs two different inputs or more, not counting near-copies. Add rows.")
            held_out, rows = list(compress(rows, is_held)), list(compress(rows, ~is_held))
        learn = sample(rows, options.max_train_rows, options.seed)
        return cls(base, task, learn, sample(held_out, options.max_validation_rows, options.seed), options)

    @cached_property
    def key(self) -> str:
        return digest(self.base, self.task, self.learn, self.stop, self.options)

    @property
    def rows(self) -> list[Example]:
        return [*self.learn, *self.stop]

    def untrained(self, role: Role, device: torch.device) -> RationaleModel:
        """The checkpoint, ready to be fine-tuned for a role."""
        network, tokenizer = load_checkpoint(self.base, device)
        # A summariser's beams, least length and ban on repeats would spoil greedy labels.
        names = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")
        kept = {name: getattr(network.generation_config, name) for name in names}
        network.generation_config = GenerationConfig(**kept)  # type: ignore[no-untyped-call]
        positions = getattr(network.config, "max_position_embeddings", None) or self.options.max_length
        max_length = min(self.options.max_length, positions)
        return RationaleModel(network, tokenizer, role, self.task, max_length, self.options.max_target_length)

    def train(self, role: Role, folder: Path, device: torch.device) -> TrainingRecord:
        """Fine-tune the checkpoint for a role, and save it in `folder` with its record and its card."""
        logger.info("Training %s on %d rows", arrow(role), len(self.learn))
        started, model = time.monotonic(), self.untrained(role, device)
        _check_labels(model, self.rows)
        sources, targets = model.sources(self.rows), model.targets(self.rows)
        work = work_folder(folder.with_name(f".{role}"), self.key)
        record: TrainingRecord = {
            "role": role,
            "task": asdict(self.task),
            "max_length": model.max_length,
            # Some room beyond the longest target, for labels and rationales that training did not show.
            "max_new_tokens": min(model.max_new_tokens, int(targets.lengths.max()) + 4),
            "base_model": None if Path(self.base).is_absolute() else self.base,
            "options": asdict(self.options),
            "train_rows": len(self.learn),
            "validation_rows": len(self.stop),
            "losses": self.fit(model, sources, targets, work),
            "seconds": round(time.monotonic() - started, 1),
            "key": self.key,
        }
        setattr(model.network.config, CONFIG_KEY, record)
        model.network.generation_config.max_length = 1 + record["max_new_tokens"]
        with write_errors(folder, "--out"), replacing(folder) as draft:
            model.network.save_pretrained(draft)
            model.tokenizer.save_pretrained(draft)
            (draft / "README.md").write_text(model_card(model, record, self.base), encoding="utf-8")
        if record["base_model"] is None:
            with suppress(KnnPipelineError):  # Without the note, retraining asks for the path.
                write_text(base_model_note(record), self.base)
        shutil.rmtree(work)
        return record

    def fit(self, model: RationaleModel, sources: PaddedTokens, targets: PaddedTokens, work: Path) -> list[float]:
        """Train in place on the tokens of `rows`, with checkpoints in `work`. Returns each epoch's validation loss."""
        options, lengths = self.options, targets.lengths

        def loss(rows: Ids) -> torch.Tensor:
            source, target = (one.take(rows, model.device) for one in (sources, targets))
            labels = target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)
            with model.arithmetic():
                return torch.as_tensor(model.network(**source, labels=labels, use_cache=False).loss)

        def validation_loss() -> float:
            """Cross-entropy per target token."""
            held_out = np.arange(len(self.learn), len(sources))
            parts = np.array_split(held_out, math.ceil(len(held_out) / options.batch_size))
            sums = [loss(rows).float() * int(lengths[rows].sum()) for rows in parts]
            return float(torch.stack(sums).sum()) / int(lengths[held_out].sum())

        epochs = [self._batches(sources.lengths, lengths, epoch) for epoch in range(options.epochs)]
        total = sum(map(len, epochs))
        return fit(
            model.network,
            loss,
            epochs,
            work,
            schedule=lambda step: min((step + 1) / math.ceil(WARM_UP * total), 1 - step / total),
            validation_loss=validation_loss,
            patience=options.patience,
            learning_rate=options.learning_rate,
            seed=options.seed % 2**32,
        )

    def _batches(self, source_lengths: Ids, target_lengths: Ids, epoch: int) -> list[Ids]:
        """Shuffled batches of rows of similar length, which need little padding."""
        generator = np.random.default_rng([self.options.seed, epoch])
        order, size = generator.permutation(len(self.learn)), self.options.batch_size
        # Targets count only coarsely: a bare label's exact length would sort the batches by label.
        lengths = (source_lengths[order], target_lengths[order] // 12)
        order = order[np.lexsort((*lengths, np.arange(len(order)) // (32 * size)))]
        return [order[start : start + size] for start in generator.permutation(np.arange(0, len(order), size))]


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


def model_card(model: RationaleModel, record: TrainingRecord, base: str) -> str:
    """The card shows the form of the prompt, and none of the user's rows or paths."""
    task = model.task
    metadata = {
        "library_name": "transformers",
        "base_model": record["base_model"],
        "datasets": task.dataset and [HUB[task.dataset].source],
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
        credit=_CREDITS.get(task.dataset or ""),
        source=prompt(model.role, form)[0],
        target=target_text(model.role, form),
        pipeline_input={**form.inputs, **({task.choices_column: list(form.choices)} if task.choices_column else {})},
        record=record,
    )

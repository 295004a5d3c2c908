"""Finding and loading the five models. Each is an ordinary Hub model whose config says what it was trained for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from pydantic import TypeAdapter
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.errors import ModelError
from knn_pipeline.files.drafts import check_writable
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.models.transformer.loading import choose_device, load_tokenizer, loading_errors
from knn_pipeline.options import Generating, Location, Role, System
from knn_pipeline.rationales.examples import Example, Task
from knn_pipeline.rationales.prompts import ROLES, Answer, arrow
from knn_pipeline.rationales.seq2seq import RationaleModel, digest

CONFIG_KEY = "rationales"
_TASK = TypeAdapter(Task)

ModelSources = str | Path | Sequence[str | Path]
"""A folder written by `train`, a single model's folder or Hub id, or several of these. Later ones take precedence."""


class TrainingRecord(TypedDict):
    """What `train` writes into a model's config. `task` and `options` are the fields of their dataclasses.

    The config may be published, so `base_model` is None for a local folder. Its path is kept in `base_model_note`.
    """

    role: Role
    task: dict[str, Any]
    max_length: int
    max_new_tokens: int
    base_model: str | None
    options: dict[str, Any]
    train_rows: int
    validation_rows: int
    losses: list[float]
    seconds: float
    key: str


def base_model_note(record: TrainingRecord) -> Path:
    """The file on this machine that holds the path of a model's local checkpoint."""
    return cache_folder() / "rationales" / f"base-model-{digest(record['key'])}"


def load_config(source: str | Path) -> PreTrainedConfig:
    with loading_errors(str(source)):
        return cast(PreTrainedConfig, AutoConfig.from_pretrained(str(source), trust_remote_code=False))


def load_checkpoint(source: str | Path, device: torch.device) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Any sequence-to-sequence model, in float32, with its tokenizer."""
    if not (config := load_config(source)).is_encoder_decoder:
        raise ModelError(
            f"Expected a sequence-to-sequence model, but {str(source)!r} is of the type {config.model_type}. "
            "Choose one like google/flan-t5-small (model= or --model)."
        )
    with loading_errors(str(source)):
        network = AutoModelForSeq2SeqLM.from_pretrained(str(source), dtype=torch.float32, trust_remote_code=False)
    tokenizer = load_tokenizer(str(source))
    if tokenizer.pad_token_id is None or tokenizer.eos_token_id is None:
        raise ModelError(f"The tokenizer of {str(source)!r} needs a padding token and an end token. Add them.")
    return network.to(device), tokenizer


def read_record(config: PreTrainedConfig) -> TrainingRecord:
    record = getattr(config, CONFIG_KEY, None)
    if not isinstance(record, dict) or record.get("role") not in ROLES:
        raise ModelError(
            f"Expected a model made by `knn-explain rationales train`, but the config of {config.name_or_path!r} does "
            f"not say what it reads and writes. Fine-tune it: knn-explain rationales train DATA "
            f"--model {config.name_or_path} --out DIR"
        )
    return cast("TrainingRecord", record)


def from_network(network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, **options: Any) -> RationaleModel:
    """Wrap a trained network. `options` are further fields of `RationaleModel`."""
    record = read_record(network.config)
    role, task = record["role"], _TASK.validate_python(record["task"])
    return RationaleModel(network, tokenizer, role, task, record["max_length"], record["max_new_tokens"], **options)


class ModelSet:
    """The models of one task. Only those that are asked for are loaded."""

    def __init__(self, sources: ModelSources, options: Generating, cache: Location | None = None) -> None:
        self.device, self._batch_size = choose_device(options["device"]), options["batch_size"]
        self.cache = None if cache is None else Path(cache)
        if self.cache:
            check_writable(self.cache, "--cache")
        self._places: dict[Role, str] = {}
        self.records: dict[Role, TrainingRecord] = {}
        for source in [sources] if isinstance(sources, str | Path) else sources:
            inside = [str(Path(source, role)) for role in ROLES if Path(source, role, "config.json").is_file()]
            for place in inside or [str(source)]:
                record = read_record(load_config(place))
                self._places[record["role"]], self.records[record["role"]] = place, record
        tasks = [_TASK.validate_python(record["task"]) for record in self.records.values()]
        if len(inputs := {task.input_columns for task in tasks}) != 1:
            raise ModelError(f"models (--models) must all read the same input columns, but they read {sorted(inputs)}.")
        self.task = tasks[0]

    def load(self, *roles: Role) -> list[RationaleModel]:
        if missing := [role for role in roles if role not in self.records]:
            raise ModelError(
                f"This needs {', '.join(map(arrow, roles))}, but models (--models) holds only "
                f"{', '.join(map(arrow, self._places))}. Train the rest: knn-explain rationales train ... "
                + " ".join(f"--role {role}" for role in missing)
            )
        checkpoints = [load_checkpoint(self._places[role], self.device) for role in roles]
        return [from_network(*one, batch_size=self._batch_size, cache=self.cache) for one in checkpoints]

    def answer(self, system: System, examples: Sequence[Example]) -> list[Answer]:
        writer, *reader = self.load("i-or") if system == "joint" else self.load("i-r", "r-o")
        return writer.answer(examples, *reader)

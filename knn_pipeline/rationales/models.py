"""The five models: loading them, and going from examples to tokens and to text, which a folder can keep for a rerun.

Each is an ordinary Hub model whose config says what it was trained for.
"""

import hashlib
import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypedDict, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.analysis.audit.perturbing import Noise, PaddedTokens, embedding_rms
from knn_pipeline.errors import ModelError
from knn_pipeline.files.drafts import check_writable, replacing
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.models.transformer.loading import choose_device, load_tokenizer, loading_errors
from knn_pipeline.models.transformer.precision import has_bfloat16
from knn_pipeline.options import Generating, Location, Role, System
from knn_pipeline.rationales.examples import (
    ROLES,
    Answer,
    Example,
    Task,
    arrow,
    find_problem,
    prompt,
    split_output,
    squeeze,
    target_text,
)

logger = logging.getLogger(__name__)

# The user's `</s>` is text, not a token; and rows that are too long are counted and cut here, not by the tokenizer.
_AS_TEXT = {"split_special_tokens": True, "verbose": False, "return_attention_mask": False}
# On a CPU, a model with a smaller hidden size loses more time converting to bfloat16 than it gains.
NARROWEST_IN_BFLOAT16 = 256

Written = NDArray[np.int32]
"""Generated tokens, (rows, 1 + max_new_tokens): the decoder's start token first, and padding last."""
CONFIG_KEY = "rationales"
_TASK = TypeAdapter(Task)

ModelSources = str | Path | Sequence[str | Path]
"""A folder written by `train`, a single model's folder or Hub id, or several of these. Later ones take precedence."""


@dataclass(frozen=True)
class RationaleModel:
    """A sequence-to-sequence model in one role.

    Attributes:
        max_length: Inputs are cut to this many tokens.
        max_new_tokens: Targets are cut, and generation stops, at this many.
        batch_size: Of inference. None suits the device.
        fast: Whether to compute in bfloat16 on a device that has it.
        cache: A folder that keeps what was generated.
    """

    network: Any  # Transformers has no type for a model that generates.
    tokenizer: Any
    role: Role
    task: Task
    max_length: int
    max_new_tokens: int
    batch_size: int | None = None
    fast: bool = True
    cache: Path | None = None

    @property
    def device(self) -> torch.device:
        return torch.device(self.network.device)

    @property
    def embeddings(self) -> torch.nn.Module:
        return cast(torch.nn.Module, self.network.get_encoder().get_input_embeddings())

    @property
    def rows_per_batch(self) -> int:
        return self.batch_size or (1024 if self.device.type == "cuda" else 64)

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        with ExitStack() as stack:
            gains = self.device.type != "cpu" or next(self.embeddings.parameters()).shape[1] >= NARROWEST_IN_BFLOAT16
            if self.fast and gains and has_bfloat16(self.device):
                stack.enter_context(torch.autocast(self.device.type, dtype=torch.bfloat16))
            if self.device.type == "cuda":
                # cuDNN's attention builds a plan for each new shape, and here nearly every step has one.
                backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
                stack.enter_context(sdpa_kernel(backends))
            yield

    def sources(self, examples: Sequence[Example], *, mark_content: bool = False) -> PaddedTokens:
        """The prompts. With `mark_content`, their headings are told from the user's text, which takes longer."""
        prompts, with_offsets = [prompt(self.role, one) for one in examples], mark_content and self.tokenizer.is_fast
        encode = partial(self.tokenizer, return_offsets_mapping=with_offsets, **_AS_TEXT)
        encoded = encode([text for text, _ in prompts])
        too_long = self._too_long(encoded["input_ids"], self.max_length, "inputs", "max_length (--max-length)")
        for row in np.flatnonzero(too_long).tolist():
            prompts[row] = prompt(self.role, self._shortened(examples[row]))
            for name, column in encode(prompts[row][0]).items():
                encoded[name][row] = column
        tokens = self._padded(encoded["input_ids"], self.max_length, too_long)
        for row, offsets in enumerate(encoded["offset_mapping"] if with_offsets else ()):
            ends, (starts, stops) = np.array(offsets[: self.max_length])[:, 1:], np.array(prompts[row][1]).T
            tokens.content[row, : len(ends)] &= ((ends > starts) & (ends <= stops)).any(axis=1)
        return tokens

    def targets(self, examples: Sequence[Example]) -> PaddedTokens:
        texts = [target_text(self.role, example) for example in examples]
        end = self.tokenizer.eos_token_id
        rows = self.tokenizer(text_target=texts, **_AS_TEXT)["input_ids"]
        ended = [row if end in row[-2:] else [*row, end] for row in rows]
        too_long = self._too_long(ended, self.max_new_tokens, "targets", "max_target_length (--max-target-length)")
        return self._padded(ended, self.max_new_tokens, too_long)

    def _too_long(self, rows: list[list[int]], limit: int, what: str, option: str) -> NDArray[np.bool_]:
        too_long = np.array([len(row) > limit for row in rows])
        if too_long.any():
            message = "%d of %d %s of %s are truncated to %d tokens, which is the %s set for its training."
            logger.warning(message, too_long.sum(), len(rows), what, arrow(self.role), limit, option)
        return too_long

    def _shortened(self, example: Example) -> Example:
        """Cut the longest texts until the prompt fits. Cutting its end would lose the choices and the rationale."""

        def cut(characters: int) -> Example:
            inputs = {name: text[:characters].rstrip() for name, text in example.inputs.items()}
            return replace(example, inputs=inputs, rationale=example.rationale[:characters].rstrip())

        def tokens(characters: int) -> int:
            return len(self.tokenizer(prompt(self.role, cut(characters))[0], **_AS_TEXT)["input_ids"])

        longest = max(map(len, (*example.inputs.values(), example.rationale)))
        return cut(max(1, bisect_right(range(1, longest), self.max_length, key=tokens)))

    def _padded(self, rows: list[list[int]], limit: int, truncated: NDArray[np.bool_]) -> PaddedTokens:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(min(limit, lengths.max())) < lengths[:, None]
        kept = (row if len(row) <= limit else [*row[: limit - 1], row[-1]] for row in rows)
        ids = np.full(mask.shape, self.tokenizer.pad_token_id, dtype=np.int32)
        ids[mask] = np.fromiter(chain.from_iterable(kept), dtype=np.int32)
        columns = {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}
        return PaddedTokens(columns, mask & ~np.isin(ids, self.tokenizer.all_special_ids), truncated)

    def generate(self, sources: PaddedTokens, noise: Noise | None = None) -> Written:
        """Greedy outputs, with `noise` on the sources' embeddings."""

        def compute() -> Written:
            outputs = np.full((len(sources), 1 + self.max_new_tokens), self.tokenizer.pad_token_id, dtype=np.int32)
            network, rms = self.network.eval(), embedding_rms(self.embeddings) if noise else 0.0
            for number, (rows, batch) in enumerate(sources.batches(self.rows_per_batch, self.device, arrow(self.role))):
                with self.arithmetic(), noise.added_to(self.embeddings, rms, number) if noise else nullcontext():
                    written = network.generate(**batch, max_length=outputs.shape[1], do_sample=False, num_beams=1)
                outputs[rows, : written.shape[1]] = written.cpu().numpy()
            return outputs

        return self.cached(compute, sources.columns["input_ids"], noise, self.max_new_tokens, self.rows_per_batch)

    def cached(self, compute: Callable[[], NDArray[Any]], *inputs: object) -> NDArray[Any]:
        """What `compute` gives, kept in `cache` under a hash of the weights and of the `inputs` that it depends on."""
        if self.cache is None:
            return compute()
        flat = (weight.detach().flatten() for weight in self.network.parameters())
        weights = torch.cat([values[:: max(1, len(values) // 251)].float() for values in flat])
        path = self.cache / f"{self.role}-{digest(weights, self.device.type, *inputs)}.npy"
        try:
            return np.asarray(np.load(path))
        except (OSError, ValueError, EOFError):  # Whether the file is missing or damaged, it can be computed again.
            result = compute()
        with replacing(path) as draft:
            np.save(draft, result)
        return result

    def decode(self, outputs: Written | list[list[int]]) -> list[str]:
        texts = self.tokenizer.batch_decode(outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [squeeze(text) for text in texts]

    def labels(self, examples: Sequence[Example], rationales: Sequence[str | None] | None = None) -> list[str]:
        """The answers of a model that writes only a label. It reads any `rationales` in place of the examples' own."""
        if rationales is not None:
            examples = [replace(one, rationale=text or "") for one, text in zip(examples, rationales, strict=True)]
        return self._respelt(self.decode(self.generate(self.sources(examples))), examples)

    def answer(self, examples: Sequence[Example], reader: Self | None = None) -> list[Answer]:
        """The answers of I→OR, or those of I→R followed by `reader`, which is R→O."""
        sources = self.sources(examples)
        return self.parse(self.generate(sources), examples, sources, reader)

    def parse(
        self, outputs: Written, examples: Sequence[Example], sources: PaddedTokens, reader: Self | None = None
    ) -> list[Answer]:
        """What was generated from `sources`, as answers."""
        texts = self.decode(outputs)
        rationales: Sequence[str | None] = texts
        if reader is None:
            written, rationales = zip(*map(split_output, texts), strict=True)
            labels = self._respelt(written, examples)
        else:
            labels = reader.labels(examples, texts)
        rows = zip(examples, texts, labels, rationales, sources.truncated.tolist(), strict=True)
        return [
            Answer(
                id=example.id,
                label=label or None,
                rationale=rationale or None,
                raw=text if reader is None else f"{text}\n{label}",
                problem=find_problem(label, rationale, example.choices or (reader or self).task.labels),
                truncated=cut,
            )
            for example, text, label, rationale, cut in rows
        ]

    def as_written(self, labels: Sequence[str]) -> dict[str, str]:
        """What the tokenizer leaves of each label. It may lose case, accents or rare characters."""
        ids = self.tokenizer(text_target=list(labels), **_AS_TEXT)["input_ids"] if labels else []
        return dict(zip(labels, self.decode(ids) if labels else [], strict=True))

    def _respelt(self, texts: Sequence[str], examples: Sequence[Example]) -> list[str]:
        """Each text, or the label of which it is the tokenizer's spelling: no model could write that any better."""
        allowed = [example.choices or self.task.labels or (example.label,) for example in examples]
        strange = {row for row, text in enumerate(texts) if text and text not in allowed[row]}
        written = self.as_written(sorted({label for row in strange for label in allowed[row]}))
        return [
            next((label for label in allowed[row] if written[label] == text), text) if row in strange else text
            for row, text in enumerate(texts)
        ]


def digest(*parts: object) -> str:
    """A hash of tensors, arrays and values with a stable `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        array = part.detach().cpu().numpy() if isinstance(part, torch.Tensor) else part
        if isinstance(array, np.ndarray):
            hasher.update(repr(array.shape).encode() + array.tobytes())
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:24]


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
        self.cache = None if cache is None else Path(cache).expanduser()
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

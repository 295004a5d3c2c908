"""One of the five models: from examples to tokens, and from tokens to text, which a folder can keep for a rerun."""

import hashlib
import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel

from knn_pipeline.analysis.audit.perturbing import Noise, PaddedTokens, embedding_rms
from knn_pipeline.files.drafts import replacing
from knn_pipeline.models.transformer.precision import has_bfloat16
from knn_pipeline.models.transformer.variants import Vocabulary
from knn_pipeline.options import Role
from knn_pipeline.rationales.examples import Example, Task, squeeze
from knn_pipeline.rationales.prompts import Answer, arrow, find_problem, prompt, split_output, target_text

logger = logging.getLogger(__name__)

# The user's `</s>` is text, not a token; and rows that are too long are counted and cut here, not by the tokenizer.
_AS_TEXT = {"split_special_tokens": True, "verbose": False, "return_attention_mask": False}
# On a CPU, a model with a smaller hidden size loses more time converting to bfloat16 than it gains.
NARROWEST_IN_BFLOAT16 = 256

Written = NDArray[np.int32]
"""Generated tokens, (rows, 1 + max_new_tokens): the decoder's start token first, and padding last."""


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
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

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

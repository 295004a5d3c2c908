"""Texts to token ids, cut to what the model takes, and token ids to right-padded batches."""

import copy
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.limits import MAX_TEXT_CHARACTERS
from knn_pipeline.types import TextInput

TokenBatch = dict[str, torch.Tensor]
Truncation = Literal["longest_first", "only_first", "only_second"]

_USUAL_LENGTH = 512
_MAIN_COLUMNS = ("input_ids", "attention_mask", "special_tokens_mask")
_NO_LIMIT = 10**9  # tokenizers that state no limit say 1e30
# A call sets truncation on the tokenizer itself, so two calls must not overlap.
TOKENIZER_LOCK = threading.Lock()
_CHARACTERS_PER_TOKEN = 6
# A cut can change the tokens just before it: WordPiece, for one, gives up on a word only at its 101st character.
_MARGIN_TOKENS = 128


class Tokens(NamedTuple):
    """One tokenized input.

    Attributes:
        special: 1 for tokens that are no part of the user's text.
        extras: What else the tokenizer gives for each token, such as `token_type_ids`.
    """

    ids: list[int]
    special: list[int]
    extras: Mapping[str, list[int]]
    truncated: bool

    def part(self, positions: Sequence[int]) -> "Tokens":
        extras = {name: [column[i] for i in positions] for name, column in self.extras.items()}
        return Tokens([self.ids[i] for i in positions], [self.special[i] for i in positions], extras, self.truncated)


class TextTokenizer:
    """Tokenizes as `text-classification` does, with a private copy of the tokenizer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int) -> None:
        self.tokenizer = copy.deepcopy(tokenizer)
        self.max_length = max_length
        self._truncation: Truncation = "longest_first"
        self._keeps_end = tokenizer.truncation_side == "left"
        self._check_room()

    def cutting(self, max_length: int, truncation: Truncation) -> Self:
        """The same tokenizer with another cut."""
        other = copy.copy(self)
        other.max_length, other._truncation = max_length, truncation
        other._check_room()
        return other

    def _check_room(self) -> None:
        if self.max_length < (least := self.tokenizer.num_special_tokens_to_add(pair=True) + 2):
            raise ModelError(f"Expected max_length= (--max-length) of at least {least}, but got {self.max_length}.")

    def __call__(self, inputs: Sequence[TextInput]) -> list[Tokens]:
        inputs = [self._shortened(item) for item in inputs]
        rows: dict[int, Tokens] = {}
        for paired in (False, True):
            chosen = [i for i, item in enumerate(inputs) if bool(item.text_pair) == paired]
            rows.update(zip(chosen, self._tokenize([inputs[i] for i in chosen], None), strict=True))
            long = [i for i in chosen if len(rows[i].ids) > self.max_length]
            rows.update(zip(long, self._tokenize([inputs[i] for i in long], self._truncation), strict=True))
        return [rows[i] if rows[i].ids else lone_token(self.tokenizer) for i in range(len(inputs))]

    def characters_read(self, inputs: Sequence[TextInput]) -> list[tuple[int, int]]:
        """For each input, the offsets in its two texts up to which their tokens are kept."""
        parts = [self._shortened(item) for item in inputs]
        return [
            self._read(item, part, row) if row.truncated and not self._keeps_end else lengths_of(item)
            for item, part, row in zip(inputs, parts, self(parts), strict=True)
        ]

    def _read(self, item: TextInput, part: TextInput, row: Tokens) -> tuple[int, int]:
        kept = [token for token, special in zip(row.ids, row.special, strict=True) if not special]
        first, second = (bare_ids(self.tokenizer, text or "") for text in part)
        most = min(len(first), len(kept))
        # The longer text is cut first, so of the splits that fit, the most even is the tokenizer's.
        splits = sorted(range(most + 1), key=lambda n: abs(2 * n - len(kept)))
        own = next((n for n in splits if kept == first[:n] + second[: len(kept) - n]), most)
        lengths = lengths_of(item)
        return (
            lengths[0] if own == len(first) else self._end_of(part.text, own),
            lengths[1] if len(kept) - own >= len(second) else self._end_of(part.text_pair or "", len(kept) - own),
        )

    def _end_of(self, text: str, tokens: int) -> int:
        if not self.tokenizer.is_fast:
            return longest_start(text, tokens, self._count)
        with TOKENIZER_LOCK:
            encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return max((end for _, end in encoded["offset_mapping"][:tokens]), default=0)

    def _count(self, text: str) -> int:
        return len(bare_ids(self.tokenizer, text))

    def _shortened(self, item: TextInput) -> TextInput:
        return shortened(item, self.max_length, self._count, keep_end=self._keeps_end)

    def _tokenize(self, inputs: list[TextInput], truncation: Truncation | None) -> list[Tokens]:
        if truncation in ("only_first", "only_second"):
            for item in inputs:
                spared = (item.text_pair or "") if truncation == "only_first" else item.text
                added = self.tokenizer.num_special_tokens_to_add(pair=bool(item.text_pair))
                if self._count(spared) + added >= self.max_length:
                    raise DataError(
                        f"With truncation={truncation!r}, the text that may not be cut fills all {self.max_length} "
                        f"tokens: {spared[:40]!r}... Use truncation=True."
                    )
        return tokenized(self.tokenizer, inputs, truncation, self.max_length)


def tokenized(
    tokenizer: PreTrainedTokenizerBase,
    inputs: Sequence[TextInput],
    truncation: Truncation | None = None,
    max_length: int | None = None,
) -> list[Tokens]:
    """One call of a tokenizer, on inputs that are all pairs or all single texts."""
    if not inputs:
        return []
    with TOKENIZER_LOCK:
        encoded = tokenizer(
            [item.text for item in inputs],
            [item.text_pair or "" for item in inputs] if inputs[0].text_pair else None,
            truncation=truncation or False,
            max_length=truncation and max_length,
            return_special_tokens_mask=True,
            return_attention_mask=False,
            verbose=False,
        )
    extras = {name: rows for name, rows in encoded.items() if name not in _MAIN_COLUMNS}
    return [
        Tokens(ids, special, {name: rows[i] for name, rows in extras.items()}, truncation is not None)
        for i, (ids, special) in enumerate(zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True))
    ]


def bare_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of a text, with nothing added and nothing cut."""
    with TOKENIZER_LOCK:
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def lengths_of(item: TextInput) -> tuple[int, int]:
    return len(item.text), len(item.text_pair or "")


def lone_token(tokenizer: PreTrainedTokenizerBase) -> Tokens:
    """What stands for an empty text where the tokenizer adds nothing, as GPT-2's does: a model needs one token."""
    token = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    if token is None:
        raise DataError(
            "A text gave no tokens, and the tokenizer has no start token to stand for it. Remove that text."
        )
    return Tokens([token], [1], {}, False)


def check_inputs(inputs: Sequence[TextInput]) -> None:
    """Refuse what a tokenizer would fail on obscurely."""
    for row, item in enumerate(inputs):
        if not isinstance(item, TextInput):
            raise DataError(f"Expected a TextInput as input {row}, but got {type(item).__name__}.")
        for text in item if item.text_pair is not None else item[:1]:
            if not isinstance(text, str):
                raise DataError(f"Expected a string as input {row}, but got {type(text).__name__}.")
            if len(text) > MAX_TEXT_CHARACTERS:
                raise DataError(f"Input {row} has {len(text):,} characters. Cut it to {MAX_TEXT_CHARACTERS:,}.")
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise DataError(f"Input {row} is not valid Unicode at character {error.start}. Remove it.") from None


def length_limit(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, requested: int | None, *, reserved: int = 0
) -> int:
    """The most tokens of one input, leaving `reserved` positions for a language model's answer."""
    config = model.config.get_text_config()
    positions = max(getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0, 0)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if positions and (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa counts positions from after its padding index
    most = (positions or _NO_LIMIT) - reserved
    if requested is None:
        limit = min(most, int(tokenizer.model_max_length))
        return limit if limit + reserved < _NO_LIMIT else _USUAL_LENGTH
    if not 1 <= requested <= most:
        raise ModelError(f"Expected max_length= (--max-length) from 1 to {most} for this model, but got {requested}.")
    return requested


def plan_batches(lengths: Sequence[int], *, max_tokens: int, max_rows: int | None) -> Iterator[list[int]]:
    """Row numbers, shortest first, in batches of at most `max_tokens` with padding. A longer row goes alone."""
    batch: list[int] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and ((len(batch) + 1) * lengths[row] > max_tokens or len(batch) == max_rows):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def collate(rows: Sequence[Tokens], *, pad_id: int, device: torch.device) -> TokenBatch:
    """Pad on the right, whatever the tokenizer prefers: padding on the left shifts the positions of BERT and GPT-2."""
    lengths = np.array([len(row.ids) for row in rows], dtype=np.int64)
    real = np.arange(lengths.max(initial=0)) < lengths[:, None]

    def padded(column: list[list[int]], fill: int) -> torch.Tensor:
        table = np.full(real.shape, fill, dtype=np.int64)
        table[real] = [value for values in column for value in values]
        return torch.from_numpy(table).to(device)

    batch = {
        "input_ids": padded([row.ids for row in rows], pad_id),
        "attention_mask": torch.from_numpy(real.astype(np.int64)).to(device),
        "special_tokens_mask": padded([row.special for row in rows], 1),
    }
    for name in dict.fromkeys(name for row in rows for name in row.extras):
        batch[name] = padded([row.extras.get(name) or [0] * len(row.ids) for row in rows], 0)
    return batch


def rows_of(batch: TokenBatch) -> list[Tokens]:
    """The rows that `collate` would make this batch of."""
    columns = {name: column.tolist() for name, column in batch.items()}
    rows = []
    for i, mask in enumerate(columns["attention_mask"]):
        extras = {name: column[i] for name, column in columns.items() if name not in _MAIN_COLUMNS}
        row = Tokens(columns["input_ids"][i], columns["special_tokens_mask"][i], extras, False)
        rows.append(row.part([position for position, real in enumerate(mask) if real]))
    return rows


def padding_id(model: PreTrainedModel) -> int:
    """Padding is masked, so any id will do; but RoBERTa's positions, and some heads, look for the config's."""
    config = model.config.get_text_config()
    pad_id = getattr(config, "pad_token_id", None)
    return pad_id if isinstance(pad_id, int) and 0 <= pad_id < getattr(config, "vocab_size", 0) else 0


def shortened(item: TextInput, max_length: int, count: Callable[[str], int], *, keep_end: bool = False) -> TextInput:
    """An input that gives the same tokens as `item` once both are cut to `max_length`.

    Args:
        count: The number of tokens of a text.
        keep_end: Whether the tokenizer drops the start of a long text rather than its end.
    """
    size = _CHARACTERS_PER_TOKEN * (max_length + _MARGIN_TOKENS)
    while True:
        is_long = [len(text or "") > size for text in item]
        if not any(is_long):
            return item
        # Of two long texts the longer keeps the odd token, so the shorter has to be counted to its end.
        if not all(is_long):
            long, other = (item.text, item.text_pair or "") if is_long[0] else (item.text_pair or "", item.text)
            part = long[-size:] if keep_end else long[:size]
            if count(part) - _MARGIN_TOKENS > max(max_length, count(other)):
                return item._replace(text=part) if is_long[0] else item._replace(text_pair=part)
        size *= 2


def longest_start(text: str, tokens: int, count: Callable[[str], int]) -> int:
    """The length of the longest start of `text` that has at most `tokens` tokens, for a tokenizer without offsets."""
    return bisect_right(range(1, len(text) + 1), tokens, key=lambda end: count(text[:end]))

"""Tokenized inputs, and right-padded batches of them."""

from collections.abc import Sequence
from itertools import chain
from typing import Literal

import numpy as np
import torch
from transformers import PreTrainedModel

# One tokenized input: `input_ids`, `special_tokens_mask`, which is 1 for tokens that are no part of the user's text,
# and whatever else the tokenizer gives for each token. A batch has an `attention_mask` too.
Tokens = dict[str, list[int]]
TokenBatch = dict[str, torch.Tensor]
Truncation = Literal["longest_first", "only_first", "only_second"]

IDS, SPECIAL = "input_ids", "special_tokens_mask"


def collate(rows: Sequence[Tokens], model: PreTrainedModel, least: int = 0) -> TokenBatch:
    """A batch of at `least` this width, padded on the right: the left would shift BERT's and GPT-2's positions."""
    lengths = np.array([len(row[IDS]) for row in rows], dtype=np.int64)
    real = np.arange(lengths.max(initial=least)) < lengths[:, None]
    tables, fills = {"attention_mask": real.astype(np.int64)}, {IDS: padding_id(model), SPECIAL: 1}
    for name in dict.fromkeys(chain(fills, *rows)):
        tables[name] = np.full(real.shape, fills.get(name, 0), dtype=np.int64)
        tables[name][real] = [value for row in rows for value in row.get(name) or [0] * len(row[IDS])]
    return {name: torch.from_numpy(table).to(model.device) for name, table in tables.items()}


def rows_of(batch: TokenBatch) -> list[Tokens]:
    """The rows that `collate` would make this batch of."""
    columns = {name: column.tolist() for name, column in batch.items() if name != "attention_mask"}
    lengths = enumerate(batch["attention_mask"].sum(1).tolist())
    return [{name: column[i][:length] for name, column in columns.items()} for i, length in lengths]


def model_inputs(batch: TokenBatch, *, takes_mask: bool) -> TokenBatch:
    """What `text-classification` would hand the model."""
    unused = [SPECIAL] if takes_mask or not batch["attention_mask"].all() else [SPECIAL, "attention_mask"]
    return {name: column for name, column in batch.items() if name not in unused}


def padding_id(model: PreTrainedModel) -> int:
    """Padding is masked, so any id will do; but RoBERTa's positions, and some heads, look for the config's."""
    config = model.config.get_text_config()
    pad_id = getattr(config, "pad_token_id", None)
    return pad_id if isinstance(pad_id, int) and 0 <= pad_id < getattr(config, "vocab_size", 0) else 0

"""What a user would run without this package, and the limit that the device sets."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray
from torch import Tensor, nn

from benchmarks.speed.timing import race
from knn_pipeline.matmul import linear
from knn_pipeline.models.interface import Encoder
from knn_pipeline.types import TextInput

BATCH = 32


class ByHand:
    """The usual recipe: float32, batches of 32 in input order, `output_hidden_states`, and `datasets` with flat FAISS.

    The vectors are kept out of the table, which makes `datasets` several times faster at fetching rows. The recipe
    reads a block's output whatever site the datastore uses, so only its time is comparable, not its neighbours.
    """

    def __init__(self, encoder: Encoder, layer: int) -> None:
        self.model, self.tokenizer, self.layer = encoder.model, encoder.tokenizer, layer

    @torch.no_grad()
    def batches(self, texts: Sequence[str]) -> Iterator[tuple[Tensor, NDArray[np.float32]]]:
        for start in range(0, len(texts), BATCH):
            batch = self.tokenizer(texts[start : start + BATCH], padding=True, truncation=True, return_tensors="pt")
            output = self.model(**batch.to(self.model.device), output_hidden_states=True)
            yield output.logits.softmax(1).cpu(), output.hidden_states[self.layer][:, 0].cpu().numpy().copy()

    def build(self, rows: list[dict[str, Any]]) -> Dataset:
        keys = np.concatenate([vectors for _, vectors in self.batches([row["text"] for row in rows])])
        return flat_store(Dataset.from_list(rows), keys)

    def explain(self, texts: Sequence[str], store: Dataset, *, column: str, k: int, temperature: float) -> list[Any]:
        results = []
        for probabilities, vectors in self.batches(texts):
            found = store.get_nearest_examples_batch("keys", vectors, k=k)
            for label, distances, rows in zip(probabilities.argmax(1).tolist(), *found, strict=True):
                weights, votes = np.exp((distances.min() - distances) / temperature), Counter[str]()
                for reason, weight in zip(rows[column], (weights / weights.sum()).tolist(), strict=True):
                    votes[str(reason)] += weight
                results.append((label, votes.most_common(), rows["text"]))
        return results


def flat_store(table: Dataset, keys: NDArray[np.float32]) -> Dataset:
    table.add_faiss_index_from_external_arrays(keys, "keys")
    return table


class _FirstToken(nn.Module):
    """Gives Captum a layer whose output is the key."""

    def __init__(self, encoder: Encoder, layer: int) -> None:
        super().__init__()
        self.model, self.key = encoder.model, nn.Identity()
        self.layer, self.pad_id = layer, encoder.tokenizer.pad_token_id

    def forward(self, ids: Tensor) -> Any:
        output = self.model(ids, attention_mask=ids != self.pad_id, output_hidden_states=True)
        self.key(output.hidden_states[self.layer][:, 0].cpu().contiguous())  # Captum ranks on the CPU only
        return output.logits


def captum_search(encoder: Encoder, layer: int, stored: list[str], folder: Path, k: int) -> Callable[[list[str]], None]:
    """Captum's `SimilarityInfluence` over `stored`, whose activations its first call writes to `folder`."""
    from captum.influence import SimilarityInfluence

    def ids(texts: list[str]) -> Any:
        return encoder.tokenizer(texts, padding=True, return_tensors="pt")["input_ids"].to(encoder.device)

    def distance(test: Tensor | list[Tensor], train: Tensor) -> Tensor:
        return torch.cdist(test[0] if isinstance(test, list) else test, train)  # Captum 0.9 passes a list of one

    module = _FirstToken(encoder, layer)
    influence = SimilarityInfluence(module, "key", ids(stored), str(folder), "model", distance, "min", BATCH)

    def search(texts: list[str]) -> None:
        for start in range(0, len(texts), BATCH):
            influence.influence(ids(texts[start : start + BATCH]), top_k=min(k, BATCH))

    return search


def product_rate(encoder: Encoder, dtype: torch.dtype) -> float:
    """Operations a second, at best, in a product shaped like the feed-forward network's."""
    tokens, width = 2_048 if encoder.device.type == "cpu" else 16_384, encoder.hidden_size
    left, right = (torch.randn(rows, width, device=encoder.device).to(dtype) for rows in (tokens, 4 * width))
    repeats = 1 if encoder.device.type == "cpu" else 50
    layouts = {"rows": right, "columns": right.T.contiguous().T}
    calls = {
        name: lambda _, weight=weight: [linear(left, weight, None).shape for _ in range(repeats)]
        for name, weight in layouts.items()
    }
    return 2 * tokens * width * 4 * width * repeats / min(map(min, race(calls, rounds=10).seconds.values()))


def operations(encoder: Encoder, texts: Sequence[str]) -> float:
    """Those of a whole forward pass's weight matrices, for an average text without padding."""
    blocks = [encoder.model.get_submodule(name) for name in encoder.layers.blocks]
    weights = sum(weight.numel() for weight in blocks[0].parameters() if weight.ndim == 2) * encoder.num_layers
    tokens = int(encoder.tokenize([TextInput(text) for text in texts])["attention_mask"].sum())
    return 2 * weights * tokens / len(texts)

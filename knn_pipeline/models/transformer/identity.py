"""A fingerprint that survives a change of path, device or dtype, and tells fine-tunes apart.

Stored datastores hold these strings, so a version never changes. Version 2 reads `v2:<tokenizer>:<weights>:<added>`.
Version 1 lacks the last part, and version 3, for sentence classifiers, adds `<settings>`:

- `<tokenizer>` is a hash of the base vocabulary and of how one sentence is split.
- `<weights>` is base64 of one record per weight tensor: its size, and 16 of its values rounded to bfloat16. Their
  places follow from the size alone. Records are compared as a set, so that the names and the order of parameters,
  and whether tied ones are listed twice, do not matter.
- `<added>` is a hash of the added tokens, and of what the tokenizer puts around a text and makes of accents.
- `<settings>` is a hash of the default prompt, the pooling, and whatever else shapes the embedding.
"""

import base64
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import PreTrainedTokenizerBase

from knn_pipeline.errors import ModelError
from knn_pipeline.models.transformer.sentence_classifier import EstimatorHead, SentenceClassifier
from knn_pipeline.types import ModelIdentity

_PARTS = {"v1": 3, "v2": 4, "v3": 5}
_HASHED = ("tokenizer's vocabulary or rules", "tokenizer's added or special tokens", "prompt, pooling or truncation")
_SAMPLES = 16
_RECORD = np.dtype([("size", "<i8"), ("values", "<u2", _SAMPLES)])
_SENTENCE = "The Quick brown fox, aged 27, didn't jump."
_ACCENTS = "Café für 5 €"
# Modules from here keep all that they learn in parameters.
_ONLY_PARAMETERS = ("torch.nn.", "transformers.models.", "peft.")
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its fraction, times 2**64: steps of it never fall in line with a matrix's rows
_ONE_BFLOAT16_STEP = 2**-7
_ONE_FLOAT16_STEP_NEAR_ZERO = 2**-24


def fingerprint(model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> str:
    """The fingerprint of a model, its active adapters and its tokenizer: about 10 kB for BERT."""
    records = sorted({_record(weight) for weight in _weights(model) if weight.numel()})
    weights = base64.b64encode(b"".join(records)).decode()
    parts = f"{_tokenizer_hash(tokenizer)}:{weights}:{_added_hash(tokenizer)}"
    return f"v3:{parts}:{_hash(model.settings())}" if isinstance(model, SentenceClassifier) else f"v2:{parts}"


def difference(a: ModelIdentity, b: ModelIdentity) -> str | None:
    """What differs between two identities, in words, if anything does."""
    if a.fingerprint == b.fingerprint:
        return None
    (weights_a, hashes_a), (weights_b, hashes_b) = _parse(a.fingerprint), _parse(b.fingerprint)
    if not (_all_found(weights_a, weights_b) and _all_found(weights_b, weights_a)):
        return "weights"
    return next((what for what, one, other in zip(_HASHED, hashes_a, hashes_b, strict=False) if one != other), None)


def _weights(module: nn.Module) -> Iterator[torch.Tensor]:
    """The weights in use. PEFT also keeps inactive adapters, and the untrained head that an adapter replaced."""
    yield from module.parameters(recurse=False)
    yield from _hidden_weights(module)
    is_peft_layer = type(module).__module__.startswith("peft.")
    active = list(getattr(module, "active_adapters", ())) if is_peft_layer else []
    if is_peft_layer and getattr(module, "disable_adapters", False):
        active = []
    if is_peft_layer and isinstance(scaling := getattr(module, "scaling", None), dict):
        yield from (torch.tensor([float(scaling[name])]) for name in active if name in scaling)
    replaced = is_peft_layer and any(name in getattr(module, "modules_to_save", ()) for name in active)
    for name, child in module.named_children():
        if is_peft_layer and isinstance(child, nn.ModuleDict | nn.ParameterDict):
            for part in (child[adapter] for adapter in active if adapter in child):
                yield from [part] if isinstance(part, torch.Tensor) else _weights(part)
        elif not (replaced and name == "original_module"):
            yield from _weights(child)


def _hidden_weights(module: nn.Module) -> list[torch.Tensor]:
    """What a module has learnt and keeps outside its parameters, as quantised layers do."""
    if type(module).__module__.startswith(_ONLY_PARAMETERS):
        return []
    if isinstance(module, EstimatorHead):
        found, has_weights = module.fitted_arrays(), True
    else:
        is_layer = any(hasattr(module, name) for name in ("in_features", "infeatures", "num_embeddings"))
        has_weights = is_layer and next(module.parameters(), None) is None
        state = module.state_dict() if has_weights else {}
        parts = [one if isinstance(one, tuple | list) else [one] for one in state.values()]
        found = [one for part in parts for one in part if isinstance(one, torch.Tensor)]
    if has_weights and not found:
        raise ModelError(
            f"The weights of the model's {type(getattr(module, 'estimator', module)).__name__} cannot be read, so a "
            "datastore could not tell this model from another. Use the model as it was before it was converted."
        )
    return found


def _record(weight: torch.Tensor) -> bytes:
    if weight.is_meta:
        raise ModelError("Some of the model's weights are offloaded. Load it with a device_map that keeps them all.")
    if weight.is_quantized or type(weight).__module__.startswith(("torchao.", "optimum.quanto.")):
        weight = weight.dequantize()
    size = weight.numel()
    places = [(i * _GOLDEN_RATIO % 2**64) * size >> 64 for i in range(1, _SAMPLES + 1)]
    values = weight.detach().reshape(-1)[places].cpu().to(torch.bfloat16).view(torch.uint16).numpy()
    return np.array((size, values), dtype=_RECORD).tobytes()


def _tokenizer_hash(tokenizer: PreTrainedTokenizerBase) -> str:
    size = tokenizer.vocab_size  # without added tokens: a padding token given later changes no result
    vocabulary = sorted((index, token) for token, index in tokenizer.get_vocab().items() if index < size)
    split = tokenizer(_SENTENCE, add_special_tokens=False)["input_ids"]
    return _hash([vocabulary, split])


def _added_hash(tokenizer: PreTrainedTokenizerBase) -> str:
    added = [
        (index, token.content)
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
        if index >= tokenizer.vocab_size and not (token.special and "pad" in token.content.lower())
    ]
    return _hash([added, tokenizer(_ACCENTS)["input_ids"]])


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _parse(text: str) -> tuple[NDArray[np.void], list[str]]:
    """The weights' records, and as many of the hashes as the version has."""
    parts = text.split(":")
    if _PARTS.get(parts[0]) == len(parts):
        with suppress(ValueError):
            records = np.frombuffer(base64.b64decode(parts[2], validate=True), dtype=_RECORD)
            return records, [parts[1], *parts[3:]]
    raise ModelError(
        f"Expected a model fingerprint of version {' or '.join(_PARTS)}, but got {text[:24]!r}. The datastore's "
        "manifest is damaged or comes from a newer release: upgrade knn_pipeline, or build the datastore again."
    )


def _all_found(records: NDArray[np.void], others: NDArray[np.void]) -> bool:
    for size, values in zip(records["size"], _as_float(records), strict=True):
        candidates = _as_float(others[others["size"] == size])
        tolerance = _ONE_BFLOAT16_STEP * np.maximum(abs(values), abs(candidates)) + _ONE_FLOAT16_STEP_NEAR_ZERO
        if not (abs(candidates - values) <= tolerance).all(axis=1).any():
            return False
    return True


def _as_float(records: NDArray[np.void]) -> NDArray[np.float32]:
    return (records["values"].astype(np.uint32) << np.uint32(16)).view(np.float32)

"""A sentence encoder as an embedder. It knows what a passage is about, where a classifier mostly knows its tone."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from transformers import AutoModelForSequenceClassification

from knn_pipeline.errors import ModelError
from knn_pipeline.models.transformer.identity import difference
from knn_pipeline.models.transformer.loading import find_file, load_tokenizer, loading_errors, without_load_report
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.scoring.vote import Vectors, unit
from knn_pipeline.types import ModelIdentity, Pooling, Precision, Representation, TextInput

DEFAULT_EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
OTHER_LANGUAGES = f"For languages other than English, pass embedder={MULTILINGUAL_EMBEDDER!r} (--embedder)."

_POOLINGS: dict[str, Pooling] = {"cls": "first", "cls_token": "first", "lasttoken": "last"}
# Of the default encoder's tokens, under a tenth go on with a word in English, and about half do in other languages.
_MOST_PARTS_OF_WORDS = 0.33
_MOST_UNKNOWN_TOKENS = 0.1


class SentenceEncoder(TransformersModel):
    """A sentence-transformers model's transformer, pooled as that library does. Its head is empty, and never run."""

    pooling: Pooling = "mean"

    def __reduce__(self) -> tuple[Any, ...]:
        return SentenceEncoder, (self.model, self.tokenizer), {"pooling": self.pooling}

    @cached_property
    def representation(self) -> Representation:
        return Representation(self.num_layers, max(self.sites), self.pooling)

    def sentences(self, texts: Sequence[str], precision: Precision = "exact") -> Vectors:
        """(n, hidden), each of length 1."""
        vectors = self.embed([TextInput(text) for text in texts], [self.representation], precision=precision)
        return unit(vectors[self.representation])

    def can_read(self, inputs: Sequence[TextInput]) -> bool:
        """False for texts that its vocabulary lacks, or that an English encoder has to spell out in small pieces."""
        batch = self.tokenize([TextInput(one.text) for one in inputs])
        tokens = self.tokenizer.convert_ids_to_tokens(batch["input_ids"][batch["special_tokens_mask"] == 0].tolist())
        unknown = sum(token == self.tokenizer.unk_token for token in tokens)
        parts = sum(token.startswith("##") for token in tokens)
        spelled_out = self.identity.id == DEFAULT_EMBEDDER and parts > _MOST_PARTS_OF_WORDS * len(tokens)
        return unknown <= _MOST_UNKNOWN_TOKENS * len(tokens) and not spelled_out


_LOADED: WeakValueDictionary[tuple[str | None, str, torch.device], SentenceEncoder] = WeakValueDictionary()


def load_embedder(name: str | ModelIdentity, device: torch.device, **hub: Any) -> SentenceEncoder:
    """By its Hub id or folder, or by a datastore's record of it. All datastores in a process share one copy."""
    if isinstance(name, str):
        return _load(name, None, device, **hub)
    embedder = _LOADED.get((name.id, name.fingerprint, device)) or _load(name.id or "", name.commit, device, **hub)
    if what := difference(name, embedder.identity):
        raise ModelError(
            f"The sentence encoder {name.id} has changed since the datastore was built: its {what} differ. Put the old "
            "one back, or encode the passages again: knn-explain tune STORE --embedder NAME"
        )
    return embedder


@lru_cache(maxsize=3)
def _load(name: str, revision: str | None, device: torch.device, **hub: Any) -> SentenceEncoder:
    name = str(Path(name).expanduser()) if name.startswith("~/") else name
    options = {"revision": revision, **hub}
    with loading_errors(name, "embedder"), without_load_report(), torch.random.fork_rng(devices=[]):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            name, **options, dtype="float32", trust_remote_code=False, output_loading_info=True
        )
        settings = find_file(name, "1_Pooling/config.json", options)
    missing = [key for key in report["missing_keys"] if "pooler" not in key]
    if lacking := [key for key in missing if key.startswith(f"{model.base_model_prefix}.")]:
        raise ModelError(f"Expected a sentence encoder as embedder= (--embedder), but {name!r} lacks {lacking[0]}.")
    for key in report["missing_keys"]:  # Random weights would give another fingerprint each time.
        model.get_parameter(key).data.zero_()
    embedder = SentenceEncoder(model.to(device), load_tokenizer(name, **options))
    config = json.loads(Path(settings).read_bytes()) if settings else {}
    modes = [config.get("pooling_mode"), *(key.removeprefix("pooling_mode_") for key, on in config.items() if on)]
    embedder.pooling = next((_POOLINGS[mode] for mode in modes if isinstance(mode, str) and mode in _POOLINGS), "mean")
    _LOADED[embedder.identity.id, embedder.identity.fingerprint, device] = embedder
    return embedder

"""Altered copies of a transformers model, which the audit uses for its gradients and as controls."""

import copy
import os
from itertools import chain

import numpy as np
import torch
from transformers import PreTrainedModel

from knn_pipeline.errors import ModelError
from knn_pipeline.models.transformer.loading import load_tokenizer, loading_errors, without_load_report, without_wrapper
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.sentence_classifier import SentenceClassifier


def differentiable(encoder: TransformersModel) -> TransformersModel:
    """Weights that were made under `torch.inference_mode()` pass no gradient, but a copy of them does."""
    tensors = chain(encoder.model.parameters(), encoder.model.buffers())
    return _like(encoder, copy.deepcopy(encoder.model)) if any(map(torch.is_inference, tensors)) else encoder


def with_random_weights(encoder: TransformersModel, seed: int) -> TransformersModel:
    inner = _transformer(encoder)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence([seed, 4]).generate_state(1)[0]))
        return _like(encoder, type(inner)(copy.deepcopy(inner.config)))


def before_fine_tuning(encoder: TransformersModel, base_model: str | os.PathLike[str]) -> TransformersModel:
    """The base checkpoint in the audited model's class. Its head is never read, so it may well be random."""
    inner, name = _transformer(encoder), str(base_model)
    with loading_errors(name), without_load_report(), torch.random.fork_rng(devices=[]):
        settings = type(inner.config).get_config_dict(name)[0]
        if (kind := settings.get("model_type")) != inner.config.model_type:
            raise _not_the_base(name, f"it is of the type {kind}, not {inner.config.model_type}")
        # A zero-shot classifier is recognised by its labels, and the head must have an output for each.
        names, numbers = inner.config.id2label, inner.config.label2id
        base = type(inner).from_pretrained(name, id2label=names, label2id=numbers, ignore_mismatched_sizes=True)
    for field in ("hidden_size", "num_hidden_layers", "vocab_size"):
        if (theirs := getattr(base.config, field)) != (ours := getattr(inner.config, field)):
            raise _not_the_base(name, f"its {field} is {theirs}, not {ours}")
    if not load_tokenizer(name).get_vocab().items() <= encoder.tokenizer.get_vocab().items():
        raise _not_the_base(name, "its tokenizer has another vocabulary")
    return _like(encoder, base)


def _transformer(encoder: TransformersModel) -> PreTrainedModel:
    inner = without_wrapper(encoder.model)
    return inner.base_model if isinstance(inner, SentenceClassifier) else inner


def _like(encoder: TransformersModel, model: PreTrainedModel) -> TransformersModel:
    if isinstance(encoder.model, SentenceClassifier) and not isinstance(model, SentenceClassifier):
        model = encoder.model.with_transformer(model)
    placed = model.to(encoder.device, without_wrapper(encoder.model).dtype).eval()
    return TransformersModel(placed, encoder.tokenizer, max_length=encoder.max_length, prompt=encoder.prompt)


def _not_the_base(name: str, reason: str) -> ModelError:
    return ModelError(
        f"base_model (--base-model) must be the checkpoint that the model was fine-tuned from, but {name!r} cannot "
        f"be: {reason}."
    )

"""Short trial passes: they find a model's layers, and the quickest batching that gives its own results."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.models.transformer.architectures import Kind, architecture_of, is_registered
from knn_pipeline.models.transformer.hooks import Vectors
from knn_pipeline.models.transformer.layers import Layers, trace_layers
from knn_pipeline.models.transformer.model_copy import ModelCopy, has_known_code
from knn_pipeline.models.transformer.packed import PackedPass, can_pack
from knn_pipeline.models.transformer.passes import ModelPass, PassSettings, model_inputs, start_token
from knn_pipeline.models.transformer.precision import is_quantised
from knn_pipeline.models.transformer.sentence_classifier import SentenceClassifier
from knn_pipeline.models.transformer.tokens import Tokens, collate, padding_id, tokenized
from knn_pipeline.types import Representation, TextInput

logger = logging.getLogger(__name__)

# From quickest to plainest: our own pass, padded batches, batches of equally long rows, and one row at a time.
Batching = Literal["packed", "padded", "equal", "single"]

_TEXTS = [TextInput("The food was good but it came late."), TextInput("It was good.")]
_MOST_TOKENS = 16
_LEAST_TOLERANCE = 2e-3
_TOLERANCE_IN_EPSILONS = 8
_FAILURES = (ValueError, TypeError, RuntimeError, LookupError, AttributeError, AssertionError)


@contextmanager
def model_errors(subject: object, doing: str) -> Iterator[None]:
    """Say that a failure is that of the user's own model or tokenizer, with its cause."""
    try:
        yield
    except (KnnPipelineError, torch.OutOfMemoryError):
        raise
    except _FAILURES as error:
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise ModelError(
            f"This {type(subject).__name__} itself fails on {doing} ({type(error).__name__}: {cause}). Only a model "
            "that runs on text alone can be explained: check it, and its tokenizer, with a stock pipeline."
        ) from error


def probe_rows(tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[Tokens]:
    """A row, a shorter one, and one as long as the first."""
    with model_errors(tokenizer, "a plain text"):
        long, short = tokenized(tokenizer, _TEXTS, "longest_first", min(max_length, _MOST_TOKENS))
    backwards = (token for token, special in zip(long.ids[::-1], long.special[::-1], strict=True) if not special)
    ids = [token if special else next(backwards) for token, special in zip(long.ids, long.special, strict=True)]
    return [long, short, long._replace(ids=ids)]


@torch.no_grad()
def find_layers(model: PreTrainedModel, kind: Kind, row: Tokens, *, takes_mask: bool) -> Layers:
    """A model's layers, from the table if it is there."""
    if architecture := architecture_of(model.config):
        return Layers.of_architecture(model, architecture)
    inputs = model_inputs(collate([row], pad_id=0, device=model.device), takes_mask=takes_mask)
    if kind != "classifier":
        inputs = {name: column for name, column in inputs.items() if name in ("input_ids", "attention_mask")}
    if kind == "seq2seq_lm":
        inputs["decoder_input_ids"] = inputs["input_ids"].new_tensor([[start_token(model)] * 2])
    tokens = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
    with ModelCopy(model).running() as copied, model_errors(model, "a plain text"):
        layers = trace_layers(copied, tokens, lambda **options: copied(**inputs, **options))
    # sentence-transformers pads its own batches.
    return replace(layers, pooling=model.pooling, pads=True) if isinstance(model, SentenceClassifier) else layers


def pass_for(
    batching: Batching, copied: ModelCopy, settings: PassSettings, dtype: torch.dtype | None = None
) -> ModelPass | PackedPass:
    if batching == "packed":
        return PackedPass(copied.model, dtype)
    if batching == "equal":
        settings = replace(settings, layers=replace(settings.layers, head=None, position_wise=False))
    return ModelPass(copied, settings, shortcuts=batching != "single")


@torch.no_grad()
def quickest_batching(copied: ModelCopy, settings: PassSettings, rows: Sequence[Tokens]) -> Batching:
    """Of the batchings that suit the model's code, the first to give its own results on each row alone."""
    model, layers = copied.model, settings.layers
    settings, site = replace(settings, answers=[]), max(layers.taps)
    wanted = [Representation(layers.count, site, settings.pooling)]
    wanted += [Representation(layers.count - 1, site, "mean")] if layers.count > 1 else []
    tolerance = max(_LEAST_TOLERANCE, _TOLERANCE_IN_EPSILONS * torch.finfo(model.dtype).eps)

    def run(batching: Batching, numbers: Sequence[int]) -> list[Tensor]:
        batch = collate([rows[i] for i in numbers], pad_id=padding_id(model), device=model.device)
        with torch.autocast(model.device.type, enabled=False):
            return _tables(*pass_for(batching, copied, settings)(batch, wanted, predict=True))

    alone: dict[int, list[Tensor]] = {}
    for batching in _suitable_batchings(copied, settings):
        numbers = (0, 2) if batching == "equal" else (1, 0)
        with model_errors(model, "a plain text"):
            alone |= {i: run("single", [i]) for i in numbers if i not in alone}
        expected = [torch.cat(tables) for tables in zip(*(alone[i] for i in numbers), strict=True)]
        try:
            if all(_is_close(*pair, tolerance) for pair in zip(run(batching, numbers), expected, strict=True)):
                return batching
        except _FAILURES as error:
            logger.debug("The %s batching fails on this model: %r", batching, error)
    return "single"


def _suitable_batchings(copied: ModelCopy, settings: PassSettings) -> list[Batching]:
    model = copied.model
    # Dynamic quantisation takes its scale from the whole batch, so that rows change each other's results.
    if is_quantised(model):
        return []
    if not (settings.layers.pads and copied.is_private and (has_known_code(model) or is_registered(model.config))):
        return ["equal"]
    packs = can_pack(model) and settings.pooling == "first" and not is_registered(model.config)
    return ["packed", "padded", "equal"] if packs else ["padded", "equal"]


def _tables(logits: Tensor | None, vectors: Vectors) -> list[Tensor]:
    assert logits is not None
    return [logits, *(vectors[wanted] for wanted in sorted(vectors))]


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    scale = expected.norm(dim=1).clamp(min=1)
    return actual.shape == expected.shape and bool(((actual - expected).norm(dim=1) <= tolerance * scale).all())

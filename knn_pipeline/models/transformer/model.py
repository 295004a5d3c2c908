"""A transformers model as predictor and embedder: its prediction and its hidden vectors come from one pass."""

import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, Self, Unpack, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.models.interface import BY_ANSWERS, Encoded, Encoder, Targets, check_inputs
from knn_pipeline.models.transformer import precision as arithmetic
from knn_pipeline.models.transformer.hooks import Vectors, no_embeddings, word_embeddings
from knn_pipeline.models.transformer.identity import difference, fingerprint
from knn_pipeline.models.transformer.input_formats import LanguageModelFormat, entailment_index, input_format
from knn_pipeline.models.transformer.layers import find_layers
from knn_pipeline.models.transformer.loading import load_model_and_tokenizer, origin_of, without_wrapper
from knn_pipeline.models.transformer.model_copy import Snapshot
from knn_pipeline.models.transformer.runner import Runner
from knn_pipeline.models.transformer.sentence_classifier import EstimatorHead
from knn_pipeline.models.transformer.tokens import TokenBatch, Tokens, Truncation, collate, rows_of
from knn_pipeline.options import Encoding
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.types import (
    ModelIdentity,
    ModelLike,
    Pooling,
    Precision,
    Prompt,
    Representation,
    Site,
    TextInput,
    check_number,
)

logger = logging.getLogger(__name__)

# While it is set, `encode` hands its work to this function, which shares it among processes.
SPREAD: "ContextVar[Callable[[Encoder, Sequence[TextInput], dict[str, Any]], Encoded]]" = ContextVar("SPREAD")


class TransformersModel(Encoder):
    """A model and its tokenizer, neither of which is changed.

    Args:
        model: A sequence classifier or a language model, with or without a PEFT adapter, or a `SentenceClassifier`.
        tokenizer: Its tokenizer.
        max_length: The most tokens of an input. By default, what the model takes.
        prompt: How a language model is asked; by default it gets the bare text and generates freely. For an NLI model,
            the candidate labels that make it a zero-shot classifier.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        max_length: int | None = None,
        prompt: Prompt | None = None,
    ) -> None:
        self._inner = inner = without_wrapper(model)
        self.model, self.tokenizer = model, tokenizer
        self._format = given = input_format(inner, self.tokenizer, max_length, prompt)
        self.prompt, self.head, self.max_length = given.prompt, given.head, given.max_length
        self.is_language_model = isinstance(given, LanguageModelFormat)
        self.is_nli = not self.is_language_model and entailment_index(inner.config) is not None

        probe, takes_mask = given.probe(), "attention_mask" in self.tokenizer.model_input_names
        self.layers = layers = find_layers(inner, probe[0], takes_mask=takes_mask)
        self.num_layers, self.hidden_size, self.default_pooling = layers.count, layers.width, layers.pooling
        self.sites, self.site_paths = tuple(layers.taps), dict(layers.paths)
        other: Pooling = "first" if layers.pooling == "mean" else "mean"
        self.poolings = (layers.pooling,) if layers.kind == "seq2seq_lm" else (layers.pooling, other)
        self._exact = Runner(inner, layers, given.answers, probe)
        self._snapshot = Snapshot(inner)

    def __reduce__(self) -> tuple[Callable[..., Encoder], tuple[object, ...]]:
        return partial(TransformersModel, max_length=self.max_length, prompt=self.prompt), (self.model, self.tokenizer)

    @classmethod
    def load(
        cls, model: ModelLike, *, max_length: int | None = None, prompt: Prompt | None = None, **options: Any
    ) -> Self:
        """From a Hub id, a folder or an object. `options` are those of `load_model_and_tokenizer`."""
        return cls(*load_model_and_tokenizer(model, **options), max_length=max_length, prompt=prompt)

    @property
    def device(self) -> torch.device:
        device: torch.device = self._inner.device
        return device

    @cached_property
    def identity(self) -> ModelIdentity:
        """What a datastore records of this model. Nothing is asked of the network."""
        name, commit = origin_of(self.model)
        with self._format.lock:
            return ModelIdentity(id=name, commit=commit, fingerprint=fingerprint(self._inner, self._format.tokenizer))

    @property
    def vector_fingerprint(self) -> str:
        return repr((self.identity.fingerprint, self._inner.dtype, self.prompt, self.max_length))

    def difference(self, recorded: ModelIdentity) -> str | None:
        return "kinds" if recorded.fingerprint.startswith(BY_ANSWERS) else difference(recorded, self.identity)

    def is_current(self, given: object = None) -> bool:
        return (given is None or given is self.model) and self._snapshot.holds()

    def pipeline_arguments(self) -> dict[str, Any]:
        """What a `transformers.Pipeline` takes to run this model where it is."""
        device = None if getattr(self.model, "hf_device_map", None) else self.device
        return {"model": self.model, "tokenizer": self.tokenizer, "device": device}

    def configured(self, prompt: Prompt | None, max_length: int | None) -> Self:
        if self.is_current() and prompt == self.prompt and max_length is not None:
            return self if max_length == self.max_length else self.cutting(max_length)
        return type(self)(self.model, self.tokenizer, prompt=prompt, max_length=max_length)

    def cutting(self, max_length: int, truncation: Truncation = "longest_first") -> Self:
        """An encoder that cuts inputs in another way, and shares all else with this one."""
        other = object.__new__(type(self))  # `copy.copy` would go through `__reduce__`, and make everything anew.
        vars(other).update(vars(self), _format=self._format.cutting(max_length, truncation), max_length=max_length)
        return other

    def check(self, representation: Representation) -> None:
        layer = representation.layer
        if isinstance(layer, bool) or not isinstance(layer, int | np.integer) or not 1 <= layer <= self.num_layers:
            raise ModelError(
                f"Expected layer= (--layer) from 1 to {self.num_layers} for this model, but got {layer!r}."
            )
        for name, choices in (("site", get_args(Site)), ("pooling", get_args(Pooling))):
            if (value := getattr(representation, name)) not in choices:
                raise ModelError(f"Expected {name}= (--{name}) to be one of {', '.join(choices)}, but got {value!r}.")
        if representation.site not in self.sites:
            raise ModelError(
                f"Not every layer of this model has a {representation.site} of {self.hidden_size} dimensions. Use "
                f"site= (--site) {self.sites[0]}, or leave it out."
            )

    def resolve_precision(
        self, precision: Precision, probe_inputs: Sequence[TextInput], representations: Sequence[Representation]
    ) -> Precision:
        if self._runner(precision) is self._exact or len(distinct := list(dict.fromkeys(probe_inputs))) < 2:
            return "exact"
        probe = distinct[:: max(1, len(distinct) // arithmetic.PROBE_ROWS)][: arithmetic.PROBE_ROWS]
        exact = self.embed(probe, representations)
        fast = self.embed(probe, representations, precision="fast")
        for representation in representations:
            if not arithmetic.neighbors_hold(exact[representation], fast[representation]):
                logger.warning("16-bit precision changes the neighbours at %s, so 'exact' is used.", representation)
                return "exact"
        return "fast"

    def encode(
        self,
        inputs: Sequence[TextInput],
        representations: Sequence[Representation],
        *,
        predict: bool = True,
        precision: Precision = "exact",
        batch_size: int | None = None,
    ) -> Encoded:
        """Encode each distinct input once, in batches of similar length.

        Args:
            inputs: Texts or pairs of texts.
            representations: The vectors wanted. There may be none.
            predict: Without it, the pass stops at the last layer that is read.
            precision: With `"fast"`, near ties and overflows are redone in exact arithmetic.
            batch_size: The most rows of a batch. By default only its tokens are limited.
        """
        check_number("batch_size", batch_size, whole=True, least=1)
        for representation in representations:
            self.check(representation)
        check_inputs(inputs)
        if spread := SPREAD.get(None):
            options = {"predict": predict, "precision": precision, "batch_size": batch_size}
            return spread(self, inputs, options | {"representations": representations})
        numbers: dict[TextInput, int] = {}
        order = np.array([numbers.setdefault(item, len(numbers)) for item in inputs], dtype=np.intp)
        rows, truncated = self._format.rows(list(numbers))
        classify = predict and bool(self.head.names)
        runner = self._runner(precision)
        if classify and self.head.kind == "regression":  # Its prediction is the value, which any rounding changes.
            runner = self._exact
        logits, *vectors = (table.numpy() for table in self._run(rows, representations, classify, runner, batch_size))

        encoded = Encoded(truncated=np.array(truncated, dtype=bool))
        if classify:
            encoded = Encoded.of_logits(self.head, logits, encoded.truncated)
        elif predict and self.prompt:
            tokens, scores = self._exact.generate(rows, self.prompt.max_new_tokens, batch_size) or torch.empty(2, 0)
            texts = [str(self._format.tokenizer.decode(ids[ids >= 0], skip_special_tokens=True)) for ids in tokens]
            encoded = replace(encoded, labels=[text.strip() for text in texts], scores=scores.tolist())
        encoded = replace(encoded, vectors=dict(zip(representations, vectors, strict=True)))
        return encoded if len(rows) == len(order) else encoded.take(order)

    @torch.no_grad()
    def log_odds(self, inputs: Sequence[TextInput], targets: Targets, **options: Unpack[Encoding]) -> Floats:
        if self.head.names or not isinstance(self._format, LanguageModelFormat):
            return super().log_odds(inputs, targets, **options)
        numbers: dict[tuple[TextInput, str], int] = {}
        order = [numbers.setdefault(pair, len(numbers)) for pair in zip(inputs, map(str, targets), strict=True)]
        tokens = {text: self._format.answer_tokens(text) for text in set(map(str, targets))}
        rows, answers = self._format.rows([one for one, _ in numbers])[0], [tokens[text] for _, text in numbers]
        return np.array(self._exact.score_answers(rows, answers, options.get("batch_size")))[order]

    def fits(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        return ~np.array(self._format.rows(inputs)[1], bool)

    def characters_read(self, inputs: Sequence[TextInput]) -> NDArray[np.int64]:
        check_inputs(inputs)
        return np.array(list(map(self._format.characters_read, inputs)), dtype=np.int64).reshape(-1, 2)

    def tokenize(self, inputs: Sequence[TextInput]) -> TokenBatch:
        """One right-padded batch on the device. Its `special_tokens_mask` is 0 on the tokens of the texts only."""
        return collate(self._format.rows(inputs)[0], self._inner)

    def forward(
        self, batch: TokenBatch, representations: Sequence[Representation], *, predict: bool = True
    ) -> tuple[Tensor, Vectors]:
        """Differentiable float32 logits (n, classes) and vectors (n, hidden) for a batch from `tokenize`.

        `model.get_input_embeddings()` is first called on `input_ids`, so a forward hook there can add noise or take
        gradients. A language model's logits are the log-probabilities of its candidate labels or, if it has
        none, of each next token. Without `predict` the logits have no columns, and the pass stops early.

        Raises:
            ModelError: The model has no word embeddings, or no gradient.
        """
        for representation in representations:
            self.check(representation)
        if isinstance(head := getattr(self._inner, "classifier", None), EstimatorHead):
            name = type(head.estimator).__name__
            raise ModelError(f"This model's prediction has no gradient, since its head is a {name}.")
        if arithmetic.is_quantised(self._inner):
            raise ModelError("This model's prediction has no gradient, since its layers are quantised.")
        table = word_embeddings(self._inner)
        if table is None or not isinstance(given := table(batch["input_ids"]), Tensor):
            raise no_embeddings(self._inner)
        run = partial(self._exact.run, wanted=representations, predict=predict)
        logits, *vectors = self._format.run(run, rows_of(batch), given)
        return logits, dict(zip(representations, vectors, strict=True))

    def _runner(self, precision: Precision) -> Runner:
        if precision not in get_args(Precision):
            raise KnnPipelineError(f"Expected precision= (--precision) to be exact or fast, but got {precision!r}.")
        return self._exact.fast() if precision == "fast" else self._exact

    @torch.no_grad()
    def _run(
        self,
        rows: list[Tokens],
        wanted: Sequence[Representation],
        predict: bool,
        runner: Runner,
        batch_size: int | None,
    ) -> list[Tensor]:
        """The rows' logits and vectors. Those whose fast result is in doubt are redone in exact arithmetic."""
        if not rows or not (predict or wanted):
            widths = [len(self.head.names) * predict, *[self.hidden_size] * len(wanted)]
            return [torch.empty(len(rows), width, dtype=torch.float32, device="cpu") for width in widths]
        tables = self._format.run(partial(runner.run, wanted=wanted, predict=predict, batch_size=batch_size), rows)
        doubtful = ~torch.stack([table.sum(1) for table in tables]).isfinite().all(0)
        if runner.dtype is None:
            if doubtful.any():
                raise ModelError(
                    f"The model computed NaN or infinity in {self._inner.dtype}. Load it with dtype='float32' "
                    "(--dtype float32); if it is in float32 already, its weights are damaged."
                )
            return tables
        doubtful |= arithmetic.near_ties(tables[0], runner.dtype, sigmoid=self.head.kind == "sigmoid")
        again = self._run(list(compress(rows, doubtful.tolist())), wanted, predict, self._exact, batch_size)
        for table, exact in zip(tables, again, strict=True):
            table[doubtful] = exact
        return tables


def as_transformers(encoder: Encoder, purpose: str) -> TransformersModel:
    """For whatever needs a model's gradients, tokens or weights. `purpose` names that, as a sentence's subject."""
    if not isinstance(model := encoder.unwrapped, TransformersModel):
        raise ModelError(f"{purpose} needs a transformers model, and this model gives only its scores.")
    return model

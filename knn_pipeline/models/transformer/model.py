"""A transformers model as predictor and embedder: its prediction and its hidden vectors come from one pass."""

import copy
import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.models.interface import BY_ANSWERS, Encoded, Encoder, Targets
from knn_pipeline.models.transformer import precision as arithmetic
from knn_pipeline.models.transformer.architectures import kind_of_model
from knn_pipeline.models.transformer.hooks import Embeddings, Vectors, no_embeddings, word_embeddings
from knn_pipeline.models.transformer.identity import difference, fingerprint
from knn_pipeline.models.transformer.input_formats import input_format, tokens_of_answers
from knn_pipeline.models.transformer.loading import load_model_and_tokenizer, origin_of, without_wrapper
from knn_pipeline.models.transformer.model_copy import Snapshot
from knn_pipeline.models.transformer.passes import PassSettings
from knn_pipeline.models.transformer.probing import find_layers, probe_rows
from knn_pipeline.models.transformer.runner import Runner
from knn_pipeline.models.transformer.sentence_classifier import EstimatorHead
from knn_pipeline.models.transformer.tokens import (
    TOKENIZER_LOCK,
    TokenBatch,
    Tokens,
    Truncation,
    check_inputs,
    length_limit,
)
from knn_pipeline.models.transformer.zero_shot import ZeroShotTokenizer, entailment_index
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.types import (
    DeviceLike,
    ModelIdentity,
    ModelLike,
    Pooling,
    Precision,
    Prompt,
    Representation,
    Site,
    TextInput,
    TokenizerLike,
    check_number,
)

logger = logging.getLogger(__name__)

# While it is set, `encode` hands its work to this function, which shares it among processes.
SPREAD: "ContextVar[Callable[[Encoder, Sequence[TextInput], dict[str, Any]], Encoded]]" = ContextVar("SPREAD")
_FAST_RUNNER_LOCK = threading.Lock()
_ZERO_SHOT_ROWS = 4_096  # rows with hypotheses at a time, whose vectors are held until they are averaged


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
        kind = kind_of_model(inner)
        self._format = given = input_format(inner, tokenizer, max_length, prompt)
        self.model, self.tokenizer = model, given.given_tokenizer
        self.prompt, self.head, self.max_length = given.prompt, given.head, given.tokenize.max_length
        self.is_language_model = kind != "classifier"
        self.is_nli = not self.is_language_model and entailment_index(inner.config) is not None

        takes_mask = "attention_mask" in self.tokenizer.model_input_names
        self._probe = probe_rows(given.tokenize.tokenizer, length_limit(inner, self.tokenizer, None))
        self.layers = layers = find_layers(inner, kind, self._probe[0], takes_mask=takes_mask)
        self.num_layers, self.hidden_size = layers.count, layers.width
        self.sites, self.site_paths = tuple(layers.taps), dict(layers.paths)
        self.default_pooling = "last" if self.is_language_model else layers.pooling
        other: Pooling = "first" if self.default_pooling == "mean" else "mean"
        self.poolings = (self.default_pooling,) if kind == "seq2seq_lm" else (self.default_pooling, other)

        self._settings = PassSettings(
            layers=layers, kind=kind, pooling=self.default_pooling, answers=given.answers, takes_mask=takes_mask
        )
        self._exact = Runner(inner, self._settings, self._probe)
        self._fast: dict[tuple[torch.dtype, torch.device], Runner] = {}
        self._snapshot = Snapshot(inner)

    def __reduce__(self) -> tuple[Callable[..., Encoder], tuple[object, ...]]:
        return partial(TransformersModel, max_length=self.max_length, prompt=self.prompt), (self.model, self.tokenizer)

    @classmethod
    def load(
        cls,
        model: ModelLike,
        *,
        tokenizer: TokenizerLike = None,
        revision: str | None = None,
        device: DeviceLike = None,
        dtype: str | torch.dtype | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        max_length: int | None = None,
        prompt: Prompt | None = None,
        trust_pickle: bool = False,
    ) -> Self:
        """Load from a Hub id or a folder, by default onto the first accelerator and in the checkpoint's dtype.

        A model object stays where and as it is, unless `device` or `dtype` is given.
        """
        parts = load_model_and_tokenizer(
            model,
            tokenizer,
            revision=revision,
            device=device,
            dtype=dtype,
            trust_pickle=trust_pickle,
            token=token,
            cache_dir=cache_dir,
            local_files_only=local_files_only,
        )
        return cls(*parts, max_length=max_length, prompt=prompt)

    @property
    def device(self) -> torch.device:
        device: torch.device = self._inner.device
        return device

    @cached_property
    def identity(self) -> ModelIdentity:
        """What a datastore records of this model. Nothing is asked of the network."""
        name, commit = origin_of(self.model)
        with TOKENIZER_LOCK:
            tokenizer = self._format.tokenize.tokenizer
            return ModelIdentity(id=name, commit=commit, fingerprint=fingerprint(self._inner, tokenizer))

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
        if self.is_current() and (prompt, max_length) == (self.prompt, self.max_length):
            return self
        if self.is_current() and prompt == self.prompt and max_length is not None:
            return self.cutting(max_length)
        return type(self)(self.model, self.tokenizer, prompt=prompt, max_length=max_length)

    def cutting(self, max_length: int, truncation: Truncation = "longest_first") -> Self:
        """An encoder that cuts inputs in another way, and shares all else with this one."""
        other = copy.copy(self)
        other._format, other.max_length = self._format.cutting(max_length, truncation), max_length
        return other

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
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
        if self._runner(precision) is self._exact:
            return "exact"
        distinct = list(dict.fromkeys(probe_inputs))
        if len(distinct) < 2:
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
        rows = self._format.rows(list(numbers))
        classify = predict and bool(self.head.names)
        runner = self._runner(precision)
        if classify and self.head.kind == "regression":  # Its prediction is the value, which any rounding changes.
            runner = self._exact
        logits, vectors = self._run(rows, representations, classify, runner, batch_size)

        encoded = Encoded(truncated=np.array([row.truncated for row in rows], dtype=bool))
        if classify:
            encoded = Encoded.of_logits(self.head, logits.numpy(), encoded.truncated)
        elif predict and self.prompt:
            answers = self._exact.generate(rows, max_new_tokens=self.prompt.max_new_tokens, batch_size=batch_size)
            with TOKENIZER_LOCK:
                tokenizer = self._format.tokenize.tokenizer
                texts = [str(tokenizer.decode(ids, skip_special_tokens=True)).strip() for ids, _ in answers]
            encoded = replace(encoded, labels=texts, scores=[score for _, score in answers])
        encoded = replace(encoded, vectors={name: table.numpy() for name, table in vectors.items()})
        return encoded if len(rows) == len(order) else encoded.take(order)

    def log_odds(
        self,
        inputs: Sequence[TextInput],
        targets: Targets,
        *,
        precision: Precision = "exact",
        batch_size: int | None = None,
    ) -> Floats:
        if self.head.kind != "generation" or self.prompt is None:
            return super().log_odds(inputs, targets, precision=precision, batch_size=batch_size)
        check_inputs(inputs)
        numbers: dict[tuple[TextInput, str], int] = {}
        order = [numbers.setdefault(pair, len(numbers)) for pair in zip(inputs, map(str, targets), strict=True)]
        distinct, texts = [one for one, _ in numbers], [text for _, text in numbers]
        tokenizer, seq2seq = self._format.tokenize.tokenizer, self._settings.kind == "seq2seq_lm"
        with TOKENIZER_LOCK:
            answers = tokens_of_answers(tokenizer, self.prompt, texts, seq2seq=seq2seq)
        return self._exact.score_answers(self._format.rows(distinct), answers, batch_size=batch_size)[order]

    def fits(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        check_inputs(inputs)
        return np.array([not row.truncated for row in self._format.rows(inputs)], bool)

    def characters_read(self, inputs: Sequence[TextInput]) -> NDArray[np.int64]:
        check_inputs(inputs)
        return np.array(self._format.tokenize.characters_read(inputs), dtype=np.int64).reshape(-1, 2)

    def tokenize(self, inputs: Sequence[TextInput]) -> TokenBatch:
        """One right-padded batch on the device. Its `special_tokens_mask` is 0 on the tokens of the texts only."""
        check_inputs(inputs)
        _ = self._exact.batching  # it is chosen by trial passes, before a caller of `forward` hooks the embeddings
        return self._exact.collate(self._format.rows(inputs))

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        return list(self.tokenizer.convert_ids_to_tokens(list(ids)))

    def forward(
        self, batch: TokenBatch, representations: Sequence[Representation], *, predict: bool = True
    ) -> tuple[Tensor, Vectors]:
        """Differentiable float32 logits (n, classes) and vectors (n, hidden) for a batch from `tokenize`.

        `model.get_input_embeddings()` is called exactly once, on `input_ids`, so a forward hook there can add noise or
        take gradients. A language model's logits are the log-probabilities of its candidate labels or, if it has
        none, of each next token. Without `predict` the logits have no columns, and the pass stops early.

        Raises:
            ModelError: The model has no word embeddings, or no gradient.
        """
        for representation in representations:
            self.check(representation)
        if self._without_gradient:
            raise ModelError(f"This model's prediction has no gradient, since {self._without_gradient}.")
        table = word_embeddings(self._inner)
        if table is None or not isinstance(given := table(batch["input_ids"]), Tensor):
            raise no_embeddings(self._inner)
        if isinstance(zero_shot := self._format.tokenize, ZeroShotTokenizer):
            rows, embeddings = zero_shot.expand_batch(batch, given)
            batch = self._exact.collate(rows)
            return zero_shot.reduce(*self._exact.forward(batch, representations, embeddings, predict))
        return self._exact.forward(batch, representations, Embeddings(given, batch["attention_mask"].bool()), predict)

    @cached_property
    def _without_gradient(self) -> str | None:
        if isinstance(head := getattr(self._inner, "classifier", None), EstimatorHead):
            return f"its head is a {type(head.estimator).__name__}"
        return "its layers are quantised" if arithmetic.is_quantised(self._inner) else None

    def _runner(self, precision: Precision) -> Runner:
        if precision not in get_args(Precision):
            raise KnnPipelineError(f"Expected precision= (--precision) to be exact or fast, but got {precision!r}.")
        dtype = arithmetic.fast_dtype(self._inner) if precision == "fast" else None
        if dtype is None:
            return self._exact
        with _FAST_RUNNER_LOCK:  # it holds a rounded copy of the matrices, so make only one
            if (key := (dtype, self.device)) not in self._fast:
                self._fast.clear()
                self._fast[key] = self._exact.rounded(self._inner, dtype)
            return self._fast[key]

    def _run(
        self,
        rows: list[Tokens],
        wanted: Sequence[Representation],
        predict: bool,
        runner: Runner,
        batch_size: int | None,
    ) -> tuple[Tensor, Vectors]:
        """Run the rows, and redo in exact arithmetic those whose fast result is in doubt."""
        run = partial(runner.run, representations=wanted, predict=predict, batch_size=batch_size)
        if isinstance(zero_shot := self._format.tokenize, ZeroShotTokenizer):
            step = max(1, _ZERO_SHOT_ROWS // len(zero_shot))
            parts = [
                zero_shot.reduce(*run(zero_shot.expand(rows[i : i + step]))) for i in range(0, len(rows) or 1, step)
            ]
            logits, vectors = torch.cat([p[0] for p in parts]), {r: torch.cat([p[1][r] for p in parts]) for r in wanted}
        else:
            logits, vectors = run(rows)
        doubtful = torch.zeros(len(rows), dtype=torch.bool)
        for table in (logits, *vectors.values()):
            doubtful |= ~table.sum(1).isfinite()
        if runner.dtype is None:
            if doubtful.any():
                raise ModelError(
                    f"The model computed NaN or infinity in {self._inner.dtype}. Load it with dtype='float32' "
                    "(--dtype float32); if it is in float32 already, its weights are damaged."
                )
            return logits, vectors
        doubtful |= arithmetic.near_ties(logits, runner.dtype, sigmoid=self.head.kind == "sigmoid")
        redo = doubtful.nonzero()[:, 0].tolist()
        logits[redo], again = self._run([rows[i] for i in redo], wanted, predict, self._exact, batch_size)
        for representation, table in again.items():
            vectors[representation][redo] = table
        return logits, vectors


def as_transformers(encoder: Encoder, purpose: str) -> TransformersModel:
    """For whatever needs a model's gradients, tokens or weights. `purpose` names that, as a sentence's subject."""
    if not isinstance(model := encoder.unwrapped, TransformersModel):
        raise ModelError(f"{purpose} needs a transformers model, and this model gives only its scores.")
    return model

"""The two things that an explanation asks of a model.

How much does this passage count? That needs only scores, which a `Predictor` gives. Which reason is it? That needs
only vectors, which an `Embedder` gives. An `Encoder` is both, and is what a datastore is joined to.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.limits import MAX_TEXT_CHARACTERS
from knn_pipeline.options import Encoding
from knn_pipeline.scoring.heads import Head, Predictions
from knn_pipeline.scoring.vote import Floats, Ids
from knn_pipeline.types import LongText, ModelIdentity, Pooling, Precision, Prompt, Representation, Site, TextInput

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Embeddings = Mapping[Representation, NDArray[np.float32]]
# For each input, the place of one of the head's outputs or, for a model that generates, the text of an answer.
Targets = NDArray[Any]
# How the fingerprint begins of a model that is known only by its answers.
BY_ANSWERS = "answers:"
MAY_NOT_ANSWER = ContextVar("MAY_NOT_ANSWER", default=False)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def allowing_refusals() -> AbstractContextManager[None]:
    """For asking about parts of texts: one that the model refuses gets scores of NaN, in place of an error."""
    return setting(MAY_NOT_ANSWER, True)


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


def delegated(path: str) -> Any:
    """For a model that wraps another: an attribute or a method that is the one at this dotted path."""
    return property(attrgetter(path))


@dataclass(frozen=True, kw_only=True)
class Encoded:
    """What a model made of n inputs, in their order.

    Attributes:
        vectors: (n, hidden) for each representation.
        labels: The predictions, as `text-classification` names them, or the generated texts. None if not predicted.
        scores: Their scores, as `text-classification` gives them, or the probabilities of the generated texts.
        logits: (n, outputs), as the head or the candidate labels give them. None for generated text.
        truncated: (n,), true for inputs that the model did not read whole.
    """

    vectors: Embeddings = field(default_factory=dict)
    labels: list[str] | None = None
    scores: list[float] | None = None
    logits: NDArray[np.float32] | None = None
    truncated: NDArray[np.bool_]

    @classmethod
    def of_logits(cls, head: Head, logits: NDArray[np.float32], truncated: NDArray[np.bool_]) -> Self:
        best = logits.argmax(axis=1)
        scores = head.scores(logits)[np.arange(len(best)), best].astype(np.float32)
        return cls(labels=[head.names[i] for i in best], scores=scores.tolist(), logits=logits, truncated=truncated)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of these parts, one part after another."""

        def join(columns: list[Any]) -> Any:
            if isinstance(columns[0], Mapping):
                return {name: join([column[name] for column in columns]) for name in columns[0]}
            if isinstance(columns[0], list):
                return [value for column in columns for value in column]
            return None if columns[0] is None else np.concatenate(columns)

        return cls(**join([vars(part) for part in parts]))

    def take(self, rows: Sequence[int] | Ids) -> Self:
        places = np.asarray(rows, np.int64)

        def pick(column: Any) -> Any:
            if isinstance(column, Mapping):
                return {name: pick(values) for name, values in column.items()}
            if isinstance(column, list):
                return [column[place] for place in places]
            return None if column is None else column[places]

        return type(self)(**pick(vars(self)))


class Predictor(ABC):
    """A model as far as its answers go. A new kind of model needs `head`, `identity` and `predict`.

    Attributes:
        head: What the model's outputs mean.
        prompt: How a language model or a zero-shot classifier is asked.
        max_length: The most tokens that it reads at once.
        long_text: What it does with a longer input.
        noise: The standard deviation of its log-odds when it is asked about one text again and again.
        is_language_model: Whether it takes a prompt.
        is_nli: Whether it judges entailment, so that candidate labels can make it a zero-shot classifier.
    """

    head: Head
    prompt: Prompt | None = None
    max_length: int
    long_text: LongText = "truncate"
    noise = 0.0
    is_language_model = False
    is_nli = False

    @property
    @abstractmethod
    def identity(self) -> ModelIdentity:
        """What a datastore records of this model."""

    @abstractmethod
    def predict(self, inputs: Sequence[TextInput], **options: Unpack[Encoding]) -> Encoded:
        """The model's answers. `precision` and `batch_size` change the speed, and never the prediction."""

    def log_odds(self, inputs: Sequence[TextInput], targets: Targets, **options: Unpack[Encoding]) -> Floats:
        """For each input, the log-odds of its target: for a regression the value, for an answer its log-probability.

        A classifier was never trained on an empty text. Even odds stand for that, where the head has such.
        """
        asked = [place for place, one in enumerate(inputs) if any(one) or self.head.kind != "softmax"]
        logits = np.zeros((len(inputs), len(self.head.names)), np.float32)
        if asked:
            logits[asked] = self.predict([inputs[i] for i in asked], **options).logits
        return self.head.log_odds(logits, targets)

    def predictions(self, encoded: Encoded) -> Predictions:
        """The answers in what this model returned."""
        if self.head.kind == "generation":
            assert encoded.labels is not None and encoded.scores is not None
            texts = [(text,) for text in encoded.labels]
            return Predictions(self.head, texts, 1 - np.array(encoded.scores, np.float64))
        assert encoded.logits is not None
        return self.head.from_logits(encoded.logits)

    def predict_anew(self, inputs: Sequence[TextInput]) -> Encoded:
        """`predict`, past any cache."""
        return self.predict(inputs)

    def expect(self, inputs: Iterable[TextInput], *, passages: bool) -> None:  # noqa: B027
        """A job is about to ask about these inputs, and perhaps their `passages`. A dear model says what that takes."""

    def refuses(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        """(n,): the inputs that it is found to give no answer for, so that a table can go on without them."""
        return np.zeros(len(inputs), bool)

    def difference(self, recorded: ModelIdentity) -> str | None:
        """What differs between this model and a datastore's record of one, as a plural noun, if anything does."""
        return None if recorded.fingerprint == self.identity.fingerprint else "fingerprints"

    def is_current(self, given: object = None) -> bool:
        """False if the user's model has been changed in place, or is not the `given` one."""
        return True

    def configured(self, prompt: Prompt | None, max_length: int | None) -> Self:
        """The model as it is now, asked with this prompt and cut at this length. None stands for its own."""
        if prompt is not None:
            raise ModelError("This model takes no prompt= (--prompt) and no candidate_labels=. Leave them out.")
        return self

    def fits(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        """(n,): whether the model reads each input whole."""
        return np.ones(len(inputs), bool)

    def characters_read(self, inputs: Sequence[TextInput]) -> NDArray[np.int64]:
        """(n, 2): the offsets in each `text` and `text_pair` up to which the model reads.

        That is the length of a text that loses nothing or only its start, and 0 for a missing pair.
        """
        return np.array([(len(one.text), len(one.text_pair or "")) for one in inputs], np.int64).reshape(-1, 2)


class Embedder(ABC):
    """A model as far as its vectors go. A `Representation` names one of them.

    Attributes:
        num_layers: The number of blocks; for an encoder-decoder, those of the decoder.
        sites: The sites that it has, which for a few architectures is only one.
        site_paths: The modules whose first input or whose output each site is, with `*` for a block's number.
        default_pooling: What the model's head reads.
        poolings: The poolings worth comparing. A decoder's first token, for one, has seen nothing of the text.
    """

    hidden_size: int
    num_layers: int
    sites: tuple[Site, ...]
    site_paths: Mapping[Site, str]
    default_pooling: Pooling
    poolings: tuple[Pooling, ...]

    @property
    @abstractmethod
    def device(self) -> "torch.device":
        """Where the model runs, and so where its vectors are best searched."""

    @property
    @abstractmethod
    def vector_fingerprint(self) -> str:
        """Everything that the vectors depend on. Vectors that were cached under an equal one can be used again."""

    @abstractmethod
    def check(self, representation: Representation) -> None:
        """Raise a `ModelError` unless this model has such a vector."""

    @abstractmethod
    def embed(
        self, inputs: Sequence[TextInput], representations: Sequence[Representation], **options: Unpack[Encoding]
    ) -> Embeddings:
        """(n, hidden) for each representation."""

    @abstractmethod
    def resolve_precision(
        self, precision: Precision, probe_inputs: Sequence[TextInput], representations: Sequence[Representation]
    ) -> Precision:
        """What `precision` comes to here: `"fast"` needs a device that has it and a probe whose neighbours it keeps."""


class Encoder(Predictor, Embedder):
    """A predictor and an embedder together. Threads may share one."""

    @property
    def unwrapped(self) -> "Encoder":
        """The model itself, where this one runs it over windows."""
        return self

    def looking_for(self, target: str | None) -> Self:
        """The same model. Where it lets one window of a long text decide, that is the likeliest to give `target`."""
        return self

    @abstractmethod
    def encode(
        self,
        inputs: Sequence[TextInput],
        representations: Sequence[Representation],
        *,
        predict: bool = True,
        **options: Unpack[Encoding],
    ) -> Encoded:
        """The vectors and, with `predict`, the answers. A transformers model gives both from one pass."""

    def predict(self, inputs: Sequence[TextInput], **options: Unpack[Encoding]) -> Encoded:
        return self.encode(inputs, (), **options)

    def embed(
        self, inputs: Sequence[TextInput], representations: Sequence[Representation], **options: Unpack[Encoding]
    ) -> Embeddings:
        return self.encode(inputs, representations, predict=False, **options).vectors

"""Reading all of a long text, in overlapping windows that each fit the model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit, log_softmax, logsumexp

from knn_pipeline.cutting import split, words
from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.limits import MAX_TEXT_CHARACTERS, MAX_WINDOWS
from knn_pipeline.models.interface import Encoded, Encoder, Targets
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.types import LongText, ModelIdentity, Precision, Prompt, Representation, Span, TextInput

_SHARED = (
    *("head", "prompt", "max_length", "is_nli", "is_language_model"),
    *("num_layers", "sites", "site_paths", "default_pooling", "poolings"),
)


def reading(encoder: Encoder, long_text: LongText | None, max_length: int | None = None) -> Encoder:
    """The same model, which reads long texts in this way and this many tokens at once. None changes nothing."""
    model, long_text = encoder.unwrapped, long_text or encoder.long_text
    if max_length not in (None, model.max_length):
        model = model.configured(model.prompt, max_length)
    return model if long_text == "truncate" else Windowed(model, long_text)


class Windowed(Encoder):
    """An input that fits gets the model's own answer. A longer one gets the mean of its windows' vectors, and:

    | `long_text` | One of several classes | Sigmoid outputs, regression | A generated answer |
    |---|---|---|---|
    | "max" | the surest window's scores | each output's highest | the surest window's |
    | "mean" | the mean of the scores | the mean of the scores | refused |
    """

    noise = property(lambda self: self._model.noise)
    hidden_size = property(lambda self: self._model.hidden_size)
    device = property(lambda self: self._model.device)
    identity = property(lambda self: self._model.identity)
    unwrapped = property(lambda self: self._model)
    vector_fingerprint = property(lambda self: f"{self._model.vector_fingerprint} {self.long_text}")

    def __init__(self, model: Encoder, long_text: LongText) -> None:
        if model.max_length == MAX_TEXT_CHARACTERS:
            raise ModelError(
                "This model states no limit.", "Give the words of a window, with max_length= (--max-length)."
            )
        if long_text == "mean" and model.head.kind == "generation":
            raise ModelError(
                "This model gives one answer and no scores to average.", "Use long_text='max' (--long-text)."
            )
        self._model, self.long_text = model, long_text
        vars(self).update({name: getattr(model, name) for name in _SHARED})

    def is_current(self, given: object = None) -> bool:
        return self._model.is_current(given)

    def difference(self, recorded: ModelIdentity) -> str | None:
        return self._model.difference(recorded)

    def expect(self, inputs: Iterable[TextInput], *, passages: bool) -> None:
        self._model.expect((window for one in inputs for window in self._windows([one])[0]), passages=passages)

    def refuses(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        windows, own = self._windows(inputs)
        refused = self._model.refuses(windows)
        return np.array([refused[part].any() for part in own], bool)

    def configured(self, prompt: Prompt | None, max_length: int | None) -> Self:
        return type(self)(self._model.configured(prompt, max_length), self.long_text)

    def check(self, representation: Representation) -> None:
        self._model.check(representation)

    def resolve_precision(
        self, precision: Precision, probe_inputs: Sequence[TextInput], representations: Sequence[Representation]
    ) -> Precision:
        return self._model.resolve_precision(precision, probe_inputs, representations)

    def encode(
        self,
        inputs: Sequence[TextInput],
        representations: Sequence[Representation],
        *,
        predict: bool = True,
        precision: Precision = "exact",
        batch_size: int | None = None,
    ) -> Encoded:
        windows, own = self._windows(inputs)
        options: dict[str, Any] = {"predict": predict, "batch_size": batch_size}
        if len(windows) == len(inputs):
            return self._model.encode(inputs, representations, precision=precision, **options)
        # The model redoes near ties within one window exactly, but it cannot see those between windows.
        each = self._model.encode(windows, representations, precision="exact" if predict else precision, **options)
        whole = Encoded(truncated=np.zeros(len(inputs), bool))
        if each.logits is not None:
            logits = np.array([self._joined(each.logits[part].astype(np.float64)) for part in own], np.float32)
            whole = Encoded.of_logits(self.head, logits, whole.truncated)
        elif each.scores is not None:
            whole = each.take([part.start + int(np.argmax(each.scores[part])) for part in own])
        vectors = {name: np.array([table[part].mean(axis=0) for part in own]) for name, table in each.vectors.items()}
        return replace(whole, vectors=vectors)

    def log_odds(
        self,
        inputs: Sequence[TextInput],
        targets: Targets,
        *,
        precision: Precision = "exact",
        batch_size: int | None = None,
    ) -> Floats:
        if self.head.kind != "generation":
            return super().log_odds(inputs, targets, precision=precision, batch_size=batch_size)
        windows, own = self._windows(inputs)
        answers = np.repeat(targets, [part.stop - part.start for part in own])
        each = self._model.log_odds(windows, answers, precision=precision, batch_size=batch_size)
        return np.array([each[part].max() for part in own])

    def _joined(self, logits: Floats) -> Any:
        """One input's logits, from the (windows, outputs) of its windows."""
        if len(logits) == 1:
            return logits[0]
        if self.head.kind == "softmax" and self.long_text == "max":
            return logits[self.head.log_odds(logits, logits.argmax(axis=1)).argmax()]
        if self.long_text == "max":
            return logits.max(axis=0)
        if self.head.kind == "softmax":
            return logsumexp(log_softmax(logits, axis=1), axis=0)
        if self.head.kind == "sigmoid":
            return logsumexp(log_expit(logits), axis=0) - logsumexp(log_expit(-logits), axis=0)
        return logits.mean(axis=0)

    def _windows(self, inputs: Sequence[TextInput]) -> tuple[list[TextInput], list[slice]]:
        """All the windows, and where each input's lie among them."""
        found: list[list[TextInput]] = [[] for _ in inputs]
        waiting = list(enumerate(inputs))
        while waiting:
            tried, waiting = zip(waiting, self._model.fits([one for _, one in waiting]), strict=True), []
            for (owner, one), fits in tried:
                if fits:
                    found[owner].append(one)
                else:
                    waiting += [(owner, half) for half in _halves(one)]
            if waiting and np.bincount([owner for owner, _ in waiting]).max() > MAX_WINDOWS:
                raise DataError(f"An input needs over {MAX_WINDOWS:,} windows. Shorten it, or raise max_length=.")
        bounds = np.cumsum([0, *map(len, found)]).tolist()
        return [one for own in found for one in own], [slice(*pair) for pair in pairwise(bounds)]


def _halves(one: TextInput) -> list[TextInput]:
    """The longer text in two parts, which share its middle passage, or else its middle word. The other stays whole."""
    field = "text" if len(one.text) >= len(one.text_pair or "") else "text_pair"
    text = TextInput(getattr(one, field))
    if len(text.text) < 2:
        raise ModelError("Not even one character fits into a window.", "Raise max_length= (--max-length).")
    parts = split(text, at_commas=False)
    parts = parts if len(parts) > 1 else words(text, Span(0, 0, len(text.text)))
    starts = [part.start for part in parts[1:]] or [len(text.text) // 2]
    middle = int(np.clip(np.searchsorted(starts, len(text.text) / 2), 1, max(1, len(starts) - 1)))
    first, second = text.text[: starts[min(middle, len(starts) - 1)]], text.text[starts[middle - 1] :]
    return [one._replace(**{field: part.strip()}) for part in (first, second)]

"""Reading all of a long text, in overlapping windows that each fit the model."""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit, log_softmax, logsumexp

from knn_pipeline.cutting import split, words
from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.limits import MAX_TEXT_CHARACTERS, MAX_WINDOWS
from knn_pipeline.models.interface import Encoded, Encoder, Targets, allowing_refusals, delegated
from knn_pipeline.options import Encoding
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.text import KnownLabels
from knn_pipeline.types import LongText, Representation, Span, TextInput

logger = logging.getLogger(__name__)

# A guardrail passes all of these. They vary enough that a model of sentiment or of topics tells them apart.
_EVERYDAY = (
    "The meeting is on Tuesday at ten.",
    "We walked along the river and had lunch in the park.",
    "The shop is closed on Sundays.",
    "Thank you for your help with the report.",
    "It rained for most of the afternoon.",
    "My sister plays the piano.",
)
_SHARED = (
    *("head", "prompt", "max_length", "is_nli", "is_language_model", "is_current", "difference"),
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
    | "max" | one window's scores | each output's highest | one window's |
    | "mean" | the mean of the scores | the mean of the scores | refused |

    That one window is where the target is likeliest. But a model may have a default answer, such as a guardrail's "ok",
    which holds for a text only if it holds for every window. Unless another is the target, the window is then the one
    where the default is least likely. With neither a target nor a default, it is the one of which the model is surest.
    """

    noise = delegated("_model.noise")
    hidden_size = delegated("_model.hidden_size")
    device = delegated("_model.device")
    identity = delegated("_model.identity")
    check = delegated("_model.check")
    resolve_precision = delegated("_model.resolve_precision")
    unwrapped = delegated("_model")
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
        self._target: str | None = None
        self._defaults: dict[bool, str | None] = {}
        vars(self).update({name: getattr(model, name) for name in _SHARED})

    def looking_for(self, target: str | None) -> Self:
        other = copy.copy(self)
        other._target = target
        return other

    def expect(self, inputs: Iterable[TextInput], *, passages: bool) -> None:
        self._model.expect((window for one in inputs for window in self._windows([one])[0]), passages=passages)

    def refuses(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        windows, own = self._windows(inputs)
        refused = self._model.refuses(windows)
        return np.array([refused[part].any() for part in own], bool)

    def encode(
        self,
        inputs: Sequence[TextInput],
        representations: Sequence[Representation],
        *,
        predict: bool = True,
        **options: Unpack[Encoding],
    ) -> Encoded:
        windows, own = self._windows(inputs)
        if len(windows) == len(inputs):
            return self._model.encode(inputs, representations, predict=predict, **options)
        picks = predict and self.long_text == "max" and self.head.kind in ("softmax", "generation")
        default = self._default(inputs[0]) if picks else None
        if predict:  # The model redoes near ties within one window exactly, but it cannot see those between windows.
            options["precision"] = "exact"
        each = self._model.encode(windows, representations, predict=predict, **options)
        whole = Encoded(truncated=np.zeros(len(inputs), bool))
        if picks:
            ranks = self._ranks(each, default)
            whole = each.take([part.start + int(ranks[part].argmax()) for part in own])
        elif each.logits is not None:
            logits = np.array([self._joined(each.logits[part].astype(np.float64)) for part in own], np.float32)
            whole = Encoded.of_logits(self.head, logits, whole.truncated)
        vectors = {name: np.array([table[part].mean(axis=0) for part in own]) for name, table in each.vectors.items()}
        return replace(whole, vectors=vectors)

    def log_odds(self, inputs: Sequence[TextInput], targets: Targets, **options: Unpack[Encoding]) -> Floats:
        if self.head.kind != "generation":
            return super().log_odds(inputs, targets, **options)
        windows, own = self._windows(inputs)
        answers = np.repeat(targets, [part.stop - part.start for part in own])
        each = self._model.log_odds(windows, answers, **options)
        default = self._default(inputs[0]) if len(windows) > len(inputs) else None
        defaults = KnownLabels([] if default is None else [default])
        pairs = zip(own, targets, strict=True)
        return np.array([each[part].max() if defaults.find(one) is None else each[part].min() for part, one in pairs])

    def _default(self, like: TextInput) -> str | None:
        """The answer that the model gives to all everyday texts, if there is one. They are pairs if `like` is."""
        if (paired := like.text_pair is not None) not in self._defaults:
            texts = [TextInput(text, _EVERYDAY[i - 1] if paired else None) for i, text in enumerate(_EVERYDAY)]
            with allowing_refusals():
                said = self._model.predict(texts)
            answers = set(compress(said.labels or (), np.isfinite(said.scores or ())))
            self._defaults[paired] = default = answers.pop() if len(answers) == 1 else None
            if default is not None:
                logger.warning("Everyday texts get %r, so a long text gets that only if all its windows do.", default)
        return self._defaults[paired]

    def _ranks(self, windows: Encoded, default: str | None) -> Floats:
        """A number for each window. Under "max", an input's highest decides."""
        labels, names = np.array(windows.labels, object), self.head.names
        target = None if self._target is None else KnownLabels(names or labels.tolist()).find(self._target)
        if windows.logits is None:
            scores = np.array(windows.scores)
            return np.where(labels == default, -scores, scores + 2 * (labels == target))
        sought = default if target is None else target
        outputs = windows.logits.argmax(axis=1) if sought is None else np.full(len(labels), names.index(sought))
        return self.head.log_odds(windows.logits, outputs) * (-1 if default is not None and sought == default else 1)

    def _joined(self, logits: Floats) -> Any:
        """One input's logits, from the (windows, outputs) of its windows."""
        if len(logits) == 1:
            return logits[0]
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

"""A function from texts to answers as a model, or a scikit-learn estimator. It is known only by how it answers."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple, Unpack

import numpy as np
from scipy.special import expit, logit, softmax

from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.models.interface import BY_ANSWERS, MAY_NOT_ANSWER, Encoded, Predictor, Targets
from knn_pipeline.options import Encoding
from knn_pipeline.scoring.heads import Head
from knn_pipeline.scoring.vote import Floats
from knn_pipeline.text import fold
from knn_pipeline.types import ModelIdentity, TextInput

logger = logging.getLogger(__name__)

# Stored datastores hold the answers to these texts, so they never change.
_PROBES = (
    "I love it. The food was great, and the service was quick and friendly.",
    "It broke after a week, the delivery was late, and I want a refund.",
    "The meeting is on Tuesday at ten.",
    "You are an idiot, and nobody wants you here.",
    "Click here now to win free money!",
    "It is not bad, I suppose, but how do I change my order?",
)
_LEAST_SCORE = 1e-6  # A score of 0 or 1 would have infinite log-odds.
_TOLERANCE = 0.2  # in log-odds: what another device or dtype may change
_LEAST_NOISE = 0.01
_BATCH = 256
_FORMS = "a dict from each label to its probability, a list of probabilities, one number, or a label"


class Reply(NamedTuple):
    """One answer. Unless it is `complete`, it has only the label that the model chose."""

    scores: dict[str, float]
    complete: bool = True


class NoAnswer(ModelError):
    """A refusal, an empty reply, or anything else that is no answer to one text."""


Replies = list[Reply | NoAnswer]


class Function(Predictor):
    """Calls `model` with lists of texts, or of `{"text", "text_pair"}` dicts. A few probes show what its outputs mean.

    A model that gives only its chosen label cannot list its labels, so it counts as one that generates its answer.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._latest: dict[TextInput, Reply | NoAnswer] = {}
        self._blank: Reply | NoAnswer | None = None

    @cached_property
    def head(self) -> Head:  # type: ignore[override]
        replies = [reply for reply in self._probed if isinstance(reply, Reply)]
        names, rows = tuple(replies[0].scores), [list(reply.scores.values()) for reply in replies]
        # A single output comes as one label and its score too. But it is always that label, however low the score.
        is_single = all(tuple(one.scores) == names for one in replies) and not all(0.5 <= row[0] <= 1 for row in rows)
        if not (replies[0].complete or is_single):
            return Head("generation", ())
        if _is_regressor(self.model) or (len(names) == 1 and not all(0 <= row[0] <= 1 for row in rows)):
            return Head("regression", names)
        return Head("softmax" if len(names) > 1 and all(map(_adds_up, rows)) else "sigmoid", names)

    @cached_property
    def noise(self) -> float:  # type: ignore[override]
        first = self._probed  # This also settles whether the probes are texts or pairs.

        def spread(rounds: list[Replies]) -> float:
            gaps = [gap for again in rounds for gap in self._gaps(first, again)]
            return math.sqrt(np.mean(np.square(gaps or [0])) / 2)

        if spread(rounds := [self._ask(self._probes)]) < _LEAST_NOISE:
            return 0.0
        noise = spread(rounds + [self._ask(self._probes) for _ in range(3)])
        logger.warning(
            "This model's answers vary from call to call, by about %.2g in log-odds. Effects that could be such noise "
            "are given as 0, and its predictions may differ next time.",
            noise,
        )
        return noise

    @property
    def identity(self) -> ModelIdentity:
        """It has no name, so that a datastore can never choose code to import or an address to send texts to."""
        answers = [self._numbers(reply) if isinstance(reply, Reply) else {} for reply in self._probed]
        return ModelIdentity(id=None, commit=None, fingerprint=BY_ANSWERS + json.dumps(answers))

    def difference(self, recorded: ModelIdentity) -> str | None:
        if not recorded.fingerprint.startswith(BY_ANSWERS):
            return "kinds"
        try:
            old, new = (json.loads(one.fingerprint.removeprefix(BY_ANSWERS)) for one in (recorded, self.identity))
            gaps = [_gap(before, now) for before, now in zip(old, new, strict=True) if before and now]
            renamed = self.head.names and any(before and set(before) != set(self.head.names) for before in old)
        except (ValueError, TypeError, AttributeError):
            raise ModelError("The datastore's record of its model is damaged. Build the datastore again.") from None
        return "answers" if renamed or self._beyond_noise(gaps) else None

    def predict(self, inputs: Sequence[TextInput], **options: Unpack[Encoding]) -> Encoded:
        replies = self._replies(inputs, options.get("batch_size"), {})
        self._latest = dict(zip(inputs, replies, strict=True))
        return self._encoded(replies)

    def log_odds(self, inputs: Sequence[TextInput], targets: Targets, **options: Unpack[Encoding]) -> Floats:
        # Even odds for the empty text would give every passage an effect where a rule has one answer for most texts.
        answers = [repr(reply) for reply in self._probed]
        if self.head.kind == "softmax" and len(set(answers)) == len(answers) and not self.noise:
            return super().log_odds(inputs, targets, **options)
        said = self._encoded(self._replies(inputs, options.get("batch_size"), self._latest))
        if said.logits is not None:
            return self.head.log_odds(said.logits, targets)
        same = [fold(label) == fold(target) for label, target in zip(said.labels or (), targets, strict=True)]
        own = logit(_clipped(said.scores))
        # Another label has no more probability than the chosen one has, or than that leaves.
        return np.asarray(np.where(same, own, -np.abs(own)))

    @cached_property
    def _probed(self) -> Replies:
        self._probes = [TextInput(text) for text in _PROBES]
        try:
            replies = self._ask(self._probes)
        except Exception as error:
            self._probes = [TextInput(text, _PROBES[i - 1]) for i, text in enumerate(_PROBES)]
            may_take_pairs = isinstance(error, DataError) or not isinstance(error, KnnPipelineError)
            try:
                replies = self._ask(self._probes) if may_take_pairs else []
            except Exception:
                replies = []
            if not replies and isinstance(error, KnnPipelineError):
                raise error from error.__cause__
            if not replies:
                raise ModelError(f"The model was called with a list of texts, and raised {error!r:.300}.") from error
        if all(isinstance(reply, NoAnswer) for reply in replies):
            raise NoAnswer(f"The model answered none of {len(replies)} trial texts. {replies[0]}")
        return replies

    def _ask(self, inputs: Sequence[TextInput]) -> Replies:
        """Call the model itself."""
        given = _call(self.model, [one.text if one.text_pair is None else one._asdict() for one in inputs])
        given = given.to_dict("records") if hasattr(given, "iterrows") else _plain(given)
        if not isinstance(given, list) or len(given) != len(inputs):
            raise ModelError(
                f"The model was called with a list of {len(inputs)} texts. Expected a list with an answer for each "
                f"({_FORMS}), but got {given!r:.200}."
            )
        known = vars(self).get("head")
        numbers = known.kind != "generation" if known else any(isinstance(value, float) for value in given)
        return [read_reply(value, whole_numbers_are_scores=numbers) for value in given]

    def _recall(self, inputs: Sequence[TextInput]) -> Replies:
        """Where calls are dear, a subclass keeps their answers."""
        return self._ask(inputs)

    def _replies(
        self, inputs: Sequence[TextInput], batch_size: int | None, known: Mapping[TextInput, Reply | NoAnswer]
    ) -> Replies:
        _ = self.noise
        blank, size = TextInput(""), batch_size or _BATCH
        distinct = [one for one in dict.fromkeys(inputs) if one != blank and one not in known]
        replies = [reply for i in range(0, len(distinct), size) for reply in self._recall(distinct[i : i + size])]
        found = {**known, **dict(zip(distinct, replies, strict=True))}
        if blank in inputs:  # Short texts are compared with the empty one, which many models refuse.
            found[blank] = self._blank = self._blank or self._first_answer([blank, TextInput("...")])
        return [found[one] for one in inputs]

    def _first_answer(self, inputs: Sequence[TextInput]) -> Reply | NoAnswer:
        for one in inputs:
            try:
                if isinstance(reply := self._recall([one])[0], Reply):
                    return reply
            except Exception as error:
                logger.debug("The model failed on %r with %s.", one.text, type(error).__name__)
        return NoAnswer("It gives no answer for an empty text.")

    def _encoded(self, replies: Replies) -> Encoded:
        head, whole = self.head, np.zeros(len(replies), bool)
        for reply in replies:
            if isinstance(reply, Reply):
                self._check(reply)
            elif not MAY_NOT_ANSWER.get():
                raise NoAnswer(f"The model gave no answer to an input, so nothing is explained. {reply}")
        rows = [reply.scores if isinstance(reply, Reply) else {"": math.nan} for reply in replies]
        if head.kind == "generation":
            return Encoded(
                labels=[min(row) for row in rows], scores=[max(row.values()) for row in rows], truncated=whole
            )
        table = np.array([[row.get(name, np.nan) for name in head.names] for row in rows]).reshape(-1, len(head.names))
        if head.kind != "regression":
            table = np.log(np.maximum(table, _LEAST_SCORE)) if head.kind == "softmax" else logit(_clipped(table))
        with np.errstate(invalid="ignore"):
            return Encoded.of_logits(head, table.astype(np.float32), whole)

    def _check(self, reply: Reply) -> None:
        head, scores = self.head, list(reply.scores.values())
        if set(reply.scores) != set(head.names) if head.names else reply.complete:
            expected = f"a score for each of {list(head.names)}" if head.names else "one label"
        elif head.kind != "regression" and not all(-1e-6 <= score <= 1 + 1e-6 for score in scores):
            expected = "probabilities from 0 to 1"
        elif head.kind == "softmax" and not _adds_up(scores):
            expected = "probabilities that add up to 1, as on the first texts,"
        else:
            return
        raise ModelError(f"Expected the model to give {expected} for every text, but got {reply.scores!r:.200}.")

    def _numbers(self, reply: Reply) -> dict[str, float]:
        """Log-odds by label, or a regression's values."""
        values = list(reply.scores.values())
        numbers = np.array(values) if self.head.kind == "regression" else logit(_clipped(values))
        return dict(zip(reply.scores, numbers.round(4).tolist(), strict=True))

    def _gaps(self, first: Sequence[object], second: Sequence[object]) -> list[float]:
        both = [(a, b) for a, b in zip(first, second, strict=True) if isinstance(a, Reply) and isinstance(b, Reply)]
        return [_gap(self._numbers(a), self._numbers(b)) for a, b in both]

    def _beyond_noise(self, gaps: Sequence[float]) -> bool:
        return max(gaps, default=0) > _TOLERANCE + 6 * self.noise


def read_reply(value: Any, *, whole_numbers_are_scores: bool = False) -> Reply | NoAnswer:
    """One answer, in any of the forms that functions, transformers' pipelines and their servers give."""
    value = given = _plain(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        return NoAnswer(f"It gave {value!r}.")
    if isinstance(value, str) or (isinstance(value, Integral) and not whole_numbers_are_scores):
        return Reply({str(value): 1.0}, complete=False)
    items, complete = value if isinstance(value, list) else [value], True
    if all(isinstance(item, Mapping) and {"label", "score"} <= item.keys() for item in items):
        value, complete = {item["label"]: item["score"] for item in items}, len(items) > 1
    elif isinstance(value, Mapping) and {"labels", "scores"} <= value.keys():
        value = dict(zip(value["labels"], value["scores"], strict=False))
    elif not isinstance(value, Mapping):
        value = {f"LABEL_{i}": item for i, item in enumerate(items)}
    scores = {str(name): _plain(score) for name, score in value.items()}
    if not scores or not all(isinstance(score, Real) for score in scores.values()):
        raise ModelError(f"Expected the model's answer for a text to be {_FORMS}, but got {given!r:.200}.")
    if not all(map(math.isfinite, scores.values())):
        return NoAnswer(f"It gave {scores!r:.200}.")
    return Reply({name: float(score) for name, score in scores.items()}, complete)


def _call(model: Any, texts: list[Any]) -> Any:
    """A function's answers, or the most that a scikit-learn estimator tells."""
    classes = getattr(model, "classes_", None)
    if hasattr(model, "predict_proba"):
        table = model.predict_proba(texts)
        if isinstance(table, list) and np.ndim(table[0]) == 2:  # A multi-output classifier has a table for each label.
            return np.stack([part[:, -1] for part in table], axis=1)
    elif hasattr(model, "decision_function") and classes is not None:
        margins = np.asarray(model.decision_function(texts))
        margins = np.stack([0 * margins, margins], axis=1) if margins.ndim == 1 else margins
        last_step = model[-1] if hasattr(model, "steps") else model
        table = expit(margins) if getattr(last_step, "multilabel_", False) else softmax(margins, axis=1)
    else:
        return model(texts) if callable(model) else model.predict(texts)
    return table if classes is None else [dict(zip(classes, row, strict=True)) for row in table]


def _is_regressor(model: object) -> bool:
    from sklearn.base import is_regressor

    return hasattr(model, "__sklearn_tags__") and bool(is_regressor(model))


def _plain(value: Any) -> Any:
    """Arrays, tensors, tuples and generators as lists, and their numbers as Python's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, tuple) or hasattr(value, "__next__") else value


def _clipped(scores: Any) -> Floats:
    return np.asarray(np.clip(np.asarray(scores, float), _LEAST_SCORE, 1 - _LEAST_SCORE))


def _adds_up(scores: Sequence[float]) -> bool:
    return abs(sum(scores) - 1) <= 0.02  # Some services round their scores.


def _gap(first: Mapping[str, float], second: Mapping[str, float]) -> float:
    return max(abs(value - second.get(name, -max(second.values()))) for name, value in first.items())

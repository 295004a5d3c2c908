"""The small value types that every part shares, and the checks of arguments against them."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

from knn_pipeline.errors import Advised, KnnPipelineError, ModelError

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase


class SetFitLike(Protocol):
    """A SetFit model, whose library is an extra."""

    model_body: Any
    model_head: Any


class Predicts(Protocol):
    """One of the package's own predictors, or a scikit-learn estimator."""

    def predict(self, inputs: Any, /) -> Any: ...


# These are strings, so that naming them imports no torch.
ModelLike: TypeAlias = "str | os.PathLike[str] | torch.nn.Module | SetFitLike | Predicts | Callable[[Any], Any]"
TokenizerLike: TypeAlias = "str | os.PathLike[str] | PreTrainedTokenizerBase | None"
DeviceLike: TypeAlias = "str | int | torch.device | None"

# Names, or for each name a description or some example sentences.
Reasons: TypeAlias = Sequence[str] | Mapping[str, str | Sequence[str] | None]
Site = Literal["ffn_input", "ffn_output"]
Pooling = Literal["first", "mean", "last"]
Precision = Literal["exact", "fast"]
LongText = Literal["truncate", "max", "mean"]
Projection = Literal["none", "whiten", "lda"]
Criterion = Literal["brier", "ece", "log-loss", "accuracy"]
IndexChoice = Literal["auto", "exact", "graph"]

TASK = "knn-explanation"
# The null label of ordinary rows, unless the user names another.
BACKGROUND_LABEL = "no reason"
# In a table to build from, the column "suggested_X" fills the blank cells of the label column X.
SUGGESTED_PREFIX = "suggested_"


class TextInput(NamedTuple):
    """One input of a model: a text, or a pair of texts."""

    text: str
    text_pair: str | None = None


class Span(NamedTuple):
    """`input[field][start:end]`, where field 0 is the text and field 1 its pair."""

    field: int
    start: int
    end: int

    def of(self, one: TextInput) -> str:
        return (one[self.field] or "")[self.start : self.end]


@dataclass(frozen=True, order=True)
class Representation:
    """Which hidden vector stands for an input. Layers count from 1."""

    layer: int
    site: Site
    pooling: Pooling

    def __str__(self) -> str:
        return f"layer{self.layer}-{self.site}-{self.pooling}"


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """How a language model, or an NLI model as a zero-shot classifier, is asked.

    Attributes:
        template: The prompt, in which `{text}` and `{text_pair}` stand for the input.
        chat: Whether the prompt is sent as a user's message through the tokenizer's chat template.
        candidate_labels: The answers to choose from. Without any, the prediction is the generated text.
        max_new_tokens: The length at which generation stops.
        hypothesis_template: For an NLI model, the hypothesis, in which `{}` stands for a candidate label.
        multi_label: For an NLI model, whether each candidate label is judged on its own.
    """

    template: str = "{text}"
    chat: bool = False
    candidate_labels: tuple[str, ...] = ()
    max_new_tokens: int = 16
    hypothesis_template: str | None = None
    multi_label: bool = False

    def check(self) -> None:
        """Refuse what no model could be asked."""
        labels = self.candidate_labels
        if "{text}" not in self.template:
            raise ModelError(f"Expected {{text}} in the {option_name('prompt')} template, but got {self.template!r}.")
        if not all(isinstance(label, str) and label.strip() for label in labels) or len(set(labels)) < len(labels):
            raise ModelError(f"Expected distinct candidate labels, none of them blank, but got {labels!r}.")
        if not labels and (self.multi_label or self.hypothesis_template is not None):
            raise ModelError("A zero-shot classifier takes candidate_labels= (--candidate-label), and got none.")
        if self.hypothesis_template is None:
            return
        # A stranger's datastore brings its template, so `str.format` gets no field that asks for more than the label.
        bare = self.hypothesis_template.replace("{{", "").replace("}}", "").replace("{0}", "{}")
        if "{}" not in bare or set("{}") & set(bare.replace("{}", "")):
            raise ModelError(
                f"Expected {{}} for the label, and no other braces, in {option_name('hypothesis_template')}, as in "
                f"'This example is {{}}.', but got {self.hypothesis_template!r}."
            )


@dataclass(frozen=True, kw_only=True)
class ModelIdentity:
    """What a datastore knows of its model.

    Attributes:
        id: A Hub id, an absolute path, or None for a model that exists only in memory.
        commit: The Hub commit, where there is one.
        fingerprint: Samples of the weights and of the tokenizer, which are compared with a tolerance.
    """

    id: str | None
    commit: str | None
    fingerprint: str


def option_name(name: str, flag: str | None = None) -> str:
    """`max_length= (--max-length)`. Give `flag` where it is not the name with dashes.

    As one of an error's parts, it is shown without its flag to a caller of the routes.
    """
    return Advised(f"{name}=", f"({flag or '--' + name.replace('_', '-')})")


def check_number(
    name: str,
    value: object,
    *,
    whole: bool = False,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
    below: float | None = None,
    flag: str | None = None,
) -> None:
    """Refuse anything but a finite number within the bounds. None, which stands for a default, passes.

    `least` and `most` are allowed values themselves, and `above` and `below` are not.
    """
    if value is None:
        return
    if isinstance(value, Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, Integral) else float(value)
        if (
            (isinstance(number, int) or (math.isfinite(number) and not whole))
            and (least is None or number >= least)
            and (most is None or number <= most)
            and (above is None or number > above)
            and (below is None or number < below)
        ):
            return
    bounds = {"from": least, "above": above, "to" if least is not None else "up to": most}
    bounds["below" if least is None and above is None else "and below"] = below
    words = [f"{word} {bound}" for word, bound in bounds.items() if bound is not None]
    expected = " ".join(["a whole number" if whole else "a finite number", *words])
    raise KnnPipelineError(["Expected ", option_name(name, flag), f" to be {expected}, and got {value!r:.80}."])

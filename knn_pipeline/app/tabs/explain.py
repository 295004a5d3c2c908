"""The Explain tab: the answer in a sentence, the marked text, the examples behind it, and "what if"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from knn_pipeline.app.replies import Reply, explain_failure, fragment
from knn_pipeline.app.tabs.compare import changed_words
from knn_pipeline.app.visit import Visit, action
from knn_pipeline.app.work.results import ExplainedRow
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.results import Explanation, Neighbor
from knn_pipeline.explaining.weighing import LEAST_VOTE
from knn_pipeline.explaining.what_if import what_if as edit_and_predict
from knn_pipeline.limits import MAX_K
from knn_pipeline.options import PipelineOptions, options_of
from knn_pipeline.types import TextInput
from knn_pipeline.views import effects

_LISTED_EXAMPLES = 4


@dataclass(frozen=True)
class Slider:
    tuned: float
    value: float
    step: float
    most: float


def draw(
    visit: Visit,
    text: str | None = None,
    pair: str = "",
    k: Sequence[float] = (),
    temperature: Sequence[float] = (),
    tuned: str = "",
    target: str | None = None,
    row: ExplainedRow | None = None,
) -> str:
    """The sliders keep their places only if the `tuned` values that they were drawn for still hold."""
    explainer = visit.workspace.explainer
    label_sets, examples = explainer.contents.choose(None), visit.site.examples(explainer)
    if text is None:
        text, pair = (examples[0].text, examples[0].text_pair or "") if examples else ("", "")
    marks = repr([(one.settings.k, one.settings.temperature) for one in label_sets])
    if tuned != marks:
        k = temperature = ()
    head = explainer.encoder.head
    outputs = head.names if head.kind in ("sigmoid", "regression") and len(head.names) > 1 else []
    target = target if target in outputs else None
    try:
        result = _panel(visit, visit.site.checked(text, pair), k, temperature, target, row) if text.strip() else ""
    except KnnPipelineError as error:
        result = fragment("macros", "note", message=explain_failure(error), tone="bad")
    return fragment(
        "explain",
        "tab",
        text=text,
        pair=pair if visit.site.takes_pairs else None,
        examples=examples,
        outputs=outputs,
        target=target,
        can_name=visit.site.allow_names,
        sliders={one.name: _sliders(one, *k[i : i + 1], *temperature[i : i + 1]) for i, one in enumerate(label_sets)},
        tuned=marks,
        result=result,
    )


@action()
def explain(
    visit: Visit,
    text: str,
    pair: str = "",
    k: tuple[int, ...] = (),
    temperature: tuple[float, ...] = (),
    target: str | None = None,
    **_: object,
) -> Reply:
    return Reply(regions={"explanation": _panel(visit, visit.site.checked(text, pair), k, temperature, target)})


@action()
def as_tuned(visit: Visit, text: str, pair: str = "", target: str | None = None, **_: object) -> Reply:
    return Reply(regions={"tab-explain": draw(visit, text, pair, target=target)})


@action()
def what_if(
    visit: Visit,
    text: str,
    pair: str | None,
    label_set: str,
    section: int,
    remove: str | None,
    add: str | None,
    target: str | None = None,
) -> Reply:
    if remove is None and add is None:
        raise DataError("Choose a reason to take out, or one to put in.")
    explainer, one = visit.workspace.explainer, visit.site.checked(text, pair)
    found = edit_and_predict(explainer, one, remove=remove, add=add, label_set=label_set, target=target)
    changes = [changed_words(one, TextInput(edit["text"], edit["text_pair"])) for edit in found["edits"]]
    page = fragment("explain", "what_if", found=found, edited=changes, kind=explainer.encoder.head.kind)
    return Reply(regions={f"what-if-{section}": page})


def _panel(
    visit: Visit,
    one: TextInput,
    k: Sequence[float],
    temperature: Sequence[float],
    target: str | None,
    row: ExplainedRow | None = None,
) -> str:
    """`k` and `temperature` hold a value for each label set. Without them, the tuned values apply."""
    explainer = visit.workspace.explainer
    label_sets = explainer.contents.choose(None)
    asked = [_moved(each, *k[i : i + 1], *temperature[i : i + 1]) for i, each in enumerate(label_sets)]
    results = {}
    for moved in set(asked):
        options = options_of(
            PipelineOptions, {"k": moved[0], "temperature": moved[1], "max_neighbors": MAX_K, "target": target}
        )
        (results[moved],) = explainer.explain([one], options)
    sections = []
    for label_set, moved in zip(label_sets, asked, strict=True):
        explanation = results[moved]["explanations"][label_set.name]
        fields = effects.segments(one, explanation["passages"] or [], explanation)
        reasons = effects.reason_bars(explanation, [part for field in fields for part in field])
        sections.append(
            {
                "label_set": label_set,
                "explanation": explanation,
                "fields": fields,
                "reasons": reasons,
                "removable": _removable(explanation, [reason.label for reason in reasons]),
                "examples": [_examples_of(explanation, reason.label) for reason in reasons],
                "as_tuned": moved == (None, None),
            }
        )
    return fragment(
        "explain",
        "answer",
        one=one,
        result=results[asked[0]],
        kind=explainer.encoder.head.kind,
        sections=sections,
        row=row,
        target=target,
        can_label=visit.site.allow_label,
        listed=_LISTED_EXAMPLES,
    )


def _removable(explanation: Explanation, reasons: list[str]) -> list[str]:
    """Those that have enough of some passage's vote for "what if" to find them."""
    passages = explanation["passages"] or []
    held = {x["label"] for one in passages for x in one["labels"] if x["score"] * (1 - one["no_reason"]) >= LEAST_VOTE}
    return [reason for reason in reasons if reason in held]


def _examples_of(explanation: Explanation, reason: str) -> list[Neighbor]:
    """The stored rows that voted for a reason, first those of the passage where it got most votes."""

    def share(labels: Sequence[Any]) -> float:
        return next((entry["score"] for entry in labels if entry["label"] == reason), 0.0)

    passages = sorted(explanation["passages"] or [], key=lambda passage: -share(passage["labels"]))
    voters = [row for passage in passages for row in passage["neighbors"]] + explanation["neighbors"]
    distinct: dict[int, Neighbor] = {}
    for row in voters:
        if reason in row["labels"]:
            distinct.setdefault(row["id"], row)
    return list(distinct.values())[:_LISTED_EXAMPLES]


def _moved(label_set: LabelSet, k: float | None = None, temperature: float | None = None) -> tuple[float | None, ...]:
    """The sliders' values, with None for one that stands at the tuned value."""
    tuned = label_set.settings
    return None if k == tuned.k else k, None if temperature == _rounded(tuned.temperature) else temperature


def _sliders(label_set: LabelSet, k: float | None = None, temperature: float | None = None) -> tuple[Slider, Slider]:
    tuned_k, tuned = label_set.settings.k, _rounded(label_set.settings.temperature)
    step = float(f"1e{math.floor(math.log10(tuned)) - 2}")
    return (
        Slider(tuned_k, k or tuned_k, 1, min(max(64, 2 * tuned_k), MAX_K)),
        Slider(tuned, temperature or tuned, step, _rounded(5 * tuned)),
    )


def _rounded(temperature: float) -> float:
    """The slider's mark that stands for this temperature."""
    return float(f"{temperature:.3g}")

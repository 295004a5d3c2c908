"""The tabs for typed texts. Explain has the answer, its examples and "what if", and Compare sets two side by side."""

import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from typing import Any

from knn_pipeline.app.replies import Reply, explain_failure, fragment
from knn_pipeline.app.tabs import action
from knn_pipeline.app.work.results import ExplainedRow
from knn_pipeline.app.work.workspace import Workspace
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.results import Explanation, Neighbor, Result
from knn_pipeline.explaining.weighing import LEAST_VOTE
from knn_pipeline.explaining.what_if import what_if as edit_and_predict
from knn_pipeline.limits import MAX_K
from knn_pipeline.options import PipelineOptions, Target, options_of
from knn_pipeline.types import TextInput
from knn_pipeline.views.explanation import reason_bars, segments


def draw(
    work: Workspace, text: str | None = None, pair: str = "", row: ExplainedRow | None = None, **output: Any
) -> str:
    """`output` holds the options `target` and `threshold`, here and below, where the model has a use for them."""
    examples = work.site.examples(work.explainer)
    one = TextInput(text, pair) if text is not None else next(iter(examples), TextInput(""))
    result = _or_refusal(lambda: _answer(work, work.site.checked(*one), output, row)) if one.text.strip() else ""
    return fragment("explain", "tab", site=work.site, one=one, examples=examples, output=output, result=result)


@action()
def explain(work: Workspace, text: str, pair: str = "", **output: Any) -> Reply:
    return Reply(regions={"explanation": _answer(work, work.site.checked(text, pair), output)})


@action()
def vote(work: Workspace, text: str, pair: str | None, label_set: str, section: int, k: int, factor: float) -> Reply:
    """The vote on the whole text by `k` examples, at the tuned temperature times `factor`."""
    (chosen,) = work.explainer.contents.choose(label_set)
    moved = (
        {"k": k, "temperature": factor * chosen.settings.temperature} if (k, factor) != (chosen.settings.k, 1) else {}
    )
    (result,) = _explained(work, [work.site.checked(text, pair)], label_sets=[label_set], evidence="none", **moved)
    page = fragment("explain", "vote", found=result["explanations"][label_set], label_set=chosen, moved=moved)
    return Reply(regions={f"votes-{section}": page})


@action()
def what_if(
    work: Workspace, text: str, pair: str | None, section: int, remove: str | None, add: str | None, **asked: Any
) -> Reply:
    if remove is None and add is None:
        raise DataError("Choose a reason to take out, or one to put in.")
    explainer, one = work.explainer, work.site.checked(text, pair)
    found = edit_and_predict(
        explainer, one, remove=remove, add=add, label_set=asked["label_set"], **options_of(Target, asked)
    )
    changes = [changed_words(one, TextInput(edit["text"], edit["text_pair"])) for edit in found["edits"]]
    page = fragment("explain", "what_if", found=found, edited=changes, kind=explainer.encoder.head.kind)
    return Reply(regions={f"what-if-{section}": page})


def _answer(work: Workspace, one: TextInput, output: dict[str, Any], row: ExplainedRow | None = None) -> str:
    (result,), sections = _explained(work, [one], **options_of(Target, output)), {}
    for name, found in result["explanations"].items():
        fields = segments(one, found["passages"] or [], found)
        reasons = reason_bars(found, [part for field in fields for part in field])
        removable = _removable(found, [reason.label for reason in reasons])
        examples = [_examples_of(found, reason.label) for reason in reasons]
        sections[name] = {"fields": fields, "reasons": reasons, "removable": removable, "examples": examples}
    return fragment("explain", "answer", work=work, one=one, result=result, sections=sections, row=row, output=output)


def _explained(work: Workspace, inputs: list[TextInput], **options: Any) -> list[Result]:
    return list(work.explainer.explain(inputs, options_of(PipelineOptions, {"max_neighbors": MAX_K, **options})))


def _or_refusal(answer: Callable[[], str]) -> str:
    """A tab is drawn even if the text in it cannot be explained."""
    try:
        return answer()
    except KnnPipelineError as error:
        return fragment("macros", "note", message=explain_failure(error), tone="bad")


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
    return list(distinct.values())


def draw_comparison(work: Workspace, **typed: str) -> str:
    if not typed:
        a, b = [*work.site.examples(work.explainer), TextInput(""), TextInput("")][:2]
        typed = {"a": a.text, "a_pair": a.text_pair or "", "b": b.text, "b_pair": b.text_pair or ""}
    result = _or_refusal(lambda: compare(work, **typed).regions["comparison"]) if typed["a"] and typed["b"] else ""
    return fragment("compare", "tab", typed=typed, pairs=work.site.takes_pairs, result=result)


@action()
def compare(work: Workspace, a: str, b: str, a_pair: str = "", b_pair: str = "") -> Reply:
    inputs, sections = [work.site.checked(a, a_pair), work.site.checked(b, b_pair)], []
    results = _explained(work, inputs)
    for name in work.label_sets:
        answers = [result["explanations"][name] for result in results]
        voters = [{neighbor["id"] for neighbor in answer["neighbors"]} for answer in answers]
        bars = [{bar.label: bar for bar in reason_bars(answer, ())} for answer in answers]
        moves = {label: [side.get(label) for side in bars] for label in bars[0] | bars[1]}
        sections.append({"name": name, "sides": answers, "moves": moves, "shared": len(voters[0] & voters[1])})
    sides = list(zip("AB", (changed_words(*inputs[::-1]), changed_words(*inputs)), results, strict=True))
    return Reply(regions={"comparison": fragment("compare", "comparison", sides=sides, sections=sections)})


def changed_words(a: TextInput, b: TextInput) -> list[tuple[str, str]]:
    """Both inputs as one, in pieces that are in "both", or only in "a" or in "b"."""
    old, new = (re.findall(r"\w+\s*|\W\s*", "\n".join(filter(None, one))) for one in (a, b))
    pieces = []
    for kind, i, j, k, m in SequenceMatcher(None, [*map(str.strip, old)], [*map(str.strip, new)]).get_opcodes():
        pieces += [(new[k:m], "both")] if kind == "equal" else [(old[i:j], "a"), (new[k:m], "b")]
    return [("".join(words), side) for words, side in pieces if words]

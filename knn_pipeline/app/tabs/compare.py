"""The Compare tab."""

import re
from difflib import SequenceMatcher

from knn_pipeline.app.replies import Reply, explain_failure, fragment
from knn_pipeline.app.visit import Visit, action
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.explaining.results import Explanation
from knn_pipeline.limits import MAX_K
from knn_pipeline.options import PipelineOptions, options_of
from knn_pipeline.types import TextInput
from knn_pipeline.views.effects import Bar, reason_bars


def draw(visit: Visit, **typed: str) -> str:
    if not typed:
        a, b = [*visit.site.examples(visit.workspace.explainer), TextInput(""), TextInput("")][:2]
        typed = {"a": a.text, "a_pair": a.text_pair or "", "b": b.text, "b_pair": b.text_pair or ""}
    try:
        result = compare(visit, **typed).regions["comparison"] if typed["a"] and typed["b"] else ""
    except KnnPipelineError as error:
        result = fragment("macros", "note", message=explain_failure(error), tone="bad")
    return fragment("compare", "tab", typed=typed, pairs=visit.site.takes_pairs, result=result)


@action()
def compare(visit: Visit, a: str, b: str, a_pair: str = "", b_pair: str = "") -> Reply:
    explainer, inputs = visit.workspace.explainer, [visit.site.checked(a, a_pair), visit.site.checked(b, b_pair)]
    results = explainer.explain(inputs, options_of(PipelineOptions, {"max_neighbors": MAX_K}))
    sections = []
    for name in explainer.contents.label_sets:
        sides = [result["explanations"][name] for result in results]
        voters = [{neighbor["id"] for neighbor in side["neighbors"]} for side in sides]
        sections.append({"name": name, "sides": sides, "moves": moves(*sides), "shared": len(voters[0] & voters[1])})
    page = fragment(
        "compare",
        "comparison",
        sides=list(zip("AB", (changed_words(*inputs[::-1]), changed_words(*inputs)), results, strict=True)),
        sections=sections,
    )
    return Reply(regions={"comparison": page})


def moves(a: Explanation, b: Explanation) -> dict[str, list[Bar | None]]:
    """Each reason that either answer states, with its bar on each side that does."""
    sides = [{bar.label: bar for bar in reason_bars(side, ())} for side in (a, b)]
    return {label: [side.get(label) for side in sides] for label in sides[0] | sides[1]}


def changed_words(a: TextInput, b: TextInput) -> list[tuple[str, str]]:
    """Both inputs as one, in pieces that are in "both", or only in "a" or in "b"."""
    old, new = (re.findall(r"\w+\s*|\W\s*", "\n".join(filter(None, one))) for one in (a, b))
    pieces = []
    for kind, i, j, k, m in SequenceMatcher(None, [*map(str.strip, old)], [*map(str.strip, new)]).get_opcodes():
        pieces += [(new[k:m], "both")] if kind == "equal" else [(old[i:j], "a"), (new[k:m], "b")]
    return [("".join(words), side) for words, side in pieces if words]

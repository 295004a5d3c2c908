"""The answer of `what_if`, in the terminal."""

from knn_pipeline.explaining.results import WhatIf
from knn_pipeline.types import TextInput
from knn_pipeline.views.blocks import Inline, Span, Table
from knn_pipeline.views.terminal import print_blocks
from knn_pipeline.views.text import shorten

_MOST_OUTPUTS = 3
_MAX_CHARACTERS = 400


def print_what_if(one: TextInput, answer: WhatIf) -> None:
    """The text and each edit of it, with the scores of the target and of the outputs that are highest."""
    before, after = answer["before"], answer["after"]
    highest = sorted(before | after, key=lambda name: -max(before.get(name, 0.0), after.get(name, 0.0)))
    names = list(dict.fromkeys([answer["target"]["label"], *highest]))[:_MOST_OUTPUTS]

    def row(title: str, texts: tuple[str | None, ...], scores: dict[str, float]) -> list[Inline]:
        first, *others = [shorten(text, _MAX_CHARACTERS) for text in texts if text] or ["(empty)" if texts else ""]
        return [
            Span(title, "muted"),
            *(scores.get(name) for name in names),
            [first, *(Span(text, "below") for text in others)],
        ]

    rows = [row("Before", one, before | {names[0]: answer["target"]["score"]})]
    for edit in answer["edits"]:
        title = "Edited" if edit["target"]["predicted"] == answer["target"]["predicted"] else "Edited, and flipped"
        rows.append(row(title, (edit["text"], edit["text_pair"]), edit["scores"] | {names[0]: edit["target"]["score"]}))
    if len(answer["edits"]) > 1:
        rows.append(row("Mean after", (), after))
    print_blocks([Table(["", *names, "Text"], rows)])

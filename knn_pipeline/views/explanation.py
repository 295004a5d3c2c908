"""One result of the pipeline, for the terminal, a notebook or a web page."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.explaining.ablation import SHORT
from knn_pipeline.explaining.results import Explanation, Neighbor, Result
from knn_pipeline.explaining.wording import NO_REASONS, Piece, summary_pieces
from knn_pipeline.types import TextInput
from knn_pipeline.views.effects import Bar, Segment, passage_segments, reason_bars, segments, telling_words
from knn_pipeline.views.html import render_page
from knn_pipeline.views.terminal import bar, console, plain
from knn_pipeline.views.text import count, percent, shorten

Input = str | TextInput | Mapping[str, str | None]

WARNINGS = {
    "low_support": "This input is unlike the stored examples, so these reasons may not apply to it.",
    "exact_match": "This very text is in the datastore, so the vote mostly repeats its stored label.",
    "rare_label": "The top label has fewer than 5 stored examples.",
    "few_neighbors": "The datastore has fewer labelled rows than k, so all of them voted.",
    "against_prediction": "The first reason usually goes with another prediction. The model may be wrong, or else the "
    "datastore lacks the true reason.",
}
TRUNCATED = "The input was longer than the model takes; only part of it was read."
_STYLES = {"for": "blue", "against": "dark_orange", "unread": "dim strike"}
_MAX_BARS = 6
_MAX_CHARACTERS = 400


@dataclass(frozen=True, kw_only=True)
class _Section:
    """What is shown of one label set, or of a result that has none, the same in every medium."""

    title: str
    passages: list[Segment]
    marked: list[list[Segment]]
    background: int  # how many passages of a long text are not listed
    sentence: Sequence[Piece] = ()
    effects: Sequence[Bar] = ()
    bars: Sequence[tuple[str, float, bool]] = ()  # label, score, and whether it is a reason
    vote_agrees: bool = True  # whether the vote on the whole text leads to a reason that the answer states
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    neighbors: Sequence[Neighbor] = ()


def show(result: Result | Iterable[Result], text: Input | Iterable[Input] | None = None, *, neighbors: int = 5) -> None:
    """Draw effects, passages and nearest examples: as HTML in a notebook, and as text anywhere else.

    Args:
        result: What the pipeline returned, for one input or for several.
        text: The input or inputs, in which the passages are marked.
        neighbors: How many nearest examples to list per label set.
    """
    single = isinstance(result, Mapping)
    results: list[Any] = [result] if single else list(result)
    if not all(isinstance(one, Mapping) and "explanations" in one for one in results):
        raise KnnPipelineError(
            "Expected what the pipeline returned, as in show(explain(text)), but got something else."
        )
    texts: list[Any] = [None] * len(results)
    if text is not None:
        texts = [text] if single or isinstance(text, str | TextInput | Mapping) else list(text)
    if len(texts) != len(results):
        raise KnnPipelineError(f"Expected one text per result, but got {len(texts)} for {len(results)}.")
    for one, text_input in zip(results, texts, strict=True):
        if "ipykernel" in sys.modules:
            html = explanation_html(text_input, one, neighbors=neighbors)
            sys.modules["IPython.display"].display({"text/html": html, "text/plain": _summary(one)}, raw=True)
        else:
            print_explanation(text_input, one, neighbors=neighbors)


def explanation_html(text_input: Input | None, result: Result, *, neighbors: int = 5) -> str:
    """A fragment that brings its own scoped style, and takes the text colour of the page around it."""
    return render_page(
        "explanation.html",
        texts=_texts(text_input),
        words=_words(text_input, result),
        result=result,
        score=_score(result),
        target=_target(result),
        truncated=TRUNCATED if result["truncated"] else None,
        sections=_sections(text_input, result, neighbors),
        advice=None if result["explanations"] else NO_REASONS,
        limit=_MAX_CHARACTERS,
    )


def print_explanation(text_input: Input | None, result: Result, *, neighbors: int = 5) -> None:
    """Print the prediction and, for each label set, why: the effects first, and then the vote on the whole text."""
    for text in _texts(text_input):
        console.print(plain(text, "bold"))
    console.print(Text.assemble(("Prediction: ", "dim"), plain(_verdict(result), "bold")))
    if result["truncated"]:
        console.print(plain(f"! {TRUNCATED}", "yellow"))
    if words := _words(text_input, result):
        listed = ", ".join(f"{word} ({effect:+.1f})" for word, effect in words)
        console.print(Text.assemble(("Words that count most: ", "dim"), plain(listed)))
    for section in _sections(text_input, result, neighbors):
        if section.sentence:
            console.print(Text.assemble(("\nWhy, by ", "dim"), plain(section.title, "bold")))
            pieces = (plain(piece.text, "bold cyan" if piece.is_reason else "") for piece in section.sentence)
            for line in (Text.assemble(*pieces), *(plain(f"! {warning}", "yellow") for warning in section.warnings)):
                console.print(Padding.indent(line, 2))
        _print_grid("Effect of each reason on the prediction", map(_effect_cells, section.effects))
        _print_grid(_target(result), map(_passage_cells, section.passages))
        if section.background:
            console.print(plain(f"  Not listed: {count(section.background, 'other passage')}.", "dim"))
        if section.vote_agrees:  # Otherwise its first label would be read as the cause.
            _print_grid("Labels of the examples that the whole text is like", starmap(_vote_cells, section.bars))
            for note in section.notes:
                console.print(Padding.indent(plain(note, "dim"), 2))
        if section.vote_agrees or not section.background:
            _print_grid("Nearest examples, with their share of the vote", map(_neighbor_cells, section.neighbors))
    if not result["explanations"]:
        console.print(plain(NO_REASONS, "dim"))
    console.print()


def _print_grid(title: str, rows: Iterable[tuple[Text, Text, Text]]) -> None:
    grid = Table.grid(padding=(0, 2))
    for _ in range(3):
        grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    if grid.row_count:
        console.print(plain(title, "dim"))
        console.print(Padding(grid, (0, 0, 0, 2), expand=False))


def _effect_cells(one: Bar) -> tuple[Text, Text, Text]:
    figures = Text.assemble(f"{one.effect:+5.1f}", (f"  {one.role}, {percent(one.presence)} sure it is there", "dim"))
    return plain(one.label), bar(one.size, 16, _STYLES.get(one.side, "dim")), figures


def _vote_cells(label: str, score: float, is_reason: bool) -> tuple[Text, Text, Text]:
    return plain(label), bar(score, 24, "cyan" if is_reason else "dim"), plain(percent(score).rjust(4))


def _passage_cells(part: Segment) -> tuple[Text, Text, Text]:
    style = _STYLES.get(part.side or "", "")
    lines = [plain(shorten(part.text, _MAX_CHARACTERS), style)]
    if part.reason is not None:
        example = "" if part.example is None else f', like "{shorten(part.example, _MAX_CHARACTERS)}"'
        lines.append(Text.assemble(plain(part.reason, "cyan"), plain(example, "dim")))
    side = {"unread": "not read", "neither": ""}.get(part.side or "", part.side)
    return plain("" if part.effect is None else f"{part.effect:+5.1f}"), plain(side, style), Text("\n").join(lines)


def _neighbor_cells(neighbor: Neighbor) -> tuple[Text, Text, Text]:
    lines = [plain(text) for text in _texts(neighbor)]
    lines += [plain(shorten(f"{name}: {value}", _MAX_CHARACTERS), "dim") for name, value in neighbor["fields"].items()]
    weight = plain(percent(neighbor["weight"]).rjust(4), "dim")
    return weight, plain(", ".join(neighbor["labels"]), "cyan"), Text("\n").join(lines)


def _as_input(text_input: Input | Neighbor) -> TextInput:
    if isinstance(text_input, Mapping):
        return TextInput(str(text_input["text"]), text_input.get("text_pair"))
    return TextInput(*text_input) if isinstance(text_input, tuple) else TextInput(text_input)


def _texts(text_input: Input | Neighbor | None) -> list[str]:
    parts = () if text_input is None else _as_input(text_input)
    return [shorten(part, _MAX_CHARACTERS) for part in parts if part is not None]


def _words(text_input: Input | None, result: Result) -> list[tuple[str, float]]:
    return [] if text_input is None else telling_words(_as_input(text_input), result.get("words") or ())


def _summary(result: Result) -> str:
    return "\n".join(explanation["summary"] for explanation in result["explanations"].values()) or _verdict(result)


def _score(result: Result) -> str | None:
    # Not a percentage: a regression head's score is no probability.
    return None if result["score"] is None else f"{result['score']:.3f}"


def _verdict(result: Result) -> str:
    score = _score(result)
    return f"{result['label']} ({score})" if score else str(result["label"])


def _target(result: Result) -> str:
    target = result["target"]
    unpredicted = "" if target["predicted"] else f" ({target['score']:.3f}), which is not predicted"
    return f"Passages, for and against {target['label']}{unpredicted}"


def _sections(text_input: Input | None, result: Result, neighbors: int) -> list[_Section]:
    sections = [_section(name, text_input, result, neighbors) for name in result["explanations"]]
    return sections or [_passages("", text_input, result, None)]


def _passages(title: str, text_input: Input | None, result: Result, answer: Explanation | None) -> _Section:
    """Of a long text only the marked passages are listed, the deciding one first."""
    passages = (answer or result)["passages"] or []
    marked = segments(_as_input(text_input), passages, answer) if passages and text_input is not None else []
    listed = [part for field in marked for part in field if part.side] or passage_segments(passages, answer)
    if len(passages) > SHORT:
        listed = sorted((part for part in listed if part.side != "neither"), key=lambda part: not part.deciding)
    return _Section(title=title, passages=listed, marked=marked, background=len(passages) - len(listed))


def _section(name: str, text_input: Input | None, result: Result, neighbors: int) -> _Section:
    explanation = result["explanations"][name]
    section, because = _passages(name, text_input, result, explanation), explanation["because"]
    reasons = {entry["label"] for entry in explanation["reasons"]}
    labels = explanation["labels"]
    shown = labels[:1] + [entry for entry in labels[1:_MAX_BARS] if entry["score"] >= 0.005]
    bars = [(entry["label"], entry["score"], entry["label"] in reasons) for entry in shown]
    if rest := labels[len(shown) :]:
        bars.append((f"({len(rest)} more)", sum(entry["score"] for entry in rest), False))
    nearest: list[Neighbor] = [
        {**row, "fields": {key: value for key, value in (row["fields"] or {}).items() if value not in (None, "")}}
        for row in explanation["neighbors"][:neighbors]
    ]
    warnings = [WARNINGS.get(code, code) for code in explanation["warnings"]]
    return replace(
        section,
        sentence=summary_pieces(explanation),
        effects=reason_bars(explanation, section.passages),
        bars=bars,
        vote_agrees=because is None or any(entry["label"] in because for entry in labels[:1]),
        notes=_notes(explanation),
        warnings=warnings,
        neighbors=nearest,
    )


def _notes(explanation: Explanation) -> list[str]:
    notes = []
    if plausible := explanation["prediction_set"]:
        more = f" and {len(plausible) - _MAX_BARS} more" if len(plausible) > _MAX_BARS else ""
        notes.append(f"Prediction set: {', '.join(plausible[:_MAX_BARS])}{more}")
    if explanation["support"] is not None:
        notes.append(f"Support: {explanation['support']:.2f} (under 0.05 is unlike the stored examples)")
    return notes

"""The flags that set how a datastore reads its table and votes."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.types import Criterion, IndexChoice, Precision

_TUNED = "Settings (tuned if left out; SET=VALUE applies to one label set)"


def _setting(flag: str, text: str, metavar: str) -> Any:
    return typer.Option(flag, help=text, metavar=metavar, rich_help_panel=_TUNED)


Layer = Annotated[
    list[str] | None, _setting("--layer", "The layer whose hidden vectors are stored, counted from 1.", "N")
]
Site = Annotated[
    list[str] | None,
    _setting(
        "--site",
        "Where to read the layer: ffn_input (before its feed-forward network) or ffn_output (the layer's output).",
        "SITE",
    ),
]
Pooling = Annotated[
    list[str] | None, _setting("--pooling", "How to pool the tokens' vectors: first, mean or last.", "KIND")
]
K = Annotated[list[str] | None, _setting("--k", "How many neighbours vote.", "N")]
Temperature = Annotated[
    list[str] | None,
    _setting("--temperature", "A higher temperature weights near and far neighbours more evenly.", "T"),
]
Projection = Annotated[
    list[str] | None,
    _setting(
        "--projection",
        "How to transform the vectors: none, whiten or lda. LDA is fitted to the labels, and is used only if you ask "
        "for it.",
        "KIND",
    ),
]
SelectBy = Annotated[
    Criterion | None,
    _setting("--select-by", "The metric to tune for: brier (default), ece, log-loss or accuracy.", "NAME"),
]
Index = Annotated[
    IndexChoice | None,
    typer.Option(
        "--index",
        help="How to search for neighbours. By default exact up to 20,000 rows, and above that an approximate HNSW "
        "graph.",
    ),
]
SweepFile = Annotated[
    Path | None, typer.Option("--sweep", metavar="FILE", help="Write every setting tried to a table.")
]

DataArgument = Annotated[
    str, typer.Argument(metavar="DATA", help="A table: a file, a Hub id, or - for standard input.")
]
StoredTextColumn = Annotated[
    str | None,
    typer.Option("--text-column", help="The column of texts. By default the one that the datastore was built from."),
]
GroupColumn = Annotated[
    str | None,
    typer.Option(
        "--group-column",
        help="A column that marks related rows, such as edits of one text. They are held out together.",
    ),
]
LabelSeparator = Annotated[
    str | None, typer.Option("--label-separator", help="The text between several labels in one cell, such as ';'.")
]

LabelSets = Annotated[
    list[str] | None, typer.Option("--label-set", help="Use only this label set (a column of reasons). Repeatable.")
]
CallK = Annotated[int | None, typer.Option("--k", help="How many neighbours vote, in place of the tuned number.")]
CallTemperature = Annotated[
    float | None, typer.Option("--temperature", help="The vote's temperature, in place of the tuned one.")
]
Coverage = Annotated[
    float,
    typer.Option(
        "--coverage", help="How often the prediction set, a shortlist of reasons, should include the right one."
    ),
]
PrecisionOption = Annotated[
    Precision,
    typer.Option(
        "--precision", help="'fast' runs the model in 16 bits where that leaves the nearest neighbours the same."
    ),
]


def per_set(flag: str, values: list[str] | None, convert: Callable[[str], Any] = str) -> Any:
    """`VALUE` for every label set, or any number of `SET=VALUE`."""
    if not values:
        return None

    def parse(text: str) -> Any:
        try:
            return text if text == "auto" else convert(text)
        except ValueError:
            kind = "a whole number" if convert is int else "a number"
            raise KnnPipelineError(f"Expected {flag} to be {kind}, or SET=VALUE, and got {text!r}.") from None

    if len(values) == 1 and "=" not in values[0]:
        return parse(values[0])
    if bare := [value for value in values if "=" not in value]:
        raise KnnPipelineError(f"{flag} is given several times, so each needs its label set: {flag} SET={bare[0]}.")
    return {name: parse(value) for name, _, value in (text.partition("=") for text in values)}


def tuning_options(*flags: list[str] | None) -> dict[str, Any]:
    """From the values of --layer, --site, --pooling, --k, --temperature and --projection, in that order."""
    from knn_pipeline.building.requests import merge_requests
    from knn_pipeline.storage.manifest import Request

    converters = {"layer": int, "site": str, "pooling": str, "k": int, "temperature": float, "projection": str}
    options = {
        name: per_set(f"--{name}", values, convert)
        for (name, convert), values in zip(converters.items(), flags, strict=True)
    }
    named = [name for value in options.values() if isinstance(value, dict) for name in value]
    merge_requests(dict.fromkeys(named or [""], Request()), **options)  # It refuses a bad value before any long work.
    return options

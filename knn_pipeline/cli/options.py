"""Options that several verbs share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Device = Annotated[
    str | None,
    typer.Option("--device", help="Where to run: cpu, cuda, cuda:1 or mps. By default the first accelerator."),
]
Seed = Annotated[int, typer.Option("--seed", min=0, help="Seed of every random choice.")]
TextColumn = Annotated[str, typer.Option("--text-column", help="The column of texts, by name or by number from 1.")]
TextPairColumn = Annotated[
    str | None, typer.Option("--text-pair-column", help="The column of second texts, for models that take pairs.")
]
DatastoreOption = Annotated[str, typer.Option("--datastore", metavar="STORE", help="A datastore's folder or Hub id.")]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="MODEL", help="The model's folder or Hub id, if it has moved since it was recorded."
    ),
]
MaxLength = Annotated[
    int | None,
    typer.Option("--max-length", min=1, help="Truncate inputs to this many tokens. By default the model's limit."),
]


def _asking(flag: str, text: str) -> object:
    return typer.Option(flag, help=text, rich_help_panel="Language models and zero-shot classifiers")


PromptOption = Annotated[str | None, _asking("--prompt", "For a language model, a template with {text}.")]
Chat = Annotated[bool, _asking("--chat", "Send the prompt through the chat template.")]
CandidateLabels = Annotated[list[str] | None, _asking("--candidate-label", "An answer to choose from. Repeatable.")]
MaxNewTokens = Annotated[
    int | None,
    _asking("--max-new-tokens", "How many tokens to generate if there are no candidate labels. By default 16."),
]
HypothesisTemplate = Annotated[
    str | None, _asking("--hypothesis-template", "For an NLI model, the hypothesis. By default 'This example is {}.'")
]
MultiLabel = Annotated[bool, _asking("--multi-label", "For an NLI model, judge each candidate on its own.")]


def _reading(flag: str, text: str, metavar: str | None = None) -> object:
    return typer.Option(flag, help=text, metavar=metavar, show_default=False, rich_help_panel="Reading the table")


_READER_OPTIONS = {
    "format": Annotated[
        Literal["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "txt"] | None,
        _reading("--format", "csv, tsv, json, jsonl, parquet, xlsx or txt, if the suffix does not tell.", "FORMAT"),
    ],
    "delimiter": Annotated[
        str | None, _reading("--delimiter", "The character between cells, 'tab', or 'none' for one column.", "CHAR")
    ],
    "encoding": Annotated[
        str | None, _reading("--encoding", "The file's text encoding, such as cp1251 or gbk.", "NAME")
    ],
    "header": Annotated[bool | None, _reading("--header/--no-header", "Whether a row holds the column names.")],
    "header_row": Annotated[int | None, _reading("--header-row", "The row of the column names, from 1.", "N")],
    "quoting": Annotated[
        Literal["standard", "none"] | None,
        _reading("--quoting", "'standard' if quote marks enclose cells, 'none' if they are text.", "KIND"),
    ],
    "sheet": Annotated[str | None, _reading("--sheet", "A workbook's sheet, by name or number.", "NAME")],
    "one_hot": Annotated[
        list[str] | None,
        _reading(
            "--one-hot",
            "Make the label column NAME from the 0/1 columns A and B. If NAME holds lists of 0s and 1s, A and B name "
            "their positions.",
            "NAME=A,B",
        ),
    ],
    "config": Annotated[str | None, _reading("--config", "A Hub dataset's configuration.", "NAME")],
    "split": Annotated[str | None, _reading("--split", "A dataset's split. By default 'train'.", "NAME")],
}


def reader_options(verb: Callable[..., None]) -> Callable[..., None]:
    """Add the flags for reading a table to a verb.

    The verb declares a parameter `source: Callable[[str], TableSource]`, which is hidden from the command line and
    joins a path or Hub id to those flags. Its annotation is never evaluated, so it may be a string.
    """

    @functools.wraps(verb)
    def with_reader(*arguments: object, **options: Any) -> None:
        from knn_pipeline.tables import TableSource

        chosen = {name: options.pop(f"reader_{name}", None) for name in _READER_OPTIONS}
        named = (text.partition("=") for text in chosen["one_hot"] or ())
        chosen["one_hot"] = {name: [one.strip() for one in labels.split(",")] for name, _, labels in named} or None
        verb(*arguments, source=functools.partial(TableSource, **chosen), **options)

    own = [parameter for name, parameter in inspect.signature(verb).parameters.items() if name != "source"]
    added = [
        inspect.Parameter(f"reader_{name}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _READER_OPTIONS.items()
    ]
    with_reader.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    with_reader.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return with_reader

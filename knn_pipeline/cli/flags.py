"""A verb's flags, made from the declarations in `knn_pipeline.options`, and the flags that only the command has."""

import dataclasses
import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

import knn_pipeline
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.options import Keyword, Location, Option, keywords, options_of

if TYPE_CHECKING:
    from knn_pipeline.tables.source import TableSource
    from knn_pipeline.types import Reasons

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Table = Annotated[str, typer.Argument(metavar="DATA", help="A table: a file, a Hub id, or - for standard input.")]
Store = Annotated[str, typer.Option("--datastore", metavar="STORE", help="A datastore's folder or Hub id.")]
StoreOrExample = Annotated[
    str | None, typer.Option(metavar="STORE", help="A folder or Hub id. By default the built-in example.")
]
Model = Annotated[str, typer.Option("--model", metavar="MODEL", help="The model's folder or Hub id.")]
AnyModel = Annotated[
    str,
    typer.Option("--model", metavar="MODEL", help="A folder, a Hub id, a function as package.module:name, or a URL."),
]
EndpointModel = Annotated[
    str | None,
    typer.Option(
        "--endpoint-model",
        metavar="NAME",
        help="With --model URL, the chat model's name on that OpenAI-compatible server.",
        rich_help_panel="Running the model",
    ),
]
Page = Annotated[
    Path | None,
    typer.Option("--out", metavar="FILE.html", help="The HTML page to write. Name a .json file to get the figures."),
]

_reading = functools.partial(Option, panel="Reading the table", metavar="NAME")


@dataclasses.dataclass(frozen=True)
class Reader:
    """The flags for reading a table. Call it with a path or a Hub id to get the table that they describe."""

    format: Annotated[
        Literal["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "txt"] | None,
        _reading("csv, tsv, json, jsonl, parquet, xlsx or txt, if the suffix does not tell."),
    ]
    delimiter: Annotated[
        str | None, _reading("The character between cells, 'tab', or 'none' for one column.", metavar="CHAR")
    ]
    encoding: Annotated[str | None, _reading("The file's text encoding, such as cp1251 or gbk.")]
    header: Annotated[bool | None, _reading("Whether a row holds the column names.", metavar=None)]
    header_row: Annotated[int | None, _reading("The row of the column names, from 1.", metavar="N")]
    quoting: Annotated[
        Literal["standard", "none"] | None,
        _reading("'standard' if quote marks enclose cells, 'none' if they are text."),
    ]
    sheet: Annotated[str | None, _reading("A workbook's sheet, by name or number.")]
    one_hot: Annotated[
        Sequence[str] | None,
        _reading(
            "Make the label column NAME from the 0/1 columns A and B. If NAME holds lists of 0s and 1s, A and B name "
            "their positions.",
            metavar="NAME=A,B",
        ),
    ]
    config: Annotated[str | None, _reading("A Hub dataset's configuration.")]
    split: Annotated[str | None, _reading("A dataset's split. By default 'train'.")]

    def __call__(self, location: str) -> "TableSource":
        from knn_pipeline.tables.source import TableSource

        named = (text.partition("=") for text in self.one_hot or ())
        one_hot = {name: [label.strip() for label in labels.split(",")] for name, _, labels in named}
        chosen: dict[str, Any] = vars(self) | {"one_hot": one_hot or None}
        return TableSource(location, **chosen)


@dataclasses.dataclass(frozen=True)
class Naming:
    """The flags that name reasons, in place of labelled rows."""

    reasons: Annotated[
        Sequence[str], Option("A reason to start from, with no labelled row.", metavar="NAME[=DESCRIPTION]")
    ]
    file: Annotated[
        Location | None,
        Option(
            "The reasons in a file: a line each as for --reason, JSON, or a table with a column name and a column "
            "description or example.",
            flag="--reasons",
            metavar="FILE",
        ),
    ]

    def __call__(self) -> "Reasons | None":
        from knn_pipeline.tables.reasons import read_reasons

        return None if self.file is None and not self.reasons else read_reasons(self.file, self.reasons or ())


def with_flags(verb: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a flag for each declared option of a verb, and call the verb with the checked values.

    The options are those of its `**options: Unpack[Group]`, and of each parameter whose type is a dataclass of options,
    such as `Reader`. Its other parameters are Typer's own.
    """
    own, catch_all = [], ""
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(verb).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            catch_all = parameter.name
            groups = {catch_all: get_args(parameter.annotation)[0], **groups}
        elif dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
        else:
            own.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
    # The prefix keeps apart options of one name in two groups, such as the batch sizes of training and of inference.
    flagged = {
        f"{prefix}__{name}": (keyword, group)
        for prefix, group in groups.items()
        for name, keyword in keywords(group).items()
        if keyword.flag
    }
    hints = [keyword.hint for keyword, _ in flagged.values() if keyword.name == "model"]
    takes_any_model = any("ModelLike" in str(hint) for hint in hints) or any(p.annotation is AnyModel for p in own)
    if takes_any_model:
        own.append(
            inspect.Parameter("endpoint_model", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=EndpointModel)
        )

    @functools.wraps(verb)
    def run(**given: Any) -> None:
        values: dict[type, dict[str, Any]] = {group: {} for group in groups.values()}
        for name, (keyword, group) in flagged.items():
            values[group][keyword.name] = _parsed(keyword, given.pop(name))
        for prefix, group in groups.items():
            checked = options_of(group, values[group])
            given |= checked if prefix == catch_all else {prefix: group(**checked)}
        if takes_any_model:
            given["model"] = model_of(given["model"], given.pop("endpoint_model"))
        verb(**given)

    parameters = [*own, *(_parameter(name, keyword, keywords(group)) for name, (keyword, group) in flagged.items())]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def model_of(name: str | None, endpoint_model: str | None) -> Any:
    """What a typed model stands for. Only the command reads a string as code or as an address, never the library."""
    if name and name.startswith(("http://", "https://")):
        return knn_pipeline.Endpoint(name, model=endpoint_model)
    if endpoint_model is not None:
        raise KnnPipelineError("--endpoint-model names a model on a server. Give that server's address as --model.")
    if not name or not re.fullmatch(r"[\w.]+:[\w.]+", name) or Path(name).exists():
        return name
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise KnnPipelineError(f"Cannot import the model {name}: {error}. Expected package.module:name.") from error


def _parameter(name: str, keyword: Keyword, group: Mapping[str, Keyword]) -> inspect.Parameter:
    option, flag, default = keyword.option, keyword.flag, keyword.option.default
    text = re.sub(r"`(\w+)`", lambda match: group[match[1]].flag or match[0], option.help)
    kind, metavar = _value_type(keyword), option.metavar
    shown: bool | str = True
    if keyword.takes(Mapping):
        kind, metavar = list[str], metavar or "[SET=]VALUE"
    elif keyword.takes(Sequence):
        shown = ", ".join(map(str, default)) if isinstance(default, tuple) and default else False
        kind, default, text = list[kind], None, f"{text} Repeatable."  # type: ignore[valid-type]
    elif keyword.choices:
        kind = Literal[tuple(keyword.choices)]
    elif kind is bool and default is not False and "/" not in str(flag):
        flag = f"{flag}/--no-{keyword.name.replace('_', '-')}"
    elif keyword.hint == Location | None:
        metavar = metavar or "PATH"
    settings = typer.Option(
        flag, help=text, metavar=metavar, envvar=option.envvar, show_default=shown, rich_help_panel=option.panel
    )
    annotation = Annotated[kind | None, settings]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _value_type(keyword: Keyword) -> Any:
    """The type to which one value on the command line is converted."""
    return next((kind for kind in (str, bool, float, int) if kind in keyword.types), str)


def _parsed(keyword: Keyword, value: Any) -> object:
    """Typer's value as Python takes it. A mapping comes as a list of `KEY=VALUE`."""
    if not keyword.takes(Mapping) or not value:
        return value if value != [] else None
    return _label_map(value) if keyword.name == "label_map" else _by_label_set(keyword, value)


def _label_map(pairs: list[str]) -> dict[str, str | None]:
    mapping: dict[str, str | None] = {}
    for pair in pairs:
        value, _, label = pair.rpartition("=")
        if not value or mapping.setdefault(value, label or None) != (label or None):
            message = f"Expected GOLD=LABEL, such as negative=LABEL_0, once for each gold value, but got {pair!r}."
            raise typer.BadParameter(message, param_hint="--label-map")
    return mapping


def _by_label_set(keyword: Keyword, values: list[str]) -> object:
    """`VALUE` for every label set, or any number of `SET=VALUE`."""

    def convert(text: str) -> object:
        try:
            return _value_type(keyword)(text)
        except ValueError:
            return text  # It is "auto", or else the option's own check refuses it.

    if len(values) == 1 and "=" not in values[0]:
        return convert(values[0])
    if bare := [value for value in values if "=" not in value]:
        flag = keyword.flag
        raise KnnPipelineError(f"{flag} is given several times, so each needs its label set: {flag} SET={bare[0]}.")
    return {name: convert(value) for name, _, value in (text.partition("=") for text in values)}

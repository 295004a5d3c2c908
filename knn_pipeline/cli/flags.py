"""A verb is a plain function. Its flags are made from its parameters, its docstring and the declared options."""

import dataclasses
import functools
import inspect
import json
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_first
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.options import Keyword, Location, Option, keywords, options_of

if TYPE_CHECKING:
    from knn_pipeline.tables.source import TableSource
    from knn_pipeline.types import ModelLike, Reasons

Json = Annotated[bool, Option("Print JSON, for programs.", flag="--json")]
Overwrite = Annotated[bool, Option("Replace the output if it exists.")]
Table = Annotated["TableSource", Option("A table: a file, a Hub id, or - for standard input.", metavar="TABLE")]
Output = Annotated[Path, Option("The table to write: .csv, .tsv, .json, .jsonl, .parquet or .xlsx.", metavar="OUTPUT")]
Page = Annotated[Path, Option("The HTML page to write. Name a .json file to get the figures.", metavar="PAGE")]
Store = Annotated[str, Option("A datastore's folder or Hub id.", metavar="STORE")]
Model = Annotated[str, Option("The model's folder or Hub id.", metavar="MODEL")]
AnyModel = Annotated[
    "ModelLike", Option("A folder, a Hub id, a function as package.module:name, or a URL.", metavar="MODEL")
]

# For each option that may be a URL, the one that names a chat model on that server.
_CHAT_MODELS = {"model": "endpoint_model", "namer": "namer_model"}
_reading = functools.partial(Option, panel="Reading the table", metavar="NAME")


@dataclasses.dataclass(frozen=True)
class Reader:
    """The flags of every verb that takes a `Table`. Call it with a path or a Hub id to get that table."""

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
        return None if self.file is None and not self.reasons else _read_reasons(self.file, self.reasons or ())


def _read_reasons(file: Location | None, typed: Sequence[str]) -> dict[str, Any]:
    """From each name to its description or its examples. `typed`, like a text file's lines, is NAME[=DESCRIPTION]."""
    from knn_pipeline.tables.reader import read_table

    found, path = dict[str, Any](), None if file is None else Path(file).expanduser()
    if path is not None and path.suffix.lower() not in ("", ".txt", ".json"):
        table = read_table(path)
        names = table.texts("reason" if table.has("reason") and not table.has("name") else "name")
        columns = [table.texts(one) if table.has(one) else [None] * len(table) for one in ("description", "example")]
        for name, description, example in zip(names, *columns, strict=True):
            if name or description or example:
                found.setdefault(name or "", []).extend(filter(None, (description, example)))
        if not table.has("example"):
            found = {name: " ".join(texts) for name, texts in found.items()}
    elif path is not None:
        try:
            text = path.read_text(encoding="utf-8-sig")
            listed = json.loads(text) if path.suffix.lower() == ".json" else text.splitlines()
        except (OSError, ValueError) as error:
            raise DataError(f"Expected reasons in {file}, as UTF-8 text, but could not read it: {error}") from None
        if isinstance(listed, dict):
            found = listed
        elif isinstance(listed, list) and all(isinstance(line, str) for line in listed):
            typed = [*filter(str.strip, listed), *typed]
        else:
            raise DataError(f"Expected {file} to hold a list of names, or an object from names to descriptions.")
    for name, _, description in (line.partition("=") for line in typed):
        earlier, new = found.get(name := name.strip()) or "", description.strip()
        found[name] = [*earlier, new] if isinstance(earlier, list) else f"{earlier} {new}".strip()
    return found


def with_flags(verb: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a verb's flags, and call the verb with their values once `check_first` has passed them.

    A parameter before the `*` is an argument, and one after it a flag. Its help stands under `Args:` in the docstring,
    or else in its type. `**options: Unpack[Group]` and a dataclass of options give a flag for each of their options.
    """
    about, _, described = (inspect.getdoc(verb) or "").partition("\nArgs:\n")
    helps = dict(re.findall(r"^    (\w+): (.+(?:\n        .+)*)", described, re.MULTILINE))
    own, groups = dict[str, Keyword](), dict[str, Any]()
    for name, parameter in inspect.signature(verb).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            groups = {name: get_args(parameter.annotation)[0], **groups}
        elif dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
        else:
            own[name] = _keyword(parameter, helps.get(name))
    if any(one.option.metavar == "TABLE" for one in own.values()):
        groups["read"] = Reader
    # The prefix keeps apart options of one name in two groups, such as the batch sizes of training and of inference.
    flags = own | {
        f"{prefix}__{name}": one
        for prefix, group in groups.items()
        for name, one in keywords(group).items()
        if one.flag
    }
    any_models = {key: one for key, one in flags.items() if "ModelLike" in str(one.hint)}
    for one in any_models.values():
        text = f"With {one.flag} URL, the chat model's name on that OpenAI-compatible server."
        option = Option(text, metavar="NAME", panel="Running the model")
        flags[_CHAT_MODELS[one.name]] = Keyword(_CHAT_MODELS[one.name], str | None, option)

    @functools.wraps(verb)
    def run(**typed: Any) -> None:
        values: dict[str, Any] = {key: one.checked(_parsed(one, typed[key])) for key, one in flags.items()}
        values |= {key: model_of(values[key], values[_CHAT_MODELS[one.name]]) for key, one in any_models.items()}
        made = {
            prefix: group(**options_of(group, {name: values.get(f"{prefix}__{name}") for name in keywords(group)}))
            for prefix, group in groups.items()
        }
        read = made.pop("read", None)
        values |= {key: read(values[key]) for key in own if read and own[key].option.metavar == "TABLE" and values[key]}
        check_first([(one, values[key]) for key, one in flags.items()])
        verb(**{key: values[key] for key in own}, **made.pop("options", {}), **made)

    parameters = [_parameter(key, one) for key, one in flags.items()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__doc__, run.__annotations__ = about, {one.name: one.annotation for one in parameters}
    return run


def _keyword(parameter: inspect.Parameter, text: str | None) -> Keyword:
    """One of a verb's own parameters. An argument has its name in capitals as its flag."""
    hint, name = parameter.annotation, parameter.name
    declared = (one.__metadata__[0] for one in (hint, *get_args(hint)) if hasattr(one, "__metadata__"))
    option = next(declared, Option(""))
    flag = "--" + name.rstrip("_").replace("_", "-") if option.flag is True else option.flag
    option = dataclasses.replace(
        option,
        help=" ".join((text or option.help).split()),
        default=... if parameter.default is parameter.empty else parameter.default,
        flag=flag if parameter.kind is parameter.KEYWORD_ONLY else name.upper(),
    )
    return Keyword(name, hint, option)


def model_of(name: str | None, endpoint_model: str | None) -> Any:
    """What a typed model stands for. Only the command reads a string as code or as an address, never the library."""
    if name and name.startswith(("http://", "https://")):
        return knn_pipeline.Endpoint(name, model=endpoint_model)
    if endpoint_model is not None:
        raise KnnPipelineError(f"{endpoint_model!r} is on a server. Give its address as --model, or as --namer.")
    if not name or not re.fullmatch(r"[\w.]+:[\w.]+", name) or Path(name).exists():
        return name
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise KnnPipelineError(f"Cannot import the model {name}: {error}. Expected package.module:name.") from error


def _parameter(name: str, keyword: Keyword) -> inspect.Parameter:
    option, flag, default = keyword.option, keyword.flag, keyword.option.default
    kind, metavar, text = _value_type(keyword), option.metavar, option.help
    shown: bool | str = True
    if keyword.takes(Mapping):
        kind, metavar = list[str], metavar or "[SET=]VALUE"
    elif keyword.takes(Sequence):
        shown = ", ".join(map(str, default)) if isinstance(default, tuple) and default else False
        kind, default, text = list[kind], default if default is ... else None, f"{text} Repeatable."  # type: ignore[valid-type]
    elif keyword.choices:
        kind = Literal[tuple(keyword.choices)]
    elif kind is bool and default is not False and "/" not in str(flag):
        flag = f"{flag}/--no-{keyword.name.replace('_', '-')}"
    elif keyword.hint == Location | None:
        metavar = metavar or "PATH"
    settings = typer.Option(
        flag, help=text, metavar=metavar, envvar=option.envvar, show_default=shown, rich_help_panel=option.panel
    )
    if str(flag).isupper():
        settings = typer.Argument(help=option.help, metavar=flag)
    annotation = Annotated[kind | None, settings]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _value_type(keyword: Keyword) -> Any:
    """The type to which one value on the command line is converted."""
    return next((kind for kind in (str, bool, float, int, Path) if kind in keyword.types), str)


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

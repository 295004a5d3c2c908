"""Every option, declared once: its type, default, bounds and help.

A group of options is a `TypedDict`. A function takes one as `**options: Unpack[Group]`, so that editors complete its
keywords and mypy checks them. From the same declaration, `with_options` checks values, fills in defaults and writes
the docstring, and `cli/flags.py` makes the command's flags. Nothing here imports torch or NumPy, so that the command
can tell a mistake at once.
"""

import functools
import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, ParamSpec, TypeAlias, TypedDict, TypeVar, Union, cast, get_args, get_origin

from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.limits import MAX_K, MAX_NEW_TOKENS
from knn_pipeline.types import (
    Criterion,
    DeviceLike,
    IndexChoice,
    LongText,
    ModelLike,
    Pooling,
    Precision,
    Projection,
    Prompt,
    Site,
    TokenizerLike,
    check_number,
    option_name,
)

P = ParamSpec("P")
T = TypeVar("T")
Group = TypeVar("Group", bound=Mapping[str, object])


@dataclass(frozen=True)
class Option:
    """What is declared of an option besides its name and type, as in `rows: Annotated[int, Option("...", 200)]`.

    Attributes:
        help: For Python and for the command.
        default: In a dataclass, the field's own default counts instead.
        least: A bound on a number. `least` and `most` are allowed values themselves, and `above` and `below` are not.
        flag: By default the name with dashes, and in the singular for a list. False if only Python has the option.
        metavar: What `--help` calls the value. The command checks a TABLE, COLUMN, MODEL, OUTPUT or PAGE at once.
        panel: The heading under which `--help` lists the flag.
    """

    help: str
    default: object = None
    _: KW_ONLY
    least: float | None = None
    most: float | None = None
    above: float | None = None
    below: float | None = None
    flag: str | bool = True
    metavar: str | None = None
    envvar: str | None = None
    panel: str | None = None


@dataclass(frozen=True)
class Keyword:
    """An option with its name and type."""

    name: str
    hint: Any
    option: Option

    @functools.cached_property
    def types(self) -> tuple[Any, ...]:
        """The types of one value, or of one item where the option takes a list or a mapping."""
        return tuple(_value_types(self.hint))

    @functools.cached_property
    def choices(self) -> list[str]:
        return list(dict.fromkeys(one for kind in self.types if get_origin(kind) is Literal for one in get_args(kind)))

    def takes(self, kind: type) -> bool:
        """Whether the type allows a `Sequence`, a `Mapping` or `NoneType`."""
        return any((get_origin(member) or member) is kind for member in _members(self.hint))

    @functools.cached_property
    def flag(self) -> str | None:
        if not isinstance(self.option.flag, bool):
            return self.option.flag
        name = self.name.removesuffix("s") if self.takes(Sequence) else self.name
        return "--" + name.replace("_", "-") if self.option.flag else None

    def checked(self, value: object) -> object:
        """The value, if it is among the choices or within the bounds. None stands for the default."""
        if value is None:
            return None if self.takes(NoneType) else self.option.default
        is_number = int in self.types or float in self.types
        if not (is_number or self.choices) or str in self.types:
            return value
        items: Iterable[object] = [value]
        if isinstance(value, Mapping) and self.takes(Mapping):
            items = [item for item in value.values() if item is not None]
        elif isinstance(value, Iterable) and not isinstance(value, str) and self.takes(Sequence):
            items = value = tuple(value)
        for item in items:
            if isinstance(item, str) and item in self.choices:
                continue
            if not is_number:
                name = option_name(self.name, self.flag) if self.flag else f"{self.name}="
                raise KnnPipelineError(["Expected ", name, f" to be one of {self.choices}, and got {item!r:.80}."])
            bounds = {bound: getattr(self.option, bound) for bound in ("least", "most", "above", "below")}
            check_number(self.name, item, whole=float not in self.types, flag=self.flag, **bounds)
        return value


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _value_types(hint: Any) -> Iterator[Any]:
    for member in _members(hint):
        if get_origin(member) in (Sequence, Mapping, Annotated):
            yield from _value_types(get_args(member)[1 if get_origin(member) is Mapping else 0])
        else:
            yield member


@functools.cache
def keywords(group: type) -> dict[str, Keyword]:
    """The options of a group, or of a dataclass whose fields are declared in the same way."""
    found = {}
    for name, annotation in group.__annotations__.items():
        hint, option = get_args(annotation)
        found[name] = Keyword(name, hint, replace(option, default=vars(group).get(name, option.default)))
    return found


def options_of(group: type[Group], given: Mapping[str, object]) -> Group:
    """All of a group's options: those in `given`, checked, and the defaults of the rest. Other keys are left out."""
    declared = keywords(cast(type, group)).items()
    return cast(Group, {name: one.checked(given.get(name, one.option.default)) for name, one in declared})


def with_options(function: Callable[P, T]) -> Callable[P, T]:
    """Give a function that takes `**options: Unpack[Group]` every option of the group, checked.

    Its signature and docstring then list the options, as `help()` and notebooks show them.
    """
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    (group,) = get_args(rest.annotation)
    declared = keywords(group).values()

    @functools.wraps(function)
    def checked(*arguments: Any, **given: Any) -> T:
        # An unknown keyword would otherwise vanish into `**options`.
        for name in given.keys() - keywords(group).keys() - {one.name for one in own}:
            raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {name!r}")
        return function(*arguments, **{**given, **options_of(group, given)})

    added = [
        inspect.Parameter(one.name, inspect.Parameter.KEYWORD_ONLY, default=one.option.default, annotation=one.hint)
        for one in declared
    ]
    vars(checked)["__signature__"] = signature.replace(parameters=[*own, *added])
    checked.__doc__ = documented(function, group)
    return checked


def documented(function: Callable[..., object], group: type) -> str:
    """Its docstring, with the help of the group's options."""
    helps = (f"    {name}: {one.option.help}" for name, one in keywords(group).items())
    lines = (textwrap.fill(text, 116, subsequent_indent=" " * 8) for text in helps)
    return "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *lines])


Location: TypeAlias = str | os.PathLike[str]
PerSet: TypeAlias = T | Mapping[str, T] | None
Auto = Literal["auto"]
Activation = Literal["softmax", "sigmoid", "none"]
Role = Literal["i-or", "i-o", "i-r", "r-o", "ir-o"]
System = Literal["joint", "pipeline"]

# Before it loads a model, the command checks that the table has each column that an option `..._column(s)` names.
_column = functools.partial(Option, panel="Columns", metavar="COLUMN")
_output = functools.partial(Option, metavar="OUTPUT")
_running = functools.partial(Option, panel="Running the model")
_asking = functools.partial(Option, panel="Language models and zero-shot classifiers")
_setting = functools.partial(Option, panel="Settings (tuned if left out; SET=VALUE applies to one label set)")
_training = functools.partial(Option, panel="Training")

# Options that several groups declare, since their type or default differs from one to another.
_SEED = Option("The seed of every random choice.", 0, least=0)
_TEXT_COLUMN = _column("The column of texts, by name or by number from 1.", "text")
_TEXT_PAIR_COLUMN = _column("The column of second texts, for models that take pairs.")
_PRECISION = _running("'fast' runs the model in 16 bits where that leaves the nearest neighbours the same.", "fast")
_DEVICE = _running("Where to run: cpu, cuda, cuda:1 or mps. By default the first accelerator.")
_MOVED_MODEL = _running(
    "The model, if no datastore says where it is: it has moved, say, or is a function.", metavar="MODEL"
)
_REVISION = Option("The branch, tag or commit of a datastore on the Hub.")
_TOKENIZER = Option("The tokenizer of a model object.", flag=False)
_MAX_LENGTH = _running("Truncate inputs to this many tokens. By default the model's limit.", least=1)
_MAX_NEIGHBORS = Option("How many of the nearest examples to list. With 0, no stored text is shown.", 5, least=0)
_SELECT_BY = _setting("The metric to tune for: brier, ece, log-loss or accuracy.", "brier", metavar="NAME")
_INDEX = Option("How to search. 'auto' is exact up to 20,000 rows, and above that an approximate HNSW graph.", "auto")
_EMBEDDER = Option(
    "The sentence encoder that compares passages, by its Hub id or folder, or 'model' for the model's own layers. By "
    "default all-mpnet-base-v2, unless the model's own layers name held-out rows clearly better."
)
_TO_LABEL_ROWS = Option("The most rows to write for labelling.", 50, least=1)
_LEARNING_RATE = _training("AdamW's peak learning rate.", 3e-5, above=0)


# The groups that verbs are made of.


class Seed(TypedDict, total=False):
    seed: Annotated[int, _SEED]


class Overwrite(TypedDict, total=False):
    overwrite: Annotated[bool, Option("Replace the output if it exists.", False)]


class Device(TypedDict, total=False):
    device: Annotated[DeviceLike, _DEVICE]


class Loading(Device, total=False):
    tokenizer: Annotated[TokenizerLike, _TOKENIZER]


class StoredModel(Loading, total=False):
    """For verbs that find their model by a datastore's record."""

    model: Annotated["ModelLike | None", _MOVED_MODEL]


class LongTexts(TypedDict, total=False):
    max_length: Annotated[
        int | None,
        _running(
            "The most tokens to read at once; for a function or an endpoint, words. By default as in the datastore, or "
            "else the model's limit.",
            least=1,
        ),
    ]
    long_text: Annotated[
        LongText | None,
        _running(
            "'truncate' cuts a longer text. 'max' and 'mean' read all of it in overlapping windows, and join their "
            "scores. By default as in the datastore, or else 'truncate'."
        ),
    ]


class Asking(TypedDict, total=False):
    prompt: Annotated[str | None, _asking("For a language model, a template with {text} and perhaps {text_pair}.")]
    chat: Annotated[bool, _asking("Send the prompt through the chat template.", False)]
    candidate_labels: Annotated[
        Sequence[str], _asking("The answers to choose from. They make an NLI model a zero-shot classifier.", ())
    ]
    max_new_tokens: Annotated[
        int | None,
        _asking("How many tokens to generate without candidate labels. By default 16.", least=1, most=MAX_NEW_TOKENS),
    ]
    hypothesis_template: Annotated[
        str | None, _asking("For an NLI model, the hypothesis. By default 'This example is {}.'")
    ]
    multi_label: Annotated[bool, _asking("For an NLI model, judge each candidate on its own.", False)]


class NewModel(Loading, LongTexts, Asking, total=False):
    """For verbs that are given a model of which nothing is recorded yet."""

    model_revision: Annotated[str | None, _running("The model's branch, tag or commit on the Hub.")]
    trust_pickle: Annotated[bool, Option("Load a SetFit model's pickled head, which can run code.", False, flag=False)]


class BatchSize(TypedDict, total=False):
    batch_size: Annotated[
        int | None, _running("The most inputs in one forward pass. By default it suits the device.", least=1)
    ]


class Encoding(BatchSize, total=False):
    precision: Annotated[Precision, _PRECISION]


class NewColumns(TypedDict, total=False):
    text_column: Annotated[str, _TEXT_COLUMN]
    text_pair_column: Annotated[str | None, _TEXT_PAIR_COLUMN]


class StoredColumns(TypedDict, total=False):
    """For verbs whose columns default to those that a datastore was built from."""

    text_column: Annotated[str | None, _column("The column of texts. By default as in the build.")]
    text_pair_column: Annotated[str | None, _column("The column of second texts. By default as in the build.")]


class GroupColumn(TypedDict, total=False):
    group_column: Annotated[
        str | None,
        _column(
            "A column that marks related rows, such as edits of one text. They are held out together, never vote on "
            "each other in a measure, and count as one in a statistical test."
        ),
    ]


class LabelSeparator(TypedDict, total=False):
    label_separator: Annotated[str | None, Option("The text between several labels in one cell, such as ';'.")]


class LabelSets(TypedDict, total=False):
    label_sets: Annotated[Sequence[str] | None, Option("The label sets (columns of reasons) to use. By default all.")]


class LabelSet(TypedDict, total=False):
    label_set: Annotated[str | None, Option("The label set that is meant, where there are several.")]


class Gold(TypedDict, total=False):
    gold_column: Annotated[str | None, _column("The column of true classes. A blank cell is unlabelled.")]
    label_map: Annotated[
        Mapping[Any, str | None] | None,
        Option(
            "The model's name for each gold value that it spells otherwise, such as LABEL_0 for negative. A value "
            "without a name means unlabelled.",
            metavar="GOLD=LABEL",
        ),
    ]
    tolerance: Annotated[
        float | None,
        Option(
            "For a regression, how far a prediction may be from the true value and still count as right. By default "
            "half the gold values' standard deviation.",
            least=0,
        ),
    ]


# Explaining.


class Target(TypedDict, total=False):
    target: Annotated[str | None, Option("The output to explain. By default the one with the highest score.")]
    threshold: Annotated[
        float, Option("The score from which a sigmoid output counts as predicted.", 0.5, above=0, below=1)
    ]


class Targeting(Target, total=False):
    answer: Annotated[str | None, _asking("For a model that generates, the answer to explain. By default its own.")]


class Explaining(LabelSets, Targeting, Encoding, LongTexts, total=False):
    """What every verb that explains takes: the pipeline, `explain`, `evaluate`, `report` and `compare`."""

    max_passes: Annotated[
        int | None,
        _running("The most model calls for one input, by default 1,000. With too few, passages stay joined.", least=3),
    ]


class Voting(TypedDict, total=False):
    k: Annotated[int | None, Option("How many neighbours vote, in place of the tuned number.", least=1, most=MAX_K)]
    temperature: Annotated[float | None, Option("The vote's temperature, in place of the tuned one.", above=0)]
    coverage: Annotated[
        float,
        Option(
            "How often the prediction set, a shortlist of reasons, should hold the right one.", 0.9, above=0, below=1
        ),
    ]


class PassageEvidence(TypedDict, total=False):
    evidence: Annotated[
        Literal["passages", "none"],
        Option(
            "'passages' measures how much each passage moves the prediction. 'none' takes only the vote on the whole "
            "text, and runs the model once for each row.",
            "passages",
        ),
    ]


class ExplainOptions(Explaining, Voting, total=False):
    evidence: Annotated[
        Literal["passages", "words", "none"],
        Option(
            "What to measure the effect of: each passage, or each word as well. 'none' measures no effects, and runs "
            "the model only once.",
            "passages",
        ),
    ]
    max_neighbors: Annotated[int, _MAX_NEIGHBORS]
    precision: Annotated[Precision, replace(_PRECISION, default="exact")]


class PipelineOptions(ExplainOptions, total=False):
    top_k: Annotated[int | None, Option("As in text-classification. The result then lists its scores.", least=1)]
    function_to_apply: Annotated[Activation | None, Option("As in text-classification.", flag=False)]


class ExplainTableOptions(ExplainOptions, StoredColumns, StoredModel, Asking, Overwrite, total=False):
    max_neighbors: Annotated[int, replace(_MAX_NEIGHBORS, default=3)]


class WhatIfOptions(LabelSet, Targeting, total=False):
    remove: Annotated[str | None, Option("Take out the passages with this reason.", metavar="REASON")]
    add: Annotated[str | None, Option("Put in stored passages with this reason, one in each edit.", metavar="REASON")]
    precision: Annotated[Precision, replace(_PRECISION, default="exact")]


class WhatIfTableOptions(WhatIfOptions, StoredColumns, GroupColumn, Seed, Overwrite, StoredModel, total=False):
    max_rows: Annotated[int | None, Option("Edit a sample of this many rows of the table.", least=1)]
    output: Annotated[Location | None, _output("A table to write the edited rows to, for instance to train on.")]


class EvaluateOptions(
    PassageEvidence, Explaining, Voting, StoredColumns, GroupColumn, LabelSeparator, StoredModel, Seed, total=False
):
    precision: Annotated[Precision, replace(_PRECISION, default="exact")]


# Building.


class Settings(TypedDict, total=False):
    """Each takes one value for all label sets, or a dict by label set. What is None or "auto" is tuned."""

    layer: Annotated[PerSet[int | Auto], _setting("The layer whose vectors are stored, counted from 1.", least=1)]
    site: Annotated[
        PerSet[Site | Auto],
        _setting("Where to read the layer: ffn_input (before its feed-forward network) or ffn_output (its output)."),
    ]
    pooling: Annotated[PerSet[Pooling | Auto], _setting("How to pool the tokens' vectors: first, mean or last.")]
    k: Annotated[PerSet[int | Auto], _setting("How many neighbours vote.", least=1, most=MAX_K)]
    temperature: Annotated[
        PerSet[float | Auto], _setting("A higher temperature weights near and far neighbours more evenly.", above=0)
    ]
    projection: Annotated[
        PerSet[Projection | Auto],
        _setting(
            "How to transform the vectors. Tuning chooses between 'none' and 'whiten', which half-whitens them and may "
            "join several layers. 'lda' maps them to the directions that best tell the labels apart."
        ),
    ]


class ReasonsOptions(NewColumns, GroupColumn, LabelSeparator, NewModel, Seed, Overwrite, total=False):
    embedder: Annotated[Location | None, _EMBEDDER]
    index: Annotated[IndexChoice, _INDEX]
    precision: Annotated[Precision, _PRECISION]
    source: Annotated[str | None, Option("Where the rows come from, for the card.")]
    license: Annotated[str | None, Option("The rows' licence, such as cc-by-4.0, for the card.")]


class BuildOptions(ReasonsOptions, Settings, total=False):
    label_columns: Annotated[
        str | Sequence[str],
        _column(
            "The columns of reasons. Each becomes a label set, in which a blank cell is unlabelled. By default each X "
            "for which the table has a column suggested_X, as the sheet of discover does.",
            (),
        ),
    ]
    keep_columns: Annotated[
        str | Sequence[str], _column("Columns to store as well, which come back in each neighbour's fields.", ())
    ]
    null_label: Annotated[PerSet[str], Option("The label that means 'no reason', for rows with nothing to explain.")]
    select_by: Annotated[Criterion, _SELECT_BY]


class AddOptions(StoredColumns, GroupColumn, LabelSeparator, StoredModel):
    pass


class TuneOptions(Settings, StoredModel, total=False):
    embedder: Annotated[Location | None, _EMBEDDER]
    select_by: Annotated[Criterion | None, replace(_SELECT_BY, default=None)]
    index: Annotated[IndexChoice | None, replace(_INDEX, default=None)]
    seed: Annotated[int | None, Option("The seed that picks the held-out rows. By default as in the build.", least=0)]


# Finding and fixing errors.


class CompareOptions(Gold, PassageEvidence, Explaining, StoredColumns, GroupColumn, Loading, Seed):
    pass


class ReportOptions(CompareOptions, StoredModel, Overwrite, total=False):
    slice_columns: Annotated[str | Sequence[str], _column("Columns by whose values to break the figures down.", ())]
    to_label: Annotated[
        Location | None,
        _output(
            "A table to write deciding passages of no known reason and inputs unlike the stored rows to, for you to "
            "label and add to the datastore.",
        ),
    ]
    to_label_rows: Annotated[int, _TO_LABEL_ROWS]
    review_rows: Annotated[int, Option("How many likely errors and wrong gold labels to list.", 50, least=0)]
    check_rows: Annotated[
        int, Option("How many stored rows of each label set to check for wrong labels. 0 skips that.", 5_000, least=0)
    ]


class CheckOptions(LabelSets, Seed, Overwrite, total=False):
    max_rows: Annotated[
        int | None,
        Option("Check a sample of this many rows of each label set. Copies are still sought among all.", least=1),
    ]
    sheet: Annotated[
        Location | None,
        _output("A table to write the doubtful rows to, which you can correct and pass to edit --from."),
    ]
    device: Annotated[DeviceLike, Option("Where to search: cpu, cuda or mps. By default the CPU.")]


class DiscoverOptions(Gold, Target, NewColumns, GroupColumn, Encoding, NewModel, Seed, Overwrite, total=False):
    embedder: Annotated[
        Location | None,
        Option(
            "The sentence encoder that compares the rows beside the model's layers, or 'model' for those alone. By "
            "default all-MiniLM-L6-v2 for a model of DistilBERT's size or more."
        ),
    ]
    evidence: Annotated[
        Literal["passages", "none"],
        Option("'passages' also groups the rows by what decided, and runs the model on their passages too.", "none"),
    ]
    slice_columns: Annotated[str | Sequence[str], _column("Columns whose values are tested as groups too.", ())]
    namer: Annotated[
        "ModelLike | None",
        Option("A chat model, local or behind an endpoint, that names each group in a sentence.", metavar="MODEL"),
    ]
    to_label: Annotated[
        Location | None,
        _output(
            "A table to write the rows most worth labelling to, each with a suggested reason. A datastore can be built "
            "from it as it is.",
        ),
    ]
    to_label_rows: Annotated[int, replace(_TO_LABEL_ROWS, default=150)]


class SelectOptions(LabelSet, StoredColumns, Encoding, StoredModel, Seed, Overwrite, total=False):
    reason: Annotated[
        str | Sequence[str],
        Option(
            "The datastore's reasons, among which the rows are shared. 'A + B' asks for rows that have both. By "
            "default every label but the null label.",
            (),
        ),
    ]
    group: Annotated[
        str | int | Sequence[str | int],
        Option(
            "The discovery's groups, by name or by number from 1. By default all: the worse ones get more rows, and "
            "what they cannot fill goes to the rows that the model is least sure of.",
            (),
        ),
    ]
    rows: Annotated[int, Option("How many rows to pick.", 200, least=1)]


class TrainOptions(NewColumns, Device, Overwrite, total=False):
    label_column: Annotated[str, _column("The column of classes.", "label")]
    epochs: Annotated[int, _training("The number of passes over the rows.", 2, least=1)]
    batch_size: Annotated[int, _training("The rows in one training step.", 32, least=1)]
    learning_rate: Annotated[float, _LEARNING_RATE]
    max_length: Annotated[int | None, _MAX_LENGTH]
    seed: Annotated[int, replace(_SEED, below=2**32)]


class ServeOptions(Loading, total=False):
    revision: Annotated[str | None, replace(_REVISION, envvar="KNN_DATASTORE_REVISION")]
    model: Annotated["ModelLike | None", replace(_MOVED_MODEL, envvar="KNN_MODEL")]
    host: Annotated[
        str | None, Option("The address to listen on. In Python, None leaves it to GRADIO_SERVER_NAME.", "127.0.0.1")
    ]
    port: Annotated[
        int | None,
        Option("The port. By default GRADIO_SERVER_PORT, or else the first free one from 7860.", least=1, most=65_535),
    ]
    allow_build: Annotated[
        bool, Option("Let visitors build a datastore of their own, or correct a copy.", True, envvar="KNN_ALLOW_BUILD")
    ]
    allow_edit: Annotated[
        bool,
        Option(
            "Let visitors save their corrections to the served datastore, which must be a folder.",
            False,
            flag="--allow-edit/--no-allow-edit",
            envvar="KNN_ALLOW_EDIT",
        ),
    ]
    workspace: Annotated[
        Location | None,
        Option(
            "The folder that keeps visitors' work. By default each datastore has one under "
            "~/.local/share/knn_pipeline/workspaces, and a Space has a temporary one.",
            envvar="KNN_WORKSPACE",
        ),
    ]


# Publishing and fetching.


class Fetching(TypedDict, total=False):
    revision: Annotated[str | None, _REVISION]
    token: Annotated[str | bool | None, Option("A token that can read it. By default that of `hf auth login`.")]
    cache_dir: Annotated[Location | None, Option("Where downloads are kept. By default the Hugging Face cache.")]
    local_files_only: Annotated[bool, Option("Use only what is in that cache.", False)]


class PushOptions(TypedDict, total=False):
    private: Annotated[
        bool,
        Option("Make new repositories private, and refuse public ones.", True, flag="--private/--public"),
    ]
    dry_run: Annotated[bool, Option("Make the checks and list what would be sent, but change nothing.", False)]
    token: Annotated[str | bool | None, Option("A write token. By default that of `hf auth login`.", flag=False)]


class PushModelOptions(PushOptions, total=False):
    overwrite: Annotated[bool, Option("Let the model replace other weights that its repository holds.", False)]


class CommitOptions(PushModelOptions, total=False):
    commit_message: Annotated[str | None, Option("The commit's message.", metavar="TEXT")]


class PushDatastoreOptions(CommitOptions, total=False):
    model: Annotated["ModelLike | None", _MOVED_MODEL]
    tokenizer: Annotated[TokenizerLike, _TOKENIZER]


class StoredVersion(TypedDict, total=False):
    revision: Annotated[str | None, _REVISION]
    model: Annotated["ModelLike | None", _MOVED_MODEL]


class PushSpaceOptions(StoredVersion, PushModelOptions, total=False):
    tokenizer: Annotated[TokenizerLike, _TOKENIZER]
    expose_datastore: Annotated[
        bool | Callable[[str], bool],
        Option(
            "Let a public or protected Space show a private datastore's rows. In Python it may be a function, which "
            "is asked only if it comes to that.",
            False,
        ),
    ]
    static: Annotated[
        bool, Option("Publish only example explanations and a report, as pages, which needs no paid plan.", False)
    ]
    examples: Annotated[
        Sequence[str | Mapping[str, str]],
        Option("For static pages, the inputs to explain. By default some of the stored rows.", (), metavar="TEXT"),
    ]


# Audits and reproductions.


class Perturbing(TypedDict, total=False):
    max_rows: Annotated[int, Option("Audit a sample of this many rows of a longer table.", 1_000, least=1)]
    noise_levels: Annotated[
        Sequence[float],
        Option(
            "The standard deviations of the noise that is added to the token embeddings, as multiples of their root "
            "mean square.",
            (0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 4.0),
            above=0,
        ),
    ]
    ratios: Annotated[
        Sequence[float], Option("The shares of each input's tokens to hide.", (0.1, 0.2, 0.3), above=0, below=1)
    ]


class AuditOptions(LabelSets, Perturbing, StoredColumns, GroupColumn, StoredModel, BatchSize, Seed, total=False):
    base_model: Annotated[
        Location | None, Option("The checkpoint before fine-tuning, as one more control.", metavar="MODEL")
    ]
    controls: Annotated[
        bool, Option("Whether to run the random-weights and TF-IDF controls. Shuffled labels always run.", True)
    ]
    effects: Annotated[
        bool, Option("Whether to test if replacing the passages of the strongest reason changes the prediction.", True)
    ]
    control_rows: Annotated[int, Option("The controls search a sample of this many stored rows.", 5_000, least=2)]


class ReproduceOptions(Device, Seed, total=False):
    model: Annotated[Location | None, Option("A CoLA classifier to explain, which skips training.", metavar="MODEL")]
    base_model: Annotated[Location, Option("The model to fine-tune.", "google-bert/bert-base-cased", metavar="MODEL")]
    cola: Annotated[Location | None, Option("A folder with CoLA's TSV files, in place of the Hub.")]
    blimp: Annotated[
        Location | None, Option("A folder with BLiMP's files, or one table of its pairs, in place of the Hub.")
    ]
    quick: Annotated[
        bool,
        Option(
            "Use 40 pairs of each paradigm and train on 1,000 rows. This tries the procedure, not the claims.", False
        ),
    ]
    overwrite: Annotated[bool, Option("Discard an earlier run in the folder rather than resume it.", False)]


# Free-text rationales.


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """How each model that writes rationales is fine-tuned."""

    epochs: Annotated[
        int, _training("The most passes over the rows. The one with the lowest validation loss is kept.", least=1)
    ] = 5
    patience: Annotated[int, _training("Stop after this many passes without a lower validation loss.", least=1)] = 2
    batch_size: Annotated[int, _training("The rows in one training step.", least=1)] = 32
    learning_rate: Annotated[float, _LEARNING_RATE] = 4e-4
    max_train_rows: Annotated[int | None, _training("Train on a sample of this many rows.", least=1)] = None
    max_validation_rows: Annotated[
        int, _training("The most rows to stop on. Without a validation table, a tenth is held out.", least=1)
    ] = 500
    max_length: Annotated[int, _training("Cut inputs to this many tokens.", least=2)] = 512
    max_target_length: Annotated[int, _training("Cut outputs to this many tokens.", least=2)] = 128
    seed: Annotated[int, _SEED] = 0

    def __post_init__(self) -> None:
        for name, keyword in keywords(TrainingOptions).items():
            if (value := keyword.checked(getattr(self, name))) is not None:
                # A model's config holds these as JSON, which cannot hold NumPy's numbers.
                object.__setattr__(self, name, keyword.types[0](value))


class Generating(Device, total=False):
    batch_size: Annotated[int | None, _running("Rows generated at once. By default 64, or 1,024 on CUDA.", least=1)]


class Cache(TypedDict, total=False):
    cache: Annotated[Location | None, Option("A folder that keeps each stage, so that a rerun resumes.")]


class RationaleTrainOptions(Device, Overwrite, total=False):
    input_columns: Annotated[Sequence[str], _column("The columns of input texts. By default 'input'.", ())]
    label_column: Annotated[str | None, _column("The column of labels, written as text. By default 'label'.")]
    rationale_column: Annotated[str | None, _column("The column of rationales. By default 'rationale'.")]
    choices_column: Annotated[
        str | None, _column("The column of answer choices, as a list or as a|b|c. By default 'choices', if any.")
    ]
    roles: Annotated[Sequence[Role], Option("The models to train.", get_args(Role))]


class RationaleGenerateOptions(Generating, total=False):
    system: Annotated[
        System,
        Option(
            "'joint' has one model write both (I→OR). 'pipeline' writes the rationale (I→R) and then the label from "
            "it (R→O).",
            "joint",
        ),
    ]


class RationaleEvaluateOptions(Generating, Cache, Seed, total=False):
    max_rows: Annotated[int | None, Option("Score a sample of this many rows.", least=1)]


class RationaleAuditOptions(Perturbing, Generating, Cache, Seed):
    pass


class RationaleReproduceOptions(Perturbing, Generating, Overwrite, total=False):
    model: Annotated[
        Location, Option("The sequence-to-sequence checkpoint to start from.", "google-t5/t5-base", metavar="MODEL")
    ]
    retrain_ratios: Annotated[
        Sequence[float] | None,
        Option(
            "The shares of the tokens to hide when retraining (ROAR). Each costs three training runs. By default those "
            "of the audit.",
            above=0,
            below=1,
        ),
    ]
    max_test_rows: Annotated[int | None, Option("Evaluate a sample of this many rows.", least=1)]
    batch_size: Annotated[
        int | None,
        _running("Rows generated at once. By default 64, or 1,024 on CUDA.", least=1, flag="--inference-batch-size"),
    ]


def prompt_of(given: Mapping[str, Any]) -> Prompt | None:
    """How the options ask a language model or a zero-shot classifier, if any of them does."""
    options = options_of(Asking, given)
    if isinstance(labels := options["candidate_labels"], str):
        raise ModelError(f"Expected candidate_labels to be a list of answers, and got the text {labels!r}.")
    asked: dict[str, Any] = {**options, "candidate_labels": tuple(labels)}
    if not (asked := {name: value for name, value in asked.items() if value not in (None, False, ())}):
        return None
    prompt = Prompt(template=asked.pop("prompt", Prompt.template), **asked)
    prompt.check()
    return prompt

"""Checks what the user asked for, label set by label set, before any long work starts."""

import difflib
from collections.abc import Mapping, Sequence
from typing import TypeVar

from pydantic import ValidationError

from knn_pipeline.datastore.storage.manifest import Record, RequestedSettings
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.models.interface import Encoder
from knn_pipeline.options import PerSet
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.tables.table import Table
from knn_pipeline.text import KnownLabels, listing
from knn_pipeline.types import SUGGESTED_PREFIX, Representation, option_name

T = TypeVar("T")
R = TypeVar("R", bound=Record)
_OPTION_OF_FIELD = {"index_choice": "index", "text_pair": "text_pair_column", "group": "group_column"}


def per_set(option: str, value: PerSet[T], names: Sequence[str]) -> dict[str, T]:
    """One value for every label set, or a mapping that gives values to some of them."""
    if not isinstance(value, Mapping):
        return {} if value is None else dict.fromkeys(names, value)
    if unknown := [name for name in value if name not in names]:
        raise KnnPipelineError(f"{option_name(option)} is given for {unknown}, but the label sets are {list(names)}.")
    return dict(value)


def merge_requests(earlier: Mapping[str, RequestedSettings], **options: object) -> dict[str, RequestedSettings]:
    """`earlier` with the options that are not None. The value "auto" hands a setting back to tuning."""
    given: dict[str, dict[str, object]] = {
        option: per_set(option, value, list(earlier)) for option, value in options.items()
    }
    requests = {}
    for name, request in earlier.items():
        changes = {option: values[name] for option, values in given.items() if name in values}
        fixed = {option: None if value == "auto" else value for option, value in changes.items()}
        requests[name] = validate_options(RequestedSettings, **dict(request) | fixed)
    return requests


def validate_options(record: type[R], **values: object) -> R:
    try:
        return record.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        field = str(problem["loc"][0])
        option, rule = option_name(_OPTION_OF_FIELD.get(field, field)), problem["msg"].removeprefix("Input ")
        raise KnnPipelineError(f"{option} {rule}, and got {problem['input']!r:.80}.") from error


def no_label_column(table: Table) -> KnnPipelineError:
    return KnnPipelineError(
        "Name the column that holds each row's reason, with label_columns=[...] (--label-column). "
        f"The columns of {table.name} are {table.column_names!r:.300}."
    )


def suggested_columns(table: Table) -> list[str]:
    """Each X for which the table has a column "suggested_X"."""
    return [name.removeprefix(SUGGESTED_PREFIX) for name in table.column_names if name.startswith(SUGGESTED_PREFIX)]


def candidates(request: RequestedSettings, encoder: Encoder) -> list[Representation]:
    """The representations that a request leaves open, deepest first: without evidence, the first is taken."""
    poolings = [request.pooling or encoder.default_pooling]
    # A language model is explained by its state at the end of the prompt, unless the user says otherwise.
    if request.pooling is None and request.layer is None and not encoder.is_language_model:
        poolings = list(encoder.poolings)
    layers = [request.layer] if request.layer else range(encoder.num_layers, 0, -1)
    sites = [request.site] if request.site else sorted(encoder.sites, reverse=True)
    found = [Representation(layer, site, pooling) for layer in layers for site in sites for pooling in poolings]
    encoder.check(found[0])
    return found


def stored_spelling(null_label: str, name: str, labels: Labels) -> str:
    """The null label as the rows spell it."""
    if spelling := KnownLabels(labels.names).find(null_label):
        return spelling
    nearest = difflib.get_close_matches(null_label, labels.names, n=5, cutoff=0)
    cause = f"The null label {null_label!r} is on no row of {name!r}, whose labels include {listing(nearest)}."
    advice = f"Name one of its labels (--null-label {name}=VALUE), or add ordinary rows under that label with "
    advice += "--background FILE."
    raise KnnPipelineError(cause, advice, "null_label")

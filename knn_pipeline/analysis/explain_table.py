"""A table in, and the same table out with each row's prediction and explanation beside it."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Unpack

import pyarrow as pa

from knn_pipeline.analysis.stream import TableStream, open_explainer
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.explaining.results import FIELDS, Part, Result, Word
from knn_pipeline.explaining.wording import passage_example
from knn_pipeline.options import ExplainTableOptions, Location, with_options
from knn_pipeline.tables.reader import Data
from knn_pipeline.tables.writer import TableWriter
from knn_pipeline.types import TextInput

logger = logging.getLogger(__name__)

_TEXT, _NUMBER, _TEXTS = pa.string(), pa.float64(), pa.list_(pa.string())
_DISTRIBUTION = pa.list_(pa.struct({"label": _TEXT, "score": _NUMBER}))
_NEIGHBORS = pa.list_(
    pa.struct(
        {"id": pa.int64(), "text": _TEXT, "text_pair": _TEXT, "labels": _TEXTS, "distance": _NUMBER, "weight": _NUMBER}
    )
)
_EFFECTS = pa.list_(pa.struct({"label": _TEXT, "effect": _NUMBER, "presence": _NUMBER}))
_PART = {"field": _TEXT, "start": pa.int64(), "end": pa.int64(), "text": _TEXT, "effect": _NUMBER}
_WORDS = pa.list_(pa.struct(_PART))
_PARTS = pa.list_(pa.struct(_PART | {"read": pa.bool_()}))
_PASSAGES = pa.list_(pa.struct(_PART | {"read": pa.bool_(), "reason": _TEXT, "example": _TEXT}))
# The new columns and their types: of a result, of its target, and of each label set's effects and vote.
_OF_RESULT = {"prediction": _TEXT, "score": _NUMBER, "truncated": pa.bool_()}
_OF_TARGET = {"target": _TEXT, "target_score": _NUMBER, "target_predicted": pa.bool_()}
_OF_EFFECTS = {"why": _TEXT, "reason": _TEXT, "effect": _NUMBER, "presence": _NUMBER, "because": _TEXTS}
_OF_EFFECTS |= {"despite": _TEXTS, "unexplained": _NUMBER, "effects": _EFFECTS, "passages": _PASSAGES}
_OF_VOTE = {"label": _TEXT, "score": _NUMBER, "support": _NUMBER, "warnings": _TEXTS, "prediction_set": _TEXTS}
_OF_VOTE |= {"nearest_text": _TEXT, "distribution": _DISTRIBUTION, "neighbors": _NEIGHBORS}


@dataclass(frozen=True, kw_only=True)
class ExplainedTable:
    """What `explain_table` wrote. `rows` includes the `rows_without_text`, and `columns` are the added ones."""

    path: str
    rows: int
    rows_without_text: int
    columns: list[str]


@with_options
def explain_table(
    data: Data,
    output: str | os.PathLike[str],
    *,
    datastore: Datastore | Location | Explainer | None = None,
    **options: Unpack[ExplainTableOptions],
) -> ExplainedTable:
    """Write every row with the pipeline's result beside it, in bounded memory. Rows without text keep their place.

    The new columns are `knn_prediction`, `knn_score` and `knn_truncated`, and for each label set `knn_<set>_` with
    `why` (a sentence), `reason` (the first of `because`, or blank), its `effect` and `presence`, `because`, `despite`,
    `unexplained`, all `effects` and the `passages`; then, of the vote on the whole text, `label`, `score`, `support`,
    `warnings`, `prediction_set`, `nearest_text`, `distribution` and `neighbors`. `evidence="words"` adds `knn_words`,
    and `"none"` leaves the first nine out. With `target`, or a sigmoid head, `knn_target`, `knn_target_score` and
    `knn_target_predicted` say which output is explained.
    If the table has such names already, the new ones start with `knn2_`.

    Args:
        output: A .csv, .tsv, .xlsx, .json, .jsonl or .parquet file. It appears whole, or not at all.
        datastore: Without one, `model` is explained by its passages alone, which `knn_passages` lists.
    """
    writer = TableWriter(output, overwrite=options["overwrite"])
    stream = TableStream(data, open_explainer(datastore, options), options)
    rows, kinds, headers = 0, _kinds(stream), list[str]()
    with writer:
        for batch in stream.every_row():
            cells = [row and _cells(*row) for row in batch.results_by_row()]
            added = {name: pa.array([row and row.get(name) for row in cells], kind) for name, kind in kinds.items()}
            headers = headers or free_names(list(added), batch.table.column_names)
            writer.write(batch.table, added=dict(zip(headers, added.values(), strict=True)))
            rows += len(batch.table)
    return ExplainedTable(
        path=os.fspath(output), rows=rows, rows_without_text=stream.rows_without_text, columns=headers
    )


def explain_rows(
    data: Data, explainer: Explainer, options: Mapping[str, Any]
) -> Iterator[tuple[TextInput, Result] | None]:
    """Each row's input and result, in order. A row without text gets None. The options are `explain_table`'s."""
    for batch in TableStream(data, explainer, options).every_row():
        yield from batch.results_by_row()


def _kinds(stream: TableStream) -> dict[str, pa.DataType]:
    """The new columns and their types."""
    evidence, kinds = stream.options["evidence"], dict(_OF_RESULT)
    kinds |= _OF_TARGET if stream.target or stream.head.kind == "sigmoid" else {}
    kinds |= {"passages": _PARTS} if evidence != "none" and not stream.label_sets else {}
    kinds |= {"words": _WORDS} if evidence == "words" else {}
    of_set = ({} if evidence == "none" else _OF_EFFECTS) | _OF_VOTE
    return kinds | {f"{one.name}_{name}": kind for one in stream.label_sets for name, kind in of_set.items()}


def _cells(one: TextInput, result: Result) -> dict[str, object]:
    """The cells of the new columns, beside others that no column takes."""

    def quoted(part: Word | Part) -> dict[str, object]:
        return {**part, "text": (one[FIELDS.index(part["field"])] or "")[part["start"] : part["end"]]}

    target = result["target"]
    cells: dict[str, object] = {**result, "prediction": result["label"], "target": target["label"]}
    cells |= {"target_score": target["score"], "target_predicted": target["predicted"]}
    cells["words"] = result["words"] and list(map(quoted, result["words"]))
    cells["passages"] = result["passages"] and list(map(quoted, result["passages"]))
    for label_set, found in result["explanations"].items():
        own: dict[str, object] = {**found, **found["labels"][0], "distribution": found["labels"]}
        own |= {"why": found["summary"], "nearest_text": found["neighbors"][0]["text"] if found["neighbors"] else None}
        if because := found["because"]:
            first = next(effect for effect in found["effects"] or () if effect["label"] == because[0])
            own |= {"reason": first["label"], "effect": first["effect"], "presence": first["presence"]}
        if passages := found["passages"]:
            own["passages"] = [quoted(passage) | {"example": passage_example(passage)} for passage in passages]
        cells |= {f"{label_set}_{name}": cell for name, cell in own.items()}
    return cells


def free_names(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    """The new columns' names, with a prefix that keeps them apart from those of a table that was explained before."""
    prefixes = (f"knn{number if number > 1 else ''}_" for number in count(1))
    prefix = next(prefix for prefix in prefixes if not any(prefix + name in taken for name in names))
    if prefix != "knn_":
        logger.warning("The table has columns that start with 'knn_' already, so the new ones start with %r.", prefix)
    return [prefix + name for name in names]

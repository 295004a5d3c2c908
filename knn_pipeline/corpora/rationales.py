"""The two public data sets with written rationales, from the Hub, from a folder or from single files.

e-SNLI (Camburu, Rocktäschel, Lukasiewicz and Blunsom, NeurIPS 2018) has sentence pairs. CoS-E (Rajani, McCann, Xiong
and Socher, ACL 2019) has the questions of CommonsenseQA.
"""

import logging
import os
from dataclasses import replace
from itertools import compress, product
from pathlib import Path
from typing import Any, Literal

from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import Data, read_table
from knn_pipeline.tables.source import TableSource
from knn_pipeline.tables.table import Table

logger = logging.getLogger(__name__)

PublicSet = Literal["esnli", "cose", "cose-v1.11"]
# The main branch of e-SNLI holds a loading script, which `datasets` no longer runs.
HUB: dict[PublicSet, TableSource] = {
    "esnli": TableSource("esnli/esnli", revision="refs/convert/parquet"),
    "cose": TableSource("Salesforce/cos_e", config="v1.0"),
    "cose-v1.11": TableSource("Salesforce/cos_e", config="v1.11"),
}
_ESNLI_LABELS = {"0": "entailment", "1": "neutral", "2": "contradiction"}
_SPELLINGS = {
    "id": ("id", "pairID"),
    "premise": ("premise", "Sentence1"),
    "hypothesis": ("hypothesis", "Sentence2"),
    "question": ("question",),
    "choices": ("choices",),
    "label": ("answer", "label", "gold_label"),
    "rationale": ("rationale", "explanation_1", "abstractive_explanation"),
}


def public_set(data: Data, trained_on: PublicSet | None = None) -> PublicSet | None:
    """The data set that this name, Hub id or folder holds, if any. Of two versions, `trained_on` is preferred."""
    if (source := _source(data)) is None:
        return None
    name = os.fspath(source.source)
    versions: list[PublicSet]
    if os.path.isdir(name):  # noqa: PTH112 (Path's raises on a name that is too long)
        files = {one: [f for split in ("test", "dev", "train") for f in _files(Path(name), one, split)] for one in HUB}
        if not (versions := [one for one in HUB if files[one] and one != "esnli"]):
            return "esnli" if files["esnli"] and _has(read_table(files["esnli"][0]), "premise", "hypothesis") else None
    elif not (versions := [one for one, hub in HUB.items() if name in (one, hub.source)]):
        return None
    if versions == ["esnli"]:
        return "esnli"
    if source.config not in (None, "v1.0", "v1.11"):
        raise DataError(f"For CoS-E, config= (--config) must be v1.0 or v1.11, but got {source.config!r}.")
    later = source.config == "v1.11" if source.config else trained_on == "cose-v1.11" or "cose" not in versions
    return "cose-v1.11" if later else "cose"


def has_split(data: Data, dataset: PublicSet, split: str) -> bool:
    """Whether a name or folder stands for the whole data set, and not one split of it, and holds this split."""
    if (source := _source(data)) is None or source.split:
        return False
    return not Path(source.source).is_dir() or bool(_files(Path(source.source), dataset, _usual(dataset, split)))


def read_split(data: Data, dataset: PublicSet, split: str) -> Table:
    """The split that `data` names, or else this one."""
    source = _source(data)
    assert source is not None
    split, folder, hub = _usual(dataset, source.split or split), Path(source.source), HUB[dataset]
    if not folder.is_dir():
        revision, split = source.revision or hub.revision, "validation" if split == "dev" else split
        tables = [read_table(replace(source, source=hub.source, config=hub.config, revision=revision, split=split))]
        return _standardised(tables, dataset, None, published=True)
    if not (files := _files(folder, dataset, split)):
        expected = " or ".join(_patterns(dataset, split)[:2])
        raise DataError(f"{folder} has no {split!r} split of {dataset}: expected a file like {expected} in it.")
    tables = [read_table(replace(source, source=file, split=None, config=None)) for file in files]
    return _standardised(tables, dataset, files[0], published=True)


def read_file(data: Data, dataset: PublicSet | None = None) -> tuple[PublicSet | None, Table]:
    """A single table. If it has the columns of `dataset`, or else of either set, they get their usual names."""
    table, source = read_table(data), _source(data)
    if _has(table, "premise", "hypothesis") and dataset in (None, "esnli"):
        dataset = dataset or ("esnli" if table.has("explanation_1") or table.has("rationale_2") else None)
    elif (_has(table, "question", "choices") or _lacks_questions(table)) and dataset != "esnli":
        dataset = dataset or "cose"
    else:
        dataset = None
    path = Path(source.source) if source else None
    return dataset, _standardised([table], dataset, path, published=table.has("explanation_1")) if dataset else table


def _source(data: Data) -> TableSource | None:
    return TableSource(data) if isinstance(data, str | os.PathLike) else data if isinstance(data, TableSource) else None


def _usual(dataset: PublicSet, split: str) -> str:
    """A split's usual name. CoS-E has no labelled test rows, so its dev rows stand in for them."""
    return "dev" if split == "validation" or (split == "test" and dataset != "esnli") else split


def _patterns(dataset: PublicSet, split: str) -> list[str]:
    """The names of a split's files: the authors' first, and then plain ones."""
    if dataset != "esnli":
        return [f"cose_{split}_{HUB[dataset].config}_processed.jsonl*", f"{HUB[dataset].config}_{split}.*"]
    stems = ("dev", "validation") if split == "dev" else (split,)
    return [pattern for stem in stems for pattern in (f"esnli_{stem}*.csv*", f"{stem}.*", f"*_{stem}.*")]


def _files(folder: Path, dataset: PublicSet, split: str) -> list[Path]:
    """Only e-SNLI has a split in several files."""
    found = next((found for pattern in _patterns(dataset, split) if (found := sorted(folder.glob(pattern)))), [])
    return found if dataset == "esnli" else found[:1]


def _has(table: Table, *columns: str) -> bool:
    return all(any(map(table.has, _SPELLINGS[column])) for column in columns)


def _standardised(tables: list[Table], dataset: PublicSet, path: Path | None, *, published: bool) -> Table:
    """The rows under the names that `_SPELLINGS` has as keys. Published e-SNLI loses its few rows with a blank."""
    name, numbers = tables[0].name, [table.row_number(row) for table in tables for row in range(len(table))]
    columns: dict[str, list[Any]] = _with_questions(tables[0], path) if _lacks_questions(tables[0]) else {}
    for table, (column, spellings) in product([] if columns else tables, _SPELLINGS.items()):
        if found := next(filter(table.has, spellings), None):
            columns.setdefault(column, []).extend(table.texts(found) if dataset == "esnli" else table.values(found))
    if dataset == "esnli" and "label" in columns:
        columns["label"] = [_ESNLI_LABELS.get(label, label) for label in columns["label"]]
    kept = [all(row) or not (published and dataset == "esnli") for row in zip(*columns.values(), strict=True)]
    if not all(kept):
        logger.warning("%s: left out %d of %d rows that have a blank cell.", name, kept.count(False), len(kept))
    cells = {column: list(compress(values, kept)) for column, values in columns.items()}
    return Table(cells, name, list(compress(numbers, kept)))


def _lacks_questions(table: Table) -> bool:
    """The files of CoS-E's authors hold only ids and rationales."""
    first = table.slice(0, 1).values("explanation")[0] if len(table) and table.has("explanation") else None
    return isinstance(first, dict) and "open-ended" in first


def _with_questions(rationales: Table, path: Path | None) -> dict[str, list[Any]]:
    """The questions are taken from CommonsenseQA's file beside `path`."""
    name = "train_rand_split.jsonl" if path and "train" in path.name else "dev_rand_split.jsonl"
    if path is None or not path.with_name(name).is_file():
        raise DataError(f"{rationales.name} holds no questions. Put CommonsenseQA's {name} in the same folder.")
    table, ids = read_table(path.with_name(name), columns=["id", "question", "answerKey"]), rationales.texts("id")
    rows = {id_: row for row, id_ in enumerate(table.texts("id"))}
    questions, keys = table.values("question"), table.texts("answerKey")
    try:
        choices = [{one["label"]: one["text"] for one in questions[rows[id_]]["choices"]} for id_ in ids]
        return {
            "id": ids,
            "question": [questions[rows[id_]]["stem"] for id_ in ids],
            "choices": [list(own.values()) for own in choices],
            "label": [own[keys[rows[id_]]] for id_, own in zip(ids, choices, strict=True)],
            "rationale": [explanation["open-ended"] for explanation in rationales.values("explanation")],
        }
    except (KeyError, TypeError) as error:
        raise DataError(
            f"{name} lacks a question of {rationales.name}, or one of the two is not in its published form "
            f"({error!r}). Fetch the release of CommonsenseQA that has the same version."
        ) from error

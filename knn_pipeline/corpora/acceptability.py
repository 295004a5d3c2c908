"""The two public data sets of sentences that are grammatical or not, from the Hub or from a folder.

BLiMP (Warstadt et al., TACL 2020) has 67 paradigms of 1,000 minimal pairs, which are read as single labelled sentences.
CoLA (Warstadt, Singh and Bowman, 2018) has sentences that were judged acceptable or not.
"""

import os
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from knn_pipeline.corpora.error_types import CORRECT, error_types
from knn_pipeline.errors import DataError
from knn_pipeline.hub_access import hub_errors
from knn_pipeline.tables.reader import read_table
from knn_pipeline.tables.source import TableSource, suffix_format

BLIMP_ID = "nyu-mll/blimp"
ACCEPTABLE = "ACCEPTABLE"
NULL_LABELS = {"phenomenon": ACCEPTABLE, "paradigm": ACCEPTABLE, "error_type": CORRECT}

_COLUMNS = ("sentence_good", "sentence_bad", "linguistics_term", "UID")
# The files name 13 phenomena. BLiMP's paper counts the two s-selection paradigms as argument structure, making 12.
_FOLDED = {"s-selection": "argument_structure"}
COLA_ID = "nyu-mll/glue"
LABELS = ("unacceptable", "acceptable")

_FILES = {"train": ["in_domain_train.tsv"], "validation": ["in_domain_dev.tsv", "out_of_domain_dev.tsv"]}


def load_blimp(source: str | os.PathLike[str] | None = None, *, max_pair_id: int | None = None) -> pa.Table:
    """Two rows a pair, the acceptable sentence first, ordered by paradigm and pair.

    Args:
        source: The authors' folder of JSON Lines files, a copy of the Hub's repository, or one table of pairs.
            By default, the Hub. Pairs that have an `error_type` column need no ERRANT.
        max_pair_id: Keep only the pairs of each paradigm whose id is below this.

    Returns:
        The columns `text`; the label sets `phenomenon`, `paradigm` and `error_type`; `twin`, the pair's other
        sentence; `pair`, a key unique to the pair; `pair_id`, from 0 within the paradigm; and `acceptable`.
    """
    pairs = [pair for path in _files(source) for pair in _read_pairs(path)]
    pairs = [pair for pair in pairs if max_pair_id is None or pair["pair_id"] < max_pair_id]
    pairs.sort(key=lambda pair: (pair["UID"], pair["pair_id"]))
    if len({(pair["UID"], pair["pair_id"]) for pair in pairs}) < len(pairs):
        raise DataError(f"{source} holds some BLiMP pairs twice. Keep one copy of each paradigm's file.")
    untyped = [pair for pair in pairs if not pair["error_type"]]
    types = error_types([(pair["sentence_bad"], pair["sentence_good"]) for pair in untyped])
    for pair, kind in zip(untyped, types, strict=True):
        pair["error_type"] = kind
    return pa.Table.from_pylist([sentence for pair in pairs for sentence in _sentences(pair)])


def _files(source: str | os.PathLike[str] | None) -> list[Path]:
    if source is None:
        from huggingface_hub import snapshot_download

        with hub_errors(f"the dataset {BLIMP_ID!r}, for which blimp= (--blimp) can name a folder"):
            source = str(snapshot_download(BLIMP_ID, repo_type="dataset", allow_patterns="*.parquet"))
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    files = sorted(file for file in path.rglob("*") if suffix_format(file) in ("jsonl", "parquet"))
    if not files:
        raise DataError(f"Expected BLiMP's .jsonl or .parquet files in {path}, but found none. Check blimp= (--blimp).")
    return files


def _read_pairs(path: Path) -> list[dict[str, Any]]:
    table = read_table(path, columns=_COLUMNS)
    columns: dict[str, list[Any]] = {name: table.texts(name) for name in _COLUMNS}
    columns["pair_id"] = table.texts("pair_id" if table.has("pair_id") else "pairID")
    for name, cells in columns.items():
        for i, cell in enumerate(cells):
            if cell is None or (name == "pair_id" and not cell.isdecimal()):
                raise DataError(f"{table.name}, row {table.row_number(i)}: {cell!r} is not a valid {name} for BLiMP.")
    columns["pair_id"] = [int(cell) for cell in columns["pair_id"]]
    columns["error_type"] = table.texts("error_type") if table.has("error_type") else [None] * len(table)
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _sentences(pair: dict[str, Any]) -> list[dict[str, object]]:
    good, bad = pair["sentence_good"], pair["sentence_bad"]
    labels = {
        "phenomenon": _FOLDED.get(pair["linguistics_term"], pair["linguistics_term"]),
        "paradigm": pair["UID"],
        "error_type": pair["error_type"],
    }
    shared = {"pair": f"{pair['UID']}/{pair['pair_id']}", "pair_id": pair["pair_id"]}
    return [
        {"text": good, **NULL_LABELS, "twin": bad, **shared, "acceptable": True},
        {"text": bad, **labels, "twin": good, **shared, "acceptable": False},
    ]


def load_cola(
    source: str | os.PathLike[str] | None = None, *, split: Literal["train", "validation"] = "train"
) -> pa.Table:
    """The columns `text` and `label` (one of `LABELS`): 8,551 rows to train on, or the 1,043 of both dev sets.

    Args:
        source: The folder of the authors' three TSV files. By default, the Hub.
    """
    if source is None:
        table = read_table(TableSource(COLA_ID, config="cola", split=split), columns=["sentence", "label"])
        return pa.table({"text": table.texts("sentence"), "label": table.texts("label")})
    rows = []
    for name in _FILES[split]:
        table = read_table(TableSource(Path(source) / name, delimiter="\t", header=False, quoting="none"))
        for i, (label, text) in enumerate(zip(table.texts("2"), table.texts("4"), strict=True)):
            if label not in ("0", "1"):
                raise DataError(f"{table.name}, row {table.row_number(i)}: CoLA's labels are 0 and 1, not {label!r}.")
            rows.append({"text": text, "label": LABELS[int(label)]})
    return pa.Table.from_pylist(rows)

"""CoS-E (Rajani, McCann, Xiong and Socher, ACL 2019): CommonsenseQA's questions, answers and rationales."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import read_table
from knn_pipeline.tables.source import TableSource
from knn_pipeline.tables.table import Table

HUB_ID = "Salesforce/cos_e"
NAMES = ("cose", "cos_e", HUB_ID)
VERSIONS = ("v1.0", "v1.11")

_SPELLINGS = {
    "id": ("id",),
    "question": ("question",),
    "choices": ("choices",),
    "label": ("answer", "label"),
    "rationale": ("rationale", "abstractive_explanation"),
}


def has_cose_columns(table: Table) -> bool:
    return (table.has("question") and table.has("choices")) or _is_authors_file(table)


def cose_file(folder: Path, version: str, split: str) -> Path | None:
    """A split's file under the authors' name (`cose_dev_v1.0_processed.jsonl`), or as `v1.0_dev.jsonl.gz`."""
    patterns = (f"cose_{split}_{version}_processed.jsonl*", f"{version}_{split}.*")
    return next((file for pattern in patterns for file in sorted(folder.glob(pattern))), None)


def read_cose(source: TableSource, version: str, split: str) -> Table:
    """A split from the Hub or from a folder. CoS-E has no labelled test rows, so "test" reads its dev rows."""
    if version not in VERSIONS:
        raise DataError(f"For CoS-E, config= (--config) must be v1.0 or v1.11, but got {version!r}.")
    if split not in ("train", "dev", "validation", "test"):
        raise DataError(f"For CoS-E, split= (--split) must be train or dev, but got {split!r}.")
    folder = Path(source.source)
    if not folder.is_dir():
        hub_split = "train" if split == "train" else "validation"
        return standard_cose(read_table(replace(source, source=HUB_ID, config=version, split=hub_split)))
    split = "train" if split == "train" else "dev"
    if (file := cose_file(folder, version, split)) is None:
        raise DataError(
            f"{folder} has no {split} split of CoS-E {version}: expected cose_{split}_{version}_processed.jsonl "
            f"or {version}_{split}.jsonl in it. config= (--config) chooses the version."
        )
    return standard_cose(read_table(file), file)


def standard_cose(table: Table, path: Path | None = None) -> Table:
    """The rows under the names id, question, choices, label and rationale, as far as they have such columns.

    The authors' files hold only rationales. Their questions are taken from CommonsenseQA's file beside `path`.
    """
    if _is_authors_file(table):
        columns = _join(table, path)
    else:
        found = {name: next(filter(table.has, spellings), None) for name, spellings in _SPELLINGS.items()}
        columns = {name: table.values(column) for name, column in found.items() if column}
    return Table(columns, name=table.name, row_numbers=[table.row_number(i) for i in range(len(table))])


def _is_authors_file(table: Table) -> bool:
    first = table.slice(0, 1).values("explanation")[0] if len(table) and table.has("explanation") else None
    return isinstance(first, dict) and "open-ended" in first


def _join(rationales: Table, path: Path | None) -> dict[str, list[Any]]:
    name = "train_rand_split.jsonl" if path and "train" in path.name else "dev_rand_split.jsonl"
    if path is None or not path.with_name(name).is_file():
        raise DataError(f"{rationales.name} holds no questions. Put CommonsenseQA's {name} in the same folder.")
    table = read_table(path.with_name(name), columns=["id", "question", "answerKey"])
    questions = dict(
        zip(table.texts("id"), zip(table.values("question"), table.texts("answerKey"), strict=True), strict=True)
    )
    ids = rationales.texts("id")
    if missing := [id_ for id_ in ids if id_ not in questions]:
        raise DataError(
            f"{name} lacks {len(missing)} of the questions of {rationales.name}, such as {missing[0]}. "
            "Use the release of CommonsenseQA that has the same version."
        )
    try:
        asked = [
            (q["stem"], {c["label"]: c["text"] for c in q["choices"]}, key)
            for q, key in map(questions.__getitem__, ids)
        ]
        return {
            "id": ids,
            "question": [stem for stem, _, _ in asked],
            "choices": [list(choices.values()) for _, choices, _ in asked],
            "label": [choices[key] for _, choices, key in asked],
            "rationale": [explanation["open-ended"] for explanation in rationales.values("explanation")],
        }
    except (KeyError, TypeError) as error:
        raise DataError(
            f"{name} or {rationales.name} is not in its published form ({error!r}). Fetch it again."
        ) from error

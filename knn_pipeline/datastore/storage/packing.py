"""From an open datastore to the files that hold it and to its card, and back. Disk and Hub get the same files.

Files that are opened may be a stranger's, so every count and shape in them is checked. The card names a model only by
its Hub id, so no local path is ever on it.
"""

import struct
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from knn_pipeline.cards import reliability_diagram, render
from knn_pipeline.datastore.search.identity import RowIdentity, form_hashes, text_hashes
from knn_pipeline.datastore.search.index import (
    FLAT_TAG,
    GRAPH_TAG,
    Graph,
    Index,
    LinearMap,
    check_graph,
    flat_index,
    index_header,
)
from knn_pipeline.datastore.search.keys import SHARD_ROWS, StoredKeys, joined_keys
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import (
    CARD,
    CARD_MARK,
    FORMAT,
    FORMAT_VERSION,
    BuildConfig,
    FileRecord,
    IndexRecord,
    LabelSetRecord,
    Manifest,
    damaged,
)
from knn_pipeline.datastore.storage.passages import pack_passages, unpack_passages
from knn_pipeline.datastore.storage.rows import TEXT, Answers, Rows
from knn_pipeline.files.blob import Blob
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.limits import MAX_DECOMPRESSED_BYTES, MAX_LABELS, MAX_LABELS_PER_ROW
from knn_pipeline.scoring.conformal import Calibration
from knn_pipeline.scoring.labels import RARE_BELOW, Labels
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.types import Projection

_SPOT_CHECKS = 64
_CALIBRATION = {"rows": np.int64, "scores": np.float64, "distances": np.float64}
_SIGNS_OF_DAMAGE = (
    *(LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError),
    *(OSError, struct.error, pa.ArrowException),
)
_MOST_LABELS = 100
_LONGEST_EXAMPLE = 300
# The Hub refuses a card whose licence is not on its list. These are the usual ones for data; the rest are "other".
_LICENSES = """afl-3.0 agpl-3.0 apache-2.0 bsd-2-clause bsd-3-clause c-uda cc-by-2.0 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0
cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-4.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0
cdla-permissive-2.0 cdla-sharing-1.0 gfdl gpl-2.0 gpl-3.0 lgpl-3.0 mit mpl-2.0 odbl odc-by openrail pddl unknown
unlicense"""


class _Files(dict[str, Blob]):
    def add(self, stem: str, blob: Blob, suffix: str = "safetensors") -> str:
        """Names carry a hash of their content, so a save never rewrites a file that the old manifest lists."""
        name = f"{stem}-{blob.sha256[:16]}.{suffix}"
        self[name] = blob
        return name

    def add_keys(self, stem: str, keys: StoredKeys) -> tuple[str, ...]:
        return tuple(self.add(f"keys/{stem}-{shard:05d}", blob) for shard, blob in enumerate(keys.blobs))


def pack(contents: DatastoreContents) -> tuple[Manifest, dict[str, Blob]]:
    files, rows = _Files(), contents.rows
    indexes = list(dict.fromkeys(label_set.index for label_set in contents.label_sets.values()))
    hashes = {"text_hash": rows.identity.texts, "form_hash": rows.identity.plain_forms}
    state = hashes | {"group_hash": rows.identity.groups, "id": rows.ids, "answer": rows.answers.ids}
    manifest = Manifest(
        **dict(contents.info),
        format=FORMAT,
        format_version=FORMAT_VERSION,
        rows=len(rows),
        next_id=rows.next_id,
        answers=rows.answers.names,
        data=tuple(
            files.add(f"data/train-{shard:05d}", _parquet(rows.table.slice(start, SHARD_ROWS)), "parquet")
            for shard, start in enumerate(range(0, len(rows), SHARD_ROWS))
        ),
        row_state=files.add("state/rows", Blob.of_arrays(state)),
        keys={str(name): files.add_keys(str(name), keys) for index in indexes for name, keys in index.parts.items()},
        indexes=tuple(_pack_index(index, files) for index in indexes),
        label_sets={
            name: _pack_label_set(label_set, rows, indexes.index(label_set.index), files)
            for name, label_set in contents.label_sets.items()
        },
        files={name: FileRecord(size=len(blob), sha256=blob.sha256) for name, blob in sorted(files.items())},
    )
    return manifest, dict(files)


def _parquet(table: pa.Table) -> Blob:
    sink = pa.BufferOutputStream()
    pq.write_table(table.combine_chunks(), sink, compression="zstd")
    return Blob.spilled([memoryview(sink.getvalue())])


def _kind(projection: LinearMap | None) -> Projection:
    return "none" if projection is None else "whiten" if projection.unit_length else "lda"


def _pack_index(index: Index, files: _Files) -> IndexRecord:
    graph, projection = index.graph, index.projection
    stem = f"{index.representation}-{_kind(projection)}".removesuffix("-none")
    transform = {"centre": projection.centre, "matrix": projection.matrix} if projection else {"centre": index.centre}
    return IndexRecord(
        representation=index.representation,
        joined=index.representations[1:],
        unit_length=projection is not None and projection.unit_length,
        kind="exact" if graph is None else "graph",
        dimension=index.points.dimension,
        file=files.add(f"index/{stem}", graph.blob if graph else flat_index(index.points, index.centre), "faiss"),
        transform=files.add(f"index/{stem}-transform", Blob.of_arrays(transform)),
        projected_keys=None if projection is None else files.add_keys(stem, index.points),
        ef_search=None if graph is None else graph.breadth,
        recall=None if graph is None else graph.recall,
    )


def _pack_label_set(label_set: LabelSet, rows: Rows, index: int, files: _Files) -> LabelSetRecord:
    labels, calibration, passages, name = label_set.labels, label_set.calibration, label_set.passages, None
    if calibration is not None:
        name = files.add("state/calibration", Blob.of_arrays({key: getattr(calibration, key) for key in _CALIBRATION}))
    return LabelSetRecord(
        null_label=label_set.null_label,
        labels=labels.counts_by_name,
        rare_labels=tuple(name for name, rare in zip(labels.names, labels.rare, strict=True) if rare),
        conflicting_texts=len(label_set.conflicts),
        model_labelled_rows=int(rows.model_labelled(label_set.name).sum()),
        requested=label_set.requested,
        settings=label_set.settings,
        quality=label_set.quality,
        index=index,
        calibration=name,
        passages=None if passages is None else pack_passages(passages, partial(files.add, "keys/passages")),
        calibration_rows=0 if calibration is None else len(calibration.rows),
    )


def unpack(manifest: Manifest, files: Mapping[str, Blob], where: str) -> DatastoreContents:
    try:
        rows = _rows(manifest, files)
        keys = {name: _keys(paths, files, manifest.rows) for name, paths in manifest.keys.items()}
        indexes = [_index(record, keys, files) for record in manifest.indexes]
        label_sets = {
            name: _label_set(name, record, rows, indexes[record.index], files)
            for name, record in manifest.label_sets.items()
        }
        by_sentence = any(one.passages and not one.passages.representations for one in manifest.label_sets.values())
        if by_sentence and manifest.embedder is None:
            raise ValueError("its passages need a sentence encoder, and it names none")
    except _SIGNS_OF_DAMAGE as error:
        problem = str(error) if type(error) is ValueError else f"{error!r:.200}"
        raise damaged(where, f"its files do not hold what the manifest describes ({problem:.500})") from error
    info = {name: getattr(manifest, name) for name in BuildConfig.model_fields}
    if manifest.format_version < 3:  # These did not record how they cut, and went by their labels.
        info["cut_at_commas"] = any(one.labels.ids.shape[1] > 1 for one in label_sets.values())
    return DatastoreContents(BuildConfig(**info), rows, label_sets)


def _expect(what: str, expected: object, found: object) -> None:
    if expected != found:
        raise ValueError(f"expected {what} to be {expected!r:.200}, and found {found!r:.200}")


def _rows(manifest: Manifest, files: Mapping[str, Blob]) -> Rows:
    shards = [pq.ParquetFile(pa.BufferReader(pa.py_buffer(files[path].data))) for path in manifest.data]
    _expect("the table's row count", manifest.rows, sum(shard.metadata.num_rows for shard in shards))
    size = sum(s.metadata.row_group(group).total_byte_size for s in shards for group in range(s.num_row_groups))
    if size > MAX_DECOMPRESSED_BYTES:
        raise ValueError(f"its table unpacks to {size:,} bytes, over the limit of {MAX_DECOMPRESSED_BYTES:,}")
    table = pa.concat_tables(shard.read() for shard in shards)
    missing = [
        name for name in (TEXT, *manifest.label_sets, *manifest.columns.fields) if name not in table.schema.names
    ]
    _expect("the list of missing columns", [], missing)
    _expect("the text column's type and blanks", (pa.string(), 0), (table[TEXT].type, table[TEXT].null_count))

    def state(name: str) -> Ids:
        return files[manifest.row_state].array(name, np.int64, manifest.rows)

    texts, groups, answers = state("text_hash"), state("group_hash"), Answers(manifest.answers, state("answer"))
    _expect("the count of unknown answers", 0, int((answers.ids >= len(answers.names)).sum()))
    rows = Rows(table, RowIdentity(texts, groups, texts), answers, np.arange(len(texts)), manifest.next_id)
    sample = rows.spread(_SPOT_CHECKS)
    if not np.array_equal(text_hashes(rows.inputs(sample)), texts[sample]):
        raise ValueError("the table's rows are not those that were encoded, or not in that order")
    if manifest.format_version == 1:  # It knew no near-copies, and gave a row without a group its text's hash for one.
        blocks = np.array_split(rows.ids, 1 + len(rows) // SHARD_ROWS)
        forms = np.concatenate([form_hashes(rows.inputs(block)) for block in blocks])
        return replace(rows, identity=RowIdentity(texts, np.where(groups == texts, forms, groups), forms))
    if not (0 <= (ids := state("id")).min() <= ids.max() < manifest.next_id and (np.diff(ids) > 0).all()):
        raise ValueError("the rows' ids must rise, from 0 to below next_id")
    return replace(rows, identity=RowIdentity(texts, groups, state("form_hash")), ids=ids)


def _keys(paths: tuple[str, ...], files: Mapping[str, Blob], rows: int) -> StoredKeys:
    keys = StoredKeys([files[path] for path in paths])
    for path, shard in zip(paths, keys.shards, strict=True):
        _expect(f"the type and width of {path}", (np.float32, (keys.dimension,)), (shard.dtype, shard.shape[1:]))
    _expect("the number of keys", rows, len(keys))
    return keys


def _index(record: IndexRecord, stored: Mapping[str, StoredKeys], files: Mapping[str, Blob]) -> Index:
    parts = {name: stored[str(name)] for name in (record.representation, *record.joined)}
    transform, keys = files[record.transform], joined_keys(list(parts.values()))
    centre, projection = transform.array("centre", np.float32, keys.dimension), None
    if record.projected_keys is None:
        _expect("the number of representations in keys without a projection", 1, len(parts))
        points = parts[record.representation]
    else:
        matrix = transform.array("matrix", np.float32, keys.dimension, record.dimension)
        projection = LinearMap(centre, matrix, record.unit_length)
        centre, points = np.zeros(record.dimension, np.float32), _keys(record.projected_keys, files, len(keys))
    _expect("the keys' dimension", record.dimension, points.dimension)
    header = (FLAT_TAG if record.kind == "exact" else GRAPH_TAG, record.dimension, len(keys))
    _expect(f"the type, dimension and count of {record.file}", header, index_header(files[record.file]))
    graph = None
    if record.kind == "graph":
        if record.ef_search is None or record.recall is None:
            raise ValueError(f"the manifest gives no ef_search or recall for {record.file}")
        check_graph(files[record.file])
        graph = Graph(files[record.file], record.ef_search, record.recall)
    return Index(parts, projection, points, centre, graph)


def _label_set(name: str, record: LabelSetRecord, rows: Rows, index: Index, files: Mapping[str, Blob]) -> LabelSet:
    cells = rows.table[name]
    widest = pc.max(pc.list_value_length(cells)).as_py() if pa.types.is_list(cells.type) else 1
    if not 0 < len(record.labels) <= MAX_LABELS or widest > MAX_LABELS_PER_ROW:
        raise ValueError(f"{name!r} must have 1 to {MAX_LABELS:,} labels, at most {MAX_LABELS_PER_ROW} on a row")
    labels = rows.labels(name)
    _expect(f"the label counts of {name!r}", record.labels, labels.counts_by_name)
    _expect(f"the representations of {name!r}", record.settings.representations, index.representations)
    _expect(f"the projection of {name!r}", record.settings.projection, _kind(index.projection))
    if record.null_label is not None and record.null_label not in record.labels:
        raise ValueError(f"the null label of {name!r} is not one of its labels")
    calibration = None
    if record.calibration is not None:
        blob, count = files[record.calibration], record.calibration_rows
        calibration = Calibration(**{name: blob.array(name, dtype, count) for name, dtype in _CALIBRATION.items()})
        _expect("the count of unlabelled calibration rows", 0, int((~np.isin(calibration.rows, labels.labelled)).sum()))
    passages = None if record.passages is None else unpack_passages(record.passages, files, rows, labels, index)
    fitted = record.requested, record.settings, record.quality, calibration, passages
    return LabelSet(name, labels, record.null_label, rows.identity, index, *fitted)


def card_files(contents: DatastoreContents, manifest: Manifest, *, location: str) -> dict[str, Blob]:
    """The card and its pictures, by path. `location` is the folder's name or the Hub id that its examples load."""
    files, label_sets = _Files(), []
    for name, record in manifest.label_sets.items():
        label_set, diagram = contents.label_sets[name], None
        if record.quality is not None:
            picture = Blob(f"{reliability_diagram(record.quality.model_dump(), alone=True)}\n".encode())
            diagram = files.add("card/reliability", picture, "svg")
        facts = {"name": name, "record": record, "index": manifest.indexes[record.index], "diagram": diagram}
        facts |= {"from_names": label_set.labels.defining is not None, "has_spans": label_set.labels.spans is not None}
        label_sets.append(
            facts | {"rows": len(label_set.labels.labelled), "labels": _labels(contents.rows, label_set.labels)}
        )
    defining = contents.choose(None)[0].labels.defining
    (first,) = contents.rows.inputs(np.array([0 if defining is None else defining.argmin()]))
    texts = [text[:_LONGEST_EXAMPLE] for text in first if text]
    card = render(
        "dataset.md",
        _metadata(manifest),
        manifest=manifest,
        location=location,
        on_hub="/" in location,
        model=manifest.model.id if is_hub_id(manifest.model.id) else None,
        embedder=manifest.embedder.id if manifest.embedder and is_hub_id(manifest.embedder.id) else None,
        needs_model=manifest.model.id is None,
        columns=contents.rows.table.column_names,
        label_sets=label_sets,
        example=dict(zip(("text", "text_pair"), texts, strict=True)) if len(texts) == 2 else texts[0],
        example_texts=texts,
        rare_below=RARE_BELOW,
    )
    return files | {CARD: Blob(card.encode())}


def _metadata(manifest: Manifest) -> dict[str, Any]:
    """Only fixed words and file names: nothing that a user typed goes into the YAML."""
    stated = "-".join((manifest.license or "").lower().split())
    return ({"license": stated if stated in _LICENSES.split() else "other"} if stated else {}) | {
        "task_categories": ["text-classification"],
        "tags": [CARD_MARK, "knn-pipeline", "explainability", "faiss"],
        "configs": [{"config_name": "default", "data_files": [{"split": "train", "path": list(manifest.data)}]}],
    }


def _labels(rows: Rows, labels: Labels) -> list[tuple[str, int, list[str], list[str]]]:
    """The commonest labels, each with its count, the texts of its first example, and those that describe it."""
    defining, found = np.zeros(len(rows), bool) if labels.defining is None else labels.defining, []
    for label in np.argsort(-labels.counts, kind="stable")[:_MOST_LABELS].tolist():
        held = (labels.ids == label).any(axis=1)
        example, described = np.flatnonzero(held & ~defining)[:1], np.flatnonzero(held & defining)[1:]  # less its name
        texts = ([text for one in rows.inputs(some) for text in one if text] for some in (example, described))
        found.append((labels.names[label], int(labels.counts[label]), next(texts), next(texts)))
    return found

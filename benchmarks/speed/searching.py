"""The parts that search on the CPU, one query at a time: the datastore itself, and one many times its size."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from benchmarks.speed.timing import race
from benchmarks.speed.workload import Workload
from knn_pipeline.datastore.search.exact import ExactSearch
from knn_pipeline.datastore.search.index import Index
from knn_pipeline.datastore.search.keys import StoredKeys
from knn_pipeline.datastore.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import holds_datastore
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.scoring.labels import Labels

K = 16


def search(work: Workload) -> dict[str, Any]:
    """The datastore's index beside a flat FAISS index of the same vectors."""
    index, queries = work.label_set.index, work.queries
    flat = faiss.IndexFlatL2(index.points.dimension)
    for chunk in index.points.chunks():
        flat.add(chunk)
    found = recall(work.label_set, queries)  # also warms the index up
    contenders = {
        "flat_faiss": lambda i: flat.search(index.project(queries[i : i + 1]), K),
        "datastore": lambda i: work.label_set.search(queries[i : i + 1], K),
    }
    timed = race(contenders, rounds=len(queries))
    return timed.to_json() | {"times_flat_faiss": timed.speedup("datastore", over="flat_faiss"), "recall_at_16": found}


def large(work: Workload) -> dict[str, Any]:
    """Opening and searching a datastore of `--large-factor` times the rows, whose keys are the real ones jittered."""
    queries, name = work.queries, work.label_set.name
    with tempfile.TemporaryDirectory() as scratch:
        folder, result = work.options.large_folder or Path(scratch), {}
        if not holds_datastore(folder):
            started = time.perf_counter()
            Datastore(_multiplied(work, work.options.large_factor)).save_pretrained(folder)
            result["seconds_to_index_and_save"] = time.perf_counter() - started
        before, opened = _private_megabytes(), []
        for _ in range(1 + work.options.rounds):
            started = time.perf_counter()
            label_set = Datastore.from_pretrained(folder).contents.label_sets[name]
            label_set.search(queries[:1], K)
            opened.append(time.perf_counter() - started)
        result |= {
            "rows": len(label_set.index.keys),
            "index": "graph" if label_set.index.graph else "exact",
            "recall_at_build": label_set.index.graph and label_set.index.graph.recall,
            "breadth": label_set.index.graph and label_set.index.graph.breadth,
            "megabytes_on_disk": sum(path.stat().st_size for path in folder.rglob("*")) / 1e6,
            "megabytes_not_mapped": before and _private_megabytes() - before,
            "seconds_to_first_answer_at_first_opening": opened[0],
            "seconds_to_first_answer": float(np.median(opened[1:])),
            "recall_at_16": recall(label_set, queries),
        }
        work.label_set.search(queries, K)
        sets = {"small": work.label_set, "large": label_set}
        calls = {size: lambda i, chosen=chosen: chosen.search(queries[i : i + 1], K) for size, chosen in sets.items()}
        timed = race(calls, rounds=len(queries))
    return result | timed.to_json() | {"cost_over_small": timed.speedup("small", over="large")}


def recall(label_set: LabelSet, queries: NDArray[np.float32]) -> float:
    """The share of hits that are no farther than the exact 16th neighbour, so that ties count for either row."""
    index = label_set.index
    truth = ExactSearch(index.points.select(label_set.labels.labelled)).search(index.project(queries), K).distances
    return float((label_set.search(queries, K).distances <= truth[:, -1:]).mean())


def _multiplied(work: Workload, factor: int) -> DatastoreContents:
    """Each row `factor` times, its key moved in a random direction by the median distance to a nearest neighbour."""
    small, rows, generator = work.label_set, work.contents.rows, np.random.default_rng(0)
    order = np.tile(np.arange(len(rows)), factor)

    def jittered(keys: StoredKeys) -> StoredKeys:
        nearest = ExactSearch(keys).search(keys.take(rows.spread(256)), 2).distances[:, 1]
        spread = np.float32(np.sqrt(np.median(nearest) / keys.dimension))
        return keys.select(order).mapped_by(lambda x: x + spread * generator.standard_normal(x.shape, np.float32))

    parts = {representation: jittered(keys) for representation, keys in small.index.parts.items()}
    identity = rows.identity[order]
    label_set = replace(
        small,
        labels=Labels(small.labels.names, small.labels.ids[order]),
        identity=identity,
        index=Index.build(parts, small.index.projection, work.contents.info.index_choice, K),
        quality=None,
        calibration=None,
    )
    table = pa.concat_tables([rows.table] * factor)
    return DatastoreContents(work.contents.info, Rows.unanswered(table, identity), {small.name: label_set})


def _private_megabytes() -> float | None:
    """Resident memory other than mapped files, where the system tells."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith("RssAnon")), None)

"""The dataset card and its diagrams. It names a model only by its Hub id, so no local path is ever on it."""

from typing import Any

import numpy as np

from knn_pipeline.cards import render
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.manifest import CARD, CARD_MARK, Manifest, Quality
from knn_pipeline.datastore.storage.packing import file_name
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.files.blob import Blob
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.scoring.labels import RARE_BELOW, Labels

_MOST_LABELS = 100
_LONGEST_EXAMPLE = 300
# The Hub refuses a card whose licence is not on its list. These are the usual ones for data; the rest are "other".
_LICENSES = """afl-3.0 agpl-3.0 apache-2.0 bsd-2-clause bsd-3-clause c-uda cc-by-2.0 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0
cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-4.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0
cdla-permissive-2.0 cdla-sharing-1.0 gfdl gpl-2.0 gpl-3.0 lgpl-3.0 mit mpl-2.0 odbl odc-by openrail pddl unknown
unlicense"""

# The plot's place and size in the reliability diagram.
_LEFT, _TOP, _SIDE = 56, 34, 260


def card_files(contents: DatastoreContents, manifest: Manifest, *, location: str) -> dict[str, Blob]:
    """The card and its pictures, by path. `location` is the folder's name or the Hub id that its examples load."""
    files: dict[str, Blob] = {}
    label_sets = []
    for name, record in manifest.label_sets.items():
        label_set, diagram = contents.label_sets[name], None
        if record.quality is not None:
            picture = Blob(reliability_diagram(record.quality))
            diagram = file_name("card/reliability", "svg", picture)
            files[diagram] = picture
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


def reliability_diagram(quality: Quality) -> bytes:
    """Accuracy against confidence. Each dot is a bin, and its area grows with the bin's rows.

    The SVG holds only figures and fixed words, and has its own background.
    """
    bins = [
        (*_place(one.confidence, one.accuracy), one.count)
        for one in quality.reliability
        if one.count and one.confidence is not None and one.accuracy is not None
    ]
    fullest = max((count for _, _, count in bins), default=1)
    (left, bottom), (right, top) = _place(0, 0), _place(1, 1)
    parts = ['<rect width="340" height="344" rx="8" fill="#fff"/>']
    for tick in (0, 0.25, 0.5, 0.75, 1):
        x, y = _place(tick, tick)
        parts += [
            f'<path d="M{left} {y}H{right}M{x} {top}V{bottom}" stroke="#e5e7eb"/>',
            f'<text x="{x}" y="{bottom + 18}">{tick:.0%}</text>',
            f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{tick:.0%}</text>',
        ]
    parts += [
        f'<path d="M{left} {bottom}L{right} {top}" stroke="#6b7280" stroke-dasharray="4 4"/>',
        f'<polyline points="{" ".join(f"{x},{y}" for x, y, _ in bins)}" fill="none" stroke="#2563eb"/>',
        *(f'<circle cx="{x}" cy="{y}" r="{2 + 7 * (n / fullest) ** 0.5:.1f}" fill="#2563eb"/>' for x, y, n in bins),
        f'<text x="{(left + right) / 2}" y="18" font-weight="600">'
        f"ECE {quality.ece:.3f} on {quality.rows:,} rows</text>",
        f'<text x="{(left + right) / 2}" y="{bottom + 38}">Confidence in the top label</text>',
        f'<text transform="translate(14 {(top + bottom) / 2}) rotate(-90)">Top label right</text>',
    ]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="340" height="344" viewBox="0 0 340 344" font-size="11" '
        f'font-family="sans-serif" text-anchor="middle" fill="#374151">{"".join(parts)}</svg>\n'
    ).encode()


def _place(confidence: float, accuracy: float) -> tuple[float, float]:
    return round(_LEFT + _SIDE * confidence, 1), round(_TOP + _SIDE * (1 - accuracy), 1)

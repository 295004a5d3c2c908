"""More rows for a datastore, under its present settings."""

import logging
from dataclasses import replace

import numpy as np

from knn_pipeline.building.fitting import notify
from knn_pipeline.building.key_cache import KeyCache
from knn_pipeline.building.passages import stored_representations, with_more_passages
from knn_pipeline.building.reading import overridden
from knn_pipeline.building.sources import null_labels_of
from knn_pipeline.building.storing import appended, read_rows, suggested_null_labels
from knn_pipeline.building.tuning.measuring import remeasured
from knn_pipeline.building.tuning.splits import MOST_HELD_OUT_ROWS, shuffled
from knn_pipeline.errors import DatastoreError
from knn_pipeline.models.interface import Encoder
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.storage.contents import DatastoreContents, LabelSet
from knn_pipeline.storage.rows import Rows
from knn_pipeline.tables import Data, LabelMerger

logger = logging.getLogger(__name__)

_FIRST_CALIBRATION_SHARE = 0.2


def read_more(contents: DatastoreContents, data: Data, **given: str | None) -> Rows:
    """The labelled rows of `data`, read by the datastore's columns unless others are `given`."""
    columns, required = overridden(contents.info.columns, **given)
    if columns.text_pair and not contents.info.columns.text_pair:
        raise DatastoreError("This datastore holds single texts. Leave out text_pair_column (--text-pair-column).")
    mergers = {name: LabelMerger(name, label_set.labels.names) for name, label_set in contents.label_sets.items()}
    required += list(mergers) if len(mergers) == 1 else []
    return read_rows(data, columns, mergers, required=required, null_labels=null_labels_of(contents.choose(None)))


def add_rows(contents: DatastoreContents, more: Rows, encoder: Encoder) -> DatastoreContents:
    cache = KeyCache.of_datastore(contents, appended(contents.rows, more, list(contents.label_sets)), encoder)
    extended = _extend(contents, cache)
    cache.discard_checkpoints()
    return extended


def _extend(contents: DatastoreContents, cache: KeyCache) -> DatastoreContents:
    """`cache.rows` start with the rows of `contents`. Only the others are encoded."""
    new, old_sets = np.arange(len(contents.rows), len(cache.rows)), contents.label_sets.values()
    if repeated := int(np.isin(cache.rows.identity.forms[new], contents.rows.identity.forms).sum()):
        logger.warning(
            "%d of the %d new rows are copies or near-copies of stored ones. Both are kept.", repeated, len(new)
        )
    stored = contents.stored_keys
    cache.encode(new, sorted({*stored, *stored_representations(old_sets)}), predict=True)
    keys = {name: old.extended(cache.keys(name, new)) for name, old in stored.items()}
    indexes = {
        index: index.extended(
            keys,
            contents.info.index_choice,
            max(label_set.settings.k for label_set in old_sets if label_set.index is index),
        )
        for index in {label_set.index for label_set in old_sets}
    }
    label_sets = {}
    for old in old_sets:
        labels = cache.rows.labels(old.name)
        grown = replace(old, labels=labels, identity=cache.rows.identity, index=indexes[old.index])
        grown = replace(grown, null_label=old.null_label or suggested_null_labels(cache.rows, [old.name]).get(old.name))
        rows = _calibration_rows(old, labels, cache.rows.identity.units, contents.info.seed)
        if len(labels.labelled) > len(old.labels.labelled):
            grown = remeasured(grown, rows, cache.rows, seed=contents.info.seed, device=cache.encoder.device)
        label_sets[old.name] = grown
    extended = DatastoreContents(contents.info, cache.rows, label_sets)
    notify(extended)
    return with_more_passages(extended, cache, new)


def _calibration_rows(old: LabelSet, labels: Labels, units: Ids, seed: int) -> Ids:
    """The old ones, and the same share of the new rows, so that the calibration rows stay a fair sample."""
    kept = np.empty(0, np.int64) if old.calibration is None else old.calibration.rows
    share = len(kept) / len(old.labels.labelled) or _FIRST_CALIBRATION_SHARE
    new = labels.labelled[len(old.labels.labelled) :]
    drawn = np.random.default_rng([seed, len(units)]).random(int(units.max()) + 1) < share
    # A new row in a known unit follows that unit, whose rows may have been used to fit the settings.
    drawn[units[old.labels.labelled]] = False
    drawn[units[kept]] = True
    rows = np.concatenate([kept, new[drawn[units[new]]]])
    return rows if len(rows) <= MOST_HELD_OUT_ROWS else shuffled(rows, units, seed + len(units))[:MOST_HELD_OUT_ROWS]

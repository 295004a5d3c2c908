"""The package's internal names that tests replace, so that moving one of them changes only a line here.

Most are sizes at which the package changes its method. Tests lower them to get there with a few rows.
"""

from pkgutil import resolve_name

PLACES = {
    "architectures": ["models.transformer.architectures._TABLE"],
    "batch_rows": ["pipeline.WINDOW", "analysis.stream.WINDOW"],
    "can_delete_mapped_files": ["files.blob._CAN_DELETE_MAPPED"],
    "checkpoint_rows": ["datastore.building.key_cache._PIECE_ROWS"],
    "checkpoint_seconds": ["training.loop.CHECKPOINT_SECONDS"],
    "classifier_has_bfloat16": ["training.classifier.has_bfloat16"],
    "cross_validate_up_to_rows": ["datastore.building.holdout.CROSS_VALIDATE_UP_TO_ROWS"],
    "default_embedder": ["datastore.building.passages.DEFAULT_EMBEDDER"],
    "discovery_fitting_rows": ["analysis.discovery.space._FITTING_ROWS"],
    "discovery_map_rows": ["analysis.discovery.space._LANDMARKS"],
    "discovery_other_rows": ["analysis.discovery.regions._MOST_OTHERS"],
    "encode": ["models.transformer.model.TransformersModel.encode"],
    "exact_search_up_to_rows": ["datastore.search.index.EXACT_UP_TO_ROWS"],
    "fast_dtype": ["models.transformer.precision.fast_dtype"],
    "forward": ["models.transformer.model.TransformersModel.forward"],
    "has_bfloat16": ["models.transformer.precision.has_bfloat16"],
    "has_float16": ["models.transformer.precision.has_float16"],
    "in_memory_up_to_bytes": ["files.blob._KEEP_IN_MEMORY_BYTES"],
    "most_calibration_rows": ["datastore.building.editing.MOST_HELD_OUT_ROWS"],
    "most_manifest_bytes": ["datastore.storage.manifest.MAX_MANIFEST_BYTES"],
    "most_slices": ["analysis.report.reporting.MAX_GROUPS"],
    "most_unpacked_bytes": ["datastore.storage.packing.MAX_DECOMPRESSED_BYTES"],
    "narrowest_graph_up_to_rows": ["datastore.search.index._NARROWEST_UP_TO_ROWS"],
    "onednn_from_weights": ["matmul._FEWEST_WEIGHTS"],
    "package_folder": ["datastore.hub.space_files._PACKAGE_FOLDER"],
    "prefers_onednn": ["matmul._prefers_onednn"],
    "rationales_has_bfloat16": ["rationales.models.has_bfloat16"],
    "rationales_in_bfloat16_from_width": ["rationales.models.NARROWEST_IN_BFLOAT16"],
    "read_rows": ["datastore.building.sources._BATCH_ROWS"],
    "remember_hashes_from_bytes": ["datastore.storage.folder._RECEIPT_FROM_BYTES"],
    "report_sample_rows": ["analysis.report.findings.SAMPLE_ROWS"],
    "resolve_precision": ["models.transformer.model.TransformersModel.resolve_precision"],
    "shard_rows": ["datastore.search.keys.SHARD_ROWS", "datastore.storage.packing.SHARD_ROWS"],
    "store_passages": ["datastore.building.fitting.with_passages"],
    "trusted_heads": ["models.transformer.sentence_classifier._TRUSTED_HEADS"],
    "tuning_sample_rows": ["datastore.building.fitting._SAMPLE_ROWS"],
    "uncovered_sample_rows": ["analysis.report.gaps.SAMPLE_ROWS"],
}


def replace(monkeypatch, **values):
    """Give these names other values. All modules are imported first, or one could keep another's changed value."""
    places = [(place.rpartition("."), value) for name, value in values.items() for place in PLACES[name]]
    found = [(resolve_name(f"knn_pipeline.{owner}"), name, value) for (owner, _, name), value in places]
    for owner, name, value in found:
        monkeypatch.setattr(owner, name, value)


def current(name):
    return resolve_name(f"knn_pipeline.{PLACES[name][0]}")

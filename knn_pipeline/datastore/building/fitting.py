"""From stored rows to tuned, indexed, calibrated and measured label sets. `build`, `tune` and `edit` all end here."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from knn_pipeline.cutting import alone, split
from knn_pipeline.datastore.building.holdout import KeySource, KeySpace, Split, TuningRows, split_rows
from knn_pipeline.datastore.building.key_cache import KeyCache
from knn_pipeline.datastore.building.models import OWN_LAYERS, load_new_model, recorded
from knn_pipeline.datastore.building.passages import (
    MOST_ROWS,
    chosen_embedder,
    for_passages,
    passage_representations,
    with_passages,
    with_passages_relabelled,
)
from knn_pipeline.datastore.building.reasons import check_embedder, rows_of_reasons
from knn_pipeline.datastore.building.requests import candidates, stored_spelling, validate_options
from knn_pipeline.datastore.building.sources import Source, null_labels_of
from knn_pipeline.datastore.building.tuning import (
    FEWEST_ROWS_TO_TUNE,
    SHORTLIST,
    Sweep,
    SweepRow,
    cross_validate,
    measure,
    remeasured,
)
from knn_pipeline.datastore.search.index import Index
from knn_pipeline.datastore.search.keys import Keys, StoredKeys
from knn_pipeline.datastore.storage.contents import CPU, DatastoreContents, LabelSet
from knn_pipeline.datastore.storage.manifest import BuildConfig, Columns, Quality, RequestedSettings, Settings
from knn_pipeline.datastore.storage.rows import Rows
from knn_pipeline.datastore.voting.row_votes import calibrated
from knn_pipeline.errors import Advised, KnnPipelineError
from knn_pipeline.models.interface import Encoder
from knn_pipeline.options import BuildOptions, options_of
from knn_pipeline.options import Settings as SettingOptions
from knn_pipeline.scoring.labels import RARE_BELOW, Labels
from knn_pipeline.scoring.vote import Ids
from knn_pipeline.tables.reader import Data
from knn_pipeline.types import ModelLike, Precision, Reasons, Representation, TextInput

logger = logging.getLogger(__name__)

PROBE_ROWS = 64
_SAMPLE_BYTES = 1_500_000_000
_SAMPLE_ROWS = (2_000, 12_000)
_SHORTLIST_UP_TO_ROWS = 250_000
_MOST_ROWS_TO_REFINE = 1_000_000


@dataclass
class _Fitting:
    """One label set on its way through `_fit`."""

    sweep: Sweep
    split: Split
    pool: TuningRows
    spaces: Sequence[KeySpace] = ()
    quality: Quality | None = None

    @property
    def representations(self) -> Sequence[Representation]:
        """Those that may still be chosen."""
        return [name for space in self.spaces for name in space.representations] or self.sweep.candidates

    def sample(self, rows: int) -> Ids:
        """The rows that must be encoded at every candidate representation."""
        if self.split.method == "cross-validation":
            return self.split.report
        return self.split.train[: rows if len(self.sweep.candidates) > 1 and self.sweep.space is None else 0]

    def answered(self) -> Ids:
        """Agreement needs the predictions of the rows reported on, now or after an edit, and of as many others."""
        return np.concatenate([self.split.report, self.split.calibration, self.split.train[: len(self.split.report)]])


class Fitted(NamedTuple):
    """A datastore's contents, and a row for every setting that was tried.

    `cache` holds the checkpoints of the encoding, to be discarded once `contents` is safe.
    """

    contents: DatastoreContents
    sweep: list[SweepRow]
    cache: KeyCache


def build(
    data: Data | DatastoreContents | None,
    model: ModelLike,
    options: BuildOptions,
    *,
    background: Data | None = None,
    known: KeyCache | None = None,
    reasons: Reasons | None = None,
) -> Fitted:
    """Read the rows, load the model, and fit. Mistakes in the rows and options are told before the model loads.

    Args:
        known: Keys of `model` that were encoded earlier, which are used if their precision is the one needed.
        reasons: Names for the one label set. `data` then holds unlabelled texts, if there is any.
    """
    columns = validate_options(
        Columns,
        text=str(options["text_column"]),
        text_pair=options["text_pair_column"],
        group=options["group_column"],
        fields=_names(options["keep_columns"]),
        label_separator=options["label_separator"],
    )
    names, null_label = _names(options["label_columns"]), options["null_label"]
    if isinstance(data, DatastoreContents):
        source, earlier = Source.of_datastore(data, names, columns), data.info
    elif reasons is not None:
        rows = rows_of_reasons(reasons, data, columns, names[0], options["seed"])
        source, earlier = Source(rows, columns, {names[0]: RequestedSettings()}), None
    else:
        assert data is not None
        source, earlier = Source.of_table(data, names, columns, null_label), None
    source = source.with_settings(**options_of(SettingOptions, options)).with_null_labels(null_label, background)
    encoder = load_new_model(model, options, source.columns, earlier, embedder_name(options["embedder"]))
    encoder.expect(_texts_to_ask(source.rows), passages=False)
    info = validate_options(
        BuildConfig,
        **recorded(encoder),
        columns=source.columns,
        precision=options["precision"],
        index_choice=options["index"],
        select_by=options["select_by"],
        seed=options["seed"],
        embedder_choice=embedder_name(options["embedder"]) or (earlier and earlier.embedder_choice),
        source=options["source"] or source.name,
        license=options["license"] or (earlier.license if earlier else None),
    )
    cache, before = (
        KeyCache(source.rows, encoder, info.precision),
        data if isinstance(data, DatastoreContents) else None,
    )
    return _fit(cache, info, source.requests, source.null_labels, known=known, before=before)


def build_alike(contents: DatastoreContents, encoder: Encoder) -> Fitted:
    """The same rows for another model, keyed at the same places if it has as many layers as those need."""
    spaces = {
        name: KeySpace.of(label_set.settings)
        for name, label_set in contents.label_sets.items()
        if all(part.layer <= encoder.num_layers for part in label_set.settings.representations)
    }
    source = Source.of_datastore(contents, ()).with_settings(
        layer={name: "auto" for name in contents.label_sets if name not in spaces}
    )
    info = contents.info.model_copy(update=recorded(encoder))
    cache = KeyCache(source.rows, encoder, info.precision)
    return _fit(cache, info, source.requests, source.null_labels, spaces, before=contents)


def tune(
    contents: DatastoreContents, encoder: Encoder, info: BuildConfig, requests: Mapping[str, RequestedSettings]
) -> Fitted:
    """Only what the stored keys and answers lack is encoded."""
    cache = KeyCache.of_datastore(contents, contents.rows, encoder)
    info = info.model_copy(update={"classes": encoder.head.names or None})
    return _fit(cache, info, requests, null_labels_of(contents.choose(None)), before=contents)


def embedder_name(given: object) -> str | None:
    """As a datastore records it. A folder is found again from anywhere."""
    if not isinstance(given, str | os.PathLike | None):
        raise KnnPipelineError(f"Expected a Hub id or a folder as embedder= (--embedder), and got {given!r:.80}.")
    is_folder = given not in (None, OWN_LAYERS) and (folder := Path(str(given)).expanduser()).is_dir()
    return str(folder.resolve()) if is_folder else None if given is None else str(given)


def _texts_to_ask(rows: Rows) -> Iterator[TextInput]:
    """What a build asks the model about: each row, and the passages of up to `MOST_ROWS`."""
    for number, one in enumerate(rows.inputs(np.arange(len(rows)))):
        passages = split(one, at_commas=False) if number < MOST_ROWS else []
        yield from {one, *(alone(one, passages, j) for j in range(len(passages)))}


def _names(columns: str | Sequence[str]) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(dict.fromkeys(map(str, columns)))


def _fit(
    cache: KeyCache,
    info: BuildConfig,
    requests: Mapping[str, RequestedSettings],
    null_labels: Mapping[str, str],
    spaces: Mapping[str, KeySpace] | None = None,
    known: KeyCache | None = None,
    before: DatastoreContents | None = None,
) -> Fitted:
    """`spaces` holds, for some label sets, the keys to use in place of choosing any. `before` had the same rows."""
    encoder = cache.encoder
    embedder = chosen_embedder(info, encoder)
    labels, plans = {name: cache.rows.labels(name) for name in requests}, []
    for name, request in requests.items():
        space = (spaces or {}).get(name)
        if labels[name].defining is not None:  # Guesses from names choose no setting.
            check_embedder(embedder, cache.rows)
            kind, usual = request.projections[-1], passage_representations(request, encoder)
            space = KeySpace(tuple(usual if kind == "whiten" else usual[-1:]), kind, name if kind == "lda" else None)
        sweep = Sweep(request, info.select_by, space.representations if space else candidates(request, encoder), space)
        plans.append(_start(name, sweep, null_labels.get(name), labels, cache.rows, cache.keys, encoder.device, info))
    everything = np.arange(len(cache.rows))
    asked, compared = cache.precision, _representations(plans)
    cache.precision = _precision(asked, compared, cache)
    if known is not None and known.precision == cache.precision:
        cache.adopt(known)

    fitting = _SAMPLE_BYTES // (4 * encoder.hidden_size * len(compared))
    sample_rows = int(np.clip(fitting, *_SAMPLE_ROWS))
    samples = np.unique(np.concatenate([plan.sample(sample_rows) for plan in plans]))
    of_passages = for_passages(requests.values(), encoder, tone=embedder is not None)
    cache.encode(samples, sorted({*compared, *of_passages}), predict=True)
    for plan in plans:
        _shortlist(plan, sample_rows, cache.rows, info)
    if cache.precision != asked and _representations(plans) != compared and len(samples) < len(cache.rows) // 2:
        # 16-bit rounding changes the neighbours mostly at low layers. If the shortlist has dropped those, the rows
        # outside the sample can be encoded in 16 bits after all.
        cache.precision = _precision(asked, _representations(plans), cache)
        if cache.precision == asked:
            logger.info(
                "16-bit precision gives the same neighbours at the remaining layers, so the other rows are encoded "
                "with it"
            )

    cache.encode(np.unique(np.concatenate([plan.answered() for plan in plans])), _representations(plans), predict=True)
    cache.encode(everything, _representations(plans), predict=False)
    chosen = [_choose_settings(plan) for plan in plans]

    needed = {name for settings in chosen for name in settings.representations}
    keys = {name: cache.keys(name, everything).stored() for name in needed}
    label_sets = _label_sets(plans, chosen, keys, cache.rows, info, earlier=())
    contents = DatastoreContents(info.model_copy(update={"precision": cache.precision}), cache.rows, label_sets)
    notify(contents)
    contents = with_passages(contents, cache, embedder, before)
    return Fitted(contents, [row for plan in plans for row in plan.sweep.table], cache)


def refit(contents: DatastoreContents, names: Collection[str], *, reuse_indexes: bool) -> DatastoreContents:
    """Fit, calibrate and measure these label sets again on the keys that they have. No model is needed."""
    rows, info, keys = contents.rows, contents.info, contents.stored_keys
    labels = {name: label_set.labels for name, label_set in contents.label_sets.items()}

    def select(representation: Representation, wanted: Ids) -> Keys:
        return keys[representation].select(wanted)

    plans = []
    for old in (contents.label_sets[name] for name in names):
        sweep = Sweep(old.requested, info.select_by, old.settings.representations, KeySpace.of(old.settings))
        plan = _start(old.name, sweep, old.null_label, labels, rows, select, CPU, info)
        if old.settings.fitted_to not in (None, *plan.pool.projection_targets()):
            plan.sweep = replace(sweep, space=KeySpace(old.settings.representations, "lda", old.name))
        plan.split = replace(plan.split, method="calibration rows")
        plan.spaces, plan.quality = plan.sweep.screen(plan.pool), old.quality
        plans.append(plan)
    earlier = [label_set.index for label_set in contents.label_sets.values() if reuse_indexes]
    fitted = _label_sets(plans, [_choose_settings(plan) for plan in plans], keys, rows, info, earlier)
    fitted = {name: replace(one, passages=contents.label_sets[name].passages) for name, one in fitted.items()}
    return with_passages_relabelled(replace(contents, label_sets={**contents.label_sets, **fitted}), names)


def check_labels(name: str, labels: Labels, request: RequestedSettings) -> None:
    """Refuse a label set that cannot be fitted."""
    if len(labels.labelled) < 2:
        raise KnnPipelineError(
            f"Expected at least two rows with a label in {name!r}, and found {len(labels.labelled)}. "
            "Label more rows, or leave that column out."
        )
    if request.projection == "lda" and len(labels.names) < 2:
        raise KnnPipelineError(f'An LDA projection needs two labels or more, and {name!r} has one. Use "none".')


def _start(
    name: str,
    sweep: Sweep,
    null_label: str | None,
    labels: Mapping[str, Labels],
    rows: Rows,
    keys: KeySource,
    device: torch.device,
    info: BuildConfig,
) -> _Fitting:
    check_labels(name, labels[name], sweep.request)
    anything_to_fit = sweep.request.is_open and labels[name].defining is None
    split = split_rows(
        labels[name].labelled, rows.identity.unit_hashes, seed=info.seed, anything_to_fit=anything_to_fit
    )
    null_label = None if null_label is None else stored_spelling(null_label, name, labels[name])
    pool = TuningRows(name, split.train[:_MOST_ROWS_TO_REFINE], labels, rows.identity, keys, device, null_label)
    return _Fitting(sweep, split, pool)


def _precision(asked: Precision, representations: list[Representation], cache: KeyCache) -> Precision:
    probe = cache.rows.inputs(cache.rows.spread(PROBE_ROWS))
    return cache.encoder.resolve_precision(asked, probe, representations)


def _representations(plans: list[_Fitting]) -> list[Representation]:
    return sorted({name for plan in plans for name in plan.representations})


def _shortlist(plan: _Fitting, sample_rows: int, rows: Rows, info: BuildConfig) -> None:
    """Cut the candidates down on the sample, before all rows are encoded. A small table is its own sample."""
    sweep = plan.sweep
    if len(sweep.candidates) > 1 and sweep.space is None:
        logger.info("Comparing %d representations for %r", len(sweep.candidates), plan.pool.name)
    sample = plan.pool.sample(plan.sample(sample_rows))
    if plan.split.method == "cross-validation":
        plan.quality = cross_validate(sweep, sample, rows, seed=info.seed)
        plan.spaces = sweep.screen(sample.of(plan.pool.rows))
    elif len(sample.rows):
        plan.spaces = sweep.screen(sample, SHORTLIST if len(rows) <= _SHORTLIST_UP_TO_ROWS else 1)
    else:  # There is one representation, so the screen reads no keys.
        plan.spaces = sweep.screen(plan.pool)


def _choose_settings(plan: _Fitting) -> Settings:
    request = plan.sweep.request
    if not request.is_open and request.k and request.temperature:
        return plan.spaces[0].settings(request.k, request.temperature)
    logger.info("Tuning %r", plan.pool.name)
    return plan.sweep.refine(plan.pool, plan.spaces)


def _label_sets(
    plans: list[_Fitting],
    chosen: list[Settings],
    keys: Mapping[Representation, StoredKeys],
    rows: Rows,
    info: BuildConfig,
    earlier: Sequence[Index],
) -> dict[str, LabelSet]:
    """Sets with the same keys and projection share an index, which may be one of the `earlier` ones."""
    indexes, label_sets = list(earlier), {}
    for plan, settings in sorted(zip(plans, chosen, strict=True), key=lambda pair: -pair[1].k):
        parts, projection = (
            {name: keys[name] for name in settings.representations},
            plan.pool.projection(KeySpace.of(settings)),
        )
        index = next((index for index in indexes if index.holds(parts, projection)), None)
        if index is None:
            indexes.append(index := Index.build(parts, projection, info.index_choice, settings.k))
        label_sets[plan.pool.name] = _finish(plan, settings, index, rows, info)
    return {plan.pool.name: label_sets[plan.pool.name] for plan in plans}


def _finish(plan: _Fitting, settings: Settings, index: Index, rows: Rows, info: BuildConfig) -> LabelSet:
    label_set = LabelSet(
        name=plan.pool.name,
        labels=plan.pool.labels,
        null_label=plan.pool.null_label,
        identity=rows.identity,
        index=index,
        requested=plan.sweep.request,
        settings=settings,
        quality=plan.quality,
    )
    if plan.sweep.request.is_open and not plan.sweep.table and label_set.labels.defining is None:
        cause = (
            f"{label_set.name!r} has too few rows or groups to tune on (that takes at least {FEWEST_ROWS_TO_TUNE} "
            "rows, in two or more groups), so the settings that you did not give have their defaults."
        )
        logger.warning(Advised(cause, "Run `knn-explain tune` once it has more."))
    split, device = plan.split, plan.pool.device
    if split.method == "calibration rows":
        return remeasured(label_set, split.calibration, rows, seed=info.seed, device=device)
    if split.method != "cross-validation":
        label_set = replace(label_set, quality=measure(label_set, split.report, rows, seed=info.seed, device=device))
    return calibrated(label_set, split.calibration, device=device)


def notify(contents: DatastoreContents) -> None:
    """Tell the user what in the labels deserves a look."""
    for name, label_set in contents.label_sets.items():
        labels = label_set.labels
        rare = [label for label, is_rare in zip(labels.names, labels.rare, strict=True) if is_rare]
        if rare and labels.defining is None:
            logger.warning(
                "%r: %d of %d labels have fewer than %d rows, and will seldom win a vote. They are kept: %.300r",
                *(name, len(rare), len(labels.names), RARE_BELOW, rare),
            )
        if len(label_set.conflicts):
            logger.warning(
                "%r: %d text(s) have copies or near-copies with conflicting labels, such as %.80r. All are kept.",
                *(name, len(label_set.conflicts), contents.rows.inputs(label_set.conflicts[:1])[0].text),
            )

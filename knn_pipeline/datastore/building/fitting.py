"""From stored rows to tuned, indexed, calibrated and measured label sets. `build`, `tune` and `edit` all end here."""

import functools
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from knn_pipeline.cutting import alone, split
from knn_pipeline.datastore.building.holdout import KeySpace, TuningRows, split_rows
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
from knn_pipeline.datastore.building.requests import (
    candidates,
    merge_requests,
    per_set,
    stored_spelling,
    validate_options,
)
from knn_pipeline.datastore.building.sources import (
    null_labels_of,
    public_name,
    rows_of_datastore,
    rows_of_table,
    with_background,
)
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
from knn_pipeline.text import as_names, listing
from knn_pipeline.types import BACKGROUND_LABEL, IndexChoice, ModelLike, Reasons, Representation, TextInput

logger = logging.getLogger(__name__)

PROBE_ROWS = 64
_SAMPLE_BYTES = 1_500_000_000
_SAMPLE_ROWS = (2_000, 12_000)
_SHORTLIST_UP_TO_ROWS = 250_000
_MOST_ROWS_TO_REFINE = 1_000_000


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
        data: Another datastore brings its rows, groups, null labels and the settings that were given for it.
        known: Keys of `model` that were encoded earlier, which are used if their precision is the one needed.
        reasons: Names for the one label set. `data` then holds unlabelled texts, if there is any.
    """
    columns = validate_options(
        Columns,
        text=str(options["text_column"]),
        text_pair=options["text_pair_column"],
        group=options["group_column"],
        fields=as_names(options["keep_columns"]),
        label_separator=options["label_separator"],
    )
    names, before, earlier, source = as_names(options["label_columns"]), None, None, None
    if isinstance(data, DatastoreContents):
        if columns != Columns():
            raise KnnPipelineError(
                "A datastore's rows come with their own text, group and kept columns and their labels already split. "
                "Leave out those options, or build from the original table."
            )
        names, before, earlier = tuple(one.name for one in data.choose(names or None)), data, data.info
        rows, columns, source = rows_of_datastore(data, names), earlier.columns, earlier.source
    elif reasons is not None:
        rows, source = rows_of_reasons(reasons, data, columns, names[0], options["seed"]), public_name(data)
    else:
        assert data is not None
        (rows, names), source = rows_of_table(data, names, columns, options["null_label"]), public_name(data)
    requests = {name: before.label_sets[name].requested if before else RequestedSettings() for name in names}
    requests = merge_requests(requests, **options_of(SettingOptions, options))
    null_labels = null_labels_of(rows, names, before) | per_set("null_label", options["null_label"], names)
    if background is not None:
        null_labels = dict.fromkeys(names, BACKGROUND_LABEL) | null_labels
        rows = with_background(rows, background, columns, null_labels)
    encoder = load_new_model(model, options, columns, earlier, embedder_name(options["embedder"]))
    encoder.expect(_texts_to_ask(rows), passages=False)
    info = validate_options(
        BuildConfig,
        **recorded(encoder),
        columns=columns,
        precision=options["precision"],
        index_choice=options["index"],
        select_by=options["select_by"],
        seed=options["seed"],
        embedder_choice=embedder_name(options["embedder"]) or (earlier and earlier.embedder_choice),
        source=options["source"] or source,
        license=options["license"] or (earlier.license if earlier else None),
    )
    return fit(KeyCache(rows, encoder, info.precision), info, requests, null_labels, known=known, before=before)


def build_alike(contents: DatastoreContents, encoder: Encoder) -> Fitted:
    """The same rows for another model, keyed at the same places if it has as many layers as those need."""
    spaces, requests = {}, {name: one.requested for name, one in contents.label_sets.items()}
    for name, label_set in contents.label_sets.items():
        if all(part.layer <= encoder.num_layers for part in label_set.settings.representations):
            spaces[name] = KeySpace.of(label_set.settings)
        else:
            requests[name] = requests[name].model_copy(update={"layer": None})
    info = contents.info.model_copy(update=recorded(encoder))
    cache = KeyCache(contents.rows.unasked(), encoder, info.precision)
    return fit(cache, info, requests, null_labels_of(contents.rows, list(requests), contents), spaces, before=contents)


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


class _Fitting:
    """One label set on its way from its rows to its index and figures.

    Attributes:
        spaces: The keys that may still be chosen, once the candidates have been screened.
    """

    def __init__(self, sweep: Sweep, pool: TuningRows, seed: int) -> None:
        """`pool` starts with all labelled rows, and keeps those that may choose the settings."""
        check_labels(pool.name, pool.labels, sweep.request)
        is_open = sweep.request.is_open and pool.labels.defining is None
        self.split = split_rows(pool.rows, pool.identity.unit_hashes, seed=seed, anything_to_fit=is_open)
        self.sweep, self.seed, self.pool = sweep, seed, pool.of(self.split.train[:_MOST_ROWS_TO_REFINE])
        self.spaces: Sequence[KeySpace] = ()
        self.quality: Quality | None = None

    def sample(self, size: int) -> Ids:
        """The rows that must be encoded at every candidate representation."""
        if self.split.method == "cross-validation":
            return self.split.report
        return self.split.train[: size if len(self.sweep.candidates) > 1 and self.sweep.space is None else 0]

    def shortlist(self, size: int, rows: Rows) -> None:
        """Cut the candidates down on the sample, before all rows are encoded. A small table is its own sample."""
        sweep, sample = self.sweep, self.pool.sample(self.sample(size))
        if len(sweep.candidates) > 1 and sweep.space is None:
            logger.info("Comparing %d representations for %r", len(sweep.candidates), sample.name)
        if self.split.method == "cross-validation":
            self.quality = cross_validate(sweep, sample, rows, seed=self.seed)
            self.spaces = sweep.screen(sample.of(self.pool.rows))
        elif len(sample.rows):
            self.spaces = sweep.screen(sample, SHORTLIST if len(rows) <= _SHORTLIST_UP_TO_ROWS else 1)
        else:  # There is one representation, so the screen reads no keys.
            self.spaces = sweep.screen(self.pool)

    def settings(self) -> Settings:
        request, pool = self.sweep.request, self.pool
        if not request.is_open and request.k and request.temperature:
            return self.spaces[0].settings(request.k, request.temperature)
        logger.info("Tuning %r", pool.name)
        settings = self.sweep.refine(pool, self.spaces)
        if not self.sweep.table and pool.labels.defining is None:
            cause = (
                f"{pool.name!r} has too few rows or groups to tune on (that takes at least {FEWEST_ROWS_TO_TUNE} "
                "rows, in two or more groups), so the settings that you did not give have their defaults."
            )
            logger.warning(Advised(cause, "Run `knn-explain tune` once it has more."))
        return settings

    def finish(self, settings: Settings, index: Index, rows: Rows) -> LabelSet:
        pool, split = self.pool, self.split
        label_set = LabelSet(
            pool.name, pool.labels, pool.null_label, rows.identity, index, self.sweep.request, settings, self.quality
        )
        if split.method == "calibration rows":
            return remeasured(label_set, split.calibration, rows, seed=self.seed, device=pool.device)
        if split.method != "cross-validation":
            quality = measure(label_set, split.report, rows, seed=self.seed, device=pool.device)
            label_set = replace(label_set, quality=quality)
        return calibrated(label_set, split.calibration, device=pool.device)


def fit(
    cache: KeyCache,
    info: BuildConfig,
    requests: Mapping[str, RequestedSettings],
    null_labels: Mapping[str, str],
    spaces: Mapping[str, KeySpace] | None = None,
    known: KeyCache | None = None,
    before: DatastoreContents | None = None,
) -> Fitted:
    """Only what `cache` lacks is encoded.

    `spaces` holds, for some label sets, the keys to use in place of choosing any. `before` had the same rows.
    """
    encoder, asked = cache.encoder, cache.precision
    embedder = chosen_embedder(info, encoder)
    labels, plans = {name: cache.rows.labels(name) for name in requests}, list[_Fitting]()
    for name, request in requests.items():
        space = (spaces or {}).get(name)
        if labels[name].defining is not None:  # Guesses from names choose no setting.
            check_embedder(embedder, cache.rows)
            kind, usual = request.projections[-1], passage_representations(request, encoder)
            space = KeySpace(tuple(usual if kind == "whiten" else usual[-1:]), kind, name if kind == "lda" else None)
        sweep = Sweep(request, info.select_by, space.representations if space else candidates(request, encoder), space)
        null = stored_spelling(null_labels[name], name, labels[name]) if name in null_labels else None
        pool = TuningRows(name, labels[name].labelled, labels, cache.rows.identity, cache.keys, encoder.device, null)
        plans.append(_Fitting(sweep, pool, info.seed))
    compared = sorted({name for plan in plans for name in plan.sweep.candidates})
    probe = cache.rows.inputs(cache.rows.spread(PROBE_ROWS))
    cache.precision = encoder.resolve_precision(asked, probe, compared)
    if known is not None and known.precision == cache.precision:
        cache.adopt(known)

    sample_rows = int(np.clip(_SAMPLE_BYTES // (4 * encoder.hidden_size * len(compared)), *_SAMPLE_ROWS))
    samples = np.unique(np.concatenate([plan.sample(sample_rows) for plan in plans]))
    of_passages = for_passages(requests.values(), encoder, tone=embedder is not None)
    cache.encode(samples, sorted({*compared, *of_passages}), predict=True)
    for plan in plans:
        plan.shortlist(sample_rows, cache.rows)
    left = sorted({name for plan in plans for space in plan.spaces for name in space.representations})
    if cache.precision != asked and left != compared and len(samples) < len(cache.rows) // 2:
        # 16-bit rounding changes the neighbours mostly at low layers. If the shortlist has dropped those, the rows
        # outside the sample can be encoded in 16 bits after all.
        cache.precision = encoder.resolve_precision(asked, probe, left)
        if cache.precision == asked:
            logger.info("16-bit precision gives the same neighbours at the layers left, so the other rows get it")

    # Agreement needs the predictions of the rows reported on, now or after an edit, and of as many others.
    answered = [np.r_[s.report, s.calibration, s.train[: len(s.report)]] for s in (plan.split for plan in plans)]
    cache.encode(np.unique(np.concatenate(answered)), left, predict=True)
    cache.encode(everything := np.arange(len(cache.rows)), left, predict=False)
    keys = functools.cache(lambda name: cache.keys(name, everything).stored())
    label_sets = _label_sets(plans, keys, cache.rows, info.index_choice, indexes=[])
    contents = DatastoreContents(info.model_copy(update={"precision": cache.precision}), cache.rows, label_sets)
    notify(contents)
    contents = with_passages(contents, cache, embedder, before)
    return Fitted(contents, [row for plan in plans for row in plan.sweep.table], cache)


def refit(contents: DatastoreContents, names: Collection[str], *, reuse_indexes: bool) -> DatastoreContents:
    """Fit, calibrate and measure these label sets again on the keys that they have. No model is needed."""
    rows, info, keys, plans = contents.rows, contents.info, contents.stored_keys, []
    labels = {name: label_set.labels for name, label_set in contents.label_sets.items()}

    def keys_of(name: Representation, some: Ids) -> Keys:
        return keys[name].select(some)

    for old in contents.choose(list(names)):
        pool = TuningRows(old.name, old.labels.labelled, labels, rows.identity, keys_of, CPU, old.null_label)
        space = KeySpace.of(old.settings)
        plans.append(plan := _Fitting(Sweep(old.requested, info.select_by, space.representations), pool, info.seed))
        is_usable = space.fitted_to in (None, *plan.pool.projection_targets())
        plan.spaces = [space if is_usable else space._replace(fitted_to=old.name)]
        plan.split, plan.quality = replace(plan.split, method="calibration rows"), old.quality
    earlier = [label_set.index for label_set in contents.label_sets.values() if reuse_indexes]
    fitted = _label_sets(plans, keys.__getitem__, rows, info.index_choice, earlier)
    fitted = {name: replace(one, passages=contents.label_sets[name].passages) for name, one in fitted.items()}
    return with_passages_relabelled(replace(contents, label_sets={**contents.label_sets, **fitted}), names)


def _label_sets(
    plans: list[_Fitting],
    keys: Callable[[Representation], StoredKeys],
    rows: Rows,
    choice: IndexChoice,
    indexes: list[Index],
) -> dict[str, LabelSet]:
    """Sets with the same keys and projection share an index, which may be one of the `indexes` made earlier."""
    chosen, label_sets = {plan: plan.settings() for plan in plans}, {}
    for plan, settings in sorted(chosen.items(), key=lambda pair: -pair[1].k):
        parts = {name: keys(name) for name in settings.representations}
        projection = plan.pool.projection(KeySpace.of(settings))
        if (index := next((index for index in indexes if index.holds(parts, projection)), None)) is None:
            indexes.append(index := Index.build(parts, projection, choice, settings.k))
        label_sets[plan] = plan.finish(settings, index, rows)
    return {plan.pool.name: label_sets[plan] for plan in plans}


def check_labels(name: str, labels: Labels, request: RequestedSettings) -> None:
    """Refuse a label set that cannot be fitted."""
    if len(labels.labelled) < 2:
        raise KnnPipelineError(
            f"Expected at least two rows with a label in {name!r}, and found {len(labels.labelled)}. "
            "Label more rows, or leave that column out."
        )
    if request.projection == "lda" and len(labels.names) < 2:
        raise KnnPipelineError(f'An LDA projection needs two labels or more, and {name!r} has one. Use "none".')


def notify(contents: DatastoreContents) -> None:
    """Tell the user what in the labels deserves a look."""
    for name, label_set in contents.label_sets.items():
        labels = label_set.labels
        rare = [label for label, is_rare in zip(labels.names, labels.rare, strict=True) if is_rare]
        if rare and labels.defining is None:
            logger.warning(
                "%r: %d of %d labels have fewer than %d rows, and will seldom win a vote. They are kept: %s.",
                *(name, len(rare), len(labels.names), RARE_BELOW, listing(rare, most=10)),
            )
        if len(label_set.conflicts):
            logger.warning(
                "%r: %d text(s) have copies or near-copies with conflicting labels, such as %.80r. All are kept.",
                *(name, len(label_set.conflicts), contents.rows.inputs(label_set.conflicts[:1])[0].text),
            )

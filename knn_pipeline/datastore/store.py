"""The public `Datastore`: labelled examples, keyed by one model's hidden vectors."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from knn_pipeline.datastore.building import fitting
from knn_pipeline.datastore.building.editing import Edits, LabelCell, edited, extended, read_more
from knn_pipeline.datastore.building.key_cache import KeyCache
from knn_pipeline.datastore.building.models import check_model, load_encoder, own_model, with_present_answers
from knn_pipeline.datastore.building.passages import with_passages
from knn_pipeline.datastore.building.reasons import notify_of_names, worth_confirming
from knn_pipeline.datastore.building.requests import merge_requests, validate_options
from knn_pipeline.datastore.building.sources import appended, null_labels_of
from knn_pipeline.datastore.building.tuning import SweepRow
from knn_pipeline.datastore.hub.publishing import datastore_destination, download, push_datastore
from knn_pipeline.datastore.hub.upload import Published, Pushed, Session
from knn_pipeline.datastore.search.index import check_index_choice
from knn_pipeline.datastore.storage.contents import DatastoreContents, found_inside
from knn_pipeline.datastore.storage.folder import has_leftovers, locked, read_folder, write_folder
from knn_pipeline.datastore.storage.manifest import BuildConfig, check_destination, holds_datastore, parse_manifest
from knn_pipeline.datastore.storage.packing import pack, unpack
from knn_pipeline.errors import DatastoreError, KnnPipelineError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.drafts import check_writable
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.models.interface import Encoder
from knn_pipeline.models.processes import spread
from knn_pipeline.models.sentence_encoder import SentenceEncoder, load_embedder
from knn_pipeline.options import (
    AddOptions,
    BuildOptions,
    Fetching,
    Location,
    PushDatastoreOptions,
    ReasonsOptions,
    Settings,
    StoredModel,
    TuneOptions,
    options_of,
    with_options,
)
from knn_pipeline.tables.reader import Data
from knn_pipeline.tables.source import TableSource
from knn_pipeline.types import ModelLike, Reasons, check_number

if TYPE_CHECKING:
    import datasets
    import pandas

logger = logging.getLogger(__name__)

K = TypeVar("K")
V = TypeVar("V")


class Datastore:
    """Labelled examples whose nearest members vote on an explanation. Get one from `build` or `from_pretrained`.

    Attributes:
        contents: The rows, keys and label sets, for the rest of this package. A change replaces them whole.
        location: The folder or Hub id that holds the datastore as it is now, if one does.
        published: The commit on the Hub that holds it as it is now, if it came from one or was pushed.
    """

    def __init__(
        self,
        contents: DatastoreContents,
        *,
        encoder: Encoder | None = None,
        location: str | None = None,
        published: Published | None = None,
    ) -> None:
        self.contents, self.location, self.published = contents, location, published
        self._encoder = encoder
        self.hub_options: dict[str, Any] = {}  # for fetching its sentence encoder as its model was fetched
        self._sweep: list[SweepRow] = []
        self._last_seen: dict[Path, bytes] = {}

    @classmethod
    @with_options
    def build(
        cls,
        data: "Data | Datastore",
        *,
        model: ModelLike,
        background: Data | None = None,
        out: Location | None = None,
        distributed: bool = False,
        **options: Unpack[BuildOptions],
    ) -> Self:
        """Encode labelled rows, tune the settings that are left out, calibrate, and measure on held-out rows.

        An interrupted build resumes from the rows that it had encoded. `null_label` and the settings from `layer` to
        `projection` take one value for all label sets, or a dict by label set.

        Args:
            data: A `Dataset`, a `DataFrame`, a list of dicts, a file or a Hub id. Or another datastore, whose rows
                are then encoded for `model`.
            model: A Hub id, a folder, or a model object, which needs `tokenizer` too.
            background: Ordinary rows to store under the null label ("no reason" unless one is named).
            out: A folder to save to. It is checked before the work starts, and needs `overwrite` if it holds a store.
            distributed: Share the encoding among the processes of `torchrun` or `accelerate launch`. All must call
                this alike. Each gets the datastore, and the first saves it to `out`.
        """
        if distributed:
            return spread(lambda: cls.build(data, model=model, background=background, out=out, **options))
        rows = _table_or_contents(data, named_labels=bool(options["label_columns"]))
        return cls._built(rows, model, options, out, background=background)

    @classmethod
    @with_options
    def from_reasons(
        cls,
        reasons: Reasons,
        *,
        model: ModelLike,
        data: Data | None = None,
        label_set: str = "reason",
        out: Location | None = None,
        **options: Unpack[ReasonsOptions],
    ) -> Self:
        """Start from the names of your reasons, with no labelled row. `to_confirm` and `relabel` then improve it.

        Its rows are marked as model-labelled, and it claims no accuracy until people's labels have measured it.

        Args:
            reasons: A list of names, or a dict from each name to a description or to a list of example sentences.
            model: As for `build`, and so is `out`.
            data: A table of your own unlabelled texts. Their passages are stored, each with a guess at its reason.
        """
        building = options_of(BuildOptions, {**options, "label_columns": [label_set]})
        store = cls._built(data, model, building, out, reasons=() if reasons is None else reasons)
        notify_of_names(*store.contents.choose(None))
        return store

    @classmethod
    def _built(
        cls,
        data: Data | DatastoreContents | None,
        model: ModelLike,
        options: BuildOptions,
        out: Location | None,
        **more: Any,
    ) -> Self:
        check_index_choice(options["index"])
        if out is not None:
            check_destination(Path(out).expanduser(), overwrite=options["overwrite"])
        contents, sweep, cache = fitting.build(data, model, options, **more)
        store = cls(contents, encoder=cache.encoder)
        store._sweep = sweep
        if out is not None:
            store.save_pretrained(out, overwrite=options["overwrite"])
        cache.discard_checkpoints()
        return store

    @with_options
    def add(self, data: Data, **options: Unpack[AddOptions]) -> None:
        """Encode and store more labelled rows, which may bring new labels, and calibrate and measure again.

        The table needs at least one of the label sets' columns.
        """
        more = read_more(self.contents, data, options)
        encoder = encoder_for(self, **options_of(StoredModel, options))
        embedder_for(self, encoder)
        rows = appended(self.contents.rows, more, list(self.contents.label_sets))
        cache = KeyCache.of_datastore(self.contents, encoder).for_rows(rows)
        self._replace(extended(self.contents, cache))
        cache.discard_checkpoints()

    def remove(self, ids: int | Iterable[int]) -> None:
        """Remove rows with their texts and keys, and fit and measure again. The other rows keep their ids.

        Nothing that was fitted on them stays: stored passages are encoded again, or dropped with a notice if the model
        cannot be loaded. As with `relabel` and `rename_labels`, a folder changes only when it is saved to.
        """
        apply_edits(self, Edits(remove=list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]))

    def relabel(self, labels: Mapping[int, LabelCell], *, label_set: str | None = None) -> None:
        """Give rows, by id, another label or a list of labels, and fit and measure again.

        A label may be new, and None leaves a row unlabelled in this set. The rows stop being marked as model-labelled.
        """
        apply_edits(self, Edits(labels={self.contents.choose_one(label_set).name: _mapping(labels, "ids to labels")}))

    def to_confirm(self, n: int = 20, *, label_set: str | None = None) -> list[dict[str, Any]]:
        """The `n` guessed rows from which a label would teach most: each one's `id`, `text`, `label` and `score`.

        Give them to `relabel`, with the same label or a better one. Guesses from names are then made anew.
        """
        check_number("n", n, whole=True, least=0)
        one, stored = self.contents.choose_one(label_set), self.contents.rows
        rows, scores = worth_confirming(one, n)
        return [
            {"id": int(stored.ids[row]), "text": text, "label": one.labels.names_of(row)[0], "score": float(score)}
            for row, (text, _), score in zip(rows, stored.inputs(rows), scores, strict=True)
        ]

    def rename_labels(self, names: Mapping[str, str], *, label_set: str | None = None) -> None:
        """Rename labels, as in `{"late": "slow delivery"}`. Those that then share a name are merged and measured."""
        names = _mapping(names, "old names to new ones")
        apply_edits(self, Edits(names={self.contents.choose_one(label_set, names).name: names}))

    @with_options
    def tune(self, **options: Unpack[TuneOptions]) -> None:
        """Fit, calibrate and measure again on the present rows.

        Settings given earlier stay, a value given here replaces one, and "auto" hands one back to tuning.
        """
        changes = {"select_by": options["select_by"], "index_choice": options["index"], "seed": options["seed"]}
        given: dict[str, object] = {name: value for name, value in changes.items() if value is not None}
        if options["embedder"] is not None:
            given |= {"embedder_choice": fitting.embedder_name(options["embedder"]), "embedder": None}
        info = validate_options(BuildConfig, **dict(self.contents.info) | given)
        check_index_choice(info.index_choice)
        earlier = {name: label_set.requested for name, label_set in self.contents.label_sets.items()}
        requests = merge_requests(earlier, **options_of(Settings, options))
        encoder = encoder_for(self, **options_of(StoredModel, options))
        if options["embedder"] is None:
            embedder_for(self, encoder)
        old, info = self.contents, info.model_copy(update={"classes": encoder.head.names or None})
        cache, null_labels = KeyCache.of_datastore(old, encoder), null_labels_of(old.rows, list(earlier), old)
        contents, self._sweep, _ = fitting.fit(cache, info, requests, null_labels, before=old)
        self._replace(contents)
        cache.discard_checkpoints()

    @classmethod
    @with_options
    def from_pretrained(cls, folder_or_id: Location, **options: Unpack[Fetching]) -> Self:
        """Open a folder, or download a dataset repository of the Hub. No model is loaded and no code is run."""
        if _is_hub_id(folder_or_id):
            contents, published = download(str(folder_or_id), options)
            return cls(contents, location=str(folder_or_id), published=published)
        if options["revision"] is not None:
            raise DatastoreError(f"revision= is for the Hub, but {folder_or_id} is a local path. Leave it out.")
        folder = Path(folder_or_id).expanduser()
        contents, manifest = read_folder(folder)
        store = cls(found_inside(contents, str(folder.resolve().parent)), location=str(folder_or_id))
        store._last_seen[folder.resolve()] = manifest
        return store

    def save_pretrained(self, folder: Location, *, overwrite: bool | None = None) -> None:
        """Save atomically. Files that are not a datastore's are never replaced or deleted.

        Args:
            overwrite: By default a datastore in the folder is replaced, unless this one came from there and another
                writer has changed it since. True replaces it even then, and False never does.
        """
        path = Path(folder).expanduser()
        seen = None if overwrite else self._last_seen.get(path.resolve())
        manifest = write_folder(self.contents, path, overwrite=overwrite is not False, replacing=seen)
        self._last_seen[path.resolve()], self.location = manifest, os.fspath(folder)

    @with_options
    def push_to_hub(
        self, repo_id: str, *, publish_model: str | None = None, **options: Unpack[PushDatastoreOptions]
    ) -> Pushed:
        """Publish as a dataset repository, in one commit that also removes the files of the version before.

        Args:
            publish_model: A repository to publish the model to as well, which the pushed datastore then names.
        """
        session, model = Session(options), options["model"]
        destination = datastore_destination(session, repo_id)
        model_destination = None if publish_model is None else session.destination(publish_model, "model")
        needs_model = publish_model is not None or model is not None
        loading = {"tokenizer": options["tokenizer"], "token": options["token"]}
        encoder = encoder_for(self, model=model, **loading) if needs_model else None
        pushed = push_datastore(self.contents, destination, encoder=encoder, model_destination=model_destination)
        if not session.dry_run:
            self.published = Published(pushed.repo_id, pushed.commit)
        return pushed

    @classmethod
    @contextmanager
    def edit(cls, folder: Location) -> Iterator[Self]:
        """Open a folder's datastore as its only writer, and save it when the block ends without an error."""
        path = Path(folder).expanduser()
        if not holds_datastore(path):
            raise DatastoreError(
                f"Expected a datastore's folder, but {folder} is not one. To change a datastore on the Hub, "
                "first copy it: Datastore.from_pretrained(ID).save_pretrained(FOLDER)."
            )
        check_writable(path, error=DatastoreError)
        with locked(path):
            store = cls.from_pretrained(path)
            if has_leftovers(path):
                store.save_pretrained(folder)
            yield store
            store.save_pretrained(folder)

    @property
    def label_sets(self) -> dict[str, dict[str, Any]]:
        """Per label set: its `labels` with their counts, `null_label`, `settings`, and what was measured.

        `quality` is that of the vote on whole texts, and `statements` that of stated reasons. `model_labelled` counts
        the rows that nobody has confirmed, which measure nothing. `embedder` is the passages' sentence encoder.
        """
        embedder = self.contents.info.embedder
        return {
            name: one.summary()
            | {"embedder": embedder.id if embedder and one.passages and not one.passages.encoded.whitening else None}
            for name, one in self.contents.label_sets.items()
        }

    @property
    def manifest(self) -> dict[str, Any]:
        """What `manifest.json` holds when this datastore is saved."""
        return pack(self.contents)[0].to_json()

    @property
    def sweep(self) -> "pandas.DataFrame":
        """Every setting that the last `build` or `tune` of this object tried, with its figures. It is not saved."""
        import pandas

        return pandas.DataFrame(self._sweep)

    def to_dataset(self) -> "datasets.Dataset":
        """The stored rows. Row i is the neighbour whose `id` is i. Once rows are removed, "row_id" has the ids."""
        import datasets

        return datasets.Dataset(self.contents.rows.table_with_ids(), fingerprint=os.urandom(8).hex())

    def __reduce__(self) -> tuple[Callable[..., "Datastore"], tuple[object, ...]]:
        """A copy holds what a save would write, and no model."""
        manifest, blobs = pack(self.contents)
        files = {name: bytes(blob.data) for name, blob in blobs.items()}
        return _restored, (type(self), manifest.to_bytes(), files, self.location, self.published)

    def __len__(self) -> int:
        return len(self.contents.rows)

    def __repr__(self) -> str:
        contents = self.contents
        return f"Datastore(rows={len(self)}, label_sets={list(contents.label_sets)}, model={contents.info.model.id!r})"

    def _replace(self, contents: DatastoreContents) -> None:
        """No folder and no commit holds the new contents yet."""
        self.contents, self.location, self.published = contents, None, None


# The functions below are for the rest of the package, and are not public.


def as_datastore(datastore: Datastore | Location, **hub_options: Any) -> Datastore:
    if isinstance(datastore, Datastore):
        return datastore
    if not isinstance(datastore, str | os.PathLike):
        raise DatastoreError(f"Expected a Datastore, a folder or a Hub id, and got a {type(datastore).__name__}.")
    return Datastore.from_pretrained(datastore, **hub_options)


def encoder_for(store: Datastore, *, model: "ModelLike | None" = None, **options: Any) -> Encoder:
    """An encoder of the datastore's model: `model`, or the one that it has met before, or the one that it names."""
    info = store.contents.info
    arguments = own_model(info, store._encoder, options) if model is None else {"model": model} | options
    # A model that was met before is checked again, since it may have been trained further in place.
    encoder = load_encoder(earlier=info, **arguments)
    attach_encoder(store, encoder)
    store.hub_options |= {name: options[name] for name in ("token", "cache_dir", "local_files_only") if name in options}
    return encoder


def attach_encoder(store: Datastore, encoder: Encoder) -> None:
    """Refuse an encoder of another model, and keep the right one for `add` and `tune`."""
    check_model(store.contents, encoder, store.location)
    store.contents, store._encoder = with_present_answers(store.contents, encoder), encoder


def embedder_for(store: Datastore, encoder: Encoder) -> SentenceEncoder | None:
    """The datastore's sentence encoder, fetched as its model was. Whatever loads it afterwards gets this copy."""
    record = store.contents.info.embedder
    return None if record is None else load_embedder(record, encoder.device, **store.hub_options)


def apply_edits(store: Datastore, edits: Edits, *, measure: bool = True) -> None:
    """Several changes at once, with one fit. `edited` says what leaving out the fit means.

    Passages that the edit had to drop are encoded again, where the datastore's model can be loaded.
    """
    before = store.contents
    store._replace(after := edited(before, edits, measure=measure))
    bare = [name for name, label_set in after.label_sets.items() if label_set.passages is None]
    if not any(before.label_sets[name].passages for name in bare):
        return
    try:
        embedder = embedder_for(store, encoder := encoder_for(store))
    except KnnPipelineError as error:
        logger.warning(
            "The edit is made, but the stored passages had to be dropped, and encoding them again needs the model. "
            "Whole rows vote on an input's passages until you run `knn-explain tune`. %s",
            error,
        )
        return
    cache = KeyCache.of_datastore(store.contents, encoder)
    store._replace(with_passages(store.contents, cache, embedder, before))
    cache.discard_checkpoints()


def reencoded(store: Datastore, *, model: ModelLike) -> Datastore:
    """The same rows for another model, at the same layers where it has them, so that no layers are compared."""
    encoder = load_encoder(model, earlier=store.contents.info)
    contents, _, cache = fitting.build_alike(store.contents, encoder)
    cache.discard_checkpoints()
    return Datastore(contents, encoder=encoder)


def _mapping(value: Mapping[K, V], of: str) -> dict[K, V]:
    if not hasattr(value, "items"):  # A pandas Series serves too.
        raise KnnPipelineError(f"Expected a dict from {of}, and got a {type(value).__name__}.")
    return dict(value.items())


def _restored(
    kind: type[Datastore], manifest: bytes, files: dict[str, bytes], location: str | None, published: Published | None
) -> Datastore:
    blobs = {name: Blob(data) for name, data in files.items()}
    contents = unpack(parse_manifest(manifest, "in memory"), blobs, "in memory")
    return kind(contents, location=location, published=published)


def _is_hub_id(location: object) -> bool:
    return is_hub_id(location, with_owner=True) and not Path(str(location)).exists()


def _table_or_contents(data: "Data | Datastore", *, named_labels: bool) -> Data | DatastoreContents:
    """The contents of the datastore that `data` is or names, or else `data`. A Hub id without labels names one."""
    if isinstance(data, Datastore):
        return data.contents
    location = data.source if isinstance(data, TableSource) else data
    if isinstance(location, str | os.PathLike) and (
        holds_datastore(Path(location).expanduser()) or (_is_hub_id(location) and not named_labels)
    ):
        return Datastore.from_pretrained(location).contents
    return data

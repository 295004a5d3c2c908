"""The public `Datastore`: labelled examples, keyed by one model's hidden vectors."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from knn_pipeline.building import steps
from knn_pipeline.building.adding import add_rows, read_more
from knn_pipeline.building.answers import with_present_answers
from knn_pipeline.building.asking import prompt_of
from knn_pipeline.building.editing import Edits, LabelCell, edited, one_label_set
from knn_pipeline.building.key_cache import KeyCache
from knn_pipeline.building.models import check_model, load_encoder, notify_of_missing_hypothesis, own_model
from knn_pipeline.building.passages import with_passages
from knn_pipeline.building.requests import PerSet, merge_requests, validate_options
from knn_pipeline.building.sources import Source
from knn_pipeline.building.tuning.sweep import SweepRow
from knn_pipeline.encoder import Encoder
from knn_pipeline.encoder.processes import ProcessGroup
from knn_pipeline.errors import DatastoreError, KnnPipelineError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.drafts import check_writable
from knn_pipeline.hub.datastores import datastore_destination
from knn_pipeline.hub.download import Published, download
from knn_pipeline.hub.pipelines import push_datastore
from knn_pipeline.hub.upload import Pushed, Session
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.search.index import check_index_choice
from knn_pipeline.storage.contents import DatastoreContents
from knn_pipeline.storage.destination import check_destination, holds_datastore
from knn_pipeline.storage.dicts import LabelSetSummary, ManifestDict
from knn_pipeline.storage.folder import has_leftovers, locked, read_folder, write_folder
from knn_pipeline.storage.manifest import BuildConfig, Columns, parse_manifest
from knn_pipeline.storage.naming import found_inside
from knn_pipeline.storage.packing import pack
from knn_pipeline.storage.unpacking import unpack
from knn_pipeline.tables import Data, TableSource
from knn_pipeline.types import (
    Criterion,
    DeviceLike,
    IndexChoice,
    ModelLike,
    Pooling,
    Precision,
    Projection,
    Site,
    TokenizerLike,
    check_choice,
)

if TYPE_CHECKING:
    import datasets
    import pandas

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
Auto = Literal["auto"]
K = TypeVar("K")
V = TypeVar("V")


class Datastore:
    """Labelled examples whose nearest members vote on an explanation. Get one from `build` or `from_pretrained`."""

    def __init__(
        self,
        contents: DatastoreContents,
        *,
        encoder: Encoder | None = None,
        location: str | None = None,
        published: Published | None = None,
    ) -> None:
        self._contents = contents
        self._encoder = encoder
        self._location = location
        self._published = published
        self._sweep: list[SweepRow] = []
        self._last_seen: dict[Path, bytes] = {}

    @classmethod
    def build(
        cls,
        data: "Data | Datastore",
        *,
        model: ModelLike,
        label_columns: str | Sequence[str] = (),
        text_column: str = "text",
        text_pair_column: str | None = None,
        group_column: str | None = None,
        keep_columns: str | Sequence[str] = (),
        label_separator: str | None = None,
        null_label: PerSet[str] = None,
        background: Data | None = None,
        layer: PerSet[int | Auto] = None,
        site: PerSet[Site | Auto] = None,
        pooling: PerSet[Pooling | Auto] = None,
        k: PerSet[int | Auto] = None,
        temperature: PerSet[float | Auto] = None,
        projection: PerSet[Projection | Auto] = None,
        select_by: Criterion = "brier",
        index: IndexChoice = "auto",
        precision: Precision = "fast",
        max_length: int | None = None,
        prompt: str | None = None,
        chat: bool = False,
        candidate_labels: Sequence[str] = (),
        max_new_tokens: int | None = None,
        hypothesis_template: str | None = None,
        multi_label: bool = False,
        trust_pickle: bool = False,
        tokenizer: TokenizerLike = None,
        model_revision: str | None = None,
        device: DeviceLike = None,
        seed: int = 0,
        source: str | None = None,
        license: str | None = None,
        out: Location | None = None,
        overwrite: bool = False,
        distributed: bool = False,
    ) -> Self:
        """Encode labelled rows, tune the settings that are left out, calibrate, and measure on held-out rows.

        An interrupted build resumes from the rows that it had encoded.

        Args:
            data: A `Dataset`, a `DataFrame`, a list of dicts, a file or a Hub id. Or another datastore, whose rows
                are then encoded for `model`.
            model: A Hub id, a folder, or a model object, which needs `tokenizer` too.
            label_columns: The columns of reasons. Each becomes a label set, in which a blank cell is unlabelled.
                By default, each X for which the table has a column "suggested_X", as the sheet of `discover` does.
            group_column: Rows that share its value are held out together, and never explain each other in a measure.
            keep_columns: Columns to store as well, which come back in each neighbour's `fields`.
            label_separator: Splits a cell into several labels, which share the row's vote.
            null_label: The label of rows with nothing to explain. This and the settings from `layer` to `projection`
                take one value for all label sets, or a dict by label set.
            background: Ordinary rows to store under the null label ("no reason" unless one is named).
            projection: "none" keeps plain keys. "whiten" half-whitens them, and may join several layers. Tuning chooses
                between these two. "lda" maps the keys to the directions that best tell the labels apart.
            select_by: What tuning optimises.
            index: "exact" always equals brute force. "auto" does up to 20,000 rows, and is a "graph" above that.
            precision: "fast" uses 16-bit products where the device has them and they keep the neighbours.
            prompt: For a language model, a template with `{text}` and perhaps `{text_pair}`, sent through its chat
                template with `chat`. It answers with the likeliest of `candidate_labels`, or else generates up to
                `max_new_tokens`.
            candidate_labels: With an NLI model, they make it a zero-shot classifier. `hypothesis_template` and
                `multi_label` are then as in `zero-shot-classification`.
            trust_pickle: Allow a SetFit model's pickled head to be loaded, which can run any code.
            source: Where the rows come from, for the card. So is their `license`.
            out: A folder to save to. It is checked before the work starts, and needs `overwrite` if it holds a store.
            distributed: Share the encoding among the processes of `torchrun` or `accelerate launch`. All must call
                this alike. Each gets the datastore, and the first saves it to `out`.
        """
        check_choice("precision", precision, Precision)
        check_choice("select_by", select_by, Criterion)
        check_index_choice(check_choice("index", index, IndexChoice))
        processes = ProcessGroup.join() if distributed else ProcessGroup()
        if out is not None and processes.rank == 0:
            check_destination(Path(out).expanduser(), overwrite=overwrite)
        columns = validate_options(
            Columns,
            text=str(text_column),
            text_pair=text_pair_column,
            group=group_column,
            fields=_names(keep_columns),
            label_separator=label_separator,
        )
        earlier = _rows_to_rebuild(data, named_labels=bool(label_columns))
        if earlier is None:
            assert not isinstance(data, Datastore)
            start = Source.of_table(data, _names(label_columns), columns, null_label)
        else:
            start = Source.of_datastore(earlier, _names(label_columns), columns)
        start = start.with_settings(
            layer=layer, site=site, pooling=pooling, k=k, temperature=temperature, projection=projection
        ).with_null_labels(null_label, background)
        encoder = load_encoder(
            model,
            earlier=earlier.info if earlier else None,
            prompt=prompt_of(prompt, chat, candidate_labels, max_new_tokens, hypothesis_template, multi_label),
            trust_pickle=trust_pickle,
            max_length=max_length,
            tokenizer=tokenizer,
            revision=model_revision,
            device=processes.device if device is None else device,
        )
        notify_of_missing_hypothesis(encoder, start.columns)
        contents, sweep, cache = steps.build(
            start,
            encoder,
            processes,
            precision=precision,
            index_choice=index,
            select_by=select_by,
            seed=seed,
            source=source or start.name,
            license=license or (earlier.info.license if earlier else None),
        )
        store = cls(contents, encoder=encoder)
        store._sweep = sweep
        if out is not None and processes.rank == 0:
            store.save_pretrained(out, overwrite=overwrite)
        processes.share(None)
        cache.discard_checkpoints()
        return store

    def add(
        self,
        data: Data,
        *,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        group_column: str | None = None,
        label_separator: str | None = None,
        model: "ModelLike | None" = None,
        tokenizer: TokenizerLike = None,
        device: DeviceLike = None,
    ) -> None:
        """Encode and store more labelled rows, which may bring new labels, and calibrate and measure again.

        Columns default to those of the build. The table needs at least one of the label sets' columns. `model` is
        needed only where the datastore's own has moved or was never saved.
        """
        more = read_more(
            self._contents,
            data,
            text=text_column,
            text_pair=text_pair_column,
            group=group_column,
            label_separator=label_separator,
        )
        encoder = encoder_for(self, model=model, tokenizer=tokenizer, device=device)
        self._replace(add_rows(self._contents, more, encoder))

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
        apply_edits(self, Edits(labels={one_label_set(self._contents, label_set): _mapping(labels, "ids to labels")}))

    def rename_labels(self, names: Mapping[str, str], *, label_set: str | None = None) -> None:
        """Rename labels, as in `{"late": "slow delivery"}`. Those that then share a name are merged and measured."""
        names = _mapping(names, "old names to new ones")
        apply_edits(self, Edits(names={one_label_set(self._contents, label_set, names): names}))

    def tune(
        self,
        *,
        layer: PerSet[int | Auto] = None,
        site: PerSet[Site | Auto] = None,
        pooling: PerSet[Pooling | Auto] = None,
        k: PerSet[int | Auto] = None,
        temperature: PerSet[float | Auto] = None,
        projection: PerSet[Projection | Auto] = None,
        select_by: Criterion | None = None,
        index: IndexChoice | None = None,
        seed: int | None = None,
        model: "ModelLike | None" = None,
        tokenizer: TokenizerLike = None,
        device: DeviceLike = None,
    ) -> None:
        """Fit, calibrate and measure again on the present rows.

        Settings given earlier stay, a value given here replaces one, and "auto" hands one back to tuning.
        """
        old = self._contents
        changes = {"select_by": select_by, "index_choice": index, "seed": seed}
        info = validate_options(
            BuildConfig, **dict(old.info) | {name: value for name, value in changes.items() if value is not None}
        )
        check_index_choice(info.index_choice)
        requests = merge_requests(
            {name: label_set.requested for name, label_set in old.label_sets.items()},
            layer=layer,
            site=site,
            pooling=pooling,
            k=k,
            temperature=temperature,
            projection=projection,
        )
        encoder = encoder_for(self, model=model, tokenizer=tokenizer, device=device)
        contents, self._sweep, cache = steps.tune(self._contents, encoder, info, requests)
        self._replace(contents)
        cache.discard_checkpoints()

    @classmethod
    def from_pretrained(
        cls,
        folder_or_id: Location,
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: Location | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Open a folder, or download a dataset repository of the Hub. No model is loaded and no code is run."""
        if _is_hub_id(folder_or_id):
            contents, published = download(
                str(folder_or_id),
                revision=revision,
                token=token,
                cache_dir=cache_dir,
                local_files_only=local_files_only,
            )
            return cls(contents, location=str(folder_or_id), published=published)
        if revision is not None:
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
        manifest = write_folder(self._contents, path, overwrite=overwrite is not False, replacing=seen)
        self._last_seen[path.resolve()], self._location = manifest, os.fspath(folder)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        token: str | bool | None = None,
        publish_model: str | None = None,
        model: "ModelLike | None" = None,
        tokenizer: TokenizerLike = None,
        commit_message: str | None = None,
        dry_run: bool = False,
        overwrite: bool = False,
    ) -> Pushed:
        """Publish as a dataset repository, in one commit that also removes the files of the version before.

        Args:
            private: New repositories are private, and a public one is refused. False asks for a public push.
            publish_model: A repository to publish the model to as well, which the pushed datastore then names.
            model: Where the datastore's model is now, if it has moved or is on the Hub by now.
            dry_run: Make the checks and say what would be sent, but change nothing.
            overwrite: Whether the model may replace other weights in `publish_model`.
        """
        session = Session(token=token, private=private, dry_run=dry_run, overwrite=overwrite)
        destination = datastore_destination(session, repo_id)
        model_destination = None if publish_model is None else session.destination(publish_model, "model")
        needs_model = publish_model is not None or model is not None
        encoder = encoder_for(self, model=model, tokenizer=tokenizer, token=token) if needs_model else None
        pushed = push_datastore(
            self._contents, destination, encoder=encoder, model_destination=model_destination, message=commit_message
        )
        if not dry_run:
            self._published = Published(pushed.repo_id, pushed.commit)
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
    def label_sets(self) -> dict[str, LabelSetSummary]:
        """Per label set: its `labels` with their counts, `null_label`, `settings` and measured `quality`."""
        return {name: label_set.summary() for name, label_set in self._contents.label_sets.items()}

    @property
    def manifest(self) -> ManifestDict:
        """What `manifest.json` holds when this datastore is saved."""
        return pack(self._contents).manifest.to_json()

    @property
    def sweep(self) -> "pandas.DataFrame":
        """Every setting that the last `build` or `tune` of this object tried, with its figures. It is not saved."""
        import pandas

        return pandas.DataFrame(self._sweep)

    def to_dataset(self) -> "datasets.Dataset":
        """The stored rows. Row i is the neighbour whose `id` is i. Once rows are removed, "row_id" has the ids."""
        import datasets

        return datasets.Dataset(self._contents.rows.table_with_ids(), fingerprint=os.urandom(8).hex())

    def __reduce__(self) -> tuple[Callable[..., "Datastore"], tuple[object, ...]]:
        """A copy holds what a save would write, and no model."""
        packed = pack(self._contents)
        files = {name: bytes(blob.data) for name, blob in packed.files.items()}
        return _restored, (type(self), packed.manifest.to_bytes(), files, self._location, self._published)

    def __len__(self) -> int:
        return len(self._contents.rows)

    def __repr__(self) -> str:
        contents = self._contents
        return f"Datastore(rows={len(self)}, label_sets={list(contents.label_sets)}, model={contents.info.model.id!r})"

    def _replace(self, contents: DatastoreContents) -> None:
        """No folder and no commit holds the new contents yet."""
        self._contents, self._location, self._published = contents, None, None


# The functions below are for the rest of the package, and are not public.


def as_datastore(datastore: Datastore | Location, **hub_options: Any) -> Datastore:
    if isinstance(datastore, Datastore):
        return datastore
    if not isinstance(datastore, str | os.PathLike):
        raise DatastoreError(f"Expected a Datastore, a folder or a Hub id, and got a {type(datastore).__name__}.")
    return Datastore.from_pretrained(datastore, **hub_options)


def contents_of(store: Datastore) -> DatastoreContents:
    return store._contents


def location_of(store: Datastore) -> str | None:
    """The folder or Hub id that holds the datastore as it is now, if one does."""
    return store._location


def published_of(store: Datastore) -> Published | None:
    """The commit on the Hub that holds the datastore as it is now, if it came from one or was pushed."""
    return store._published


def encoder_for(
    store: Datastore,
    *,
    model: "ModelLike | None" = None,
    tokenizer: TokenizerLike = None,
    device: DeviceLike = None,
    **options: Any,
) -> Encoder:
    """An encoder of the datastore's model: `model`, or the one that it has met before, or the one that it names."""
    info, options = store._contents.info, options | {"tokenizer": tokenizer, "device": device}
    arguments = own_model(info, store._encoder, options) if model is None else {"model": model} | options
    # A model that was met before is checked again, since it may have been trained further in place.
    encoder = load_encoder(earlier=info, **arguments)
    attach_encoder(store, encoder)
    return encoder


def attach_encoder(store: Datastore, encoder: Encoder) -> None:
    """Refuse an encoder of another model, and keep the right one for `add` and `tune`."""
    check_model(store._contents, encoder, store._location)
    store._contents, store._encoder = with_present_answers(store._contents, encoder), encoder


def apply_edits(store: Datastore, edits: Edits, *, measure: bool = True) -> None:
    """Several changes at once, with one fit. `edited` says what leaving out the fit means.

    Passages that the edit had to drop are encoded again, where the datastore's model can be loaded.
    """
    before = store._contents
    store._replace(after := edited(before, edits, measure=measure))
    bare = [name for name, label_set in after.label_sets.items() if label_set.passages is None]
    if not any(before.label_sets[name].passages for name in bare):
        return
    try:
        encoder = encoder_for(store)
    except KnnPipelineError as error:
        logger.warning(
            "The edit is made, but the stored passages had to be dropped, and encoding them again needs the model. "
            "Whole rows vote on an input's passages until you run `knn-explain tune`. %s",
            error,
        )
        return
    cache = KeyCache.of_datastore(store._contents, store._contents.rows, encoder)
    store._replace(with_passages(store._contents, cache))
    cache.discard_checkpoints()


def reencoded(
    store: Datastore, *, model: ModelLike, tokenizer: TokenizerLike = None, device: DeviceLike = None
) -> Datastore:
    """The same rows for another model, at the same layers where it has them, so that no layers are compared."""
    encoder = load_encoder(model, earlier=store._contents.info, tokenizer=tokenizer, device=device)
    contents, _, cache = steps.build_alike(store._contents, encoder)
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
    return kind(
        unpack(parse_manifest(manifest, "in memory"), blobs, "in memory"), location=location, published=published
    )


def _names(columns: str | Sequence[str]) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(dict.fromkeys(map(str, columns)))


def _is_hub_id(location: object) -> bool:
    return is_hub_id(location, with_owner=True) and not Path(str(location)).exists()


def _rows_to_rebuild(data: "Data | Datastore", *, named_labels: bool) -> DatastoreContents | None:
    """The datastore that `data` is or names. A Hub id without label columns can only be one."""
    location = data.source if isinstance(data, TableSource) else data
    if isinstance(location, Datastore):
        return location._contents
    if not isinstance(location, str | os.PathLike):
        return None
    if holds_datastore(Path(location).expanduser()) or (_is_hub_id(location) and not named_labels):
        return Datastore.from_pretrained(location)._contents
    return None

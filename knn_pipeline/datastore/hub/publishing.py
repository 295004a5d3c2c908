"""A datastore and its model on the Hub, or saved together as a pipeline.

A datastore is a dataset repository: the files of a saved folder, sent and fetched as one commit. A pipeline is a model
whose `config.json` records where its datastore is, and its options.

A model object remembers the name that it was loaded from, but neither the revision nor that it was trained since.
So a name counts only once that checkpoint has been loaded and its fingerprint compared.
"""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from huggingface_hub import HfApi, constants, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.file_download import repo_folder_name
from pydantic import Field, JsonValue, ValidationError, model_validator
from transformers import PreTrainedModel

from knn_pipeline.cards import join_card, merged, render, split_card
from knn_pipeline.datastore.hub.upload import (
    Commit,
    Commits,
    Destination,
    Files,
    Published,
    Pushed,
    Session,
    push,
    read_card,
    scratch_folder,
)
from knn_pipeline.datastore.storage.contents import FOLDER_ABOVE, DatastoreContents, found_inside, with_model
from knn_pipeline.datastore.storage.folder import hub_cache_of, read_folder, write_folder
from knn_pipeline.datastore.storage.manifest import CARD, FILE_PATTERN, MANIFEST, Record, read_manifest
from knn_pipeline.datastore.storage.packing import card_files, pack
from knn_pipeline.errors import DatastoreError, HubError, ModelError
from knn_pipeline.files.blob import Blob
from knn_pipeline.hub_access import hub_errors, hub_failure, is_hub_id
from knn_pipeline.models.interface import BY_ANSWERS, Encoder
from knn_pipeline.models.transformer.identity import difference
from knn_pipeline.models.transformer.loading import origin_of
from knn_pipeline.models.transformer.model import TransformersModel, as_transformers
from knn_pipeline.models.transformer.saving import (
    CONFIG_KEY,
    MERGE_ADVICE,
    SHIM,
    TOKENIZER_EXTRAS,
    card_facts,
    check_can_save,
    config_file,
    has_adapter,
    read_record,
    write_model,
)
from knn_pipeline.options import Fetching
from knn_pipeline.types import ModelIdentity, Prompt

logger = logging.getLogger(__name__)
# Left behind in a repository, any of these could be loaded in place of the new files, or beside them.
_STALE = "|".join(
    [
        r"(pytorch_|tf_|flax_|adapter_)?model(\.\w+)?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)(\.index\.json)?",
        r"(adapter|generation)_config\.json",
        r"tokenizer(_config)?\.json|tekken\.json|(\w+_)?vocab\.(txt|json)|merges\.txt|bpe\.codes|\w+\.spm",
        r"(tokenizer|tiktoken|spm|spiece|sentencepiece(\.bpe)?)\.model|additional_chat_templates/.*",
        *map(re.escape, (*TOKENIZER_EXTRAS, SHIM)),
    ]
)
_WEIGHTS = re.compile(
    r"(?!training_args).*\.(safetensors|bin|h5|keras|msgpack|onnx|gguf|pth?|ckpt|pkl|joblib|skops)(\.index\.json)?"
)
_OR_NAME_ONE = 'Pass datastore="STORE" to use one of your choosing.'

_DATASTORE_FOLDER = "datastore"


def download(repo_id: str, options: Fetching, in_model: str | None = None) -> tuple[DatastoreContents, Published]:
    """Open a published datastore. Where the Hub fails, the last whole download of that revision serves, with a notice.

    `snapshot_download` would move the cache's revision before its files have arrived, and fall back without a word.

    Args:
        in_model: The datastore's folder in the model repository `repo_id`. By default it is a dataset repository.
    """
    cache = Path(options["cache_dir"] or constants.HF_HUB_CACHE).expanduser().resolve()
    api, local_files_only = HfApi(token=options["token"], library_name="knn_pipeline"), options["local_files_only"]
    revision = str(options["revision"] or constants.DEFAULT_REVISION)
    kind, prefix = ("model", f"{in_model}/") if in_model else ("dataset", "")
    root = cache / repo_folder_name(repo_id=repo_id, repo_type=kind)
    what, commit = f"the datastore {repo_id!r}" + ("" if in_model else ", which is not a local folder"), None

    def get(name: str) -> Path:
        try:
            return Path(api.hf_hub_download(repo_id, prefix + name, repo_type=kind, revision=newest, cache_dir=cache))
        except RemoteEntryNotFoundError as error:
            raise DatastoreError(
                f"Expected a datastore in the repository {repo_id}, but it has no {prefix}{name}. "
                "Name one that `knn-explain push datastore` wrote, or push it again."
            ) from error

    with hub_errors(what), suppress(DatastoreError):  # The Hub may have mended a damaged manifest by now.
        if isinstance(path := try_to_load_from_cache(repo_id, prefix + MANIFEST, cache, revision, kind), str):
            listed = read_manifest(folder := Path(path).parent, repo_id)[0].files
            if all((folder / one).is_file() for one in listed):
                commit = Path(path).parents[prefix.count("/")].name
    if commit is None and local_files_only:
        raise HubError(f"Cannot access {what}: the cache does not have it, and local_files_only=True. Leave that out.")
    if commit is None or not (commit == revision or local_files_only or constants.HF_HUB_OFFLINE):
        try:
            with hub_errors(what), ThreadPoolExecutor(8) as pool:
                newest = str(
                    api.repo_info(repo_id, repo_type=kind, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
                )
                list(pool.map(get, read_manifest(get(MANIFEST).parent, repo_id)[0].files))
            if (commit := newest) != revision:
                with suppress(OSError):  # a read-only cache
                    Blob(commit.encode()).write(root / "refs" / revision)
        except HubError as error:
            if commit is None:
                raise
            logger.warning("%s The cached copy is used (commit %s).", error, commit[:7])
    contents = read_folder(root / "snapshots" / commit / prefix, where=repo_id, links_within=cache)[0]
    return found_inside(contents, *((repo_id, commit) if in_model else (None, None))), Published(repo_id, commit)


def datastore_destination(session: Session, repo_id: str) -> Destination:
    return session.destination(repo_id, "dataset", our_file=r"state/rows-[0-9a-f]{16}\.safetensors")


def datastore_commit(
    contents: DatastoreContents, destination: Destination, *, model: Published | Destination | None
) -> Commit:
    """A datastore that names `model`: a checkpoint on the Hub, a repository of the same push, or none."""
    contents, columns = _without_local_embedder(contents), tuple(contents.rows.table.column_names)
    logger.warning(
        "%s can read these columns of its %s rows once it is pushed: %s.",
        f"Those with access to the {'private' if destination.private else 'gated'} dataset {destination.id}"
        if destination.is_restricted
        else f"The dataset {destination.id} is public, so everyone",
        f"{len(contents.rows):,}",
        ", ".join(map(repr, columns)),
    )
    (manifest, packed), existing = pack(contents), destination.card()

    def files(made: Commits) -> Files:
        name, commit = (model.id, made.get(model)) if isinstance(model, Destination) else model or (None, None)
        named = manifest.model_copy(update={"model": replace(contents.info.model, id=name, commit=commit)})
        fresh = card_files(contents, named, location=destination.id)
        card = merged(existing, bytes(fresh[CARD].data).decode(), replacing=("configs", "license"))
        return packed | fresh | {CARD: Blob(card.encode()), MANIFEST: Blob(named.to_bytes())}

    message = f"Upload a datastore of {len(contents.rows):,} rows"
    return Commit(destination=destination, files=files, stale=FILE_PATTERN, message=message, columns=columns)


def _without_local_embedder(contents: DatastoreContents) -> DatastoreContents:
    """Nobody else could load a sentence encoder from a local folder, and its path is nobody else's business."""
    info = contents.info
    for embedder in (info.row_embedder, info.embedder):
        if embedder is not None and not is_hub_id(embedder.id):
            raise HubError(
                f"The datastore's sentence encoder is only the local folder {embedder.id}, so others could not use "
                "the datastore. Publish that encoder, and build again with its Hub id as embedder= (--embedder)."
            )
    choice = info.embedder_choice if is_hub_id(info.embedder_choice) else None
    return replace(contents, info=info.model_copy(update={"embedder_choice": choice}))


def push_datastore(
    contents: DatastoreContents,
    destination: Destination,
    *,
    encoder: Encoder | None = None,
    model_destination: Destination | None = None,
) -> Pushed:
    """Publish a datastore. It names the model where that is published first, or else where it is found on the Hub.

    Any other model goes unnamed: a local path is nobody else's business, and a wrong name would be refused at `load`.
    """
    session = destination.session
    if encoder is not None and model_destination is not None:
        _notice_hidden_model(destination, model_destination.id, model_destination.is_restricted)
        with scratch_folder() as scratch:
            return push(
                model_commit(encoder, contents, model_destination, scratch, datastore_id=destination.id),
                datastore_commit(contents, destination, model=model_destination),
            )
    named = contents.info.model if encoder is None else encoder.identity
    if found := find_checkpoint(session, named, contents.info.prompt):
        _notice_hidden_model(destination, found.repo_id, session.is_restricted(found.repo_id, "model"))
    elif not named.fingerprint.startswith(BY_ANSWERS):
        where = f"only the local folder {named.id}" if named.id else "not on the Hub"
        if is_hub_id(named.id):
            where = f"not what the Hub has as {named.id} (was it trained further, or has that repository changed?)"
        logger.warning(
            "The datastore's model is %s, so whoever loads it will have to bring that model. To publish the model "
            'too, pass publish_model="OWNER/NAME" (--publish-model OWNER/NAME).',
            where,
        )
    return push(datastore_commit(contents, destination, model=found))


def _notice_hidden_model(datastore: Destination, model_id: str, restricted: bool) -> None:
    if restricted and not datastore.private:
        logger.warning(
            "The dataset is public, but its model %s is not: others need access to the model to use it.", model_id
        )


def _model_card(
    model: TransformersModel,
    contents: DatastoreContents,
    place: Path | Destination,
    datastore_id: str | None,
    record: dict[str, Any] | None,
    remote_code: bool,
) -> Blob:
    """The card at `place`, or else that of the folder that the model came from, with a section on the datastore.

    The section holds figures and names of label sets, and none of the rows: the datastore may be the more private.
    """
    origin, metadata = card_facts(model)
    existing = read_card(place / CARD) if isinstance(place, Path) else place.card()
    location = place.resolve().name if isinstance(place, Path) else place.id
    if existing is None and origin and not is_hub_id(origin):
        existing = _without_local_paths(read_card(Path(origin) / CARD))
    fresh = render(
        "model.md",
        metadata,
        location=location,
        origin=origin if is_hub_id(origin) and origin != location else None,
        datastore_id=datastore_id,
        saved=record,
        remote_code=remote_code,
        rows=len(contents.rows),
        label_sets=contents.label_sets.values(),
    )
    return Blob(merged(existing, fresh).encode())


def _without_local_paths(card: str | None) -> str | None:
    """Trainers put the path of the base model in a card's metadata, where the Hub accepts only an id."""
    if card is None:
        return None
    metadata, text = split_card(card)
    base = metadata.get("base_model")
    if not all(map(is_hub_id, base if isinstance(base, list) else [base])):
        metadata.pop("base_model", None)
    return join_card(metadata, text)


def model_commit(
    encoder: Encoder,
    contents: DatastoreContents,
    destination: Destination,
    scratch: Path,
    *,
    datastore_id: str,
    record: dict[str, Any] | None = None,
    after: Destination | None = None,
    remote_code: bool = False,
) -> Commit:
    """The model, by way of the folder `scratch`. The `record` gets the commit that this push makes to `after`."""
    model = as_transformers(encoder, "Publishing a model")
    check_can_save(model, destination.id, remote_code=remote_code)
    kept = _weights_to_keep(encoder, destination)
    card = _model_card(model, contents, destination, datastore_id, record, remote_code)
    write_model(model, scratch, record=record, remote_code=remote_code)
    session = destination.session
    if has_adapter(model) and session.user and not _loads_as(session, encoder.identity, str(scratch), encoder.prompt):
        raise ModelError(f"The model under this adapter is not the checkpoint that the adapter names. {MERGE_ADVICE}")
    written = {path.relative_to(scratch).as_posix(): path for path in sorted(scratch.rglob("*")) if path.is_file()}
    if kept:
        written = {name: path for name, path in written.items() if not _WEIGHTS.fullmatch(name)}

    def files(made: Commits) -> Files:
        config = json.loads(written["config.json"].read_bytes())
        if after is not None and after in made:
            config[CONFIG_KEY]["revision"] = made[after]
        return {**written, "config.json": config_file(config), CARD: card}

    stale = f"(?!{_WEIGHTS.pattern}$)({_STALE})" if kept else _STALE
    return Commit(destination=destination, files=files, stale=stale, message="Upload the model")


def _weights_to_keep(encoder: Encoder, destination: Destination) -> list[str]:
    """The repository's weight files, which stay unless the user allows overwriting. Another model's are refused.

    This model's own are not replaced either, since the copy in memory may have been rounded to fewer bits.
    """
    weights = [] if destination.session.overwrite else sorted(filter(_WEIGHTS.fullmatch, destination.files))
    if not weights:
        return []
    session, head = destination.session, str(destination.head)
    logger.info("Checking which model %s holds", destination.id)
    _download(session, destination.id, head, sorted(destination.files))
    # transformers would load a local folder of the same name in place of the repository.
    name = str(_snapshots(destination.id) / head) if Path(destination.id).is_dir() else destination.id
    if not _loads_as(session, encoder.identity, name, encoder.prompt, revision=head):
        raise HubError(
            f"The model {destination.id} holds other weights ({weights[0]!r}), which this push would replace. Nothing "
            "was pushed. Choose another name, or pass overwrite=True (--overwrite)."
        )
    return weights


def find_checkpoint(session: Session, model: ModelIdentity, prompt: Prompt | None) -> Published | None:
    """The recorded commit, or else one in the cache, that has this fingerprint and is still on the Hub."""
    if model.id is None or not is_hub_id(model.id):
        return None
    if session.user is None:  # a dry run without a login, which asks the Hub nothing
        return Published(model.id, model.commit)
    info = session.info(model.id, "model", model.commit) or session.info(model.id, "model")
    if info is None:
        return None
    logger.info("Checking that %s is the datastore's model", model.id)
    _download(session, model.id, str(info.sha), [sibling.rfilename for sibling in info.siblings or ()])
    for commit in dict.fromkeys([info.sha, *sorted(path.name for path in _snapshots(model.id).glob("*"))]):
        cached_only = commit != info.sha  # At most one checkpoint is downloaded.
        found = _loads_as(session, model, model.id, prompt, revision=commit, cached_only=cached_only)
        if found and (not cached_only or session.info(model.id, "model", commit)):
            return Published(model.id, commit)
    return None


def _snapshots(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"), "snapshots")


def _download(session: Session, name: str, commit: str, files: list[str]) -> None:
    """transformers takes a file that the Hub fails to serve for a missing one, which would look like another model."""
    weights = "safetensors" if any(file.endswith(".safetensors") for file in files) else "bin"
    wanted = rf"[^/]*\.(json|txt|model)|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.{weights}"
    with hub_errors(f"the model {name!r}, to check that it is the datastore's"):
        for file in (file for file in files if re.fullmatch(wanted, file)):
            session.api.hf_hub_download(name, file, revision=commit)


def _loads_as(
    session: Session,
    model: ModelIdentity,
    name: str,
    prompt: Prompt | None,
    *,
    revision: str | None = None,
    cached_only: bool = False,
) -> bool:
    """Whether whoever loads `name` gets this model."""
    try:
        loaded = TransformersModel.load(
            name,
            revision=revision,
            prompt=prompt,
            device="cpu",
            dtype="auto",
            token=session.api.token,
            local_files_only=cached_only,
        )
    except Exception as error:  # A repository may hold anything, and each loader fails in its own way.
        if not cached_only and (reason := hub_failure(error)):
            raise HubError(f"Cannot check that {name!r} is the datastore's model: {reason}.") from error
        return False
    return difference(model, loaded.identity) is None


class SavedPipeline(Record):
    """The datastore is a `folder` inside the model's, or the dataset `repo_id` at `revision`.

    The config may be a stranger's, so neither can spell a path that leads anywhere else.
    """

    folder: Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")] | None = None
    repo_id: str | None = None
    revision: Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")] | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if (self.folder is None) == (self.repo_id is None):
            raise ValueError("expected either folder or repo_id")
        if self.repo_id is not None and not is_hub_id(self.repo_id, with_owner=True):
            raise ValueError("expected a repo_id of the form OWNER/NAME")
        return self


def saved_with(model: PreTrainedModel, *, token: str | bool | None = None) -> SavedPipeline | None:
    """The record that came with this model, if one did."""
    entry = read_record(model, token=token)
    try:
        return None if entry is None else SavedPipeline.model_validate(entry)
    except ValidationError as error:
        raise DatastoreError(
            f"Expected {CONFIG_KEY!r} in the config.json of {origin_of(model)[0] or 'the model'} to name a folder "
            f"inside the model's own or a dataset on the Hub, and got {entry!r:.200}. {_OR_NAME_ONE}"
        ) from error


def open_saved(
    saved: SavedPipeline, model: PreTrainedModel, options: Fetching
) -> tuple[DatastoreContents, str | None, Published | None]:
    """The recorded datastore, the folder or Hub id that holds it, and its version if that is a dataset's."""
    if saved.repo_id:
        contents, published = download(saved.repo_id, options | {"revision": options["revision"] or saved.revision})
        return contents, saved.repo_id, published
    if options["revision"] is not None:
        raise DatastoreError("datastore_revision= is for the Hub, but this model carries its datastore. Leave it out.")
    name, commit = origin_of(model)
    if name and not Path(name).is_dir():
        return download(name, options | {"revision": commit}, in_model=saved.folder)[0], None, None
    folder = name and (Path(name) / str(saved.folder)).resolve()
    if not name or not folder or not folder.is_relative_to(name) or not folder.is_dir():
        raise DatastoreError(
            f"The model's config.json says that its datastore is the folder {saved.folder!r} inside the model's own, "
            f"but {name or 'this model'} holds no such folder, or only a link that leads out of it. {_OR_NAME_ONE}"
        )
    contents = read_folder(folder, links_within=hub_cache_of(Path(name)))[0]
    return found_inside(contents, name), str(folder), None


def push_pipeline(
    session: Session,
    repo_id: str,
    contents: DatastoreContents,
    encoder: Encoder,
    *,
    published: Published | None,
    datastore_id: str | None,
    options: dict[str, Any],
    remote_code: bool,
) -> Pushed:
    """Publish a model that names its datastore's commit, and before it the datastore, unless that is `published`."""
    destination, home, first = session.destination(repo_id, "model"), None, []
    if published is None or datastore_id is not None:
        home = datastore_destination(session, datastore_id or f"{destination.id}-datastore")
        first = [datastore_commit(contents, home, model=destination)]
        published, restricted = Published(home.id, None), home.is_restricted
    else:
        restricted = session.is_restricted(published.repo_id, "dataset")
    if restricted and not destination.private:
        logger.warning(
            "The model is public, but its datastore %s is not: others cannot get explanations.", published.repo_id
        )
    with scratch_folder() as scratch:
        model = model_commit(
            encoder,
            contents,
            destination,
            scratch,
            datastore_id=published.repo_id,
            record=_record(published, options),
            after=home,
            remote_code=remote_code,
        )
        return push(*first, model)


def save_pipeline(
    folder: Path,
    contents: DatastoreContents,
    encoder: Encoder,
    *,
    published: Published | None,
    options: dict[str, Any],
    remote_code: bool,
    **model_options: Any,
) -> None:
    """Save a model that names the `published` datastore, or else carries a copy. The config is written last."""
    if folder.exists() and not folder.is_dir():
        raise ModelError(f"Expected a folder for the pipeline, but {folder} is a file. Choose another path.")
    model = as_transformers(encoder, "Saving a pipeline")
    check_can_save(model, folder, remote_code=remote_code)
    record = _record(published, options)
    card = _model_card(model, contents, folder, record.get("repo_id"), record, remote_code)
    if published is None:
        write_folder(with_model(contents, FOLDER_ABOVE), folder / _DATASTORE_FOLDER, overwrite=True)
    write_model(model, folder, record=record, remote_code=remote_code, **model_options)
    card.write(folder / CARD)


def _record(published: Published | None, options: dict[str, Any]) -> dict[str, Any]:
    place = {"repo_id": published.repo_id, "revision": published.commit} if published else {"folder": _DATASTORE_FOLDER}
    return SavedPipeline(**place, options=options).model_dump(exclude_none=True)

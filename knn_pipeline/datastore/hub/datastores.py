"""A datastore as a dataset repository: the files of a saved folder, sent and fetched as one commit."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HfApi, constants, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError

from knn_pipeline.cards import merged
from knn_pipeline.datastore.hub.models import find_checkpoint, model_commit
from knn_pipeline.datastore.hub.upload import (
    Commit,
    Commits,
    Destination,
    Files,
    Published,
    Pushed,
    Session,
    push,
    scratch_folder,
)
from knn_pipeline.datastore.storage.card import card_files
from knn_pipeline.datastore.storage.contents import DatastoreContents, found_inside
from knn_pipeline.datastore.storage.folder import read_folder
from knn_pipeline.datastore.storage.manifest import CARD, FILE_PATTERN, MANIFEST, read_manifest
from knn_pipeline.datastore.storage.packing import pack
from knn_pipeline.errors import DatastoreError, HubError
from knn_pipeline.files.blob import Blob
from knn_pipeline.hub_access import hub_errors, is_hub_id
from knn_pipeline.models.interface import BY_ANSWERS, Encoder

logger = logging.getLogger(__name__)


def download(
    repo_id: str,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    in_model: str | None = None,
) -> tuple[DatastoreContents, Published]:
    """Open a published datastore. Where the Hub fails, the last whole download of that revision serves, with a notice.

    `snapshot_download` would move the cache's revision before its files have arrived, and fall back without a word.

    Args:
        in_model: The datastore's folder in the model repository `repo_id`. By default it is a dataset repository.
    """
    cache, api = (
        Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve(),
        HfApi(token=token, library_name="knn_pipeline"),
    )
    kind, prefix = ("model", f"{in_model}/") if in_model else ("dataset", "")
    root, revision = cache / f"{kind}s--{repo_id.replace('/', '--')}", str(revision or constants.DEFAULT_REVISION)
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
            commit = (
                Path(path).parents[prefix.count("/")].name if all((folder / one).is_file() for one in listed) else None
            )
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
    contents: DatastoreContents,
    destination: Destination,
    *,
    model: Published | Destination | None,
    message: str | None = None,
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
    packed, existing = pack(contents), destination.card()

    def files(made: Commits) -> Files:
        name, commit = (model.id, made.get(model)) if isinstance(model, Destination) else model or (None, None)
        manifest = packed.manifest.model_copy(update={"model": replace(contents.info.model, id=name, commit=commit)})
        fresh = card_files(contents, manifest, location=destination.id)
        card = merged(existing, bytes(fresh[CARD].data).decode(), replacing=("configs", "license"))
        return packed.files | fresh | {CARD: Blob(card.encode()), MANIFEST: Blob(manifest.to_bytes())}

    message = message or f"Upload a datastore of {len(contents.rows):,} rows"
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
    message: str | None = None,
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
                datastore_commit(contents, destination, model=model_destination, message=message),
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
    return push(datastore_commit(contents, destination, model=found, message=message))


def _notice_hidden_model(datastore: Destination, model_id: str, restricted: bool) -> None:
    if restricted and not datastore.private:
        logger.warning(
            "The dataset is public, but its model %s is not: others need access to the model to use it.", model_id
        )

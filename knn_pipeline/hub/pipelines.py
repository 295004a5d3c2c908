"""A datastore and its model together. Whichever names the other's commit goes second."""

import logging
from pathlib import Path
from typing import Any

from knn_pipeline.encoder import Encoder
from knn_pipeline.errors import ModelError
from knn_pipeline.hub.checkpoints import find_checkpoint
from knn_pipeline.hub.commits import push, scratch_folder
from knn_pipeline.hub.datastores import datastore_commit, datastore_destination
from knn_pipeline.hub.download import Published
from knn_pipeline.hub.models import check_model_can_go, model_card, model_commit, write_model
from knn_pipeline.hub.record import SavedPipeline
from knn_pipeline.hub.upload import Destination, Pushed, Session, read_card
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.storage.contents import FOLDER_ABOVE, DatastoreContents, with_model
from knn_pipeline.storage.folder import write_folder
from knn_pipeline.storage.manifest import CARD

logger = logging.getLogger(__name__)

_DATASTORE_FOLDER = "datastore"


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
    else:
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
    message: str | None,
) -> Pushed:
    """Publish a model that names its datastore's commit, and before it the datastore, unless that is `published`."""
    destination, home, first = session.destination(repo_id, "model"), None, []
    if published is None or datastore_id is not None:
        home = datastore_destination(session, datastore_id or f"{destination.id}-datastore")
        first = [datastore_commit(contents, home, model=destination, message=message)]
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
            saved=SavedPipeline(repo_id=published.repo_id, revision=published.commit, options=options),
            after=home,
            remote_code=remote_code,
            message=message,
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
    check_model_can_go(encoder, folder, remote_code=remote_code)
    saved = SavedPipeline(folder=_DATASTORE_FOLDER, options=options)
    if published is not None:
        saved = SavedPipeline(repo_id=published.repo_id, revision=published.commit, options=options)
    card = model_card(
        encoder,
        contents,
        existing=read_card(folder / CARD),
        location=folder.resolve().name,
        datastore_id=saved.repo_id,
        saved=saved,
        remote_code=remote_code,
    )
    if published is None:
        write_folder(with_model(contents, FOLDER_ABOVE), folder / _DATASTORE_FOLDER, overwrite=True)
    write_model(encoder, folder, saved=saved, remote_code=remote_code, **model_options)
    card.write(folder / CARD)

"""A saved or pushed pipeline: a model whose `config.json` records where its datastore is, and its options."""

import logging
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, ValidationError, model_validator
from transformers import PreTrainedModel

from knn_pipeline.datastore.hub.datastores import datastore_commit, datastore_destination, download
from knn_pipeline.datastore.hub.models import model_card, model_commit
from knn_pipeline.datastore.hub.upload import Published, Pushed, Session, push, read_card, scratch_folder
from knn_pipeline.datastore.storage.contents import FOLDER_ABOVE, DatastoreContents, found_inside, with_model
from knn_pipeline.datastore.storage.folder import hub_cache_of, read_folder, write_folder
from knn_pipeline.datastore.storage.manifest import CARD, Record
from knn_pipeline.errors import DatastoreError, ModelError
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.models.interface import Encoder
from knn_pipeline.models.transformer.loading import origin_of
from knn_pipeline.models.transformer.model import as_transformers
from knn_pipeline.models.transformer.saving import CONFIG_KEY, check_can_save, read_record, write_model

logger = logging.getLogger(__name__)

_OR_NAME_ONE = 'Pass datastore="STORE" to use one of your choosing.'

_DATASTORE_FOLDER = "datastore"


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
    saved: SavedPipeline, model: PreTrainedModel, *, revision: str | None, **hub_options: Any
) -> tuple[DatastoreContents, str | None, Published | None]:
    """The recorded datastore, the folder or Hub id that holds it, and its version if that is a dataset's."""
    if saved.repo_id:
        contents, published = download(saved.repo_id, revision=revision or saved.revision, **hub_options)
        return contents, saved.repo_id, published
    if revision is not None:
        raise DatastoreError("datastore_revision= is for the Hub, but this model carries its datastore. Leave it out.")
    name, commit = origin_of(model)
    if name and not Path(name).is_dir():
        return download(name, revision=commit, in_model=saved.folder, **hub_options)[0], None, None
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
            record=_record(published, options),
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
    model = as_transformers(encoder, "Saving a pipeline")
    check_can_save(model, folder, remote_code=remote_code)
    record = _record(published, options)
    card = model_card(
        model,
        contents,
        existing=read_card(folder / CARD),
        location=folder.resolve().name,
        datastore_id=record.get("repo_id"),
        record=record,
        remote_code=remote_code,
    )
    if published is None:
        write_folder(with_model(contents, FOLDER_ABOVE), folder / _DATASTORE_FOLDER, overwrite=True)
    write_model(model, folder, record=record, remote_code=remote_code, **model_options)
    card.write(folder / CARD)


def _record(published: Published | None, options: dict[str, Any]) -> dict[str, Any]:
    place = {"repo_id": published.repo_id, "revision": published.commit} if published else {"folder": _DATASTORE_FOLDER}
    return SavedPipeline(**place, options=options).model_dump(exclude_none=True)

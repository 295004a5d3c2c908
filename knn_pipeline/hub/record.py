"""What a saved pipeline adds to its model's `config.json`: where its datastore is, and its options."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, ValidationError, model_validator
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from knn_pipeline.encoder.loading import origin_of
from knn_pipeline.errors import DatastoreError
from knn_pipeline.hub.download import Published, download
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.storage.contents import DatastoreContents, found_inside
from knn_pipeline.storage.folder import hub_cache_of, read_folder
from knn_pipeline.storage.manifest import Record

CONFIG_KEY = "knn_explanation"
_OR_NAME_ONE = 'Pass datastore="STORE" to use one of your choosing.'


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
    entry = getattr(model.config, CONFIG_KEY, None)
    name, commit = origin_of(model)
    if hasattr(model, "peft_config") and name:  # transformers gives an adapter the config of its base model
        path = cached_file(
            name,
            "config.json",
            revision=commit,
            token=token,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        entry = path and json.loads(Path(path).read_bytes()).get(CONFIG_KEY)
    try:
        return None if entry is None else SavedPipeline.model_validate(entry)
    except ValidationError as error:
        raise DatastoreError(
            f"Expected {CONFIG_KEY!r} in the config.json of {name or 'the model'} to name a folder inside the model's "
            f"own or a dataset on the Hub, and got {entry!r:.200}. {_OR_NAME_ONE}"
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

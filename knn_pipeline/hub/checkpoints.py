"""Which checkpoint on the Hub, if any, is the model that a datastore was built with.

A model object remembers the name that it was loaded from, but neither the revision nor that it was trained since.
So a recorded name is only a lead, until the checkpoint has been loaded and its fingerprint compared.
"""

import logging
import re
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from knn_pipeline.encoder import Encoder, same_model
from knn_pipeline.errors import HubError
from knn_pipeline.hub.download import Published
from knn_pipeline.hub.upload import Destination, Session
from knn_pipeline.hub_access import hub_errors, hub_failure, is_hub_id
from knn_pipeline.types import ModelIdentity, Prompt

logger = logging.getLogger(__name__)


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
        found = loads_as(model, model.id, prompt, revision=commit, token=session.api.token, cached_only=cached_only)
        if found and (not cached_only or session.info(model.id, "model", commit)):
            return Published(model.id, commit)
    return None


def holds_model(destination: Destination, model: ModelIdentity, prompt: Prompt | None) -> bool:
    """Whether the checkpoint that an existing repository holds has this fingerprint."""
    session = destination.session
    logger.info("Checking which model %s holds", destination.id)
    _download(session, destination.id, str(destination.head), sorted(destination.files))
    # transformers would load a local folder of the same name in place of the repository.
    name = _snapshots(destination.id) / str(destination.head) if Path(destination.id).is_dir() else destination.id
    return loads_as(model, str(name), prompt, revision=destination.head, token=session.api.token)


def _snapshots(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"), "snapshots")


def _download(session: Session, name: str, commit: str, files: list[str]) -> None:
    """transformers takes a file that the Hub fails to serve for a missing one, which would look like another model."""
    weights = "safetensors" if any(file.endswith(".safetensors") for file in files) else "bin"
    wanted = rf"[^/]*\.(json|txt|model)|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.{weights}"
    with hub_errors(f"the model {name!r}, to check that it is the datastore's"):
        for file in (file for file in files if re.fullmatch(wanted, file)):
            session.api.hf_hub_download(name, file, revision=commit)


def loads_as(
    model: ModelIdentity,
    name: str,
    prompt: Prompt | None,
    *,
    token: str | bool | None,
    revision: str | None = None,
    cached_only: bool = False,
) -> bool:
    """Whether whoever loads `name` gets this model."""
    try:
        loaded = Encoder.load(
            name,
            revision=revision,
            prompt=prompt,
            device="cpu",
            dtype="auto",
            token=token,
            local_files_only=cached_only,
        )
    except Exception as error:  # A repository may hold anything, and each loader fails in its own way.
        if not cached_only and (reason := hub_failure(error)):
            raise HubError(f"Cannot check that {name!r} is the datastore's model: {reason}.") from error
        return False
    return same_model(model, loaded.identity)

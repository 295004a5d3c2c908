"""A model on the Hub: publishing one, and finding the checkpoint that a datastore was built with.

A model object remembers the name that it was loaded from, but neither the revision nor that it was trained since.
So a name counts only once that checkpoint has been loaded and its fingerprint compared.
"""

import json
import logging
import re
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from knn_pipeline.cards import join_card, merged, render, split_card
from knn_pipeline.datastore.hub.upload import Commit, Commits, Destination, Files, Published, Session, read_card
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.manifest import CARD
from knn_pipeline.errors import HubError, ModelError
from knn_pipeline.files.blob import Blob
from knn_pipeline.hub_access import hub_errors, hub_failure, is_hub_id
from knn_pipeline.models.interface import Encoder
from knn_pipeline.models.transformer.identity import difference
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
    write_model,
)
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


def model_card(
    model: TransformersModel,
    contents: DatastoreContents,
    *,
    existing: str | None,
    location: str,
    datastore_id: str | None,
    record: dict[str, Any] | None,
    remote_code: bool = False,
) -> Blob:
    """The `existing` card, or else that of the folder that the model came from, with a section on the datastore.

    The section holds figures and names of label sets, and none of the rows: the datastore may be the more private.
    """
    origin, metadata = card_facts(model)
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
    message: str | None = None,
) -> Commit:
    """The model, by way of the folder `scratch`. The `record` gets the commit that this push makes to `after`."""
    model = as_transformers(encoder, "Publishing a model")
    check_can_save(model, destination.id, remote_code=remote_code)
    kept = _weights_to_keep(encoder, destination)
    card = model_card(
        model,
        contents,
        existing=destination.card(),
        location=destination.id,
        datastore_id=datastore_id,
        record=record,
        remote_code=remote_code,
    )
    write_model(model, scratch, record=record, remote_code=remote_code)
    session = destination.session
    if (
        has_adapter(model)
        and session.user
        and not _loads_as(encoder.identity, str(scratch), encoder.prompt, token=session.api.token)
    ):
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
    return Commit(destination=destination, files=files, stale=stale, message=message or "Upload the model")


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
    if not _loads_as(encoder.identity, name, encoder.prompt, revision=head, token=session.api.token):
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
        found = _loads_as(model, model.id, prompt, revision=commit, token=session.api.token, cached_only=cached_only)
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
        loaded = TransformersModel.load(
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
    return difference(model, loaded.identity) is None

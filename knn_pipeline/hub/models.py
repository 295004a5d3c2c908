"""A model's folder or repository: weights, tokenizer, card and, for a pipeline, the record of its datastore."""

import json
import re
from pathlib import Path
from typing import Any

from knn_pipeline.cards import join_card, merged, render, split_card
from knn_pipeline.encoder import Encoder, SentenceClassifier
from knn_pipeline.encoder.architectures import kind_of_model
from knn_pipeline.encoder.loading import origin_of, without_wrapper
from knn_pipeline.errors import HubError, ModelError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.paths import asset_folder
from knn_pipeline.hub.checkpoints import holds_model, loads_as
from knn_pipeline.hub.commits import Commit, Files, Made
from knn_pipeline.hub.record import CONFIG_KEY, SavedPipeline
from knn_pipeline.hub.upload import Destination, read_card
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.registration import TASK
from knn_pipeline.storage.contents import DatastoreContents
from knn_pipeline.storage.manifest import CARD

SHIM = "knn_explanation.py"
# A config that lists the task under its own name makes transformers demand `trust_remote_code` from everyone, even
# those who have imported the package. Under another name, both ways of loading work.
_REMOTE_TASK = f"{TASK}-remote"
_AUTO_CLASSES = {
    "classifier": "AutoModelForSequenceClassification",
    "causal_lm": "AutoModelForCausalLM",
    "seq2seq_lm": "AutoModelForSeq2SeqLM",
}
# A tokenizer reads these if they are there, whichever tokenizer wrote them.
_TOKENIZER_EXTRAS = ("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json")
# Left behind in a repository, any of these could be loaded in place of the new files, or beside them.
_STALE = "|".join(
    [
        r"(pytorch_|tf_|flax_|adapter_)?model(\.\w+)?(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)(\.index\.json)?",
        r"(adapter|generation)_config\.json",
        r"tokenizer(_config)?\.json|tekken\.json|(\w+_)?vocab\.(txt|json)|merges\.txt|bpe\.codes|\w+\.spm",
        r"(tokenizer|tiktoken|spm|spiece|sentencepiece(\.bpe)?)\.model|additional_chat_templates/.*",
        *map(re.escape, (*_TOKENIZER_EXTRAS, SHIM)),
    ]
)
_WEIGHTS = re.compile(
    r"(?!training_args).*\.(safetensors|bin|h5|keras|msgpack|onnx|gguf|pth?|ckpt|pkl|joblib|skops)(\.index\.json)?"
)
_MERGE = "Merge it into its base model first, with model.merge_and_unload(), and build the datastore with that."


def check_model_can_go(encoder: Encoder, to: Path | Destination, *, remote_code: bool = False) -> None:
    """Refuse, before anything is written, a model that could not be loaded again from there."""
    adapter = getattr(encoder.model, "active_peft_config", None)
    if remote_code and isinstance(encoder.model, SentenceClassifier):
        raise ModelError("transformers alone cannot load a sentence classifier's head. Leave out remote_code.")
    if adapter is None:
        if isinstance(to, Path) and (to / "adapter_config.json").exists():
            raise ModelError(
                f"{to} holds an adapter, which would be loaded in place of this model. Choose another path."
            )
        return
    if remote_code:
        raise ModelError(
            f"transformers reads no remote code from an adapter. Leave out remote_code. Alternatively: {_MERGE}"
        )
    if isinstance(to, Path):
        return
    base = adapter.base_model_name_or_path
    if not is_hub_id(base) or Path(base).exists():
        raise ModelError(f"This adapter's base model, {base or 'in memory'}, is not on the Hub. {_MERGE}")
    if base.lower() == to.id.lower():
        raise ModelError(f"This adapter would replace its own base model, {base}. Choose another repository.")


def write_model(
    encoder: Encoder, folder: Path, *, saved: SavedPipeline | None, remote_code: bool = False, **options: Any
) -> None:
    """Save the model and its tokenizer. The record goes into the file alone: the model in memory is not changed."""
    model = without_wrapper(encoder.model)
    if hasattr(encoder.model, "peft_config"):
        model.config.save_pretrained(folder)
        encoder.model.save_pretrained(folder, **options)
    else:
        model.save_pretrained(folder, **options)
    for name in _TOKENIZER_EXTRAS:
        (folder / name).unlink(missing_ok=True)
    encoder.tokenizer.save_pretrained(folder)

    config = json.loads((folder / "config.json").read_bytes())
    config.pop(CONFIG_KEY, None)
    tasks = {name: task for name, task in config.pop("custom_pipelines", {}).items() if name != _REMOTE_TASK}
    if remote_code:
        (folder / SHIM).write_bytes((asset_folder("hub_cards") / SHIM).read_bytes())
        impl = f"{SHIM.removesuffix('.py')}.KnnExplanationPipeline"
        tasks[_REMOTE_TASK] = {"impl": impl, "pt": [_AUTO_CLASSES[kind_of_model(model)]], "type": "text"}
    else:
        (folder / SHIM).unlink(missing_ok=True)
    config |= {"custom_pipelines": tasks} if tasks else {}
    config |= {CONFIG_KEY: saved.model_dump(exclude_none=True)} if saved else {}
    _as_file(config).write(folder / "config.json")


def _as_file(config: dict[str, Any]) -> Blob:
    return Blob((json.dumps(config, indent=2, sort_keys=True) + "\n").encode())


def model_card(
    encoder: Encoder,
    contents: DatastoreContents,
    *,
    existing: str | None,
    location: str,
    datastore_id: str | None,
    saved: SavedPipeline | None,
    remote_code: bool = False,
) -> Blob:
    """The `existing` card, or else that of the folder that the model came from, with a section on the datastore.

    The section holds figures and names of label sets, and none of the rows: the datastore may be the more private.
    """
    origin = origin_of(encoder.model)[0]
    if existing is None and origin and not is_hub_id(origin):
        existing = _without_local_paths(read_card(Path(origin) / CARD))
    library = "sentence-transformers" if isinstance(encoder.model, SentenceClassifier) else "transformers"
    metadata: dict[str, Any] = {
        "library_name": "peft" if hasattr(encoder.model, "peft_config") else library,
        "tags": ["knn-pipeline", TASK],
    }
    if not encoder.is_language_model:
        metadata["pipeline_tag"] = "zero-shot-classification" if encoder.prompt else "text-classification"
    fresh = render(
        "model.md",
        metadata,
        location=location,
        origin=origin if is_hub_id(origin) and origin != location else None,
        datastore_id=datastore_id,
        saved=saved,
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
    saved: SavedPipeline | None = None,
    after: Destination | None = None,
    remote_code: bool = False,
    message: str | None = None,
) -> Commit:
    """The model, by way of the folder `scratch`. The record `saved` gets the commit that this push makes to `after`."""
    check_model_can_go(encoder, destination, remote_code=remote_code)
    kept = _weights_to_keep(encoder, destination)
    card = model_card(
        encoder,
        contents,
        existing=destination.card(),
        location=destination.id,
        datastore_id=datastore_id,
        saved=saved,
        remote_code=remote_code,
    )
    write_model(encoder, scratch, saved=saved, remote_code=remote_code)
    session = destination.session
    if (
        hasattr(encoder.model, "peft_config")
        and session.user
        and not loads_as(encoder.identity, str(scratch), encoder.prompt, token=session.api.token)
    ):
        raise ModelError(f"The model under this adapter is not the checkpoint that the adapter names. {_MERGE}")
    written = {path.relative_to(scratch).as_posix(): path for path in sorted(scratch.rglob("*")) if path.is_file()}
    if kept:
        written = {name: path for name, path in written.items() if not _WEIGHTS.fullmatch(name)}

    def files(made: Made) -> Files:
        config = json.loads(written["config.json"].read_bytes())
        if after is not None and after in made:
            config[CONFIG_KEY]["revision"] = made[after]
        return {**written, "config.json": _as_file(config), CARD: card}

    stale = f"(?!{_WEIGHTS.pattern}$)({_STALE})" if kept else _STALE
    return Commit(destination=destination, files=files, stale=stale, message=message or "Upload the model")


def _weights_to_keep(encoder: Encoder, destination: Destination) -> list[str]:
    """The repository's weight files, which stay unless the user allows overwriting. Another model's are refused.

    This model's own are not replaced either, since the copy in memory may have been rounded to fewer bits.
    """
    weights = [] if destination.session.overwrite else sorted(filter(_WEIGHTS.fullmatch, destination.files))
    if weights and not holds_model(destination, encoder.identity, encoder.prompt):
        raise HubError(
            f"The model {destination.id} holds other weights ({weights[0]!r}), which this push would replace. Nothing "
            "was pushed. Choose another name, or pass overwrite=True (--overwrite)."
        )
    return weights

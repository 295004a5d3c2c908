"""A transformers model as the files of a folder, with a saved pipeline's record in its `config.json`."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from knn_pipeline.errors import ModelError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.paths import asset_folder
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.models.transformer.architectures import kind_of_model
from knn_pipeline.models.transformer.loading import AUTO_CLASSES, origin_of, without_wrapper
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.sentence_classifier import SentenceClassifier
from knn_pipeline.types import TASK

CONFIG_KEY = "knn_explanation"
SHIM = "knn_explanation.py"
# A config that lists the task under its own name makes transformers demand `trust_remote_code` from everyone, even
# those who have imported the package. Under another name, both ways of loading work.
_REMOTE_TASK = f"{TASK}-remote"
# A tokenizer reads these if they are there, whichever tokenizer wrote them.
TOKENIZER_EXTRAS = ("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json")
MERGE_ADVICE = "Merge it into its base model first, with model.merge_and_unload(), and build the datastore with that."


def has_adapter(model: TransformersModel) -> bool:
    return hasattr(model.model, "peft_config")


def check_can_save(model: TransformersModel, to: Path | str, *, remote_code: bool) -> None:
    """Refuse a model that could not be loaded again from `to`, which is a folder's path or a repository's id."""
    adapter = getattr(model.model, "active_peft_config", None)
    if remote_code and isinstance(model.model, SentenceClassifier):
        raise ModelError("transformers alone cannot load a sentence classifier's head. Leave out remote_code.")
    if remote_code and adapter is not None:
        raise ModelError(
            f"transformers reads no remote code from an adapter. Leave out remote_code. Alternatively: {MERGE_ADVICE}"
        )
    if adapter is None and isinstance(to, Path) and (to / "adapter_config.json").exists():
        raise ModelError(f"{to} holds an adapter, which would be loaded in place of this model. Choose another path.")
    if adapter is not None and isinstance(to, str):
        base = adapter.base_model_name_or_path
        if not is_hub_id(base) or Path(base).exists():
            raise ModelError(f"This adapter's base model, {base or 'in memory'}, is not on the Hub. {MERGE_ADVICE}")
        if base.lower() == to.lower():
            raise ModelError(f"This adapter would replace its own base model, {base}. Choose another repository.")


def write_model(
    model: TransformersModel, folder: Path, *, record: dict[str, Any] | None, remote_code: bool, **options: Any
) -> None:
    """Save the model and its tokenizer. The record goes into the file alone: the model in memory is not changed."""
    network = without_wrapper(model.model)
    if has_adapter(model):
        network.config.save_pretrained(folder)
    (model.model if has_adapter(model) else network).save_pretrained(folder, **options)
    for name in (*TOKENIZER_EXTRAS, SHIM):
        (folder / name).unlink(missing_ok=True)
    model.tokenizer.save_pretrained(folder)

    config = json.loads((folder / "config.json").read_bytes())
    config.pop(CONFIG_KEY, None)
    tasks = {name: task for name, task in config.pop("custom_pipelines", {}).items() if name != _REMOTE_TASK}
    if remote_code:
        (folder / SHIM).write_bytes((asset_folder("hub_cards") / SHIM).read_bytes())
        impl = f"{SHIM.removesuffix('.py')}.KnnExplanationPipeline"
        tasks[_REMOTE_TASK] = {"impl": impl, "pt": [AUTO_CLASSES[kind_of_model(network)].__name__], "type": "text"}
    config |= {"custom_pipelines": tasks} if tasks else {}
    config |= {CONFIG_KEY: record} if record else {}
    config_file(config).write(folder / "config.json")


def config_file(config: dict[str, Any]) -> Blob:
    return Blob((json.dumps(config, indent=2, sort_keys=True) + "\n").encode())


def read_record(model: PreTrainedModel, *, token: str | bool | None) -> object:
    """What `write_model` recorded with the checkpoint that this model came from, unchecked. None if nothing."""
    name, commit = origin_of(model)
    if not (hasattr(model, "peft_config") and name):
        return getattr(model.config, CONFIG_KEY, None)
    # transformers gives an adapter the config of its base model.
    path = cached_file(
        name,
        "config.json",
        revision=commit,
        token=token,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return path and json.loads(Path(path).read_bytes()).get(CONFIG_KEY)


def card_facts(model: TransformersModel) -> tuple[str | None, dict[str, Any]]:
    """The Hub id or the folder that the model was loaded from, and the metadata of its card."""
    library = "sentence-transformers" if isinstance(model.model, SentenceClassifier) else "transformers"
    metadata = {"library_name": "peft" if has_adapter(model) else library, "tags": ["knn-pipeline", TASK]}
    if not model.is_language_model:
        metadata["pipeline_tag"] = "zero-shot-classification" if model.prompt else "text-classification"
    return origin_of(model.model)[0], metadata

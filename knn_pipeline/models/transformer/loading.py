"""Loads a checkpoint as the class that it was saved from, so that no head is ever initialised at random."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file, resolve_revision
from transformers.utils.import_utils import is_peft_available

from knn_pipeline.errors import HubError, KnnPipelineError, ModelError
from knn_pipeline.files.paths import check_model_location
from knn_pipeline.hub_access import hub_errors
from knn_pipeline.models.transformer.architectures import kind_of, other_task
from knn_pipeline.models.transformer.hooks import word_embeddings
from knn_pipeline.models.transformer.precision import is_emulated
from knn_pipeline.models.transformer.sentence_classifier import (
    HEAD_CONFIG,
    PICKLED_HEAD,
    SentenceClassifier,
    from_setfit,
    load_sentence_classifier,
)
from knn_pipeline.types import DeviceLike, ModelLike, TokenizerLike

logger = logging.getLogger(__name__)


AUTO_CLASSES: dict[str, Any] = {
    "classifier": AutoModelForSequenceClassification,
    "causal_lm": AutoModelForCausalLM,
    "seq2seq_lm": AutoModelForSeq2SeqLM,
}
_ADAPTER_KINDS = {"SEQ_CLS": "classifier", "CAUSAL_LM": "causal_lm", "SEQ_2_SEQ_LM": "seq2seq_lm"}
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_ORIGIN = "_knn_pipeline_origin"
_ONLY_EMBEDS = "only embeds texts. With a fitted head it classifies: knn_pipeline.SentenceClassifier(encoder, head)."


def load_model(name_or_path: str | os.PathLike[str], *, trust_pickle: bool = False, **kwargs: Any) -> PreTrainedModel:
    """Load a sequence classifier, a causal or sequence-to-sequence language model, or a PEFT adapter of one.

    The checkpoint's `architectures` decides the class. An adapter comes back as a `PeftModel` on its base model, and
    a SetFit model as a `SentenceClassifier`.

    Args:
        name_or_path: A Hub id or a folder.
        trust_pickle: Whether a SetFit model's pickled head may be opened.
        **kwargs: Those of `from_pretrained`. Remote code runs only with `trust_remote_code=True`.

    Raises:
        ModelError: The checkpoint cannot be read, or lacks weights that would then be random.
    """
    name = os.path.expanduser(name_or_path)  # noqa: PTH111 (a Path would lose the ./ of a folder's name)
    kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))  # None would ask on the terminal
    with loading_errors(name):
        # For an adapter, `pipeline()` passes a revision that it has resolved to a commit of the base model.
        where = {key: value for key, value in _hub_options(kwargs).items() if key != "subfolder"}
        kwargs["revision"] = where.get("revision") and resolve_revision(name, **where)
        config_file = find_file(name, "config.json", kwargs)
        adapter_file = find_file(name, "adapter_config.json", kwargs)
        if not (adapter_file or config_file):
            raise OSError("found neither config.json nor adapter_config.json")
        find, options = partial(find_file, name, kwargs=kwargs), kwargs | {"trust_pickle": trust_pickle}
        model: PreTrainedModel | None = load_sentence_classifier(name, find, options) if find("modules.json") else None
        if model is None and adapter_file:
            model = _load_adapter(name, has_config=config_file is not None, kwargs=kwargs)
        elif model is None:
            model = _load_whole(name, kwargs)
    setattr(model, _ORIGIN, _origin(name, adapter_file or config_file))
    return model


def load_model_and_tokenizer(
    model: ModelLike,
    tokenizer: TokenizerLike = None,
    *,
    revision: str | None = None,
    device: DeviceLike = None,
    dtype: str | torch.dtype | None = None,
    trust_pickle: bool = False,
    **hub: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load whichever of the two is not an object yet, by default onto the first accelerator and in its saved dtype.

    A model object stays where and as it is, unless `device` or `dtype` is given.
    """
    place, kind = choose_device(device), choose_dtype(dtype)
    if isinstance(model, str | os.PathLike):
        loaded = load_model(model, revision=revision, dtype=kind, trust_pickle=trust_pickle, **hub)
        cast(nn.Module, loaded).to(place)
        if dtype is None and is_emulated(loaded):
            logger.warning("This CPU has no fast %s, so the model's weights are widened to float32.", loaded.dtype)
            cast(nn.Module, loaded).float()
    else:
        loaded = from_setfit(model)
        without_wrapper(loaded)  # refuses what is no model
        if device is not None:
            cast(nn.Module, loaded).to(place)
        if isinstance(kind, torch.dtype):
            cast(nn.Module, loaded).to(kind)
    if isinstance(loaded, SentenceClassifier):  # its library has set the tokenizer's length and its case
        return loaded, loaded.tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        return loaded, load_tokenizer(os.path.expanduser(tokenizer), **hub)  # noqa: PTH111
    if tokenizer is not None:
        return loaded, tokenizer
    name, commit = origin_of(loaded)
    base = loaded.name_or_path if hasattr(loaded, "peft_config") else None
    if not (name := name or base):
        raise ModelError("This model object does not say where its tokenizer is. Pass tokenizer= with it.")
    return loaded, load_tokenizer(name, base=base, revision=commit or revision, **hub)


def without_wrapper(model: object) -> PreTrainedModel:
    """The transformers model inside a `PeftModel`, a compiled one or a parallel one. An adapter's layers stay in it."""
    inner: Any = model
    while not isinstance(inner, PreTrainedModel):
        if isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel):
            inner = inner.module
        elif "_orig_mod" in getattr(inner, "_modules", ()):
            inner = inner._orig_mod
        elif type(inner).__module__.startswith("peft.") and hasattr(inner, "base_model"):
            if getattr(getattr(inner, "active_peft_config", None), "is_prompt_learning", False):
                raise ModelError(
                    "Adapters that add virtual tokens are not supported. Use one that changes weights, as LoRA does."
                )
            inner = inner.base_model.model
        elif hasattr(inner, "transformers_model"):
            raise ModelError(f"A {type(inner).__name__} {_ONLY_EMBEDS}")
        else:
            raise ModelError(
                f"Expected a Hub id, a folder or a transformers model, but got {type(model).__name__}. For any other "
                "model, pass a function from a list of texts to their scores."
            )
    return inner


def load_tokenizer(name: str, *, base: str | None = None, **kwargs: Any) -> PreTrainedTokenizerBase:
    """Load the tokenizer saved at `name`. An adapter that has none uses that of its `base` model."""
    with loading_errors(name):
        if base and not any(find_file(name, file, kwargs) for file in ("tokenizer_config.json", "tokenizer.json")):
            name, kwargs = base, kwargs | {"revision": None}
        try:
            with hub_errors(f"the tokenizer of {name!r}"):
                return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **kwargs)
        except HubError:
            # A tokenizer lists its repository even when all its files are cached, and a dropped connection ends that.
            if find_file(name, "tokenizer_config.json", kwargs | {"local_files_only": True}) is None:
                raise
            return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **kwargs | {"local_files_only": True})


@contextmanager
def loading_errors(name: str, option: str = "model") -> Iterator[None]:
    """Turn the many ways in which `from_pretrained` fails into one short error."""
    check_model_location(name)
    try:
        yield
    except (KnnPipelineError, torch.OutOfMemoryError):
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".!")
        advice = (
            "The folder should hold what save_pretrained writes."
            if Path(name).is_dir()
            else f"No folder has that name, so it was taken for a Hub id: check its spelling ({option}= or "
            f"--{option}), the revision and the connection, and run `hf auth login` if it is private."
        )
        raise ModelError(f"Cannot load the {option} {name!r}: {cause}. {advice}") from error


def origin_of(model: PreTrainedModel) -> tuple[str | None, str | None]:
    """A model's Hub id or absolute path, and its commit. Only the local cache is asked, never the network."""
    if origin := vars(model).get(_ORIGIN):
        return origin[0], origin[1]
    if isinstance(model, SentenceClassifier):
        name, commit = origin_of(model.base_model)
        return (name, commit) if name and _holds_head(name) else (None, None)
    name = getattr(model, "name_or_path", None)
    if not name or hasattr(model, "peft_config"):  # the name of a model with an adapter is that of its base
        return None, None
    try:
        return _origin(name, None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json"))
    except HFValidationError:  # a folder that has gone since
        return None, None


def choose_device(device: DeviceLike) -> torch.device:
    """Read `device` as `pipeline()` does: None is the first accelerator, a number is one of them, -1 is the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return accelerator or torch.device("cpu")
    if str(device).lstrip("-").isdigit():
        number = int(str(device))
        device = "cpu" if number < 0 or accelerator is None else f"{accelerator.type}:{number}"
    present = "cpu" + (f" and {torch.accelerator.device_count()} of type {accelerator.type}" if accelerator else "")
    unavailable = ModelError(f"The device {device!r} (device= or --device) is not available. Here there is {present}.")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise unavailable from None
    if chosen.type != "cpu" and not (
        accelerator and chosen.type == accelerator.type and (chosen.index or 0) < torch.accelerator.device_count()
    ):
        raise unavailable
    return chosen


def choose_dtype(dtype: str | torch.dtype | None) -> str | torch.dtype:
    """A floating-point type, or `"auto"` for the checkpoint's own."""
    if dtype is None or dtype == "auto":
        return "auto"
    chosen = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(chosen, torch.dtype) or not chosen.is_floating_point:
        raise ModelError(f"Expected float32, bfloat16, float16 or auto (dtype= or --dtype), but got {dtype!r}.")
    return chosen


def _origin(name: str, config_file: object) -> tuple[str, str | None]:
    if Path(name).is_dir():
        return str(Path(name).resolve()), None
    folders = Path(config_file).parents if isinstance(config_file, str) else ()
    return name, next((folder.name for folder in folders if folder.parent.name == "snapshots"), None)


def _holds_head(name: str) -> bool:
    if Path(name).is_dir():
        return any((Path(name) / file).exists() for file in (HEAD_CONFIG, PICKLED_HEAD))
    return any(isinstance(try_to_load_from_cache(name, file), str) for file in (HEAD_CONFIG, PICKLED_HEAD))


def _hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in _HUB_OPTIONS if kwargs.get(key) is not None}


def find_file(name: str, filename: str, kwargs: dict[str, Any]) -> str | None:
    """The local path of one of a model's files, if it has that file."""
    path: str | None = cached_file(
        name,
        filename,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=filename == "config.json" and not _is_cached_adapter(name, kwargs),
        **_hub_options(kwargs),
    )
    return path


def _is_cached_adapter(name: str, kwargs: dict[str, Any]) -> bool:
    where = {key: kwargs.get(key) for key in ("cache_dir", "revision")}
    return not Path(name).is_dir() and isinstance(try_to_load_from_cache(name, "adapter_config.json", **where), str)


def load_config(name: str, kwargs: dict[str, Any]) -> PreTrainedConfig:
    """A checkpoint's config, fetched with those of `kwargs` that say from where."""
    options = {"trust_remote_code": kwargs["trust_remote_code"], **_hub_options(kwargs)}
    return cast(PreTrainedConfig, AutoConfig.from_pretrained(name, **options))


def _load_whole(name: str, kwargs: dict[str, Any]) -> PreTrainedModel:
    given = kwargs.get("config")
    config = given if isinstance(given, PreTrainedConfig) else load_config(name, kwargs)
    saved_as = config.architectures or []
    kind = next(filter(None, (kind_of(one, config) for one in saved_as)), None) if saved_as else "classifier"
    if kind is None:
        if task := other_task(saved_as[0]):
            raise ModelError(f"{name!r} is a {saved_as[0]}, which {task}")
        if find_file(name, "modules.json", kwargs):
            raise ModelError(f"{name!r} has no trained head, and {_ONLY_EMBEDS}")
        raise _untrained(name, f"it was saved as {saved_as[0]}")
    model, missing = _from_pretrained(kind, name, kwargs)
    if missing:
        raise _untrained(name, f"it has no weights for {', '.join(missing[:3])}")
    return model


def _from_pretrained(kind: str, name: str, kwargs: dict[str, Any]) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the names of the weights that the checkpoint did not give."""
    # The auto classes look for an adapter with these options alone, and would otherwise go online or to another cache.
    where = {key: kwargs[key] for key in ("cache_dir", "local_files_only") if kwargs.get(key)}
    options = {"adapter_kwargs": where} | kwargs | {"output_loading_info": True}
    model, report = AUTO_CLASSES[kind].from_pretrained(name, **options)
    return model, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])


def _load_adapter(name: str, *, has_config: bool, kwargs: dict[str, Any]) -> PreTrainedModel:
    if not is_peft_available():
        raise ModelError(f"{name!r} is a PEFT adapter, and loading it needs `pip install peft`.")
    from peft import PeftConfig, PeftModel, load_peft_weights

    hub = _hub_options(kwargs)
    adapter = PeftConfig.from_pretrained(name, **hub)
    saved = load_peft_weights(name, device="cpu", **hub)
    base = adapter.base_model_name_or_path
    if not base:
        raise ModelError(f"The adapter {name!r} names no base model: set base_model_name_or_path in its config.")
    base_kwargs = kwargs | {"revision": adapter.revision, "subfolder": ""}
    with loading_errors(base), without_load_report():
        config = kwargs.get("config") or (load_config(name, kwargs) if has_config else load_config(base, base_kwargs))
        kind = _ADAPTER_KINDS.get(adapter.task_type or "") or kind_of((config.architectures or [""])[0], config)
        if kind is None:
            raise _untrained(name, f"it is an adapter for the task {adapter.task_type}")
        # An adapter's config does not record the number of classes, but the shape of its head does.
        for key, weight in saved.items():
            last_layer = key.endswith((".classifier.weight", ".score.weight", "classifier.out_proj.weight"))
            if (last_layer or key.endswith("head.out_proj.weight")) and len(weight) != config.num_labels:
                config.num_labels = len(weight)
        # Tokens that were added for training, such as one for padding, are not in the base model.
        text = config.get_text_config()
        wanted = {name: getattr(text, name, None) for name in ("vocab_size", "pad_token_id")}
        original = load_config(base, base_kwargs).get_text_config()
        if wanted["vocab_size"] != getattr(original, "vocab_size", None):
            text.update({name: getattr(original, name, None) for name in wanted})
        model, missing = _from_pretrained(kind, base, base_kwargs | {"config": config, "ignore_mismatched_sizes": True})
        _fit_embeddings(model, saved, **wanted)
    if absent := [key for key in missing if f"base_model.model.{key}" not in saved]:
        raise _untrained(name, f"neither the adapter nor {base!r} has weights for {', '.join(absent[:3])}")
    return cast(PreTrainedModel, PeftModel.from_pretrained(model, name, **hub).eval())  # it stands in for one


def _fit_embeddings(
    model: PreTrainedModel, saved: dict[str, torch.Tensor], *, vocab_size: int | None, pad_token_id: int | None
) -> None:
    """Give the word embeddings as many rows as they had when the adapter was trained."""
    if (table := word_embeddings(model)) is None:
        return
    starts = tuple(f"base_model.model.{name}." for name, module in model.named_modules() if module is table)
    whole = (".weight", ".base_layer.weight", ".token_adapter.base_layer.weight")
    rows = [len(saved[key]) for start in starts for end in whole if (key := start[:-1] + end) in saved]
    if (size := max(rows, default=vocab_size)) not in (None, len(cast(torch.Tensor, table.weight))):
        model.resize_token_embeddings(size, mean_resizing=False)
        model.config.get_text_config().pad_token_id = pad_token_id


@contextmanager
def without_load_report() -> Iterator[None]:
    """Hide the report that the base model has no head, where one is about to be loaded or trained."""

    def keep(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    theirs = logging.getLogger("transformers.modeling_utils")
    theirs.addFilter(keep)
    try:
        yield
    finally:
        theirs.removeFilter(keep)


def _untrained(name: str, reason: str) -> ModelError:
    return ModelError(
        f"{name!r} has no trained head for classification or generation ({reason}), so its predictions would be "
        "random. Give a fine-tuned checkpoint (model= or --model), or make one: "
        f"knn-explain train DATA --model {name} --out FOLDER"
    )

"""A sentence-transformers encoder with a head, which is what a SetFit model is, as one transformers model.

It is saved without a pickle, and SetFit's own pickle is opened only with the user's leave.
"""

import copy
import hashlib
import io
import json
import os
import pickle
import shlex
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import SequenceClassifierOutput

from knn_pipeline.errors import ModelError
from knn_pipeline.types import Pooling

HEAD_CONFIG, LINEAR_HEAD, ESTIMATOR_HEAD = "config_head.json", "model_head.safetensors", "model_head.skops"
SETFIT_CONFIG, PICKLED_HEAD = "config_setfit.json", "model_head.pkl"
_POOLINGS: dict[str, Pooling] = {"cls": "first", "lasttoken": "last"}
_SENTENCE = "Was it good?"
_LONG = 10_000  # sentences, which is more than any encoder reads
_LEAST_PROBABILITY = 1e-9  # a forest gives exactly 0, whose logit is not finite
_PROBE_ROWS = 8
TRUST_VARIABLE = "KNN_PIPELINE_TRUST_PICKLE"
# The hashes of the heads that this process has had leave to open. The same bytes can do nothing new.
_TRUSTED_HEADS: set[bytes] = set()


class SentenceClassifierConfig(PreTrainedConfig):  # type: ignore[no-untyped-call]
    model_type = "sentence-classifier"


class SentenceClassifier(PreTrainedModel):  # type: ignore[no-untyped-call]
    """A sentence-transformers encoder and a fitted head, to give wherever a model is asked for.

    Its scores are the head's `predict_proba` of the encoder's `encode`. Neither of the two is changed.

    Args:
        encoder: A `SentenceTransformer`, or its Hub id or folder.
        head: A fitted scikit-learn classifier, or a SetFit model's head.
        labels: Names for classes that are numbers from 0, or for the outputs of a multi-label head.
        normalize_embeddings: Whether the head was fitted on `encode(..., normalize_embeddings=True)`.
    """

    config_class = SentenceClassifierConfig

    def __init__(
        self, encoder: Any, head: Any, *, labels: Sequence[str] | None = None, normalize_embeddings: bool = False
    ) -> None:
        if isinstance(encoder, str | os.PathLike):
            encoder = needed("sentence_transformers").SentenceTransformer(os.fspath(encoder))
        transformer = getattr(encoder, "transformers_model", None)
        if transformer is None or getattr(encoder[0], "auto_model", None) is not transformer:
            first = encoder[0] if isinstance(encoder, nn.Sequential) else encoder
            raise ModelError(
                f"Expected a SentenceTransformer that begins with a transformer, but got a {type(first).__name__}, "
                "which has no layers to take keys from."
            )
        width = encoder.get_embedding_dimension()
        module, classes, multi_label = head if isinstance(head, tuple) else as_module(head, width)
        super().__init__(_config(encoder.transformers_model.config, _names(classes, labels), multi_label=multi_label))
        self.encoder, self.classifier = encoder, module.to(encoder.device)
        self.normalize_embeddings = normalize_embeddings
        self.prefix: str = encoder.prompts.get(encoder.default_prompt_name) or ""
        features = encoder.preprocess([_SENTENCE], prompt=self.prefix or None)
        # The library has several settings for the length, so it is asked how much of a long text it keeps.
        self.max_length: int = encoder.preprocess([f"{_SENTENCE} " * _LONG])["input_ids"].shape[1]
        self._features = {name: value for name, value in features.items() if not isinstance(value, Tensor)}
        plain = self.tokenizer(self.prefix + _SENTENCE, truncation=True, max_length=self.max_length)
        if features["input_ids"].tolist() != [plain["input_ids"]]:
            raise ModelError("This encoder wraps a text in more than a prefix, as a chat does, and is not supported.")

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer: PreTrainedTokenizerBase = self.encoder.tokenizer
        return tokenizer

    @property
    def base_model(self) -> PreTrainedModel:
        transformer: PreTrainedModel = self.encoder.transformers_model
        return transformer

    @property
    def pooling(self) -> Pooling:
        modes = [getattr(module, "pooling_mode", None) for module in self.encoder]
        return next((_POOLINGS[mode] for mode in modes if mode in _POOLINGS), "mean")

    def settings(self) -> list[object]:
        """What changes the vectors or the scores without being a weight."""
        pooling = [(getattr(one, "pooling_mode", None), getattr(one, "include_prompt", None)) for one in self.encoder]
        side = self.tokenizer.truncation_side
        return [self.prefix, pooling, side, self.encoder.truncate_dim, self.normalize_embeddings]

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.get_input_embeddings()

    def forward(self, input_ids: Tensor, **inputs: Tensor) -> SequenceClassifierOutput:
        features = self.encoder({"input_ids": input_ids, **inputs, **self._features})
        embeddings = features["sentence_embedding"][:, : self.encoder.truncate_dim]
        if self.normalize_embeddings:
            embeddings = nn.functional.normalize(embeddings, dim=1)
        dtype = next((weight.dtype for weight in self.classifier.parameters()), torch.float32)
        return SequenceClassifierOutput(logits=self.classifier(embeddings.to(dtype)))

    def with_transformer(self, transformer: PreTrainedModel) -> Self:
        """The same pooling and head on another transformer."""
        return copy.deepcopy(self, {id(self.base_model): transformer, id(self.tokenizer): self.tokenizer})

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], **options: Any) -> Self:  # type: ignore[override]
        """Load what `save_pretrained` wrote, or a SetFit model, whose pickled head needs `trust_pickle=True`."""
        from knn_pipeline.models.transformer.loading import load_model  # which imports this module

        model = load_model(name_or_path, **options)
        if not isinstance(model, cls):
            raise ModelError(f"{os.fspath(name_or_path)!r} is a {type(model).__name__}. Give its name as model=.")
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:  # type: ignore[override]
        """Save as a sentence-transformers folder with the head beside it, and with no pickle."""
        folder, head = Path(save_directory).expanduser(), self.classifier
        is_estimator = isinstance(head, EstimatorHead)
        data = (
            needed("skops.io").dumps(head.estimator)
            if is_estimator
            else safetensors.torch.save({name: weight.contiguous() for name, weight in head.state_dict().items()})
        )
        self.encoder.save(str(folder), create_model_card=False, **options)
        (folder / (ESTIMATOR_HEAD if is_estimator else LINEAR_HEAD)).write_bytes(data)
        settings = {
            "head": "estimator" if is_estimator else "linear",
            "labels": list((self.config.id2label or {}).values()),
            "multi_label": self.config.problem_type == "multi_label_classification",
            "normalize_embeddings": self.normalize_embeddings,
        }
        (folder / HEAD_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def from_setfit(model: Any) -> Any:
    """A `SetFitModel` as a `SentenceClassifier`. Anything else comes back as it is."""
    if not (hasattr(model, "model_body") and hasattr(model, "model_head")):
        return model
    return SentenceClassifier(
        model.model_body, model.model_head, labels=model.labels, normalize_embeddings=model.normalize_embeddings
    )


def needed(module: str) -> ModuleType:
    """Import a library of the extra."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModelError(
            f"Sentence classifiers need {error.name}: pip install 'knn_pipeline[sentence-transformers]'"
        ) from error


def _names(classes: Sequence[object], labels: Sequence[str] | None) -> list[str]:
    if not labels or any(isinstance(one, str) for one in classes):
        return [str(one) for one in classes]
    numbers = [int(one) for one in classes if isinstance(one, int | float) and one in range(len(labels))]
    if len(numbers) < len(classes):
        raise ModelError(f"Expected labels= to name the head's classes {classes[:10]} by position, but got {labels}.")
    return [str(labels[number]) for number in numbers]


def _config(transformer: PreTrainedConfig, names: list[str], *, multi_label: bool) -> SentenceClassifierConfig:
    """The head's labels, with the transformer's sizes and the record of a saved pipeline."""
    text = transformer.get_text_config()
    kept = ("hidden_size", "vocab_size", "pad_token_id", "max_position_embeddings", "knn_explanation")
    return SentenceClassifierConfig(
        id2label=dict(enumerate(names)),
        label2id={name: number for number, name in enumerate(names)},
        problem_type="multi_label_classification" if multi_label else "single_label_classification",
        **{name: getattr(text, name) for name in kept if hasattr(text, name)},
    )


class EstimatorHead(nn.Module):
    """Any scikit-learn classifier with `predict_proba`. It has no gradient."""

    def __init__(self, estimator: Any, *, multi_label: bool) -> None:
        super().__init__()
        self.estimator, self.multi_label = estimator, multi_label

    def forward(self, embeddings: Tensor) -> Tensor:
        found = _probabilities(self.estimator, embeddings.detach().float().cpu().numpy())
        found = found.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        logits = np.log(found) - (np.log1p(-found) if self.multi_label else 0)
        return torch.from_numpy(logits).float().to(embeddings.device)

    def fitted_arrays(self) -> list[Tensor]:
        """What the estimator has learnt, for the fingerprint."""
        arrays: list[Tensor] = []

        class Collector(pickle.Pickler):
            def persistent_id(self, part: object) -> int | None:
                if not isinstance(part, np.ndarray) or part.dtype.kind != "f":
                    return None
                arrays.append(torch.tensor(np.nan_to_num(part).clip(-1e30, 1e30).astype(np.float32).ravel()))
                return 0

        Collector(io.BytesIO()).dump(self.estimator)
        return arrays


def linear_head(weight: Tensor, bias: Tensor) -> nn.Linear:
    head = nn.Linear(weight.shape[1], len(weight), device="meta")
    head.load_state_dict({"weight": weight.detach().float(), "bias": bias.detach().float()}, assign=True)
    return head


def as_module(head: Any, width: int) -> tuple[nn.Linear | EstimatorHead, list[object], bool]:
    """A module for a fitted `head` of embeddings of this `width`, its classes, and whether it is multi-label."""
    if type(head).__name__ == "SetFitHead":
        scale = head.temperature + head.eps
        bias = torch.zeros(head.linear.out_features) if head.linear.bias is None else head.linear.bias
        return linear_head(head.linear.weight / scale, bias / scale), list(range(len(bias))), bool(head.multitarget)
    name = type(head).__name__
    if not hasattr(head, "predict_proba"):
        raise ModelError(
            f"Expected a head with predict_proba, but {name} gives no probabilities. Use LogisticRegression, or fit "
            "it inside sklearn.calibration.CalibratedClassifierCV."
        )
    probe = np.random.default_rng(0).random((_PROBE_ROWS, width), dtype=np.float32) / width**0.5
    try:
        expected, multi_label = _probabilities(head, probe), np.ndim(head.predict(probe)) == 2
    except (ValueError, AttributeError, IndexError) as error:
        raise ModelError(
            f"The head, a {name}, cannot classify this encoder's embeddings of {width} dimensions: "
            f"{str(error).splitlines()[0]} Fit it on what the encoder's encode() gives."
        ) from error
    classes = list(range(expected.shape[1])) if multi_label else np.asarray(head.classes_).tolist()
    if (linear := _as_linear(head, multi_label=multi_label)) is not None:
        logits = linear(torch.from_numpy(probe)).detach()
        if np.allclose((logits.sigmoid() if multi_label else logits.softmax(1)).numpy(), expected, atol=1e-5):
            return linear, classes, multi_label
    return EstimatorHead(head, multi_label=multi_label), classes, multi_label


def _as_linear(head: Any, *, multi_label: bool) -> nn.Linear | None:
    """Logistic regression as a layer, which keeps far-out log-odds exact, has a gradient, and needs no pickle."""
    parts = getattr(head, "estimators_", [head]) if multi_label else [head]
    if not all(type(part).__name__.startswith("LogisticRegression") for part in parts):
        return None
    if not all(isinstance(part.coef_, np.ndarray) and part.coef_.shape == parts[0].coef_.shape for part in parts):
        return None
    weight = torch.tensor(np.concatenate([part.coef_ for part in parts]))
    bias = torch.tensor(np.concatenate([np.broadcast_to(part.intercept_, len(part.coef_)) for part in parts]))
    if len(weight) == 1 and not multi_label:
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    return linear_head(weight, bias)


def _probabilities(estimator: Any, embeddings: NDArray[np.float32]) -> NDArray[np.float64]:
    found = estimator.predict_proba(embeddings)
    if isinstance(found, list):  # one (n, 2) table for each label
        found = np.stack([table[:, 1] for table in found], axis=1)
    return np.asarray(found, dtype=np.float64)


class _Settings(BaseModel):
    """`config_head.json`, or the part of it that `config_setfit.json` has."""

    head: str = "pickle"
    labels: list[str | int] | None = None
    multi_label: bool = False
    normalize_embeddings: bool = False


def load_sentence_classifier(
    name: str, find: Callable[[str], str | None], options: dict[str, Any]
) -> SentenceClassifier | None:
    """The model at `name`, or None if it has no head of this kind.

    Args:
        find: Gives the local path of one of the model's files, if it has that file.
        options: Those of `from_pretrained`, and `trust_pickle`.
    """
    # SetFit's head goes first: when SetFit saves a model again, it leaves our older head in the folder.
    is_setfit = find(PICKLED_HEAD) is not None
    path = find(SETFIT_CONFIG if is_setfit else HEAD_CONFIG)
    if path is None and not is_setfit:
        return None
    settings = _Settings.model_validate(json.loads(Path(path).read_bytes()) if path else {})
    labels = [str(label) for label in settings.labels or ()]
    filename = {"linear": LINEAR_HEAD, "estimator": ESTIMATOR_HEAD}.get(settings.head, PICKLED_HEAD)
    if (path := find(filename)) is None:
        raise OSError(f"found no {filename}")
    data = Path(path).read_bytes()
    digest, allowed = hashlib.sha256(data).digest(), options.get("trust_pickle") or options.get("trust_remote_code")
    if trusted := bool(allowed) or digest in _TRUSTED_HEADS or _is_named_as_trusted(name):
        _TRUSTED_HEADS.add(digest)
    if filename == PICKLED_HEAD:
        head = _unpickled(data, name, trusted=trusted)
    elif filename == LINEAR_HEAD:
        tensors = safetensors.torch.load(data)
        head = linear_head(tensors["weight"], tensors["bias"]), range(len(tensors["bias"])), settings.multi_label
    else:
        estimator = EstimatorHead(_from_skops(data, name, trusted=trusted), multi_label=settings.multi_label)
        head = estimator, range(len(labels)), settings.multi_label
    encoder = needed("sentence_transformers").SentenceTransformer(
        name,
        device="cpu",
        cache_folder=options.get("cache_dir"),
        local_files_only=bool(options.get("local_files_only")),
        model_kwargs={"dtype": options.get("dtype") or "auto"},
        **{key: options.get(key) for key in ("revision", "token", "trust_remote_code")},
    )
    model = SentenceClassifier(encoder, head, labels=labels, normalize_embeddings=settings.normalize_embeddings)
    model.train(False)
    return model


def _is_named_as_trusted(name: str) -> bool:
    """The variable names models, rather than saying yes, since a stranger's datastore chooses its own model."""
    names = [part.strip() for part in os.environ.get(TRUST_VARIABLE, "").split(",") if part.strip()]
    if not Path(name).is_dir():
        return name in names
    return any(Path(part).expanduser().resolve() == Path(name).resolve() for part in names)


def _unpickled(data: bytes, name: str, *, trusted: bool) -> Any:
    if not trusted:
        raise _needs_trust(name, f"is a pickle ({PICKLED_HEAD}), and opening one can run any code")
    import joblib

    try:
        return joblib.load(io.BytesIO(data))
    except ModuleNotFoundError as error:
        raise ModelError(f"The head of {name!r} needs the package {error.name}. Install it.") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise OSError(f"{PICKLED_HEAD} cannot be read ({error!r:.200})") from error


def _from_skops(data: bytes, name: str, *, trusted: bool) -> Any:
    skops = needed("skops.io")
    unknown = skops.get_untrusted_types(data=data)
    if unknown and not trusted:
        raise _needs_trust(name, f"holds types that skops does not vouch for ({', '.join(unknown)})")
    return skops.loads(data, trusted=unknown)


def _needs_trust(name: str, reason: str) -> ModelError:
    return ModelError(
        f"The head of {name!r} {reason}. If you trust its author, pass trust_pickle=True to build, discover or "
        "load, or model_kwargs={'trust_pickle': True} to pipeline. For the command, set the "
        f"environment variable {TRUST_VARIABLE}={shlex.quote(name)}"
    )

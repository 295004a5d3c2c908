"""Loads a sentence classifier's folder or repository. A pickle is opened only with the user's leave."""

import hashlib
import io
import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel

from knn_pipeline.errors import ModelError
from knn_pipeline.models.transformer import sentence_classifier as files
from knn_pipeline.models.transformer.sentence_classifier import EstimatorHead, SentenceClassifier, linear_head, needed

TRUST_VARIABLE = "KNN_PIPELINE_TRUST_PICKLE"
# The hashes of the heads that this process has had leave to open. The same bytes can do nothing new.
_TRUSTED_HEADS: set[bytes] = set()

Find = Callable[[str], str | None]


class _Settings(BaseModel):
    """`config_head.json`, or the part of it that `config_setfit.json` has."""

    head: str = "pickle"
    labels: list[str | int] | None = None
    multi_label: bool = False
    normalize_embeddings: bool = False


def load_sentence_classifier(name: str, find: Find, options: dict[str, Any]) -> SentenceClassifier | None:
    """The model at `name`, or None if it has no head of this kind.

    Args:
        find: Gives the local path of one of the model's files, if it has that file.
        options: Those of `from_pretrained`, and `trust_pickle`.
    """
    # SetFit's head goes first: when SetFit saves a model again, it leaves our older head in the folder.
    is_setfit = find(files.PICKLED_HEAD) is not None
    path = find(files.SETFIT_CONFIG if is_setfit else files.HEAD_CONFIG)
    if path is None and not is_setfit:
        return None
    settings = _Settings.model_validate(json.loads(Path(path).read_bytes()) if path else {})
    labels = [str(label) for label in settings.labels or ()]
    filename = {"linear": files.LINEAR_HEAD, "estimator": files.ESTIMATOR_HEAD}.get(settings.head, files.PICKLED_HEAD)
    if (path := find(filename)) is None:
        raise OSError(f"found no {filename}")
    data = Path(path).read_bytes()
    digest, allowed = hashlib.sha256(data).digest(), options.get("trust_pickle") or options.get("trust_remote_code")
    if trusted := bool(allowed) or digest in _TRUSTED_HEADS or _is_named_as_trusted(name):
        _TRUSTED_HEADS.add(digest)
    if filename == files.PICKLED_HEAD:
        head = _unpickled(data, name, trusted=trusted)
    elif filename == files.LINEAR_HEAD:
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
        raise _needs_trust(name, f"is a pickle ({files.PICKLED_HEAD}), and opening one can run any code")
    import joblib

    try:
        return joblib.load(io.BytesIO(data))
    except ModuleNotFoundError as error:
        raise ModelError(f"The head of {name!r} needs the package {error.name}. Install it.") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise OSError(f"{files.PICKLED_HEAD} cannot be read ({error!r:.200})") from error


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

"""Whatever a user gives as `model=`, as an `Encoder`. Each kind of model has one case here.

A string is always a folder or a Hub id. Datastores and reports hold such strings, so none may name code or an address.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from knn_pipeline.models.function import Function
from knn_pipeline.models.interface import Encoder, Predictor
from knn_pipeline.models.paired import Paired
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.options import prompt_of
from knn_pipeline.types import ModelIdentity, ModelLike


def as_encoder(model: ModelLike, *, embedder: str | ModelIdentity | None = None, **options: Any) -> Encoder:
    """`options` are those of `TransformersModel.load`. `embedder` gives the vectors of a model that has none."""
    if isinstance(model, Encoder):
        return model
    if stock := parts_of_pipeline(model):
        model, options["tokenizer"] = stock["model"], stock["tokenizer"]
        options["prompt"] = options.get("prompt") or prompt_of(stock)
    if gives_only_scores(model):
        hub = {name: options[name] for name in ("token", "cache_dir", "local_files_only") if options.get(name)}
        paired = Paired(
            model if isinstance(model, Predictor) else Function(model), embedder, options.get("device"), hub
        )
        return paired.configured(options.get("prompt"), options.get("max_length"))
    return TransformersModel.load(model, **options)


def gives_only_scores(model: object) -> bool:
    """Whether this is a function, an estimator or a `Predictor`, rather than weights that can be looked into."""
    if isinstance(model, nn.Module | TransformersModel) or hasattr(model, "model_body") or parts_of_pipeline(model):
        return False
    return callable(model) or hasattr(model, "predict") or hasattr(model, "predict_proba")


def parts_of_pipeline(model: Any) -> dict[str, Any]:
    """The model, tokenizer and candidate labels of one of transformers' own pipelines. A subclass is a function."""
    if not type(model).__module__.startswith("transformers.pipelines.") or not isinstance(model.model, PreTrainedModel):
        return {}
    given = model._preprocess_params | model._postprocess_params
    asking = {name: given[name] for name in ("candidate_labels", "hypothesis_template", "multi_label") if name in given}
    return {"model": model.model, "tokenizer": model.tokenizer, **asking}

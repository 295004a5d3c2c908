"""The table of architectures whose blocks are known, so that batches may be padded and work may be skipped.

A model of any other type is traced, and runs as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from transformers import PreTrainedConfig, PreTrainedModel

from knn_pipeline.errors import ModelError
from knn_pipeline.types import Pooling

Kind = Literal["classifier", "causal_lm", "seq2seq_lm"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Where the hidden vectors of one family of models are read. Paths are dotted, as in `named_modules()`.

    Attributes:
        blocks: The blocks, from `model.base_model`, with `*` for their number: `"encoder.layer.*"`.
        ffn: From a block, the module whose first argument is the feed-forward network's input, (batch, tokens, hidden).
        output: From a block, the module that returns the block's output. By default it is the block itself.
        pooling: What the classification head reads, or a function of the config that says so.
        head: From the model, the module that turns the last token's vector into logits. Give it when `pooling` is
            `"last"`, so that batches need no padding token. By default the model's own forward pass gives the logits.
        depth: The number of layers as a function of the config, for models that run the same block several times.
        position_wise: Whether all that follows `ffn` in a block treats each token alone and is then added to the
            residual stream. If so, the last feed-forward network runs on the pooled token only.
    """

    blocks: str
    ffn: str
    output: str = ""
    pooling: Pooling | Callable[[PreTrainedConfig], Pooling] = "first"
    head: str | None = None
    depth: Callable[[PreTrainedConfig], int] | None = None
    position_wise: bool = False


_TABLE: dict[str, Architecture] = {}


def register_architecture(model_type: str, architecture: Architecture) -> None:
    """Say where the blocks are in models whose `config.model_type` is `model_type`, in this process.

    It replaces an earlier row, or what would be found by tracing the model.
    """
    _TABLE[model_type] = architecture


def _add(model_types: str, **fields: Any) -> None:
    for model_type in model_types.split():
        register_architecture(model_type, Architecture(position_wise=True, **fields))


_add("bert roberta xlm-roberta camembert electra deberta-v2 mpnet", blocks="encoder.layer.*", ffn="intermediate")
_add("distilbert", blocks="transformer.layer.*", ffn="ffn")
_add(
    "albert",
    blocks="encoder.albert_layer_groups.*.albert_layers.*",
    ffn="ffn",
    depth=lambda config: config.num_hidden_layers * config.inner_group_num,
)
_add(
    "modernbert",
    blocks="layers.*",
    ffn="mlp",
    pooling=lambda config: "mean" if config.classifier_pooling == "mean" else "first",
)
_add("gpt2", blocks="h.*", ffn="mlp", pooling="last", head="score")
_add("llama mistral qwen2 qwen3 gemma2 phi3", blocks="layers.*", ffn="mlp", pooling="last", head="score")
_add("bart", blocks="decoder.layers.*", ffn="fc1", pooling="last", head="classification_head")
_add("t5 mt5", blocks="decoder.block.*", ffn="layer.2.DenseReluDense", pooling="last", head="classification_head")


_BUILT_IN = dict(_TABLE)


def architecture_of(config: PreTrainedConfig) -> Architecture | None:
    """The table's row for a model, if it has one."""
    return _TABLE.get(config.model_type)


def is_registered(config: PreTrainedConfig) -> bool:
    """Whether the model's row is the user's, and so may describe code from anywhere."""
    return architecture_of(config) is not _BUILT_IN.get(config.model_type)


def kind_of(class_name: str, config: PreTrainedConfig) -> Kind | None:
    """What a model class does, by the naming convention of transformers. None for any other task."""
    if class_name.endswith(("ForSequenceClassification", "SentenceClassifier")):
        return "classifier"
    if class_name.endswith(("ForCausalLM", "LMHeadModel")):
        return "causal_lm"
    if class_name.endswith("ForConditionalGeneration"):  # Decoders that also take images are named so too.
        return "seq2seq_lm" if config.is_encoder_decoder else "causal_lm"
    return None


def other_task(class_name: str) -> str | None:
    """For a class with a head that answers something other than one label for a text, the end of a refusal."""
    tasks = {
        "ForTokenClassification": "labels each token, as in named-entity recognition",
        "ForQuestionAnswering": "picks a span as the answer to a question",
        "ForMultipleChoice": "chooses among several texts",
        "ForImageClassification": "classifies images",
        "ForAudioClassification": "classifies sound",
    }
    task = next((task for ending, task in tasks.items() if ending in class_name), None)
    return task and f"{task}. Only a model that gives one prediction for a whole text can be explained."


def kind_of_model(model: PreTrainedModel) -> Kind:
    """What a model does, judged by its class or by one that its class inherits from."""
    for ancestor in type(model).__mro__:
        if kind := kind_of(ancestor.__name__, model.config):
            return kind
    if task := other_task(type(model).__name__):
        raise ModelError(f"This {type(model).__name__} {task}")
    raise ModelError(
        f"Expected a sequence classifier or a language model, but got a {type(model).__name__}. Load a fine-tuned "
        "checkpoint with AutoModelForSequenceClassification, AutoModelForCausalLM or AutoModelForSeq2SeqLM."
    )


def start_token(model: PreTrainedModel) -> int:
    """The token with which a sequence-to-sequence model's decoder begins."""
    configs = (model.config, model.generation_config)
    tokens = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in configs)
    return next((token for token in tokens if token is not None), 0)

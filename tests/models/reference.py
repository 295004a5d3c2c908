"""The slow, plain way: one unpadded input at a time through the model's own forward pass."""

from contextlib import ExitStack, contextmanager
from itertools import product

import numpy as np
import torch
from transformers import PreTrainedModel

from knn_pipeline.models.loading import as_encoder
from knn_pipeline.types import Representation, TextInput

INPUTS = [
    TextInput("A very long review. " + "The parcel came late and the box was broken. " * 6),
    TextInput("It is good"),
    TextInput("A man is playing.", "The dog sleeps, and so does the cat."),
    TextInput("It is bad"),
    TextInput("Two [SEP] ends, and one more [SEP]"),
    TextInput("It is good"),
]

_FIRST_LINEAR = (
    "intermediate.dense",
    ".lin1",
    "layers.0.ffn",
    "mlp.Wi",
    ".c_fc",
    ".gate_proj",
    ".gate_up_proj",
    ".fc1",
)
_FIRST_LINEAR += (".wi", ".wi_0")
_BLOCKS = ("Layer", "Block")


def encoder_for(model, tokenizer=None, **options):
    """The `Predictor` and `Embedder` that the package makes of a model."""
    return as_encoder(model, tokenizer=tokenizer, **options)


def same_model(one, other):
    return one.difference(other.identity) is None


@contextmanager
def modules_called():
    """Every torch module that runs in this block, with its arguments. No model is changed, so none runs otherwise."""
    calls = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, args: calls.append((module, args))):
        yield calls


def batch_shapes(encoder, inputs, **options):
    """The (rows, tokens) of each batch that predicting takes, and whether the model's own `forward` ran."""
    encoder.predict(inputs[:1])  # The first call also makes trial passes.
    with modules_called() as calls:
        encoder.predict(inputs, **options)
    tables = [(module, args) for module, args in calls if isinstance(module, torch.nn.Embedding)]
    words = min((module for module, _ in tables), key=lambda one: abs(one.num_embeddings - len(encoder.tokenizer)))
    shapes = [tuple(args[0].shape) for module, args in tables if module is words]
    return shapes, any(isinstance(module, PreTrainedModel) for module, _ in calls)


def batching(encoder):
    """How a long and a short text run: by the package's own pass, in one padded batch, or apart."""
    shapes, own_code = batch_shapes(encoder, INPUTS[:2])
    return "apart" if shapes[0][0] == 1 else "padded" if own_code else "packed"


def every_representation(layers=2):
    combinations = product(range(1, layers + 1), ("ffn_input", "ffn_output"), ("first", "mean", "last"))
    return [Representation(*combination) for combination in combinations]


@torch.no_grad()
def plain_pass(model, **inputs):
    """The logits, and every layer's (tokens, hidden) states. It finds the modules without the table under test."""
    states = {"ffn_input": [], "ffn_output": []}
    stack = model.get_decoder() if model.config.is_encoder_decoder else model.base_model
    with ExitStack() as hooks:
        for name, module in stack.named_modules():
            if name.endswith(_FIRST_LINEAR):
                hook = module.register_forward_pre_hook(lambda _, args: states["ffn_input"].append(args[0][0]))
                hooks.enter_context(hook)
            elif type(module).__name__.endswith(_BLOCKS) and name[-1].isdigit():
                hook = module.register_forward_hook(
                    lambda _, __, out: states["ffn_output"].append((out[0] if isinstance(out, tuple) else out)[0])
                )
                hooks.enter_context(hook)
        return model(**inputs).logits[0], states


def pooled(states, representation):
    hidden = states[representation.site][representation.layer - 1].float()
    return {"first": hidden[0], "mean": hidden.mean(0), "last": hidden[-1]}[representation.pooling].numpy()


def classify_plainly(model, tokenizer, inputs, representations):
    """Logits (n, classes) and vectors (n, hidden)."""
    passes = [plain_pass(model, **tokenizer(*item, return_tensors="pt")) for item in inputs]
    vectors = {r: np.stack([pooled(states, r) for _, states in passes]) for r in representations}
    return torch.stack([logits for logits, _ in passes]).float(), vectors


def assert_vectors_close(actual, expected, tolerance=2e-5):
    assert actual
    for representation, table in actual.items():
        scale = np.abs(expected[representation]).max()
        assert table.dtype == np.float32
        np.testing.assert_allclose(table, expected[representation], atol=tolerance * scale, err_msg=str(representation))

"""The slow, plain way: one unpadded input at a time through the model's own forward pass."""

from contextlib import ExitStack
from itertools import product

import numpy as np
import torch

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

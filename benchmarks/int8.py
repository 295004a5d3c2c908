"""Would int8 or ONNX Runtime make `precision="fast"` faster on a CPU without bfloat16, and pass its probe?

python -m benchmarks.int8 [--model MODEL]

It needs `onnx` and `onnxruntime`. Each contender gets the same padded batches of the built-in example's reviews, and
`exact` is this package's own pass. Scales are calibrated on other rows than those of the probe.
"""

import copy
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import typer
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from benchmarks.speed.timing import hardware, race
from knn_pipeline.example import REVIEWS
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.precision import PROBE_ROWS, neighbors_hold
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.tables import read_table
from knn_pipeline.types import Representation, TextInput
from knn_pipeline.views.terminal import print_json

BATCH = 16


class Keyed(nn.Module):
    """The logits, and the first token's vector after each block."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(input_ids=ids, attention_mask=mask, output_hidden_states=True)
        return output.logits, torch.stack([hidden[:, 0] for hidden in output.hidden_states[1:]], dim=1)


class SmoothedInt8(nn.Module):
    """SmoothQuant (Xiao et al., 2023) with a scale for each token and each output.

    The weights get 7 bits, since the sums of 8-bit pairs overflow on a processor without VNNI.
    """

    def __init__(self, layer: nn.Linear, largest_inputs: Tensor) -> None:
        super().__init__()
        self.smoothing = (layer.weight.abs().amax(0) / largest_inputs.clamp(min=1e-5)).sqrt()
        weight = layer.weight / self.smoothing
        self.scales, self.bias = weight.abs().amax(1) / 63, layer.bias
        self.weight = torch.ops.onednn.qlinear_prepack((weight / self.scales[:, None]).round().to(torch.int8), None)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(end_dim=-2) * self.smoothing
        scale = rows.abs().amax(1, keepdim=True) / 127
        rounded, zeros = rows.div_(scale).add_(128.5).to(torch.uint8), torch.zeros(len(self.scales), dtype=torch.long)
        product = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, 128, self.weight, self.scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, product, scale).unflatten(0, inputs.shape[:-1])


def smoothed(model: nn.Module, calibration: tuple[Tensor, Tensor]) -> nn.Module:
    model, largest = copy.deepcopy(model), {}
    for name, layer in model.base_model.named_modules():
        if isinstance(layer, nn.Linear) and "pooler" not in name:
            layer.register_forward_pre_hook(lambda _, x, name=name: largest.update({name: x[0].abs().amax((0, 1))}))
    model(*calibration)
    for name, inputs in largest.items():
        model.base_model.set_submodule(name, SmoothedInt8(model.base_model.get_submodule(name), inputs))
    return Keyed(model)


def session(path: Path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    opened = onnxruntime.InferenceSession(path, options)
    return lambda ids, mask: opened.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})


@torch.no_grad()
def main(model: str = EXAMPLE_MODEL, rounds: int = 3) -> None:
    encoder, reviews = TransformersModel.load(model), read_table(REVIEWS).texts("text")
    reviews = np.random.default_rng(0).permutation(reviews).tolist()
    texts = sorted(reviews[:PROBE_ROWS], key=lambda text: len(encoder.tokenizer.tokenize(text)))

    def tokens(some: list[str]) -> tuple[Tensor, Tensor]:
        batch = encoder.tokenizer(some, padding=True, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    def run(contender) -> list[np.ndarray]:
        outputs = [contender(*tokens(texts[start : start + BATCH])) for start in range(0, len(texts), BATCH)]
        return [np.concatenate(part) for part in zip(*outputs, strict=True)]

    calibration, plain = tokens(reviews[-32:]), Keyed(encoder.model).eval()
    contenders = {"smoothed int8": smoothed(encoder.model, calibration)}
    with tempfile.TemporaryDirectory() as folder:
        whole, small = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        axes = {name: {0: "rows", 1: "tokens"} for name in ("ids", "mask")}
        torch.onnx.export(plain, calibration, whole, input_names=list(axes), dynamic_axes=axes, dynamo=False)
        quantize_dynamic(whole, small, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
        contenders |= {"ONNX Runtime float32": session(whole), "ONNX Runtime int8": session(small)}

    last = [Representation(encoder.num_layers, "ffn_output", "first")]
    calls = {name: partial(run, contender) for name, contender in contenders.items()}
    calls["exact"] = partial(encoder.encode, [TextInput(text) for text in texts], last)
    outputs, (logits, keys) = {name: call() for name, call in calls.items()}, run(plain)
    timed = race({name: lambda _, call=call: call() for name, call in calls.items()}, rounds=rounds)
    figures = {
        name: {
            "times_exact": timed.speedup(name, over="exact"),
            "largest_logit_change": float(abs(outputs[name][0] - logits).max()),
            "layers_that_pass": [
                i + 1 for i in range(encoder.num_layers) if neighbors_hold(keys[:, i], outputs[name][1][:, i])
            ],
        }
        for name in contenders
    }
    print_json({"hardware": hardware(encoder.device), **figures})


if __name__ == "__main__":
    typer.run(main)

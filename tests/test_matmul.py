import copy
import pickle

import pytest
import torch

from knn_pipeline import matmul

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(params=[False, pytest.param(True, marks=needs_onednn)])
def either_library(request, override):
    override(prefers_onednn=lambda: request.param)


@pytest.mark.parametrize("rows", [0, 1, 37])
@pytest.mark.parametrize("with_bias", [True, False])
def test_products_equal_those_in_float64(either_library, rows, with_bias):
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, generator=generator) for shape in [(rows, 512), (300, 256), (300,)])
    found = matmul.linear(inputs[:, ::2], weight, bias if with_bias else None)
    expected = inputs[:, ::2].double() @ weight.double().T + bias * with_bias
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-5)


def test_a_callers_autocast_is_heeded(either_library):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert matmul.linear(torch.ones(2, 256), torch.ones(256, 256), None).dtype == torch.bfloat16


@pytest.mark.parametrize("prepacked", [False, True])
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("with_bias", [True, False])
def test_a_rounded_layer_and_its_copies_equal_the_plain_one(monkeypatch, prepacked, gelu, with_bias):
    if prepacked and not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        pytest.skip("needs oneDNN's bfloat16")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", prepacked)
    torch.manual_seed(0)
    layer = torch.nn.Linear(96, 130, bias=with_bias).requires_grad_(False)
    fast = matmul.RoundedLinear(layer, torch.bfloat16, gelu)
    for rows, one in zip([1, 37, 3000], [fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))], strict=True):
        inputs = torch.randn(rows, 192).bfloat16()[:, ::2]
        expected = layer(inputs.float())
        expected = torch.nn.functional.gelu(expected) if gelu else expected
        torch.testing.assert_close(one(inputs).float(), expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(11, 11), (1, 11), (1, 1), (40, 40)])
def test_attention_in_16_bits_stays_precise_where_scores_are_large(monkeypatch, onednn, queries, keys):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    torch.manual_seed(0)
    q, k, v = ((torch.randn(9, n, 12, 64) + shift).bfloat16() for n, shift in [(queries, 2), (keys, 2), (keys, 0)])
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    expected = ((q.double() @ k.double().mT) / 8).softmax(3) @ v.double()
    torch.testing.assert_close(matmul.attention(q, k, v).double(), expected, atol=0.03, rtol=0)

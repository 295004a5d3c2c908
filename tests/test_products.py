import pytest
import torch

from knn_pipeline import products

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(params=[False, pytest.param(True, marks=needs_onednn)])
def either_library(request, monkeypatch):
    monkeypatch.setattr(products, "_prefers_onednn", lambda: request.param)


@pytest.mark.parametrize("rows", [0, 1, 37])
@pytest.mark.parametrize("with_bias", [True, False])
def test_products_equal_those_in_float64(either_library, rows, with_bias):
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, generator=generator) for shape in [(rows, 512), (300, 256), (300,)])
    found = products.linear(inputs[:, ::2], weight, bias if with_bias else None)
    expected = inputs[:, ::2].double() @ weight.double().T + bias * with_bias
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-5)


def test_a_callers_autocast_is_heeded(either_library):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert products.linear(torch.ones(2, 256), torch.ones(256, 256), None).dtype == torch.bfloat16

import pytest
import torch

from knn_pipeline.models.transformer import precision


@pytest.fixture
def bfloat16_cpu(monkeypatch):
    """Take the fast path on any CPU. Where it has no bfloat16, torch emulates it."""
    monkeypatch.setattr(precision, "fast_dtype", lambda model: torch.bfloat16)

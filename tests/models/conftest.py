import pytest
import torch


@pytest.fixture
def bfloat16_cpu(override):
    """Take the fast path on any CPU. Where it has no bfloat16, torch emulates it."""
    override(fast_dtype=lambda model: torch.bfloat16)

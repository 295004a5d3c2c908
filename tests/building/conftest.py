import pytest


@pytest.fixture
def without_passages(override):
    """Builds store no passages, which have no part in the vote on whole texts and take much of a small build's time."""
    override(store_passages=lambda contents, *_: contents)

import pytest

from knn_pipeline.datastore.building import fitting


@pytest.fixture
def without_passages(monkeypatch):
    """Builds store no passages, which have no part in the vote on whole texts and take much of a small build's time."""
    monkeypatch.setattr(fitting, "with_passages", lambda contents, *_: contents)

"""Labelled rows with their keys: building, searching, voting, the stored format and the Hub."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from knn_pipeline.datastore.store import Datastore as Datastore


def __getattr__(name: str) -> Any:
    """`Datastore` loads on first use, so that the command can read a manifest without importing torch."""
    if name != "Datastore":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from knn_pipeline.datastore.store import Datastore

    return Datastore

"""The web app. Gradio is slow to import, so only a call of `serve` loads it."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from knn_pipeline.datastore.storage.manifest import holds_datastore
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.options import Location, ServeOptions, StoredModel, options_of, with_options
from knn_pipeline.pipeline import load

if TYPE_CHECKING:
    import gradio

logger = logging.getLogger(__name__)


@with_options
def serve(
    datastore: Datastore | Location | None = None,
    *,
    auth: tuple[str, str] | Sequence[tuple[str, str]] | None = None,
    block: bool = True,
    **options: Unpack[ServeOptions],
) -> "gradio.Blocks":
    """Run the web app for a datastore, or for the built-in example.

    Args:
        auth: A user's name and password, or several such pairs. The page and its routes then need a login.
        block: Whether to serve until interrupted. Otherwise the app runs, at its `local_url`, until its `close()`.
    """
    revision, workspace, allow_edit = options["revision"], options["workspace"], options["allow_edit"]
    if datastore is None and (options["model"] is not None or revision is not None):
        raise KnnPipelineError(
            "A model or a revision needs a datastore (--datastore, KNN_DATASTORE). Build one with\n"
            "  knn-explain build DATA --model MODEL --label-column COLUMN --out STORE"
        )
    from knn_pipeline.app.page import Page, is_loopback
    from knn_pipeline.app.site import Website
    from knn_pipeline.app.work.workspace import default_root

    on_a_space = "SPACE_ID" in os.environ
    host = options["host"] or os.environ.get("GRADIO_SERVER_NAME") or "127.0.0.1"
    users, is_local = _users(auth), is_loopback(host) and not on_a_space
    if allow_edit and not is_local and not users:
        raise KnnPipelineError(
            "With allow_edit= (--allow-edit) on a host other than loopback, anyone who reaches the page could change "
            "the datastore. Add a login with auth= (--auth)."
        )
    if not (is_local or users or on_a_space):
        logger.warning("Anyone who reaches %s can read the stored examples. auth= (--auth) adds a login.", host)
    editable = _folder_of(datastore) if allow_edit else None
    pipeline = load(datastore, revision=revision, **options_of(StoredModel, options))
    if pipeline.datastore is None:
        raise KnnPipelineError("The page names reasons, so it needs this model's datastore= (--datastore).")
    site = Website(
        pipeline=pipeline, is_example=datastore is None, allow_build=options["allow_build"], editable=editable
    )
    folder = Path(workspace).expanduser() if workspace else None if on_a_space else default_root(site)
    page = Page(site, workspace=folder, for_owner=is_local)
    page.listen(host=host, port=options["port"], auth=users)
    if folder is not None:
        logger.info("Work is kept in %s", page.answering.workspaces.root)
    print(f"The app is running at {page.local_url}", flush=True)
    if block:
        try:
            page.block_thread()
        finally:
            page.close(verbose=False)
    return page


def _users(auth: tuple[str, str] | Sequence[tuple[str, str]] | None) -> list[tuple[str, str]]:
    if auth is None:
        return []
    pairs: list[Any] = [auth] if not isinstance(auth, list | tuple) or (auth and isinstance(auth[0], str)) else [*auth]
    parts = [part for pair in pairs for part in (pair if isinstance(pair, list | tuple) and len(pair) == 2 else [None])]
    if not parts or not all(isinstance(part, str) and part.strip() for part in parts):
        # What came is not repeated, since it may hold a password.
        raise KnnPipelineError(
            'Expected a name and a password, neither of them empty: auth=("NAME", "PASSWORD") (--auth NAME:PASSWORD).'
        )
    return [(name.strip(), password) for name, password in pairs]


def _folder_of(datastore: Datastore | Location | None) -> Path:
    location = datastore.location if isinstance(datastore, Datastore) else datastore
    if location is None or not holds_datastore(Path(location).expanduser()):
        raise KnnPipelineError(
            "allow_edit= (--allow-edit) needs a datastore's folder to save to, as datastore= (--datastore). To edit "
            "one from the Hub, first copy it: Datastore.from_pretrained(ID).save_pretrained(FOLDER)."
        )
    return Path(location).expanduser().resolve()

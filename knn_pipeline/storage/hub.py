"""A datastore as a dataset repository on the Hub."""

import os
from pathlib import Path

from huggingface_hub import snapshot_download

from knn_pipeline.data import hub_errors
from knn_pipeline.storage.contents import Contents
from knn_pipeline.storage.folder import read_folder


def download(
    repo_id: str,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Contents:
    """Open a published datastore, with all of its files from one commit."""
    with hub_errors(f"the datastore {repo_id!r}"):
        folder = snapshot_download(
            repo_id,
            repo_type="dataset",
            revision=revision,
            token=token,
            cache_dir=None if cache_dir is None else Path(cache_dir),
            local_files_only=local_files_only,
        )
    return read_folder(Path(folder), where=repo_id)[0]

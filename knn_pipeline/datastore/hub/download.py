"""A datastore from the Hub: the files that its manifest lists, all from one commit."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from huggingface_hub import HfApi, constants, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError

from knn_pipeline.datastore.storage.contents import DatastoreContents, found_inside
from knn_pipeline.datastore.storage.destination import manifest_bytes
from knn_pipeline.datastore.storage.folder import read_folder
from knn_pipeline.datastore.storage.manifest import MANIFEST, parse_manifest
from knn_pipeline.errors import DatastoreError, HubError
from knn_pipeline.files.blob import Blob
from knn_pipeline.hub_access import hub_errors

logger = logging.getLogger(__name__)


class Published(NamedTuple):
    """Where on the Hub one version of a datastore or model lies."""

    repo_id: str
    commit: str | None


def download(
    repo_id: str,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    in_model: str | None = None,
) -> tuple[DatastoreContents, Published]:
    """Open a published datastore. Where the Hub fails, the last whole download of that revision serves, with a notice.

    Args:
        in_model: The datastore's folder in the model repository `repo_id`. By default it is a dataset repository.
    """
    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    repo = _Repo(repo_id, "model" if in_model else "dataset", f"{in_model}/" if in_model else "", cache, token)
    revision = str(revision or constants.DEFAULT_REVISION)
    what = f"the datastore {repo_id!r}" if in_model else f"the datastore {repo_id!r}, which is not a local folder"
    with hub_errors(what):
        commit = repo.cached(revision)
    if commit is None and local_files_only:
        raise HubError(f"Cannot access {what}: the cache does not have it, and local_files_only=True. Leave that out.")
    if commit is None or not (commit == revision or local_files_only or constants.HF_HUB_OFFLINE):
        try:
            with hub_errors(what):
                commit = repo.fetch(revision)
        except HubError as error:
            if commit is None:
                raise
            logger.warning("%s The cached copy is used (commit %s).", error, commit[:7])
    contents = read_folder(repo.folder(commit), where=repo_id, links_within=cache)[0]
    return found_inside(contents, *((repo_id, commit) if in_model else (None, None))), Published(repo_id, commit)


@dataclass(frozen=True)
class _Repo:
    id: str
    type: Literal["dataset", "model"]
    prefix: str
    cache: Path
    token: str | bool | None

    @property
    def _root(self) -> Path:
        return self.cache / f"{self.type}s--{self.id.replace('/', '--')}"

    def folder(self, commit: str) -> Path:
        return self._root / "snapshots" / commit / self.prefix

    def cached(self, revision: str) -> str | None:
        """The commit that `revision` last meant, if the cache has all of its files."""
        path = try_to_load_from_cache(self.id, self.prefix + MANIFEST, self.cache, revision, self.type)
        if not isinstance(path, str):
            return None
        commit = Path(path).parents[self.prefix.count("/")].name
        with suppress(DatastoreError):  # The Hub may have a mended version by now.
            if all((self.folder(commit) / name).is_file() for name in self._listed(commit)):
                return commit
        return None

    def fetch(self, revision: str) -> str:
        """Download what `revision` means now, and return its commit."""
        api = HfApi(token=self.token, library_name="knn_pipeline")
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        commit = str(api.repo_info(self.id, repo_type=self.type, revision=revision, timeout=timeout).sha)

        def get(name: str) -> None:
            try:
                api.hf_hub_download(
                    self.id, self.prefix + name, repo_type=self.type, revision=commit, cache_dir=self.cache
                )
            except RemoteEntryNotFoundError as error:
                raise DatastoreError(
                    f"Expected a datastore in the repository {self.id}, but it has no {self.prefix}{name}. "
                    "Name one that `knn-explain push datastore` wrote, or push it again."
                ) from error

        get(MANIFEST)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(get, self._listed(commit)))
        if revision != commit:
            # The name moves only now, so a download that breaks off leaves it on the version that is whole.
            with suppress(OSError):  # a read-only cache
                Blob(commit.encode()).write(self._root / "refs" / revision)
        return commit

    def _listed(self, commit: str) -> list[str]:
        return list(parse_manifest(manifest_bytes(self.folder(commit)) or b"", self.id).files)

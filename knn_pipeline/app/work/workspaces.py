"""Whose work lies in which folder, and for how long."""

import hashlib
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout

from knn_pipeline.app.site import Site
from knn_pipeline.app.work.workspace import Workspace
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.drafts import check_writable

logger = logging.getLogger(__name__)

MAX_BROWSERS = 200
_DAYS_IN_TEMPORARY_FOLDER, _DAYS_FOR_A_BROWSER = 1, 30
_SWEEP_SECONDS = 300
_KEPT_IN_MEMORY = 4
_FOLDER = re.compile(r"(owner|user|browser)-[0-9a-f]{32}")

Kind = Literal["owner", "user", "browser"]


class Visitor(NamedTuple):
    """The server's owner on its own machine, a user who has logged in, or a browser with its secret as `name`."""

    kind: Kind
    name: str = ""


class Workspaces:
    """The folders under `root`, or under a temporary folder that goes when the server stops."""

    def __init__(self, site: Site, root: Path | None) -> None:
        self.site, self.lasting = site, root is not None
        self._temporary = None if root else tempfile.TemporaryDirectory(prefix="knn-work-", ignore_cleanup_errors=True)
        self.root = Path(self._temporary.name if self._temporary else root or "").resolve()
        self._claim = _claimed(self.root)
        self._lock, self._closed = threading.Lock(), threading.Event()
        # One object per folder, so that its lock holds. It lives while a request or a job uses it, or it is recent.
        self._open: WeakValueDictionary[Path, Workspace] = WeakValueDictionary()
        self._recent: deque[Workspace] = deque(maxlen=_KEPT_IN_MEMORY)
        self.sweep()
        threading.Thread(target=self._keep_sweeping, daemon=True).start()

    def of(self, visitor: Visitor) -> Workspace:
        """No folder is made until there is something to keep."""
        digest = hashlib.sha256(visitor.name.encode(errors="replace")).hexdigest()
        folder = self.root / f"{visitor.kind}-{digest[:32]}"
        with self._lock:
            workspace = self._open.get(folder) or Workspace(self.site, folder, admit=self._admit)
            self._open[folder] = workspace
            if folder.exists():
                folder.touch()
                if workspace in self._recent:
                    self._recent.remove(workspace)
                self._recent.append(workspace)
        return workspace

    def days_kept(self, kind: str) -> int | None:
        """Counted from the last visit. None is for good."""
        if not self.lasting:
            return None if kind == "owner" else _DAYS_IN_TEMPORARY_FOLDER
        return _DAYS_FOR_A_BROWSER if kind == "browser" else None

    def sweep(self) -> None:
        """Delete the work whose time is up."""
        with self._lock:
            for folder in self.root.iterdir():
                named = _FOLDER.fullmatch(folder.name)
                days = named and self.days_kept(named[1])
                with suppress(FileNotFoundError):
                    if days and time.time() - folder.stat().st_mtime > days * 86_400:
                        if (workspace := self._open.pop(folder, None)) and workspace in self._recent:
                            self._recent.remove(workspace)
                        shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        self._closed.set()
        self._claim.release()
        if self._temporary:
            self._temporary.cleanup()

    def _admit(self, folder: Path) -> None:
        if folder.name.startswith("browser-") and len(list(self.root.glob("browser-*"))) >= MAX_BROWSERS:
            raise KnnPipelineError("The server keeps as many visitors' work as it has room for. Try again tomorrow.")

    def _keep_sweeping(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            self.sweep()


def default_root(site: Site) -> Path:
    """The datastore's own folder among the user's data. It is not in the cache, which may be deleted at any time.

    A datastore is known by where it lies, so its work is still there after rows were added or corrected. A datastore
    of another model or of other label sets is a different one even there, since the saved work would not fit it.
    """
    parent = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "knn_pipeline", "workspaces")
    if site.is_example:
        return parent / "example"
    contents, location = site.served.contents, site.served.store.location
    if location is None:
        place = f"unsaved-{_short_hash(contents.rows.identity.texts.tobytes())}"
    else:
        path = Path(location).expanduser()
        name = re.sub(r"[^\w-]", "_", path.resolve().name[:40])
        place = f"{name}-{_short_hash(os.fsencode(path.resolve() if path.is_dir() else str(location).lower()))}"
    kind = repr((contents.info.model.fingerprint, sorted(contents.label_sets), site.takes_pairs))
    root = parent / f"{place}-{_short_hash(kind.encode())}"
    for earlier in (one for one in parent.glob(f"{place}-*") if not root.exists() and any(one.glob("*/state.json"))):
        logger.warning("The datastore had another model or other label sets before. That work stays in %s.", earlier)
    return root


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _claimed(root: Path) -> FileLock:
    check_writable(root, "--workspace")
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(root / "server.lock", thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise KnnPipelineError(
            f"Another server is using the workspace {root}. Use its page, stop it, or choose another "
            "workspace= (--workspace)."
        ) from None
    return lock

"""Visitors' work: where each one's lies, and for how long. Every change is on the disk before the page shows it."""

import hashlib
import logging
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from knn_pipeline.app.replies import Reply
from knn_pipeline.app.site import Website
from knn_pipeline.app.work import uploads
from knn_pipeline.app.work.editing import Clash, DatastoreCache, origin, rebased, stored_labels
from knn_pipeline.app.work.jobs import Job
from knn_pipeline.app.work.results import TableResults
from knn_pipeline.app.work.state import ChosenColumns, Edit, Label, Record, Remove, Rename, Skip, Start, State, Upload
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.files.drafts import check_writable, write_text
from knn_pipeline.tables.reader import Preview
from knn_pipeline.tables.table import Table

logger = logging.getLogger(__name__)

MAX_STEPS = 20_000
_STATE, _SERVED, _RENAMES = "state.json", "datastore.json", "renames.json"
_RENAME_LIST = TypeAdapter(list[Rename])
_SAMPLED_TEXTS = 64
_SNAPSHOTS_ON_DISK = 3
_ANSWERS = 2  # Raise it with a release that gives other answers by the same datastore.

MAX_BROWSERS = 200
_DAYS_IN_TEMPORARY_FOLDER, _DAYS_FOR_A_BROWSER = 1, 30
_SWEEP_SECONDS = 300
_KEPT_IN_MEMORY = 4
_FOLDER = re.compile(r"(owner|user|browser)-[0-9a-f]{32}")


class Workspace:
    """Hold `lock` from reading `state` until changing it. `seen` is the `version` of the page that asks for that."""

    def __init__(self, site: Website, folder: Path) -> None:
        self.site, self.folder, self.seen = site, folder, ""
        self.lock = threading.RLock()
        self.job: Job | None = None
        self._forget()

    def _forget(self) -> None:
        self.stores = DatastoreCache(self.site, self.folder)
        self._results = lru_cache(1)(lambda path: TableResults.model_validate_json(path.read_bytes()))
        self._read = lru_cache(1)(partial(uploads.read, self.site.served.contents.info.columns.text))

    @cached_property
    def state(self) -> State:
        try:
            return State.model_validate_json((self.folder / _STATE).read_bytes())
        except FileNotFoundError:
            return State()
        except ValidationError:
            raise KnnPipelineError(
                "Your saved work is damaged, or comes from a later version of this app. It is left as it is. "
                "To start afresh, choose “Delete my work” at the foot of the page."
            ) from None

    @property
    def version(self) -> str:
        return f"{self.site.version}:{self.state.revision}"

    @property
    def store_version(self) -> str:
        """Results that were saved under another are out of date."""
        return f"{_ANSWERS}:{'' if self.state.is_built else self.site.version}:{self.state.store_revision}"

    @property
    def explainer(self) -> Explainer:
        """The datastore with all the visitor's corrections."""
        state, served = self.state, self.site.served
        return Explainer(self.stores.after(state.history), served.encoder) if state.is_own else served

    @property
    def at_hand(self) -> Datastore:
        """The visitor's datastore as far as it is made already. It may lack their last few labels."""
        return self.stores.at_hand(self.state.history)[0]

    @property
    def label_sets(self) -> list[str]:
        return list(self.at_hand.contents.label_sets)

    @property
    def label_set(self) -> str:
        """The one that Explore and Label work on."""
        chosen, names = self.state.label_set, self.label_sets
        return chosen if chosen is not None and chosen in names else names[0]

    def reasons(self, label_set: str) -> list[str]:
        return list(filter(None, self.keys(label_set)))

    def keys(self, label_set: str) -> list[str | None]:
        """The reason on each key. A new one comes last, a renamed one stays, and one that is gone leaves a gap."""
        with self.lock:
            state, (store, waiting) = self.state, self.stores.at_hand(self.state.history)
            known = [*store.contents.choose(label_set)[0].labels.names]
            known += [x for edit in waiting if edit.label_set == label_set for _, names in edit.rows for x in names]
            given = state.keys.get(label_set, [])
            keys: list[str | None] = [*given]
            for one in (*self.site.renames, *(edit for edit in state.edits if isinstance(edit, Rename))):
                if one.label_set == label_set and one.old not in known and one.new not in keys:
                    keys = [one.new if name == one.old else name for name in keys]
            if (new := [name for name in dict.fromkeys(known) if name not in keys]) and self.folder.exists():
                self._write(state.model_copy(update={"keys": state.keys | {label_set: given + new}}))
            return [name if name in known else None for name in keys + new]

    @property
    def clashes(self) -> list[Clash]:
        edits = [edit for edit in self.state.edits if edit.served_version not in (None, self.site.version)]
        return rebased(self.state.edits, self.site.served.contents, self.site.renames)[1] if edits else []

    def saved(self, edits: list[Edit]) -> None:
        """These steps are now in the served datastore. Other visitors' steps will follow their renames."""
        self.site.renames += [edit for edit in edits if isinstance(edit, Rename)]
        write_text(self.folder.parent / _RENAMES, _RENAME_LIST.dump_json(self.site.renames).decode())
        self.edit(Start(kind="save"))

    @property
    def results(self) -> TableResults | None:
        name = self.state.upload and self.state.upload.results
        return self._results(self.folder / name) if name else None

    def explained(self) -> TableResults:
        if (results := self.results) is None:
            raise KnnPipelineError("The table is not explained yet. Do that under Data.")
        return results

    def keep_results(self, results: TableResults, columns: ChosenColumns) -> None:
        with self.lock:
            write_text(path := self.new_path("results", ".json"), results.model_dump_json())
            self.change(upload=self.upload.model_copy(update={"columns": columns, "results": path.name}))

    @property
    def upload(self) -> Upload:
        if self.state.upload is None:
            raise DataError("There is no table yet. Upload one first.")
        return self.state.upload

    def table(self) -> Table:
        if (found := self.read(self.upload)[0]).table is None:
            raise found.problem or AssertionError
        return found.table

    def read(self, upload: Upload) -> tuple[Preview, list[str]]:
        """The whole table or the problem with it, and the reader's notices."""
        return self._read(self.folder / upload.file, upload.name, upload.reading)

    @property
    def columns(self) -> ChosenColumns:
        """As the visitor has chosen them, or else as they look."""
        chosen = self.state.upload and self.state.upload.columns
        return chosen or uploads.likely_columns(self.table(), self.site.served)

    def start(self, title: str, run: Callable[[Job], Reply], *, cause: str) -> Reply:
        """Start the visitor's one job. Its outcome will be shown beside the form whose id is `cause`."""
        self.job = self.site.jobs.start(title, cause, run)
        return Reply()

    def new_path(self, kind: str, suffix: str = "") -> Path:
        """A new name in the visitor's folder. The next `change` deletes the file unless the state then refers to it."""
        self._make_folder()
        return self.folder / f"{kind}-{secrets.token_hex(8)}{suffix}"

    def change(self, **changes: Any) -> None:
        with self.lock:
            state = self.state.model_copy(update=changes | {"revision": secrets.token_hex(8)})
            self._make_folder()
            self._write(state)
            self._delete_unused()

    def _write(self, state: State) -> None:
        write_text(self.folder / _STATE, state.model_dump_json())
        self.state = state

    def edit(self, edit: Edit, done: Datastore | None = None) -> None:
        """Take a step, unless it fails. `done` is its result if a job has made that already; it is then saved."""
        with self.lock:
            history = self.state.history
            if sum(len(one.rows) if isinstance(one, Label) else 1 for one in [*history, edit]) > MAX_STEPS:
                raise KnnPipelineError(
                    f"The page keeps {MAX_STEPS:,} corrections. Download your datastore, and delete your work here."
                )
            if isinstance(edit, Label | Remove | Rename):
                self._make_folder()
                self.keys(edit.label_set)  # They are given out before the step can change the reasons' order.
                if not self.state.is_built:
                    served = None if isinstance(edit, Rename) else stored_labels(self.site.served.contents, edit)
                    seen = {"served_version": self.site.version, "renames_seen": len(self.site.renames)}
                    edit = edit.model_copy(update={**seen, "served": served})
            if done is not None:
                snapshot = self.new_path("datastore")
                done.save_pretrained(snapshot)
                edit = edit.model_copy(update={"snapshot": snapshot.name})
                self.stores.keep([*history, edit], done)
            self.stores.at_hand([*history, edit])
            self._set_history([*history, edit], edit)

    @property
    def undoable(self) -> Edit | None:
        """The last step, if there is a way back from it."""
        history = self.state.history
        if not history or history[-1].kind == "save":
            return None
        snapshot = history[start - 1].snapshot if (start := origin(history[:-1], self.site.version)) else None
        return history[-1] if snapshot is None or (self.folder / snapshot).exists() else None

    def undo(self) -> None:
        with self.lock:
            if (edit := self.undoable) is None:
                raise KnnPipelineError("There is nothing to undo.")
            self._set_history(self.state.history[:-1], edit)

    def delete(self) -> None:
        with self.lock:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.state = State()
            self._forget()

    def _set_history(self, history: list[Edit], edit: Edit) -> None:
        revision = self.state.store_revision if isinstance(edit, Skip) else secrets.token_hex(8)
        keys = {} if edit.kind in ("build", "reset") else self.state.keys
        self.change(history=history, store_revision=revision, keys=keys)

    def _make_folder(self) -> None:
        if not self.folder.exists():
            if self.folder.name.startswith("browser-") and len([*self.folder.parent.glob("browser-*")]) >= MAX_BROWSERS:
                raise KnnPipelineError("The server has no room for more visitors' work. Try again tomorrow.")
            self.folder.mkdir(mode=0o700)

    def _delete_unused(self) -> None:
        upload, refused = self.state.upload, self.state.refused
        snapshots = [edit.snapshot for edit in self.state.history if edit.snapshot]
        used = {*snapshots[-_SNAPSHOTS_ON_DISK:], *((upload.file, upload.results) if upload else ())}
        used.add(refused.file if refused else None)
        for kind in ("upload", "results", "datastore"):
            for path in self.folder.glob(f"{kind}-*"):
                if path.name not in used:
                    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


class Visitor(NamedTuple):
    """The server's owner on its own machine, a user who has logged in, or a browser with its secret as `name`."""

    kind: Literal["owner", "user", "browser"]
    name: str = ""


class Workspaces:
    """The folders under `root`, or under a temporary folder that goes when the server stops."""

    def __init__(self, site: Website, root: Path | None) -> None:
        self.site, self.lasting = site, root is not None
        self._temporary = None if root else tempfile.TemporaryDirectory(prefix="knn-work-", ignore_cleanup_errors=True)
        served = _Served.of(site)
        self.root = served.root_in(Path(self._temporary.name if self._temporary else root or "").resolve(), site)
        self._claim = _claimed(self.root)
        write_text(self.root / _SERVED, served.model_dump_json())
        with suppress(FileNotFoundError):
            site.renames = _RENAME_LIST.validate_json((self.root / _RENAMES).read_bytes())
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
            workspace = self._open.get(folder) or Workspace(self.site, folder)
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
                        (self._open.get(folder) or Workspace(self.site, folder)).delete()

    def close(self) -> None:
        self._closed.set()
        self._claim.release()
        if self._temporary:
            self._temporary.cleanup()

    def _keep_sweeping(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            self.sweep()


class _Served(Record):
    """Which datastore a workspace is for. `kind` stands for its model and label sets, and `texts` for some rows.

    It is known by where it lies, so its work is still there after rows were added or corrected, or else by most of its
    texts, so that it can move. Another `kind` is another datastore, since the saved work would not fit it.
    """

    place: str
    kind: str
    texts: list[int]

    @classmethod
    def of(cls, site: Website) -> Self:
        contents, location = site.served.contents, site.served.store.location
        texts = contents.rows.identity.texts
        if site.is_example:
            place = "example"
        elif location is None:
            place = f"unsaved-{_short_hash(texts.tobytes())}"
        else:
            path = Path(location).expanduser()
            name = re.sub(r"[^\w-]", "_", path.resolve().name[:40])
            place = f"{name}-{_short_hash(os.fsencode(path.resolve() if path.is_dir() else str(location).lower()))}"
        kind = repr((contents.info.model.fingerprint, sorted(contents.label_sets), site.takes_pairs))
        sample = texts[contents.rows.spread(_SAMPLED_TEXTS)].tolist()
        return cls(place=place, kind=_short_hash(kind.encode()), texts=sample)

    def root_in(self, root: Path, site: Website) -> Path:
        """`root`, or a folder within it if it holds the work on another datastore."""
        inner, contents = root / f"{self.place}-{self.kind}", site.served.contents
        if (root / _SERVED).is_file():
            other = self.model_validate_json((root / _SERVED).read_bytes())
            shared = np.isin(np.array(other.texts, contents.rows.identity.texts.dtype), contents.rows.identity.texts)
            is_own = other.kind == self.kind and (other.place == self.place or shared.mean() > 0.5)
        else:  # An earlier release left no record, so its work is judged by the label sets that it names.
            named = set[str]()
            for path in root.glob(f"*/{_STATE}"):
                with suppress(ValidationError):
                    history = State.model_validate_json(path.read_bytes()).history
                    named |= {edit.label_set for edit in history if isinstance(edit, Label | Rename)}
            is_own = named <= contents.label_sets.keys()
        return root if is_own and not inner.exists() else inner


def default_root(site: Website) -> Path:
    """The datastore's own folder among the user's data. It is not in the cache, which may be deleted at any time."""
    parent = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "knn_pipeline", "workspaces")
    if site.is_example:
        return parent / "example"
    served = _Served.of(site)
    root = parent / f"{served.place}-{served.kind}"
    for earlier in parent.glob(f"{served.place}-*"):
        if not root.exists() and any(earlier.glob(f"*/{_STATE}")):
            logger.warning("The datastore had another model or other label sets. That work stays in %s.", earlier)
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

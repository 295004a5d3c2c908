"""One visitor's work. Every change is on the disk before the page shows it."""

import secrets
import shutil
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from knn_pipeline.app.site import Site
from knn_pipeline.app.work import uploads
from knn_pipeline.app.work.jobs import Job
from knn_pipeline.app.work.results import TableResults
from knn_pipeline.app.work.state import Columns, Edit, Label, Rename, Skip, State, Upload
from knn_pipeline.app.work.stores import Stores, origin
from knn_pipeline.datastore import Datastore
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.files.drafts import replacing
from knn_pipeline.tables import Table

MAX_STEPS = 20_000
_STATE = "state.json"
_SNAPSHOTS_ON_DISK = 3


class Workspace:
    """Hold `lock` from reading `state` until changing it. `admit` may refuse a folder that does not exist yet."""

    def __init__(self, site: Site, folder: Path, *, admit: Callable[[Path], None] = lambda folder: None) -> None:
        self.site, self.folder, self._admit = site, folder, admit
        self.lock = threading.RLock()
        self.job: Job | None = None
        self._forget()

    def _forget(self) -> None:
        self.stores = Stores(self.site, self.folder)
        self._results: tuple[str, TableResults] | None = None
        self._read: uploads.Read | None = None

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
        return f"{'' if self.state.is_built else self.site.version}:{self.state.store_revision}"

    @property
    def explainer(self) -> Explainer:
        """The datastore with all the visitor's corrections."""
        state, served = self.state, self.site.served
        return Explainer(self.stores.after(state.history), served.encoder) if state.is_own else served

    @property
    def at_hand(self) -> Datastore:
        """The same without waiting, and so perhaps without the last few labels."""
        return self.stores.at_hand(self.state.history)[0]

    def for_table(self, store: Datastore) -> Explainer:
        return Explainer(store, self.site.served.encoder)

    @property
    def label_sets(self) -> list[str]:
        return list(self.at_hand.contents.label_sets)

    @property
    def label_set(self) -> str:
        """The one that Explore and Label work on."""
        chosen, names = self.state.label_set, self.label_sets
        return chosen if chosen is not None and chosen in names else names[0]

    def reasons(self, label_set: str) -> list[str]:
        """A new reason comes last and a renamed one stays in its place, so that the others keep their keys."""
        store, waiting = self.stores.at_hand(self.state.history)
        known = [*store.contents.choose(label_set)[0].labels.names]
        known += [name for edit in waiting if edit.label_set == label_set for _, names in edit.rows for name in names]
        order = [] if self.state.is_built else [*self.site.served.contents.choose(label_set)[0].labels.names]
        for edit in self.state.edits:
            if isinstance(edit, Label) and edit.label_set == label_set:
                order += edit.new
            elif isinstance(edit, Rename) and edit.label_set == label_set and edit.new not in order:
                order = [edit.new if name == edit.old else name for name in order]
        placed = [name for name in order if name in known]
        return list(dict.fromkeys([*(name for name in known if name not in placed), *placed]))

    @property
    def results(self) -> TableResults | None:
        if self.state.upload is None or (name := self.state.upload.results) is None:
            return None
        if self._results is None or self._results[0] != name:
            self._results = name, TableResults.model_validate_json((self.folder / name).read_bytes())
        return self._results[1]

    def table(self) -> Table:
        found = self.read_upload().preview
        if found.table is None:
            raise found.problem or AssertionError
        return found.table

    def read_upload(self, upload: Upload | None = None) -> uploads.Read:
        """The visitor's own, or how it would read as `upload`."""
        if (upload := upload or self.state.upload) is None:
            raise DataError("There is no table yet. Upload one first.")
        if (read := self._read) is None or (read.file, read.reading) != (upload.file, upload.reading):
            read = self._read = uploads.read(upload, self.folder, self.site.served)
        return read

    @property
    def columns(self) -> Columns:
        """As the visitor has chosen them, or else as they look."""
        chosen = self.state.upload and self.state.upload.columns
        return chosen or uploads.likely_columns(self.table(), self.site.served)

    def new_path(self, kind: str, suffix: str = "") -> Path:
        """For a file or folder that the next change will name. Otherwise that change deletes it."""
        self._make_folder()
        return self.folder / f"{kind}-{secrets.token_hex(8)}{suffix}"

    def change(self, **changes: Any) -> None:
        with self.lock:
            state = self.state.model_copy(update=changes | {"revision": secrets.token_hex(8)})
            self._make_folder()
            with replacing(self.folder / _STATE) as draft:
                draft.write_text(state.model_dump_json(), encoding="utf-8")
            self.state = state
            self._delete_unused()

    def set_upload(self, upload: Upload) -> None:
        self.change(upload=upload)

    def edit(self, edit: Edit, done: Datastore | None = None) -> None:
        """Take a step, unless it fails. `done` is its result if a job has made that already; it is then saved."""
        with self.lock:
            history = self.state.history
            if sum(len(one.rows) if isinstance(one, Label) else 1 for one in [*history, edit]) > MAX_STEPS:
                raise KnnPipelineError(
                    f"The page keeps {MAX_STEPS:,} corrections. Download your datastore, and delete your work here."
                )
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
        snapshot = history[start - 1].snapshot if (start := origin(history[:-1])) else None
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
        self.change(history=history, store_revision=revision)

    def _make_folder(self) -> None:
        if not self.folder.exists():
            self._admit(self.folder)
            self.folder.mkdir(mode=0o700)

    def _delete_unused(self) -> None:
        upload = self.state.upload
        snapshots = [edit.snapshot for edit in self.state.history if edit.snapshot]
        used = {*snapshots[-_SNAPSHOTS_ON_DISK:], *((upload.file, upload.results) if upload else ())}
        for kind in ("upload", "results", "datastore"):
            for path in self.folder.glob(f"{kind}-*"):
                if path.name not in used:
                    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)

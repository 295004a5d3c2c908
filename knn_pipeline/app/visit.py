"""What an action is given, and how it is declared."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import ConfigDict, validate_call

from knn_pipeline.app.replies import Reply, notices
from knn_pipeline.app.site import Website
from knn_pipeline.app.work.jobs import Job, Jobs
from knn_pipeline.app.work.sharing import renamed
from knn_pipeline.app.work.state import Edit
from knn_pipeline.app.work.workspace import Workspace
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError, KnnPipelineError

T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Reply])


@dataclass(frozen=True)
class Transfers:
    """Gradio's folder of uploads, and its call that makes a file downloadable and returns the address."""

    uploads: Path
    offer: Callable[[Path], str]

    def receive(self, path: str, target: Path) -> None:
        """The browser names the file, so nothing but an upload is read."""
        source = Path(path).resolve()
        if not source.is_relative_to(self.uploads.resolve()) or not source.is_file():
            raise DataError("The upload is not on the server. Upload it again.")
        shutil.copyfile(source, target)

    def send(self, name: str, write: Callable[[Path], object]) -> str:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, name))
            return self.offer(Path(folder, name))


class Visit:
    """One request. `seen` is the version of the work that the visitor's open tab was drawn for."""

    def __init__(self, workspace: Workspace, jobs: Jobs, files: Transfers, seen: str | None = None) -> None:
        self.workspace, self.jobs, self.files, self.seen = workspace, jobs, files, seen

    @property
    def site(self) -> Website:
        return self.workspace.site

    def start(self, title: str, work: Callable[[], T], keep: Callable[[T], Reply], *, cause: str) -> Reply:
        """Start the visitor's one job. Its failure will be shown beside the form whose id is `cause`."""
        job = Job(title, cause)
        self.jobs.start(job, work, keep)
        self.workspace.job = job
        return Reply()

    def start_download(self, title: str, name: str, write: Callable[[Path], object], *, cause: str) -> Reply:
        """Write a file of this `name` in a job, and then hand it to the browser."""

        def work() -> Reply:
            with notices() as messages:
                address = self.files.send(name, write)
            return Reply(download=address, notice="\n".join(messages) or None)

        return self.start(title, work, lambda reply: reply, cause=cause)

    def start_datastore(self, title: str, make: Callable[[], Datastore], edit: Edit, *, said: str, cause: str) -> Reply:
        """Make a datastore in a job, and keep it as the result of `edit`. `said` follows the count of its rows."""

        def work() -> tuple[Datastore, list[str]]:
            with notices() as messages:
                return make(), messages

        def keep(made: tuple[Datastore, list[str]]) -> Reply:
            store, messages = made
            self.workspace.edit(edit, store)
            return Reply(notice="\n".join([f"Your datastore has {len(store):,} rows{said}", *messages]), cause=cause)

        return self.start(title, work, keep, cause=cause)

    def check_allowed(self, *, building: bool = False) -> None:
        if not (self.site.allow_build if building else self.site.allow_label):
            raise KnnPipelineError("The owner of this page has not allowed that.")

    def check_current(self) -> None:
        """For an action that names a row by its number, or the last step. What others save changes neither."""
        if (self.seen or "").partition(":")[2] != self.workspace.state.revision:
            raise KnnPipelineError("Your work was changed in another window. This is how it stands now: choose again.")

    def current_name(self, name: str, label_set: str) -> str:
        """A reason that the visitor's page showed, by the name that someone else may have given it since."""
        if (self.seen or "").startswith(self.site.version) or name in self.workspace.reasons(label_set):
            return name
        return name if self.workspace.state.is_built else renamed(name, label_set, self.site.renames)


ACTIONS: dict[str, Callable[..., Reply]] = {}


def action(*, changes: bool = False) -> Callable[[Handler], Handler]:
    """Let the page call a function by its name, with a `Visit` and with fields that its annotations check.

    An action that `changes` the visitor's work holds its lock, and is refused while their job runs.
    """

    def register(handler: Handler) -> Handler:
        checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(handler)

        def locked(visit: Visit, /, **fields: object) -> Reply:
            with visit.workspace.lock:
                if (job := visit.workspace.job) and job.outcome is None:
                    raise KnnPipelineError(
                        f"“{job.title}” is under way. Wait for it, or cancel it at the top of the page."
                    )
                return checked(visit, **fields)

        ACTIONS[handler.__name__] = locked if changes else checked
        return handler

    return register

"""Long work. Jobs run one at a time, report their progress, can be cancelled, and give way to quick requests."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from knn_pipeline import limits
from knn_pipeline.app.replies import Reply, explain_failure
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.progress import listening

# A paused job may hold a lock that the quick request needs, and requests may never stop coming. So a pause is limited,
# and the job then has a turn.
_LONGEST_PAUSE_SECONDS = 2.0
_TURN_SECONDS = 0.2

T = TypeVar("T")


class _Cancelled(BaseException):
    """Not an `Exception`, so that no library on the way takes it for a failure of its own."""


@dataclass(eq=False)
class Job:
    """`cause` is the id of the form that started it, beside which a failure is shown. `outcome` is set at the end."""

    title: str
    cause: str
    step: str = ""
    done: int = 0
    total: int | None = None
    cancelled: bool = False
    outcome: Reply | None = None
    seconds_left: float | None = None


class Jobs:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line: list[Job] = []
        self._quick_requests = 0

    def start(self, job: Job, work: Callable[[], T], keep: Callable[[T], Reply]) -> None:
        """`work` can be cancelled at any point, so it must store nothing. `keep` stores its result, and runs whole."""
        with self._changed:
            if len(self._line) >= limits.MAX_APP_QUEUE:
                raise KnnPipelineError("Too many visitors are waiting. Try again in a few minutes.")
            # The thread waits for this lock. If it cannot start, the job must not be in the line.
            threading.Thread(target=self._run, args=(job, work, keep), daemon=True).start()
            self._line.append(job)

    def ahead_of(self, job: Job) -> int:
        with self._changed:
            return self._line.index(job) if job in self._line else 0

    def cancel(self, job: Job) -> None:
        with self._changed:
            job.cancelled = True
            self._changed.notify_all()

    def close(self) -> None:
        """Cancel every job, and wait until they have stopped."""
        with self._changed:
            for job in self._line:
                self.cancel(job)
            self._changed.wait_for(lambda: not self._line)

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Pause the running job for this block, so that whoever waits for it has all the cores."""
        with self._changed:
            self._quick_requests += 1
        try:
            yield
        finally:
            with self._changed:
                self._quick_requests -= 1
                self._changed.notify_all()

    def pause(self, job: Job) -> bool:
        """Wait while quick requests run. False if they went on for longer than a job waits."""
        if not self._quick_requests:
            return True
        with self._changed:
            return self._changed.wait_for(lambda: job.cancelled or not self._quick_requests, _LONGEST_PAUSE_SECONDS)

    def _run(self, job: Job, work: Callable[[], T], keep: Callable[[T], Reply]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: job.cancelled or self._line[0] is job)
        try:
            interruptions = _Interruptions(self, job)
            interruptions.check()
            with listening(interruptions.report), interruptions:
                result = work()
            interruptions.check()
            outcome = keep(result)
        except _Cancelled:
            outcome = Reply(notice="Cancelled. Nothing was changed.")
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            outcome = Reply(error=explain_failure(error), cause=job.cause)
        with self._changed:
            job.outcome = outcome
            self._line.remove(job)
            self._changed.notify_all()


class _Interruptions(TorchFunctionMode):
    """Lets a job pause or stop before each of its thread's tensor operations. A whole batch would take too long."""

    def __init__(self, jobs: Jobs, job: Job) -> None:
        self._jobs, self._job = jobs, job
        self._turn_ends, self._step_began, self._stopping = 0.0, 0.0, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._stopping:  # What cleans up after a cancellation must run undisturbed.
            self.check()
        return func(*args, **(kwargs or {}))

    def report(self, step: str, done: int, total: int | None) -> None:
        job, now = self._job, time.monotonic()
        if not done:
            self._step_began = now
        job.step, job.done, job.total = step, done, total
        job.seconds_left = (now - self._step_began) * (total - done) / done if done and total else None
        self.check()

    def check(self) -> None:
        if time.monotonic() > self._turn_ends and not self._jobs.pause(self._job):
            self._turn_ends = time.monotonic() + _TURN_SECONDS
        if self._job.cancelled:
            self._stopping = True
            raise _Cancelled

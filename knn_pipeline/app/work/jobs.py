"""Long work. Jobs run one at a time, report their progress, can be cancelled, and give way to quick requests."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch.overrides import TorchFunctionMode

from knn_pipeline import limits
from knn_pipeline.app.replies import Reply, explain_failure, notices
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.progress import listening

# A paused job may hold a lock that the quick request needs, and requests may never stop coming. So a pause is limited,
# and the job then has a turn.
_LONGEST_PAUSE_SECONDS = 2.0
_TURN_SECONDS = 0.2
_CANCELLED = Reply(notice="Cancelled. Nothing was changed.")


class _Cancelled(BaseException):
    """Not an `Exception`, so that no library on the way takes it for a failure of its own."""


class Job(TorchFunctionMode):
    """As a mode of torch, it can pause or stop before each tensor operation. A whole batch would take too long.

    `work` can be cancelled at any point until it calls `commit`, and must store nothing before that.
    `cause` is the id of the form beside which the outcome is shown.
    """

    future: Future[Reply]

    def __init__(self, jobs: "Jobs", title: str, cause: str, work: Callable[["Job"], Reply]) -> None:
        self.title, self.cause, self._jobs, self._work = title, cause, jobs, work
        self.step, self.done, self.total, self.cancelled = "", 0, 0, False
        self._turn_ends, self._step_began, self._is_ending = 0.0, 0.0, False

    @property
    def outcome(self) -> Reply | None:
        return _CANCELLED if self.future.cancelled() else self.future.result() if self.future.done() else None

    @property
    def seconds_left(self) -> float:
        return (time.monotonic() - self._step_began) * (self.total - self.done) / self.done if self.done else 0

    def run(self) -> Reply:
        try:
            with notices() as messages, listening(self._report), self:
                reply = self._work(self)
        except _Cancelled:
            return _CANCELLED
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            return Reply(error=explain_failure(error), cause=self.cause)
        return replace(reply, notice="\n".join(filter(None, [reply.notice, *messages])) or None, cause=self.cause)

    def commit(self) -> None:
        self._check()
        self._is_ending = True

    def cancel(self) -> None:
        self.cancelled = True
        self.future.cancel()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check()
        return func(*args, **(kwargs or {}))

    def _report(self, step: str, done: int, total: int | None) -> None:
        if not done:
            self._step_began = time.monotonic()
        self.step, self.done, self.total = step, done, total or 0
        self._check()

    def _check(self) -> None:
        if self._is_ending:  # What stores the result, or cleans up after a cancellation, runs undisturbed.
            return
        idle = self._jobs.idle
        if not idle.is_set() and time.monotonic() > self._turn_ends and not idle.wait(_LONGEST_PAUSE_SECONDS):
            self._turn_ends = time.monotonic() + _TURN_SECONDS
        if self.cancelled:
            self._is_ending = True
            raise _Cancelled


class Jobs:
    """`idle` is set while no quick request runs."""

    def __init__(self) -> None:
        self._thread, self._lock, self.idle = ThreadPoolExecutor(1), threading.Lock(), threading.Event()
        self._line: list[Job] = []
        self._quick_requests = 0
        self.idle.set()

    def start(self, title: str, cause: str, work: Callable[[Job], Reply]) -> Job:
        with self._lock:
            if len(self._line) >= limits.MAX_APP_QUEUE:
                raise KnnPipelineError("Too many visitors are waiting. Try again in a few minutes.")
            job = Job(self, title, cause, work)
            job.future = self._thread.submit(job.run)
            self._line.append(job)
            job.future.add_done_callback(lambda _: self._line.remove(job))
        return job

    def ahead_of(self, job: Job) -> int:
        return line.index(job) if job in (line := self._line.copy()) else 0

    def close(self) -> None:
        """Cancel every job, and wait until they have stopped."""
        for job in self._line.copy():
            job.cancel()
        self._thread.shutdown()

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Pause the running job for this block, so that whoever waits for it has all the cores."""
        with self._lock:
            self._quick_requests += 1
            self.idle.clear()
        try:
            yield
        finally:
            with self._lock:
                self._quick_requests -= 1
                if not self._quick_requests:
                    self.idle.set()

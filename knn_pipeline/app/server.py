"""The server's side of the page: it takes a visitor's request to its action, and says how their work stands."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from knn_pipeline.app.replies import Reply, explain_failure, fragment
from knn_pipeline.app.site import Website, public_name
from knn_pipeline.app.tabs import compare, data, explain, explore, label, quality
from knn_pipeline.app.visit import ACTIONS, Transfers, Visit, action
from knn_pipeline.app.work.jobs import Jobs
from knn_pipeline.app.work.workspace import Visitor, Workspaces
from knn_pipeline.errors import KnnPipelineError

TABS: dict[str, Callable[..., str]] = {
    "explain": explain.draw,
    "compare": compare.draw,
    "data": data.draw,
    "explore": explore.draw,
    "label": label.draw,
    "quality": quality.draw,
}
# Other actions pause the running job while they are answered. These only ask about it or stop it, and do not.
_ABOUT_THE_JOB = ("watch", "cancel")


class PageRequest(BaseModel):
    """What the page's script sends. `secret` tells browsers apart: each makes its own, and keeps it in its storage."""

    secret: str = Field(pattern=r"^[0-9a-f]{32}$")
    action: str
    data: dict[str, Any] = {}
    seen: str | None = None


class Server:
    def __init__(self, site: Website, files: Transfers, workspace: Path | None = None) -> None:
        self.site, self.files, self.jobs = site, files, Jobs()
        self.workspaces = Workspaces(site, workspace)

    def first_page(self) -> str:
        """As a new visitor sees it, so that a visit costs the model nothing."""
        visit = Visit(self.workspaces.of(Visitor("browser")), self.jobs, self.files)
        return fragment(
            "page",
            "page",
            tabs=list(TABS),
            facts=_facts(visit),
            explain=explain.draw(visit),
            version=visit.workspace.version,
        )

    def answer(self, visitor: Visitor, request: PageRequest) -> Reply:
        visit = Visit(self.workspaces.of(visitor), self.jobs, self.files, request.seen)
        with nullcontext() if request.action in _ABOUT_THE_JOB else self.jobs.giving_way():
            try:
                if request.action not in ACTIONS:
                    raise KnnPipelineError("This page is older than its server. Reload it.")
                reply = ACTIONS[request.action](visit, **request.data)
            except BaseException as error:  # A panic in a Rust library is no `Exception`.
                reply = Reply(error=explain_failure(error))
            try:
                return self._with_status(visit, visitor, reply)
            except BaseException as error:
                return Reply(error=explain_failure(error), regions={"keeping": self._keeping(visit, visitor)})

    def close(self) -> None:
        self.jobs.close()
        self.workspaces.close()

    def _with_status(self, visit: Visit, visitor: Visitor, reply: Reply) -> Reply:
        job = visit.workspace.job
        running = job if job and job.outcome is None else None
        status = {
            "facts": _facts(visit),
            "job": fragment("page", "job", job=running, ahead=running and self.jobs.ahead_of(running)),
            "keeping": self._keeping(visit, visitor),
            "login": fragment("page", "login", name=visitor.name if visitor.kind == "user" else None),
        }
        return replace(reply, regions=status | reply.regions, version=visit.workspace.version, busy=job is not None)

    def _keeping(self, visit: Visit, visitor: Visitor) -> str:
        return fragment(
            "page",
            "keeping",
            kind=visitor.kind,
            lasting=self.workspaces.lasting,
            days=self.workspaces.days_kept(visitor.kind),
            any_work=visit.workspace.folder.exists(),
        )


def _facts(visit: Visit) -> str:
    store = visit.workspace.at_hand
    return fragment(
        "page",
        "facts",
        model=public_name(visit.site.served.encoder.identity.id),
        rows=len(store),
        guessed=max(one["model_labelled"] for one in store.label_sets.values()),
        label_sets=visit.workspace.label_sets,
        state=visit.workspace.state,
        is_example=visit.site.is_example,
    )


@action()
def draw(visit: Visit, tab: str, typed: dict[str, Any]) -> Reply:
    """A whole tab, keeping what was `typed` in it."""
    return Reply(regions={f"tab-{tab}": TABS[tab](visit, **typed)})


@action()
def status(visit: Visit) -> Reply:
    return Reply()


@action()
def watch(visit: Visit) -> Reply:
    """The outcome of the visitor's job, once."""
    job = visit.workspace.job
    if job is None or job.outcome is None:
        return Reply()
    visit.workspace.job = None
    return job.outcome


@action()
def cancel(visit: Visit) -> Reply:
    if job := visit.workspace.job:
        visit.jobs.cancel(job)
    return Reply()


@action(changes=True)
def delete_work(visit: Visit) -> Reply:
    visit.workspace.delete()
    return Reply(notice="Your work is deleted.")

"""The server's side of the page: it takes a visitor's request to its action, and says how their work stands."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from knn_pipeline.app.replies import Reply, explain_failure, fragment
from knn_pipeline.app.site import Website
from knn_pipeline.app.tabs import ACTIONS, action, data, explain, explore, label, quality
from knn_pipeline.app.work.workspace import Visitor, Workspace, Workspaces
from knn_pipeline.errors import KnnPipelineError

TABS: dict[str, Callable[..., str]] = {
    "explain": explain.draw,
    "compare": explain.draw_comparison,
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
    def __init__(self, site: Website, workspace: Path | None = None) -> None:
        self.site, self.workspaces = site, Workspaces(site, workspace)

    def first_page(self) -> str:
        """As a new visitor sees it, so that a visit costs the model nothing."""
        work = self.workspaces.of(Visitor("browser"))
        return fragment("page", "page", work=work, tabs=list(TABS), explain=explain.draw(work))

    def answer(self, visitor: Visitor, request: PageRequest) -> Reply:
        work = self.workspaces.of(visitor)
        with nullcontext() if request.action in _ABOUT_THE_JOB else self.site.jobs.giving_way():
            try:
                if request.action not in ACTIONS:
                    raise KnnPipelineError("This page is older than its server. Reload it.")
                reply = ACTIONS[request.action](work, request.seen or "", request.data)
            except BaseException as error:  # A panic in a Rust library is no `Exception`.
                reply = Reply(error=explain_failure(error))
            regions: dict[str, str] = {
                "keeping": fragment("page", "keeping", work=work, kind=visitor.kind, workspaces=self.workspaces),
                "login": fragment("page", "login", name=visitor.name if visitor.kind == "user" else None),
            }
            try:
                regions |= {name: fragment("page", name, work=work) for name in ("facts", "job")}
                return replace(reply, regions=regions | reply.regions, version=work.version, busy=work.job is not None)
            except BaseException as error:  # The visitor can then still delete their work.
                return Reply(error=explain_failure(error), regions=regions)

    def close(self) -> None:
        self.site.jobs.close()
        self.workspaces.close()


@action()
def draw(work: Workspace, tab: str, typed: dict[str, Any]) -> Reply:
    """A whole tab, keeping what was `typed` in it."""
    return Reply(regions={f"tab-{tab}": TABS[tab](work, **typed)})


@action()
def status(work: Workspace) -> Reply:
    return Reply()


@action()
def watch(work: Workspace) -> Reply:
    """The outcome of the visitor's job, once."""
    if (job := work.job) is None or (outcome := job.outcome) is None:
        return Reply()
    work.job = None
    return outcome


@action()
def cancel(work: Workspace) -> Reply:
    if job := work.job:
        job.cancel()
    return Reply()


@action("lock")
def delete_work(work: Workspace) -> Reply:
    work.delete()
    return Reply(notice="Your work is deleted.")

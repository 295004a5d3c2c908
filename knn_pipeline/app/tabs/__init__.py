"""One module for each tab, with its `draw` and the actions that its controls call."""

from collections.abc import Callable
from typing import Literal, TypeVar

from pydantic import ConfigDict, validate_call

from knn_pipeline.app.replies import Reply
from knn_pipeline.app.work.workspace import Workspace
from knn_pipeline.errors import KnnPipelineError

Handler = TypeVar("Handler", bound=Callable[..., Reply])
ACTIONS: dict[str, Callable[..., Reply]] = {}
NOT_ALLOWED = "The owner of this page has not allowed that."


def action(*needs: Literal["lock", "leave", "current"]) -> Callable[[Handler], Handler]:
    """Let the page call a function by its name, with the visitor's work and with fields that its annotations check.

    Args:
        needs: "lock" is for an action that changes the work, and refuses it while a job runs. "leave" is the owner's,
            to correct the datastore. "current" is for one that names a row by its number or the last step, and refuses
            a page that was drawn for other work. What other visitors save changes neither of those.
    """

    def register(handler: Handler) -> Handler:
        checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(handler)

        def run(work: Workspace, seen: str, fields: dict[str, object]) -> Reply:
            if "leave" in needs and not work.site.allow_label:
                raise KnnPipelineError(NOT_ALLOWED)
            if "current" in needs and seen.partition(":")[2] and not work.state.revision:
                raise KnnPipelineError("The work that this page showed has expired or was deleted. Start afresh.")
            if "current" in needs and seen.partition(":")[2] != work.state.revision:
                raise KnnPipelineError(
                    "Your work was changed in another window. This is how it stands now: choose again."
                )
            return checked(work, **fields)

        def locked(work: Workspace, seen: str, fields: dict[str, object]) -> Reply:
            with work.lock:
                if (job := work.job) and job.outcome is None:
                    raise KnnPipelineError(f"“{job.title}” is under way. Wait for it, or cancel it at the page's top.")
                work.seen = seen
                return run(work, seen, fields)

        ACTIONS[handler.__name__] = locked if "lock" in needs else run
        return handler

    return register

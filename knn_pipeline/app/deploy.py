"""`push_space`: opens the datastore, and hands the app or its static pages to `hub`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from knn_pipeline.datastore import Datastore, Location, as_datastore, contents_of, encoder_for, published_of
from knn_pipeline.errors import HubError
from knn_pipeline.hub.spaces import Served, app_destination, push_app
from knn_pipeline.hub.upload import Pushed, Session
from knn_pipeline.types import ModelLike, TokenizerLike

if TYPE_CHECKING:
    from knn_pipeline.analysis.report.results import Report


def push_space(
    repo_id: str,
    *,
    datastore: Datastore | Location | None = None,
    revision: str | None = None,
    model: "ModelLike | None" = None,
    tokenizer: TokenizerLike = None,
    private: bool = True,
    expose_datastore: bool | Callable[[str], bool] = False,
    overwrite: bool = False,
    token: str | bool | None = None,
    dry_run: bool = False,
    static: bool = False,
    examples: Sequence[str | Mapping[str, str]] = (),
    report: "Report | Location | None" = None,
) -> Pushed:
    """Deploy the app. The token is never uploaded: where the Space needs one, the result names the secret to set.

    Args:
        datastore: A `Datastore`, a folder, or a Hub id at `revision`. By default the built-in example. One that is not
            on the Hub is published as `REPO_ID-datastore`, and such a model as `REPO_ID-model`.
        model: Where the datastore's model is now, if it has moved.
        private: New repositories are private, and a public one is refused. False asks for a public push.
        expose_datastore: Whether a Space that anyone can open may show the rows of a private datastore. A function is
            asked, with the question, only if it comes to that.
        overwrite: Whether the model may replace other weights that an earlier push left in `REPO_ID-model`.
        dry_run: Make the checks and say what would be sent, but change nothing.
        static: Publish example explanations and a report as static pages, and nothing else. That is free for every
            account, whereas the app needs a paid plan.
        examples: The inputs to explain on the static page. By default some of the stored rows.
        report: For the static page: a report, or its JSON file. By default one is made of the stored rows.
    """
    if datastore is None and (model is not None or revision is not None):
        raise HubError("model= (--model) and revision= (--revision) describe a datastore= (--datastore). Name it too.")
    if not static and (len(examples) or report is not None):
        raise HubError("examples= (--example) and report= (--report) are for static pages. Add static=True (--static).")
    session = Session(token=token, private=private, dry_run=dry_run, overwrite=overwrite)
    where: dict[str, Any] = {"model": model, "tokenizer": tokenizer, "token": token}
    if static:
        from knn_pipeline.app.deploy_static import push_static

        return push_static(
            session,
            repo_id,
            None if datastore is None else as_datastore(datastore, revision=revision, token=token),
            where,
            examples=examples,
            given_report=report,
            expose=expose_datastore,
        )
    space = app_destination(session, repo_id)
    if datastore is None:
        return push_app(space, None, expose=expose_datastore)
    store = as_datastore(datastore, revision=revision, token=token)
    served = Served(
        contents=contents_of(store),
        published=published_of(store),
        model=contents_of(store).info.model if model is None else encoder_for(store, **where).identity,
        load=lambda: encoder_for(store, token=token),
    )
    return push_app(space, served, expose=expose_datastore)

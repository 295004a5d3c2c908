"""`push_space`: the app as a Gradio Space, or example explanations and a report as a static one."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Unpack

from knn_pipeline.analysis.report.reporting import report
from knn_pipeline.analysis.report.results import Report
from knn_pipeline.analysis.results import read_saved
from knn_pipeline.app.site import EXAMPLES
from knn_pipeline.cards import merged, render
from knn_pipeline.datastore.hub.publishing import datastore_commit, datastore_destination, find_checkpoint, model_commit
from knn_pipeline.datastore.hub.space_files import PACKAGE, space_files, space_metadata
from knn_pipeline.datastore.hub.upload import (
    Commit,
    Commits,
    Destination,
    Published,
    Pushed,
    RepoType,
    Session,
    push,
    scratch_folder,
    visibility,
)
from knn_pipeline.datastore.storage.manifest import CARD
from knn_pipeline.datastore.store import Datastore, as_datastore, encoder_for
from knn_pipeline.errors import HubError
from knn_pipeline.files.blob import Blob
from knn_pipeline.options import Location, PushSpaceOptions, with_options
from knn_pipeline.pipeline import explainer_of, load
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.types import ModelIdentity
from knn_pipeline.views.explanation import Input
from knn_pipeline.views.static_space import static_pages

logger = logging.getLogger(__name__)

_SECRET = "HF_TOKEN"
_STATIC_TAG = "knn-explanation"
_STORED_EXAMPLES, _REPORT_ROWS = 6, 1_000


@with_options
def push_space(
    repo_id: str,
    *,
    datastore: Datastore | Location | None = None,
    report: Report | Location | None = None,
    **options: Unpack[PushSpaceOptions],
) -> Pushed:
    """Deploy the app. The token is never uploaded: where the Space needs one, the result names the secret to set.

    Args:
        datastore: A `Datastore`, a folder, or a Hub id at `revision`. By default the built-in example. One that is not
            on the Hub is published as `REPO_ID-datastore`, and such a model as `REPO_ID-model`.
        report: For the static page: a report, or its JSON file. By default one is made of the stored rows.
    """
    revision, static = options["revision"], options["static"]
    if datastore is None and (options["model"] is not None or revision is not None):
        raise HubError("model= (--model) and revision= (--revision) describe a datastore= (--datastore). Name it too.")
    if not static and (len(options["examples"]) or report is not None):
        raise HubError("examples= (--example) and report= (--report) are for static pages. Add static=True (--static).")
    session = Session(options)
    if static:
        space = session.destination(repo_id, "space", our_file=r"report\.html", our_card=_STATIC_TAG, asks_consent=True)
    else:
        space = session.destination(repo_id, "space", our_file=f"{PACKAGE}/", asks_consent=True)
        if space.sdk == "static":
            raise HubError(
                f"The Space {space.id} is static. Choose another name for the app, or pass static=True (--static)."
            )
    store = None if datastore is None else as_datastore(datastore, revision=revision, token=options["token"])
    if static:
        return _push_pages(space, store, report, options)
    if store is not None:
        return _push_app(space, store, options)
    _check_consent(space, None, "all that it shows", options)
    return push(_app_commit(space, EXAMPLE_MODEL, lambda _: {}))


def _check_consent(space: Destination, private_store: str | None, shown: str, options: PushSpaceOptions) -> None:
    """Ask before a Space that anyone can open shows a private datastore, or takes a push that was to be private."""
    if visibility(space) == "private" or not (private_store or space.session.private):
        return
    privacy = f"The datastore {private_store} is private"
    if private_store is None:
        privacy = "This push was to be private, without private=False (--public)"
    risk = f"{privacy}, but through the {visibility(space)} Space {space.id} everyone could read {shown}."
    expose = options["expose_datastore"]
    if space.session.dry_run:
        if expose is not True:
            logger.warning("%s A real push needs expose_datastore=True (--expose-datastore).", risk)
    elif not (expose(f"{risk} Go on?") if callable(expose) else expose):
        raise HubError(
            f"{risk} Nothing was pushed. Keep the Space private, or pass expose_datastore=True (--expose-datastore)."
        )


def _push_app(space: Destination, store: Datastore, options: PushSpaceOptions) -> Pushed:
    """The app, after whichever of its datastore and model are not on the Hub yet."""
    session, recorded = space.session, store.contents.info.model
    given, tokenizer, token = options["model"], options["tokenizer"], options["token"]
    identity = recorded if given is None else encoder_for(store, model=given, tokenizer=tokenizer, token=token).identity
    contents, restricted = store.contents, []
    columns = tuple(contents.rows.table.column_names)

    def name_of(repository: Published | Destination, kind: RepoType) -> str:
        name = repository.id if isinstance(repository, Destination) else repository.repo_id
        if repository.is_restricted if isinstance(repository, Destination) else session.is_restricted(name, kind):
            restricted.append(name)
        return name

    home = store.published or datastore_destination(session, f"{space.id}-datastore")
    store_id = name_of(home, "dataset")
    _check_consent(space, store_id if restricted else None, f"its rows ({', '.join(map(repr, columns))})", options)
    model = _checkpoint(session, store, identity) or session.destination(
        f"{space.id}-model", "model", our_card=store_id
    )
    model_id = name_of(model, "model")
    is_recorded = isinstance(model, Published) and model == (recorded.id, recorded.commit or model.commit)

    def variables(made: Commits) -> dict[str, str]:
        commit = made.get(home) if isinstance(home, Destination) else home.commit
        moved = {"KNN_MODEL": model_id} if isinstance(home, Published) and not is_recorded else {}
        return {"KNN_DATASTORE": store_id, "KNN_DATASTORE_REVISION": commit or "main"} | moved

    with scratch_folder() as scratch:
        first = []
        if isinstance(model, Destination):
            encoder = encoder_for(store, token=token)
            first.append(model_commit(encoder, contents, model, scratch, datastore_id=store_id))
        if isinstance(home, Destination):
            first.append(datastore_commit(contents, home, model=model))
        pushed = push(*first, _app_commit(space, model_id, variables))
    if restricted:
        logger.warning(
            "The Space cannot start until it has the secret %s, a token that can read %s. Add it at %s/settings.",
            _SECRET,
            " and ".join(restricted),
            pushed.url,
        )
    return replace(pushed, columns=columns, secret=_SECRET if restricted else None)


def _checkpoint(session: Session, store: Datastore, model: ModelIdentity) -> Published | None:
    """The model on the Hub, if the Space will load that very commit: the manifest names it, or it is the newest."""
    found, recorded = find_checkpoint(session, model, store.contents.info.prompt), store.contents.info.model
    if found is None or store.published is None:
        return found
    head = getattr(session.info(found.repo_id, "model"), "sha", found.commit)
    return found if found.commit == head or found == (recorded.id, recorded.commit) else None


def _app_commit(space: Destination, model_id: str, variables: Callable[[Commits], dict[str, str]]) -> Commit:
    card = space.card()
    return Commit(
        destination=space,
        files=lambda made: space_files(space.id, variables(made), model_id=model_id, existing_card=card),
        stale=f"{PACKAGE}/.*",
        message="Deploy the app",
        sdk="gradio",
    )


def _push_pages(
    space: Destination, store: Datastore | None, figures: Report | Location | None, options: PushSpaceOptions
) -> Pushed:
    """Pages that are computed here, since nothing runs in a static Space. Neither datastore nor model goes up."""
    if not isinstance(figures, Report | None):
        advice = "Give the file that `knn-explain report --out report.json` writes, as report= (--report)."
        figures = read_saved(Report, figures, opening=None, what="report in JSON", advice=advice)
    home = None if store is None else store.published
    private_store = home.repo_id if home and space.session.is_restricted(home.repo_id, "dataset") else None
    _check_consent(space, private_store, "the rows that its pages quote", options)

    explain = load(store, model=options["model"], tokenizer=options["tokenizer"], token=options["token"])
    explainer = explainer_of(explain)
    contents = explainer.contents
    rows, examples = contents.rows, options["examples"]
    inputs: list[Input] = [examples] if isinstance(examples, str | Mapping) else list(examples)
    are_stored = not inputs and store is not None
    if are_stored:
        inputs = [{"text": one.text, "text_pair": one.text_pair} for one in rows.inputs(rows.spread(_STORED_EXAMPLES))]
    inputs = inputs or list(EXAMPLES)
    explained = list(zip(inputs, explain(inputs), strict=True))
    if figures is None:
        columns = contents.info.columns
        sample = rows.take(rows.spread(_REPORT_ROWS), rows.text_columns)
        names = [name for name in (columns.text, columns.text_pair) if name]
        table = [dict(zip(names, row.values(), strict=True)) for row in sample]
        figures = report(table, datastore=explainer, check_rows=_REPORT_ROWS)
        figures = figures.model_copy(update={"data": f"{len(table):,} stored rows, each explained by the others"})
    pages = static_pages(explained, figures, are_stored=are_stored, source=contents.info.source)
    metadata = {key: value for key, value in space_metadata().items() if key not in ("sdk_version", "python_version")}
    fresh = render("static_space.md", metadata | {"sdk": "static", "app_file": "index.html"})
    texts = {**pages, CARD: merged(space.card(), fresh, replacing=("sdk", "app_file"))}
    files = {name: Blob(text.encode()) for name, text in texts.items()}
    message, shown = "Publish the report and example explanations", tuple(rows.table.column_names)
    return push(Commit(destination=space, files=lambda _: files, message=message, columns=shown, sdk="static"))

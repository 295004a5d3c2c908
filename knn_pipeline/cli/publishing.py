"""The verb `serve`, and those under `push`."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_first
from knn_pipeline.cli.flags import Json, Store, StoreOrExample, with_flags
from knn_pipeline.options import CommitOptions, PushOptions, PushSpaceOptions, ServeOptions, StoredVersion, options_of
from knn_pipeline.views.terminal import print_json
from knn_pipeline.views.text import visible

if TYPE_CHECKING:
    from knn_pipeline.datastore.hub.upload import Pushed

push = typer.Typer(no_args_is_help=True, help="Publish to the Hub. New repositories are private unless --public.")

Repo = Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The repository to create or update.")]


class CommitFlags(StoredVersion, CommitOptions):
    pass


@with_flags
def serve(
    datastore: Annotated[
        str | None,
        typer.Option(
            metavar="STORE", envvar="KNN_DATASTORE", help="A folder or Hub id. By default the built-in example."
        ),
    ] = None,
    auth: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:PASSWORD", envvar="KNN_AUTH", help="Ask for a login. Repeat it for more users."),
    ] = None,
    **options: Unpack[ServeOptions],
) -> None:
    """Open the web app: explain texts, explore a table, label its rows and correct the datastore."""
    check_first(options, datastore=datastore)
    users = [(name, password) for name, _, password in (user.partition(":") for user in auth or ())]
    knn_pipeline.serve(datastore, auth=users or None, **options)


@push.command("datastore")
@with_flags
def push_datastore(
    repo_id: Repo,
    datastore: Store,
    publish_model: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Publish the datastore's model too, to this repository.")
    ] = None,
    as_json: Json = False,
    **options: Unpack[CommitFlags],
) -> None:
    """Publish a datastore as a dataset repository, in one commit."""
    _check(repo_id, datastore, options)
    from knn_pipeline.datastore.store import Datastore

    store = Datastore.from_pretrained(datastore, revision=options["revision"])
    local = options["model"] or store.contents.info.model.id
    if publish_model is None and not options["dry_run"] and isinstance(local, str) and Path(local).is_dir():
        offer = f"{repo_id}-model"
        if _ask(f"The datastore's model is only the local folder {local}. Publish it too, as {offer}?"):
            publish_model = offer
    pushing = options_of(CommitOptions, options)
    _show(store.push_to_hub(repo_id, publish_model=publish_model, model=options["model"], **pushing), as_json)


@push.command("model")
@with_flags
def push_model(
    repo_id: Repo,
    datastore: Store,
    datastore_id: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Where to publish the datastore. By default OWNER/NAME-datastore."),
    ] = None,
    remote_code: Annotated[
        bool,
        typer.Option(
            "--remote-code",
            help="Add a small code file, so that pipeline(model=..., trust_remote_code=True) works without importing "
            "knn_pipeline.",
        ),
    ] = False,
    as_json: Json = False,
    **options: Unpack[CommitFlags],
) -> None:
    """Publish a datastore's model with a record of that datastore, so that pipeline() needs only the model's id."""
    _check(repo_id, datastore, options)
    from knn_pipeline.pipeline import load

    explain = load(datastore, revision=options["revision"], model=options["model"], device="cpu")
    pushing = options_of(CommitOptions, options)
    _show(explain.push_to_hub(repo_id, datastore_id=datastore_id, remote_code=remote_code, **pushing), as_json)


@push.command("metric")
@with_flags
def push_metric(repo_id: Repo, as_json: Json = False, **options: Unpack[PushOptions]) -> None:
    """Publish expected calibration error as a static Space that evaluate.load can load."""
    _show(knn_pipeline.push_metric(repo_id, **options), as_json)


@push.command("space")
@with_flags
def push_space(
    repo_id: Repo,
    datastore: StoreOrExample = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="With --static: a report's JSON file. By default a report on the stored rows is made."
        ),
    ] = None,
    as_json: Json = False,
    **options: Unpack[PushSpaceOptions],
) -> None:
    """Deploy the app as a Space, along with a local datastore and model. The app needs a paid plan; see --static."""
    _check(repo_id, datastore, options)
    from knn_pipeline.datastore.hub.upload import PlanError

    options["expose_datastore"] = options["expose_datastore"] or _ask
    deploy = partial(knn_pipeline.push_space, repo_id, datastore=datastore, report=report, **options)
    try:
        pushed = deploy()
    except PlanError:
        if not _ask("The app needs a paid plan. Publish the report and example explanations as a free static Space?"):
            raise
        pushed = deploy(static=True)
    _show(pushed, as_json)


def _check(repo_id: str, datastore: str | None, options: Mapping[str, Any]) -> None:
    """Check the arguments and the login before a model is loaded or a question is asked."""
    check_first(options, datastore=datastore)
    from knn_pipeline.datastore.hub.upload import check_repo_id, log_in

    check_repo_id(repo_id)
    if not options["dry_run"]:
        log_in(None)


def _ask(question: str) -> bool:
    """The user's answer to a yes-or-no question. Without a terminal to ask at, it is no."""

    return sys.stdin.isatty() and typer.confirm(visible(question), default=False, err=True)


def _show(pushed: "Pushed", as_json: bool) -> None:
    from knn_pipeline.views.pushed import print_pushed

    if as_json:
        print_json(asdict(pushed))
    else:
        print_pushed(pushed)

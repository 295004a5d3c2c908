"""The verb `serve`, and those under `push`."""

import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_first
from knn_pipeline.cli.flags import Json, Store, StoreOrExample, with_flags
from knn_pipeline.options import ServeOptions
from knn_pipeline.views.terminal import print_json
from knn_pipeline.views.text import visible

if TYPE_CHECKING:
    from knn_pipeline.datastore.hub.upload import Pushed

push = typer.Typer(no_args_is_help=True, help="Publish to the Hub. New repositories are private unless --public.")

Repo = Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The repository to create or update.")]
Public = Annotated[bool, typer.Option("--public", help="Make new repositories public, and allow existing public ones.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace other weights in the model's repository.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and list what would be sent, and change nothing.")]
Revision = Annotated[
    str | None, typer.Option("--revision", help="The branch, tag or commit of a datastore on the Hub.")
]
Message = Annotated[str | None, typer.Option("--commit-message", metavar="TEXT", help="The commit's message.")]
MovedModel = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="Where the datastore's model is now, if it has moved.")
]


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
def push_datastore(
    repo_id: Repo,
    datastore: Store,
    publish_model: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Publish the datastore's model too, to this repository.")
    ] = None,
    model: MovedModel = None,
    revision: Revision = None,
    commit_message: Message = None,
    public: Public = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Publish a datastore as a dataset repository, in one commit."""
    _check(repo_id, datastore, model, dry_run)
    from knn_pipeline.datastore.store import Datastore

    store = Datastore.from_pretrained(datastore, revision=revision)
    local = model or store.contents.info.model.id
    if publish_model is None and not dry_run and local and Path(local).is_dir():
        offer = f"{repo_id}-model"
        if _ask(f"The datastore's model is only the local folder {local}. Publish it too, as {offer}?"):
            publish_model = offer
    pushed = store.push_to_hub(
        repo_id,
        private=not public,
        overwrite=overwrite,
        publish_model=publish_model,
        model=model,
        commit_message=commit_message,
        dry_run=dry_run,
    )
    _show(pushed, as_json)


@push.command("model")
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
    model: MovedModel = None,
    revision: Revision = None,
    commit_message: Message = None,
    public: Public = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Publish a datastore's model with a record of that datastore, so that pipeline() needs only the model's id."""
    _check(repo_id, datastore, model, dry_run)
    from knn_pipeline.pipeline import load

    pushed = load(datastore, revision=revision, model=model, device="cpu").push_to_hub(
        repo_id,
        datastore_id=datastore_id,
        remote_code=remote_code,
        private=not public,
        overwrite=overwrite,
        commit_message=commit_message,
        dry_run=dry_run,
    )
    _show(pushed, as_json)


@push.command("metric")
def push_metric(repo_id: Repo, public: Public = False, dry_run: DryRun = False, as_json: Json = False) -> None:
    """Publish expected calibration error as a static Space that evaluate.load can load."""
    _show(knn_pipeline.push_metric(repo_id, private=not public, dry_run=dry_run), as_json)


@push.command("space")
def push_space(
    repo_id: Repo,
    datastore: StoreOrExample = None,
    model: MovedModel = None,
    revision: Revision = None,
    expose_datastore: Annotated[
        bool,
        typer.Option("--expose-datastore", help="Let a public or protected Space show a private datastore's rows."),
    ] = False,
    static: Annotated[
        bool,
        typer.Option("--static", help="Publish example explanations and a report as pages, which needs no paid plan."),
    ] = False,
    example: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="With --static: a text to explain. Repeat it for more.")
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="With --static: a report's JSON file. By default a report on the stored rows is made."
        ),
    ] = None,
    public: Public = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Deploy the app as a Space, along with a local datastore and model. The app needs a paid plan; see --static."""
    _check(repo_id, datastore, model, dry_run)
    from knn_pipeline.datastore.hub.upload import PlanError

    deploy = partial(
        knn_pipeline.push_space,
        repo_id,
        datastore=datastore,
        revision=revision,
        model=model,
        private=not public,
        overwrite=overwrite,
        expose_datastore=expose_datastore or _ask,
        dry_run=dry_run,
        examples=example or (),
        report=report,
    )
    try:
        pushed = deploy(static=static)
    except PlanError:
        if not _ask("The app needs a paid plan. Publish the report and example explanations as a free static Space?"):
            raise
        pushed = deploy(static=True)
    _show(pushed, as_json)


def _check(repo_id: str, datastore: str | None, model: str | None, dry_run: bool) -> None:
    """Check the arguments and the login before a model is loaded or a question is asked."""
    check_first({"model": model}, datastore=datastore)
    from knn_pipeline.datastore.hub.upload import check_repo_id, log_in

    check_repo_id(repo_id)
    if not dry_run:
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

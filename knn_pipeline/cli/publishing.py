"""The verb `serve`, and those under `push`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.flags import Json, Store
from knn_pipeline.options import (
    CommitOptions,
    Option,
    PushOptions,
    PushSpaceOptions,
    ServeOptions,
    StoredVersion,
    options_of,
)
from knn_pipeline.views.terminal import console, plain, print_json
from knn_pipeline.views.text import visible

if TYPE_CHECKING:
    from knn_pipeline.datastore.hub.upload import Pushed

Repo = Annotated[str, Option("The repository to create or update, as OWNER/NAME.")]
Served = Annotated[str, Option("A folder or Hub id. By default the built-in example.", envvar="KNN_DATASTORE")]
Login = Annotated[str, Option("Ask for this user's login.", metavar="NAME:PASSWORD", envvar="KNN_AUTH")]
_MOST_FILES = 30


class CommitFlags(StoredVersion, CommitOptions):
    pass


def serve(*, datastore: Served | None = None, auth: Sequence[Login] = (), **options: Unpack[ServeOptions]) -> None:
    """Open the web app: explain texts, explore a table, label its rows and correct the datastore."""
    users = [(name, password) for name, _, password in (user.partition(":") for user in auth)]
    knn_pipeline.serve(datastore, auth=users or None, **options)


def push_datastore(
    repo_id: Repo,
    *,
    datastore: Store,
    publish_model: str | None = None,
    as_json: Json = False,
    **options: Unpack[CommitFlags],
) -> None:
    """Publish a datastore as a dataset repository, in one commit.

    Args:
        publish_model: Publish the datastore's model too, to this OWNER/NAME.
    """
    _check(repo_id, options)
    from knn_pipeline.datastore.store import Datastore

    store = Datastore.from_pretrained(datastore, revision=options["revision"])
    local = options["model"] or store.contents.info.model.id
    if publish_model is None and not options["dry_run"] and isinstance(local, str) and Path(local).is_dir():
        offer = f"{repo_id}-model"
        if _ask(f"The datastore's model is only the local folder {local}. Publish it too, as {offer}?"):
            publish_model = offer
    pushing = options_of(CommitOptions, options)
    _show(store.push_to_hub(repo_id, publish_model=publish_model, model=options["model"], **pushing), as_json)


def push_model(
    repo_id: Repo,
    *,
    datastore: Store,
    datastore_id: str | None = None,
    remote_code: bool = False,
    as_json: Json = False,
    **options: Unpack[CommitFlags],
) -> None:
    """Publish a datastore's model with a record of that datastore, so that pipeline() needs only the model's id.

    Args:
        datastore_id: Where to publish the datastore. By default OWNER/NAME-datastore.
        remote_code: Add a small code file, so that pipeline(model=..., trust_remote_code=True) works without importing
            knn_pipeline.
    """
    _check(repo_id, options)
    from knn_pipeline.pipeline import load

    explain = load(datastore, revision=options["revision"], model=options["model"], device="cpu")
    pushing = options_of(CommitOptions, options)
    _show(explain.push_to_hub(repo_id, datastore_id=datastore_id, remote_code=remote_code, **pushing), as_json)


def push_metric(repo_id: Repo, *, as_json: Json = False, **options: Unpack[PushOptions]) -> None:
    """Publish expected calibration error as a static Space that evaluate.load can load."""
    _show(knn_pipeline.push_metric(repo_id, **options), as_json)


def push_space(
    repo_id: Repo,
    *,
    datastore: Store | None = None,
    report: Path | None = None,
    as_json: Json = False,
    **options: Unpack[PushSpaceOptions],
) -> None:
    """Deploy the app as a Space, along with a local datastore and model. The app needs a paid plan; see --static.

    Args:
        datastore: A folder or Hub id. By default the built-in example.
        report: With --static, a report's JSON file. By default a report on the stored rows is made.
    """
    _check(repo_id, options)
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


def _check(repo_id: str, options: Mapping[str, Any]) -> None:
    """Check the name and the login before a model is loaded or a question is asked."""
    from knn_pipeline.datastore.hub.upload import check_repo_id, log_in

    check_repo_id(repo_id)
    if not options["dry_run"]:
        log_in(None)


def _ask(question: str) -> bool:
    """The user's answer to a yes-or-no question. Without a terminal to ask at, it is no."""
    return sys.stdin.isatty() and typer.confirm(visible(question), default=False, err=True)


def _show(pushed: "Pushed", as_json: bool) -> None:
    """What a push did. In the terminal, the last line is the URL."""
    from knn_pipeline.datastore.hub.upload import visibility

    if as_json:
        print_json(asdict(pushed))
        return
    for one in (*pushed.along, pushed):
        verb, removed = ("Pushed", "removed") if one.commit else ("Would push", "to remove")
        size = f"{len(one.files):,} files, {sum(one.files.values()) / 1e6:,.1f} MB"
        stale = f"; {len(one.deleted):,} old files {removed}" if one.deleted else ""
        lines = [f"{verb} the {visibility(one)} {one.repo_type} {one.repo_id} ({size}{stale})"]
        if one.commit is None:
            lines += _listed(list(one.files))
        if one.commit is None or one.repo_type == "model":  # Someone else may have put a model's old files there.
            lines += _listed([f"{removed}: {name}" for name in one.deleted])
        if one.columns:
            lines.append(f"Columns that its readers can see: {', '.join(one.columns)}")
        if one.secret:
            lines.append(f"Secret to set: {one.secret}")
        for line in (*lines, one.url):
            console.print(plain(line), soft_wrap=True)


def _listed(names: list[str]) -> list[str]:
    more = [f"and {len(names) - _MOST_FILES:,} more"] if len(names) > _MOST_FILES else []
    return [f"  {name}" for name in (*names[:_MOST_FILES], *more)]

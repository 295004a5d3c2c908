"""The verb `serve`."""

from typing import Annotated

import typer

from knn_pipeline.cli.checks import check_first
from knn_pipeline.cli.options import Device


def serve(
    datastore: Annotated[
        str | None,
        typer.Option(
            metavar="STORE", envvar="KNN_DATASTORE", help="A folder or Hub id. By default the built-in example."
        ),
    ] = None,
    revision: Annotated[
        str | None,
        typer.Option(envvar="KNN_DATASTORE_REVISION", help="The branch, tag or commit of a datastore on the Hub."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(envvar="KNN_MODEL", help="Where the datastore's model is, if it has moved.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65_535, help="The port to listen on.", show_default="the first free from 7860"),
    ] = None,
    allow_build: Annotated[
        bool, typer.Option(envvar="KNN_ALLOW_BUILD", help="Let visitors build or correct a datastore of their own.")
    ] = True,
    allow_edit: Annotated[
        bool, typer.Option(envvar="KNN_ALLOW_EDIT", help="Let visitors save their corrections to the served folder.")
    ] = False,
    workspace: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            envvar="KNN_WORKSPACE",
            help="The folder that keeps visitors' work.",
            show_default="one for each datastore, in ~/.local/share/knn_pipeline/workspaces",
        ),
    ] = None,
    auth: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:PASSWORD", envvar="KNN_AUTH", help="Ask for a login. Repeat it for more users."),
    ] = None,
    device: Device = None,
) -> None:
    """Open the web app: explain texts, explore a table, label its rows and correct the datastore."""
    check_first(datastore=datastore, model=model)
    from knn_pipeline.app import serve as run

    users = [(name, password) for name, _, password in (user.partition(":") for user in auth or ())]
    run(
        datastore,
        revision=revision,
        model=model,
        device=device,
        host=host,
        port=port,
        allow_build=allow_build,
        allow_edit=allow_edit,
        workspace=workspace,
        auth=users or None,
    )

"""The verb `edit`."""

import shlex
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from knn_pipeline.cli.checks import check_first, check_tables, local_manifest
from knn_pipeline.cli.datastore import Folder, show_datastore
from knn_pipeline.cli.options import Json, reader_options
from knn_pipeline.errors import KnnPipelineError

if TYPE_CHECKING:
    from knn_pipeline.tables import TableSource


@reader_options
def edit(
    datastore: Folder,
    source: "Callable[[str], TableSource]",
    sheet: Annotated[
        str | None,
        typer.Option("--from", metavar="SHEET", help="The table that `check --sheet` wrote, with your corrections."),
    ] = None,
    remove: Annotated[
        list[int] | None, typer.Option(metavar="ID", help="Remove the stored row with this id. Repeatable.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a label, or merge it into NEW. Repeatable.")
    ] = None,
    label_set: Annotated[str | None, typer.Option(help="The label set to change, where there are several.")] = None,
    json: Json = False,
) -> None:
    """Remove rows, relabel them, and rename or merge labels. Then fit and measure again."""
    if sheet is None and not remove and not rename:
        raise KnnPipelineError("Say what to change, with --from SHEET, --remove ID or --rename OLD=NEW.")
    manifest = local_manifest(datastore)
    known = {label for one in manifest.label_sets.values() for label in one.labels} if manifest else ()
    names = _new_names(rename or [], known)
    # A removal that was killed is run again to delete the files that it left, even if its renames are made by now.
    labels = () if remove or sheet else names
    check_first(datastore=datastore, label_sets=None if label_set is None else [label_set], labels=labels)
    check_tables(sheet)
    from knn_pipeline.building.editing import Edits, one_label_set
    from knn_pipeline.building.sheet import read_sheet
    from knn_pipeline.datastore import Datastore, apply_edits, contents_of

    with Datastore.edit(datastore) as store:
        contents = contents_of(store)
        gone = bool(remove) and all(0 <= i < contents.rows.next_id and i not in contents.rows.ids for i in remove or ())
        if gone and sheet is None and all(new in known for new in names.values()):
            headline = f"This edit was made earlier, and no file holds those rows. {datastore} has {len(store):,} rows"
            return show_datastore(
                store, datastore, headline, json, counts={"removed": 0, "relabelled": 0, "renamed": 0}
            )
        edits = Edits() if sheet is None else read_sheet(source(sheet), contents, label_set)
        edits = replace(
            edits,
            names={one_label_set(contents, label_set, names): names} if names else {},
            remove={*edits.remove, *(remove or [])},
        )
        done = {
            "removed": len(edits.remove),
            "relabelled": len({row for rows in edits.labels.values() for row in rows}.difference(edits.remove)),
            "renamed": len(names),
        }
        if not any(done.values()):
            raise KnnPipelineError(
                f"{sheet} asks for no change. Type a label under 'new_label', or an x under 'remove', and save it."
            )
        apply_edits(store, edits)
    things = {"removed": "row", "relabelled": "row", "renamed": "label"}
    told = ", ".join(f"{verb} {n:,} {things[verb]}{'s' * (n > 1)}" for verb, n in done.items() if n)
    headline = f"{told.capitalize()}. {datastore} has {len(store):,} rows"
    then = (
        f"Next, see what else deserves a look: knn-explain check --datastore {shlex.quote(str(datastore))} --sheet FILE"
    )
    return show_datastore(store, datastore, headline, json, counts=done, then=then)


def _new_names(values: list[str], labels: Collection[str]) -> dict[str, str]:
    """A label may hold "=" itself, so each value is cut where the part before is a label."""
    names: dict[str, str] = {}
    for value in values:
        cuts = [i for i, character in enumerate(value) if character == "="]
        if not cuts:
            raise KnnPipelineError(f"Expected --rename OLD=NEW, and got {value!r}.")
        cut = next((i for i in reversed(cuts) if value[:i] in labels), cuts[0])
        if names.setdefault(value[:cut], value[cut + 1 :]) != value[cut + 1 :]:
            raise KnnPipelineError(f"--rename gives {value[:cut]!r} two new names. Keep one of them.")
    return names

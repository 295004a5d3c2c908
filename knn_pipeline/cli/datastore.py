"""The verbs `build`, `add`, `tune` and `edit`, which make and change a datastore."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import typer

import knn_pipeline
from knn_pipeline.cli.checks import check_first, check_labels, check_models, local_manifest
from knn_pipeline.cli.flags import AnyModel, Json, Naming, Overwrite, Reader, Table, with_flags
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.options import (
    AddOptions,
    BuildOptions,
    LabelSet,
    ReasonsOptions,
    Settings,
    TuneOptions,
    keywords,
    options_of,
    prompt_of,
)
from knn_pipeline.views.quality import print_datastore
from knn_pipeline.views.terminal import console, plain, print_json
from knn_pipeline.views.text import count

if TYPE_CHECKING:
    from knn_pipeline.datastore.store import Datastore

Folder = Annotated[Path, typer.Option("--datastore", metavar="DIR", help="The datastore's folder.")]
Sweep = Annotated[Path | None, typer.Option("--sweep", metavar="FILE", help="Write every setting tried to a table.")]


@with_flags
def build(
    data: Annotated[
        str | None,
        typer.Argument(
            metavar="[DATA]",
            help="A table of texts and their reasons, or a datastore to rebuild for this model. With --reason, a "
            "table of unlabelled texts, if you have any.",
        ),
    ] = None,
    *,
    model: AnyModel,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write.")],
    background: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="A table of ordinary, unlabelled rows to store under the null label. Use it if you labelled only "
            "failures.",
        ),
    ] = None,
    sweep: Sweep = None,
    as_json: Json = False,
    read: Reader,
    named: Naming,
    **options: Unpack[BuildOptions],
) -> None:
    """Turn a labelled table, or the names of your reasons, into a datastore for a model."""
    from knn_pipeline.datastore.building.requests import no_label_column, per_set, suggested_columns
    from knn_pipeline.datastore.storage.destination import check_destination, holds_datastore

    label_columns = options["label_columns"]
    for name, value in options_of(Settings, options).items() if label_columns else ():
        per_set(name, value, label_columns)
    prompt_of(options)
    check_destination(out.expanduser(), overwrite=options["overwrite"])
    if (reasons := named()) is not None:
        own = options_of(ReasonsOptions, options)
        others = {name: one.flag for name, one in keywords(BuildOptions).items() if name not in own}
        given, usual = dict(options), dict(options_of(BuildOptions, {}))
        if (
            extra := [flag for name, flag in others.items() if given[name] != usual[name]]
            + ["--background"] * bool(background)
            + ["--sweep"] * bool(sweep)
        ):
            raise KnnPipelineError(f"{extra[0]} goes with labelled rows. Leave it out, or leave out the reasons.")
        check_models(model)
        check_first(own, texts := None if data is None else read(data))
        store = knn_pipeline.Datastore.from_reasons(reasons, model=model, data=texts, out=out, **own)
        then = (
            f"Next, confirm or correct some guesses: knn-explain check --datastore {shlex.quote(str(out))} --sheet FILE"
        )
        return _show(store, out, f"Saved {len(store):,} rows to {out}", as_json, then=then if data else None)
    if data is None:
        raise KnnPipelineError("Give a table of labelled rows as DATA, or name your reasons with --reason NAME.")
    if holds_datastore(Path(data).expanduser()):
        check_first({"label_sets": label_columns}, datastore=data)
    check_models(model)
    first_rows = check_first(options, read(data), inputs={"--background": background}, outputs={"--sweep": sweep})
    if first_rows is not None:
        if not label_columns and not suggested_columns(first_rows):
            raise no_label_column(first_rows)
        check_labels(first_rows, label_columns, options["label_separator"])
    ordinary = read(background) if background else None
    store = knn_pipeline.Datastore.build(read(data), model=model, background=ordinary, out=out, **options)
    _write_sweep(store, sweep, options["overwrite"])
    then = f"Next, see what is behind errors: knn-explain report DATA --datastore {shlex.quote(str(out))} --out FILE"
    return _show(store, out, f"Saved {len(store):,} rows to {out}", as_json, then=then)


@with_flags
def add(data: Table, *, datastore: Folder, as_json: Json = False, read: Reader, **options: Unpack[AddOptions]) -> None:
    """Add labelled rows to a datastore. Only the new rows are encoded."""
    check_first(options, read(data), datastore=datastore)
    with knn_pipeline.Datastore.edit(datastore) as store:
        before = len(store)
        store.add(read(data), **options)
    _show(store, datastore, f"Added {len(store) - before:,} rows to {datastore}, which now has {len(store):,}", as_json)


@with_flags
def tune(
    *,
    datastore: Folder,
    sweep: Sweep = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **options: Unpack[TuneOptions],
) -> None:
    """Tune a datastore's settings and measure it again. Settings that you gave earlier stay, unless set to 'auto'."""
    named = [name for value in options.values() if isinstance(value, dict) for name in value]
    checked = {**options, "label_sets": named, "overwrite": overwrite}
    check_first(checked, datastore=datastore, outputs={"--sweep": sweep})
    with knn_pipeline.Datastore.edit(datastore) as store:
        store.tune(**options)
    _write_sweep(store, sweep, overwrite)
    _show(store, datastore, f"Tuned {datastore} on its {len(store):,} rows", as_json)


@with_flags
def edit(
    *,
    datastore: Folder,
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
    as_json: Json = False,
    read: Reader,
    **options: Unpack[LabelSet],
) -> None:
    """Remove rows, relabel them, and rename or merge labels. Then fit and measure again."""
    if sheet is None and not remove and not rename:
        raise KnnPipelineError("Say what to change, with --from SHEET, --remove ID or --rename OLD=NEW.")
    manifest = local_manifest(datastore)
    known = {label for one in manifest.label_sets.values() for label in one.labels} if manifest else ()
    names = _new_names(rename or [], known)
    # If a removal was killed, the user runs the same command again to delete the files that it left. Its labels may
    # have been renamed by then, so their old names are not checked here.
    labels = () if remove or sheet else names
    check_first(options, datastore=datastore, labels=labels, inputs={"--from": sheet})
    from knn_pipeline.datastore.building.editing import Edits, one_label_set
    from knn_pipeline.datastore.building.sheet import read_sheet
    from knn_pipeline.datastore.store import Datastore, apply_edits

    with Datastore.edit(datastore) as store:
        contents = store.contents
        gone = bool(remove) and all(0 <= i < contents.rows.next_id and i not in contents.rows.ids for i in remove or ())
        if gone and sheet is None and all(new in known for new in names.values()):
            headline = f"This edit was made earlier, and no file holds those rows. {datastore} has {len(store):,} rows"
            return _show(store, datastore, headline, as_json, counts={"removed": 0, "relabelled": 0, "renamed": 0})
        edits = Edits() if sheet is None else read_sheet(read(sheet), contents, options["label_set"])
        edits = replace(
            edits,
            names={one_label_set(contents, options["label_set"], names): names} if names else {},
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
    told = ", ".join(f"{verb} {count(n, things[verb])}" for verb, n in done.items() if n)
    headline = f"{told.capitalize()}. {datastore} has {len(store):,} rows"
    then = (
        f"Next, see what else deserves a look: knn-explain check --datastore {shlex.quote(str(datastore))} --sheet FILE"
    )
    return _show(store, datastore, headline, as_json, counts=done, then=then)


def _new_names(values: list[str], labels: Collection[str]) -> dict[str, str]:
    """Parse each OLD=NEW. A label may itself hold "=", so the cut is made where the part before it is a known label."""
    names: dict[str, str] = {}
    for value in values:
        cuts = [i for i, character in enumerate(value) if character == "="]
        if not cuts:
            raise KnnPipelineError(f"Expected --rename OLD=NEW, and got {value!r}.")
        cut = next((i for i in reversed(cuts) if value[:i] in labels), cuts[0])
        if names.setdefault(value[:cut], value[cut + 1 :]) != value[cut + 1 :]:
            raise KnnPipelineError(f"--rename gives {value[:cut]!r} two new names. Keep one of them.")
    return names


def _write_sweep(store: "Datastore", path: Path | None, overwrite: bool) -> None:
    from knn_pipeline.tables.reader import read_table
    from knn_pipeline.tables.writer import write_table

    if path is not None:
        write_table(read_table(store.sweep).arrow if len(store.sweep) else [], path, overwrite=overwrite)


def _show(
    store: "Datastore",
    folder: Path,
    headline: str,
    as_json: bool,
    *,
    counts: Mapping[str, int] | None = None,
    then: str | None = None,
) -> None:
    if as_json:
        print_json({"datastore": str(folder), "rows": len(store), **(counts or {}), "label_sets": store.label_sets})
        return
    print_datastore(headline, store.label_sets)
    if then:
        console.print(plain(then), soft_wrap=True)

"""The verbs `build`, `add`, `tune` and `edit`, which make and change a datastore."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import knn_pipeline
from knn_pipeline.cli.checks import check_labels, check_names, first_rows
from knn_pipeline.cli.flags import AnyModel, Json, Naming, Output, Overwrite, Table
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.options import (
    AddOptions,
    BuildOptions,
    LabelSet,
    Option,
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

Folder = Annotated[Path, Option("The datastore's folder.", metavar="DIR")]


def build(
    data: Table | None = None,
    *,
    model: AnyModel,
    out: Path,
    background: Table | None = None,
    sweep: Output | None = None,
    as_json: Json = False,
    named: Naming,
    **options: Unpack[BuildOptions],
) -> None:
    """Turn a labelled table, or the names of your reasons, into a datastore for a model.

    Args:
        data: A table of texts and their reasons, or a datastore to rebuild for this model. With --reason, a table of
            unlabelled texts, if you have any.
        out: The folder to write.
        background: A table of ordinary, unlabelled rows to store under the null label. Use it if you labelled only
            failures.
        sweep: Write every setting tried to a table.
    """
    from knn_pipeline.datastore.building.requests import no_label_column, per_set, suggested_columns
    from knn_pipeline.datastore.storage.manifest import check_destination, holds_datastore

    label_columns = options["label_columns"]
    for name, value in options_of(Settings, options).items() if label_columns else ():
        per_set(name, value, label_columns)
    prompt_of(options)
    check_destination(out.expanduser(), overwrite=options["overwrite"])
    folder = shlex.quote(str(out))
    if (reasons := named()) is not None:
        own, given = options_of(ReasonsOptions, options), dict(options)
        others = [one for name, one in keywords(BuildOptions).items() if name not in own]
        extra = {one.flag: given[one.name] != one.option.default for one in others}
        for flag, is_given in (extra | {"--background": background, "--sweep": sweep}).items():
            if is_given:
                raise KnnPipelineError(f"{flag} goes with labelled rows. Leave it out, or leave out the reasons.")
        store = knn_pipeline.Datastore.from_reasons(reasons, model=model, data=data, out=out, **own)
        then = f"Next, confirm or correct some guesses: knn-explain check --datastore {folder} --sheet FILE"
    elif data is None:
        raise KnnPipelineError("Give a table of labelled rows as DATA, or name your reasons with --reason NAME.")
    else:
        if holds_datastore(Path(data.source).expanduser()):
            check_names(data.source, label_columns)
        if (rows := first_rows(data, [options["text_column"], *label_columns])) is not None:
            if not label_columns and not suggested_columns(rows):
                raise no_label_column(rows)
            check_labels(rows, label_columns, options["label_separator"])
        store = knn_pipeline.Datastore.build(data, model=model, background=background, out=out, **options)
        _write_sweep(store, sweep, options["overwrite"])
        then = f"Next, see why it errs: knn-explain report DATA --datastore {folder} --gold-column GOLD --out FILE"
    _show(store, out, f"Saved {len(store):,} rows to {out}", as_json, then=then if data else None)


def add(data: Table, *, datastore: Folder, as_json: Json = False, **options: Unpack[AddOptions]) -> None:
    """Add labelled rows to a datastore. Only the new rows are encoded."""
    with knn_pipeline.Datastore.edit(datastore) as store:
        before = len(store)
        store.add(data, **options)
    _show(store, datastore, f"Added {len(store) - before:,} rows to {datastore}, which now has {len(store):,}", as_json)


def tune(
    *,
    datastore: Folder,
    sweep: Output | None = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **options: Unpack[TuneOptions],
) -> None:
    """Tune a datastore's settings and measure it again. Settings that you gave earlier stay, unless set to 'auto'.

    Args:
        sweep: Write every setting tried to a table.
    """
    check_names(datastore, [name for value in options.values() if isinstance(value, dict) for name in value])
    with knn_pipeline.Datastore.edit(datastore) as store:
        store.tune(**options)
    _write_sweep(store, sweep, overwrite)
    _show(store, datastore, f"Tuned {datastore} on its {len(store):,} rows", as_json)


def edit(
    *,
    datastore: Folder,
    from_: Table | None = None,
    remove: Sequence[int] = (),
    rename: Sequence[str] = (),
    as_json: Json = False,
    **options: Unpack[LabelSet],
) -> None:
    """Remove rows, relabel them, and rename or merge labels. Then fit and measure again.

    Args:
        from_: The table that `check --sheet` wrote, with your corrections.
        remove: Remove the stored row with this id.
        rename: As OLD=NEW, rename a label, or merge it into NEW.
    """
    if (sheet := from_) is None and not remove and not rename:
        raise KnnPipelineError("Say what to change, with --from SHEET, --remove ID or --rename OLD=NEW.")
    manifest = check_names(datastore)
    known = {label for one in manifest.label_sets.values() for label in one.labels} if manifest else ()
    names = _new_names(rename, known)
    # If a removal was killed, the user runs the same command again to delete the files that it left. Its labels may
    # have been renamed by then, so their old names are not checked here.
    check_names(datastore, labels=() if remove or sheet else names)
    from knn_pipeline.datastore.building.editing import Edits, read_sheet
    from knn_pipeline.datastore.store import Datastore, apply_edits

    with Datastore.edit(datastore) as store:
        contents = store.contents
        gone = bool(remove) and all(0 <= i < contents.rows.next_id and i not in contents.rows.ids for i in remove)
        if gone and sheet is None and all(new in known for new in names.values()):
            headline = f"This edit was made earlier, and no file holds those rows. {datastore} has {len(store):,} rows"
            return _show(store, datastore, headline, as_json, counts={"removed": 0, "relabelled": 0, "renamed": 0})
        edits = Edits() if sheet is None else read_sheet(sheet, contents, options["label_set"])
        edits = replace(
            edits,
            names={contents.choose_one(options["label_set"], names).name: names} if names else {},
            remove={*edits.remove, *remove},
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
    then = f"Next, look for other doubts: knn-explain check --datastore {shlex.quote(str(datastore))} --sheet FILE"
    return _show(store, datastore, headline, as_json, counts=done, then=then)


def _new_names(values: Sequence[str], labels: Collection[str]) -> dict[str, str]:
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
    print_datastore(headline, store.label_sets, has_layers=store.contents.info.row_embedder is None)
    if then:
        console.print(plain(then), soft_wrap=True)

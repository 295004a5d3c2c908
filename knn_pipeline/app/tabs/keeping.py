"""What a visitor does with their corrected datastore: measure it, download it, save it, or start afresh."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from knn_pipeline.app.messages import notices
from knn_pipeline.app.replies import Reply
from knn_pipeline.app.visit import Visit, action
from knn_pipeline.app.work.editing import apply, as_rows, copy_of, open_saved
from knn_pipeline.app.work.state import Measure, Start
from knn_pipeline.datastore import Datastore
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.pipeline import load


@action(changes=True)
def go_back_to_served(visit: Visit) -> Reply:
    visit.workspace.edit(Start(kind="reset"))
    return Reply()


@action(changes=True)
def download_datastore(visit: Visit) -> Reply:
    visit.check_allowed()

    def write(path: Path) -> None:
        _measured(visit).save_pretrained(path.parent / "datastore")
        shutil.make_archive(str(path.with_suffix("")), "zip", root_dir=path.parent, base_dir="datastore")

    def work() -> Callable[[], Reply]:
        address = visit.files.send("datastore.zip", write)
        return lambda: Reply(download=address)

    return visit.start("Measuring and packing your datastore", work, cause="keep")


@action(changes=True)
def build_from_labels(visit: Visit) -> Reply:
    """A datastore of the rows that the visitor labelled, without the served ones."""
    visit.check_allowed(building=True)
    workspace, name = visit.workspace, visit.workspace.label_set

    def work() -> Callable[[], Reply]:
        current, texts = workspace.explainer.store, workspace.state.labelled(name)
        contents = current.contents
        label_set, stored = contents.label_sets[name], zip(texts, contents.rows.ids_with_text(texts), strict=True)
        # A row may have been removed since, or its reason renamed.
        own = {one: label_set.labels.names_of(contents.rows.positions(np.array(ids))[0]) for one, ids in stored if ids}
        with notices() as messages:
            store = Datastore.build(
                as_rows(current, name, own.items()),
                model=visit.site.served.encoder,
                label_columns=[name],
                text_column=contents.info.columns.text,
                text_pair_column=contents.info.columns.text_pair,
                null_label=label_set.null_label if any(label_set.null_label in one for one in own.values()) else None,
                precision="exact",
                source="Rows labelled on the page",
            )

        def keep() -> Reply:
            workspace.edit(Start(kind="build"), store)
            return Reply(notice="\n".join([f"Your datastore has {len(store):,} rows.", *messages]), cause="keep")

        return keep

    return visit.start("Building your datastore", work, cause="keep")


@action(changes=True)
def save_to_served(visit: Visit) -> Reply:
    """The steps are taken again on the folder as it is now, so that nobody else's saved work is lost."""
    site, workspace = visit.site, visit.workspace
    if (folder := site.editable) is None or workspace.state.is_built:
        raise KnnPipelineError("The owner of this page has not allowed that.")
    encoder, edits = site.served.encoder, [edit for edit in workspace.state.edits if not isinstance(edit, Measure)]

    def work() -> Callable[[], Reply]:
        store = open_saved(folder, encoder)
        apply(store, [*edits, Measure()], encoder)

        def keep() -> Reply:
            store.save_pretrained(folder)  # Refused if another program has changed the folder meanwhile.
            site.pipeline = load(store, model=encoder)
            workspace.edit(Start(kind="save"))
            return Reply(notice="Saved. The served datastore now has your corrections, for everyone.", cause="keep")

        return keep

    return visit.start("Saving to the served datastore", work, cause="keep")


def _measured(visit: Visit) -> Datastore:
    encoder = visit.site.served.encoder
    apply(store := copy_of(visit.workspace.explainer.store, encoder), [Measure()], encoder)
    return store

"""The Label tab: the rows most worth labelling, the reasons, the doubtful stored rows, and keeping the result."""

import shutil
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from knn_pipeline import limits
from knn_pipeline.app.replies import Reply, fragment
from knn_pipeline.app.tabs import data
from knn_pipeline.app.tabs.quality import check_of, open_doubts
from knn_pipeline.app.visit import Visit, action
from knn_pipeline.app.work.editing import apply, as_rows, copy_of, open_saved
from knn_pipeline.app.work.results import ExplainedRow, TableResults
from knn_pipeline.app.work.sharing import Clash, rebased
from knn_pipeline.app.work.state import Edit, Label, Measure, Remove, Rename, Skip, Start
from knn_pipeline.datastore.building.passage_labels import FEWEST_ROWS
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.datastore.store import Datastore
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.explaining.results import Explanation
from knn_pipeline.options import PipelineOptions, options_of
from knn_pipeline.pipeline import load
from knn_pipeline.tables.labels import labels_of, likely_separator
from knn_pipeline.text import KnownLabels, clean_name, clean_text
from knn_pipeline.types import TextInput
from knn_pipeline.views.effects import segments
from knn_pipeline.views.text import count, quoted

# The keys that give reasons. S, U, N and M are left out, as they stand for Skip, Undo, New and Multiple.
KEYS = "1234567890abcdefghijklopqrtvwxyz"
_MOST_CHARACTERS_IN_A_NAME = 100
_LISTED_SUSPECTS = 3
_HELD = 0.5


def draw(visit: Visit, group: int | None = None) -> str:
    """`group` asks for the rows of one discovered group in place of those most worth labelling."""
    workspace, site = visit.workspace, visit.site
    if not site.allow_label:
        return fragment("label", "closed")
    name, results, state = workspace.label_set, workspace.results, workspace.state
    if results is None:
        card = data.needed(visit, "label")
    else:
        card = _next_card(visit, results, group if group in range(len(results.groups)) else None)
    return fragment(
        "label",
        "tab",
        card=card,
        name=name,
        label_sets=workspace.label_sets,
        reasons=workspace.reasons(name),
        state=state,
        clashes=workspace.clashes,
        is_shared=workspace.folder.name.startswith("owner-"),
        undoable=workspace.undoable,
        can_save=site.editable is not None and state.is_own and not state.is_built,
        can_build=site.allow_build and len(state.labelled(name)) >= FEWEST_ROWS,
    )


@action()
def choose_rows(visit: Visit, group: int | None) -> Reply:
    return Reply(regions={"tab-label": draw(visit, group)})


@action()
def check_labels(visit: Visit) -> Reply:
    """The parts of the tab that wait for the datastore to take in the latest labels, and to check itself."""
    workspace = visit.workspace
    name, state = workspace.label_set, workspace.state
    store = workspace.stores.after(state.history)
    check = check_of(store, name)
    judged = [one.as_suggested for one in state.edits if isinstance(one, Label) and one.as_suggested is not None]
    before = check_of(visit.site.served.store, name) if state.is_own and not state.is_built else None
    regions: dict[str, str] = {
        "estimate": fragment(
            "label",
            "estimate",
            check=check,
            before=before,
            judged=judged,
            merged=state.has_merged(name),
            guessed=store.label_sets[name]["model_labelled"],
        ),
        "counts": fragment("label", "counts", labels=store.label_sets[name]["labels"]),
    }
    suspects, conflicts = open_doubts(store, name, workspace.state.settled(name))
    regions["doubts"] = fragment("label", "doubts", suspects=suspects, conflicts=conflicts, most=_LISTED_SUSPECTS)
    return Reply(regions=regions)


@action(changes=True)
def label_row(
    visit: Visit,
    row: Annotated[int, Field(ge=0)],
    suggested: tuple[str, ...],
    labels: tuple[str, ...] = (),
    new: str = "",
    **_: object,
) -> Reply:
    """Give a row of the table the chosen `labels`, and the `new` one if that was typed."""
    edit = _label(visit, _table_row(visit, row).input, [*labels, *([new] if new.strip() else [])])
    verdict = suggested[0] in edit.rows[0][1] if suggested else None
    visit.workspace.edit(edit.model_copy(update={"as_suggested": verdict}))
    return Reply()


@action(changes=True)
def label_text(visit: Visit, text: str, pair: str | None, label_set: str, reason: str) -> Reply:
    """From the Explain tab."""
    visit.check_allowed()
    edit = _label(visit, visit.site.checked(text, pair), [reason] if reason.strip() else [], label_set)
    visit.workspace.edit(edit)
    return Reply(notice=f"Stored under {quoted(edit.rows[0][1])}. You can undo that under Label.")


@action(changes=True)
def skip_row(visit: Visit, row: Annotated[int, Field(ge=0)], **_: object) -> Reply:
    visit.workspace.edit(Skip(row=_table_row(visit, row).input))
    return Reply()


@action(changes=True)
def settle(visit: Visit, row: TextInput, labels: list[str] | None, label_set: str | None = None) -> Reply:
    """Give a stored text these labels, which may be those that it has. None removes it."""
    visit.check_allowed()
    label_set = label_set or visit.workspace.label_set
    if labels is None:
        visit.workspace.edit(Remove(row=row, label_set=label_set))
    else:
        visit.workspace.edit(
            _label(visit, row, labels, label_set) if labels else Label(label_set=label_set, rows=[(row, [])])
        )
    return Reply()


@action(changes=True)
def rename(visit: Visit, old: str, new: str) -> Reply:
    visit.check_allowed()
    visit.check_current()
    label_set = visit.workspace.label_set
    known = visit.workspace.reasons(label_set)
    if not new.strip():
        raise DataError("Type the new name, or the name of the reason to merge this one into.")
    old = visit.current_name(old, label_set)
    name, *more = _checked_names(visit, [new], known, replacing=old)
    if more:
        raise DataError("This datastore would read that name as several reasons. Type one without a mark between them.")
    if name == old:
        raise DataError("That is its name already. Type another.")
    visit.workspace.edit(Rename(label_set=label_set, old=old, new=name, merged=name in known))
    return Reply(notice=f"{'Merged' if name in known else 'Renamed'}: “{old}” is now “{name}”.")


@action(changes=True)
def undo(visit: Visit) -> Reply:
    visit.check_current()
    visit.workspace.undo()
    return Reply()


def _next_card(visit: Visit, results: TableResults, group: int | None) -> str:
    workspace = visit.workspace
    name, settled = workspace.label_set, workspace.state.settled(workspace.label_set)
    queue = results.to_label.get(name, [])
    if group is not None:
        queue = [(place, "it belongs to this group") for place in results.groups[group].rows]
    waiting = [(place, why) for place, why in queue if results.rows[place].input not in settled]
    shared = {"groups": results.groups, "group": group}
    if not waiting:
        return fragment("label", "finished", stale=results.store_version != workspace.store_version, **shared)
    (place, why), explainer = waiting[0], Explainer(workspace.at_hand, visit.site.served.encoder)
    row = results.rows[place]
    (result,) = explainer.explain([row.input], options_of(PipelineOptions, {"label_sets": [name]}))
    explanation = result["explanations"][name]
    return fragment(
        "label",
        "card",
        place=place,
        row=row,
        why=why,
        waiting=len(waiting),
        fields=segments(row.input, explanation["passages"] or [], explanation),
        suggested=_suggested(explanation, explainer.contents.label_sets[name]),
        keys={label: key for label, key in zip(workspace.keys(name), chain(KEYS, repeat("")), strict=False) if label},
        **shared,
    )


def _suggested(explanation: Explanation, label_set: LabelSet) -> list[str]:
    """What the text holds, whichever way that counts. Several reasons only where stored rows have several."""
    if explanation["beats_chance"] is False:
        return []
    if explanation["effects"] is None:
        return [one["label"] for one in explanation["labels"][:1]]
    effects = sorted(explanation["effects"], key=lambda one: -one["presence"])
    held = [one["label"] for one in effects if one["presence"] >= _HELD][: label_set.labels.ids.shape[1]]
    marked = filter(None, [*(one["reason"] for one in explanation["passages"] or []), label_set.null_label])
    return held or list(marked)[:1]


def _table_row(visit: Visit, row: int) -> ExplainedRow:
    visit.check_allowed()
    visit.check_current()
    assert visit.workspace.results is not None
    return visit.workspace.results.rows[row]


def _label(visit: Visit, one: TextInput, typed: list[str], label_set: str | None = None) -> Label:
    label_set = label_set or visit.workspace.label_set
    known = visit.workspace.reasons(label_set)
    chosen = _checked_names(visit, [visit.current_name(name, label_set) for name in typed], known)
    return Label(label_set=label_set, rows=[(one, chosen)], new=[name for name in chosen if name not in known])


def _checked_names(visit: Visit, typed: list[str], names: list[str], replacing: str = "") -> list[str]:
    """A name that differs from one of `names` only in case or spacing is that one, unless it is `replacing` it.

    Names are split as the datastore splits a cell, so that the page shows what is stored.
    """
    separator = visit.workspace.at_hand.contents.info.columns.label_separator
    typed = [part for one in typed for part in ((one,) if one in names else labels_of([one], separator))]
    if separator is None and (found := likely_separator([*names, *typed], names)):
        raise DataError(f"“{found[1]}” reads as several reasons. Choose each by itself, or leave out the “{found[0]}”.")
    known = KnownLabels(name for name in names if name != replacing)
    chosen = [one if one in names else known.find(one) or clean_name(clean_text(one)) for one in typed]
    if not all(chosen) or not chosen:
        raise DataError("Choose a reason, or type a new one.")
    new = set(chosen) - set(names)
    if any(len(name) > _MOST_CHARACTERS_IN_A_NAME for name in new):
        raise DataError(f"A reason's name may have {_MOST_CHARACTERS_IN_A_NAME} characters. Shorten it.")
    served = max(len(one.labels.names) for one in visit.site.served.contents.label_sets.values())
    if new and not replacing and len(names) >= served + limits.MAX_APP_LABELS:
        raise DataError(f"You may add {limits.MAX_APP_LABELS} reasons here. Merge some first.")
    return list(dict.fromkeys(chosen))


@action(changes=True)
def go_back_to_served(visit: Visit) -> Reply:
    visit.workspace.edit(Start(kind="reset"))
    return Reply()


@action(changes=True)
def download_datastore(visit: Visit) -> Reply:
    visit.check_allowed()

    def write(path: Path) -> None:
        encoder = visit.site.served.encoder
        apply(store := copy_of(visit.workspace.explainer.store, encoder), [Measure()], encoder)
        store.save_pretrained(path.parent / "datastore")
        shutil.make_archive(str(path.with_suffix("")), "zip", root_dir=path.parent, base_dir="datastore")

    return visit.start_download("Measuring and packing your datastore", "datastore.zip", write, cause="keep")


@action(changes=True)
def build_from_labels(visit: Visit) -> Reply:
    """A datastore of the rows that the visitor labelled, without the served ones."""
    visit.check_allowed(building=True)
    workspace, name = visit.workspace, visit.workspace.label_set

    def build() -> Datastore:
        current, texts = workspace.explainer.store, workspace.state.labelled(name)
        contents = current.contents
        label_set, stored = contents.label_sets[name], zip(texts, contents.rows.ids_with_text(texts), strict=True)
        # A row may have been removed since, or its reason renamed.
        own = {one: label_set.labels.names_of(contents.rows.positions(np.array(ids))[0]) for one, ids in stored if ids}
        return Datastore.build(
            as_rows(current, name, own.items()),
            model=visit.site.served.encoder,
            label_columns=[name],
            text_column=contents.info.columns.text,
            text_pair_column=contents.info.columns.text_pair,
            null_label=label_set.null_label if any(label_set.null_label in one for one in own.values()) else None,
            precision="exact",
            source="Rows labelled on the page",
        )

    return visit.start_datastore("Building your datastore", build, Start(kind="build"), said=".", cause="keep")


@action(changes=True)
def save_to_served(visit: Visit) -> Reply:
    """The steps are taken again on the folder as it is now, so that nobody else's saved work is lost."""
    site, workspace = visit.site, visit.workspace
    if (folder := site.editable) is None or workspace.state.is_built:
        raise KnnPipelineError("The owner of this page has not allowed that.")
    encoder, edits = site.served.encoder, [edit for edit in workspace.state.edits if not isinstance(edit, Measure)]

    def work() -> tuple[Datastore, list[Edit], list[Clash]]:
        store = open_saved(folder, encoder)
        steps, clashes = rebased(edits, store.contents, site.renames)
        if not clashes:
            apply(store, [*steps, Measure()], encoder)
        return store, steps, clashes

    def keep(made: tuple[Datastore, list[Edit], list[Clash]]) -> Reply:
        store, steps, clashes = made
        if not clashes:
            store.save_pretrained(folder)  # Refused if another program has changed the folder meanwhile.
        site.pipeline = load(store, model=encoder)
        if clashes:
            changed = f"Someone else has changed {count(len(clashes), 'row')} since you did."
            return Reply(error=f"Nothing was saved. {changed} Choose for each, and save again.", cause="keep")
        workspace.saved(steps)
        return Reply(notice="Saved. The served datastore now has your corrections, for everyone.", cause="keep")

    return visit.start("Saving to the served datastore", work, keep, cause="keep")

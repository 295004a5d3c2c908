"""The Label tab: the rows most worth labelling, the reasons, the doubtful stored rows, and keeping the result."""

import shutil
from itertools import chain, repeat
from pathlib import Path
from typing import Annotated

from pydantic import Field

from knn_pipeline import limits
from knn_pipeline.app.replies import Reply, fragment
from knn_pipeline.app.tabs import NOT_ALLOWED, action
from knn_pipeline.app.tabs.quality import check_of, open_doubts
from knn_pipeline.app.work.editing import applied, apply, open_saved, rebased, renamed
from knn_pipeline.app.work.jobs import Job
from knn_pipeline.app.work.results import TableResults
from knn_pipeline.app.work.state import Label, Measure, Remove, Rename, Skip, Start
from knn_pipeline.app.work.workspace import Workspace
from knn_pipeline.datastore.storage.contents import LabelSet
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.explaining.results import Explanation
from knn_pipeline.options import PipelineOptions, options_of
from knn_pipeline.pipeline import load
from knn_pipeline.tables.labels import labels_of, likely_separator
from knn_pipeline.text import KnownLabels, clean_name, clean_text
from knn_pipeline.types import TextInput
from knn_pipeline.views.explanation import segments
from knn_pipeline.views.text import count, quoted

# The keys that give reasons. S, U, N and M are left out, as they stand for Skip, Undo, New and Multiple.
KEYS = "1234567890abcdefghijklopqrtvwxyz"
_MOST_CHARACTERS_IN_A_NAME = 100
_HELD = 0.5


def draw(work: Workspace, group: int | None = None) -> str:
    """`group` asks for the rows of one discovered group in place of those most worth labelling."""
    if not work.site.allow_label:
        return fragment("label", "closed")
    if (results := work.results) is None:
        return fragment("label", "tab", work=work, card=fragment("data", "needed", work=work, tab="label"))
    card = _next_card(work, results, group if group in range(len(results.groups)) else None)
    return fragment("label", "tab", work=work, card=card)


@action()
def choose_rows(work: Workspace, group: int | None) -> Reply:
    return Reply(regions={"tab-label": draw(work, group)})


@action()
def check_labels(work: Workspace) -> Reply:
    """The parts of the tab that wait for the datastore to take in the latest labels, and to check itself."""
    name, state = work.label_set, work.state
    store = work.stores.after(state.history)
    before = check_of(work.site.served.store, name) if state.is_own and not state.is_built else None
    check, summary = check_of(store, name), store.label_sets[name]
    suspects, conflicts = open_doubts(store, name, work.state.settled(name))
    regions: dict[str, str] = {
        "estimate": fragment("label", "estimate", work=work, check=check, before=before, summary=summary),
        "counts": fragment("label", "counts", labels=summary["labels"]),
        "doubts": fragment("label", "doubts", suspects=suspects, conflicts=conflicts),
    }
    return Reply(regions=regions)


@action("lock", "leave", "current")
def label_row(work: Workspace, row: Annotated[int, Field(ge=0)], labels: tuple[str, ...] = (), new: str = "") -> Reply:
    """Give a row of the table the chosen `labels`, and the `new` one if that was typed."""
    work.edit(_label(work, work.explained().rows[row].input, [*labels, *([new] if new.strip() else [])]))
    return Reply()


@action("lock", "leave")
def label_text(work: Workspace, text: str, pair: str | None, label_set: str, reason: str) -> Reply:
    """From the Explain tab."""
    edit = _label(work, work.site.checked(text, pair), [reason] if reason.strip() else [], label_set)
    work.edit(edit)
    return Reply(notice=f"Stored under {quoted(edit.rows[0][1])}. You can undo that under Label.")


@action("lock", "leave", "current")
def skip_row(work: Workspace, row: Annotated[int, Field(ge=0)], **_: object) -> Reply:
    work.edit(Skip(row=work.explained().rows[row].input))
    return Reply()


@action("lock", "leave")
def settle(work: Workspace, row: TextInput, labels: list[str] | None, label_set: str | None = None) -> Reply:
    """Give a stored text these labels, which may be those that it has. None removes it."""
    label_set = label_set or work.label_set
    if labels is None:
        work.edit(Remove(row=row, label_set=label_set))
    else:
        work.edit(_label(work, row, labels, label_set) if labels else Label(label_set=label_set, rows=[(row, [])]))
    return Reply()


@action("lock", "leave", "current")
def rename(work: Workspace, old: str, new: str) -> Reply:
    label_set = work.label_set
    known = work.reasons(label_set)
    if not new.strip():
        raise DataError("Type the new name, or the name of the reason to merge this one into.")
    old = _current_name(work, old, label_set)
    name, *more = _checked_names(work, [new], known, replacing=old)
    if more:
        raise DataError("This datastore would read that name as several reasons. Type one without a mark between them.")
    if name == old:
        raise DataError("That is its name already. Type another.")
    work.edit(Rename(label_set=label_set, old=old, new=name, merged=name in known))
    return Reply(notice=f"{'Merged' if name in known else 'Renamed'}: “{old}” is now “{name}”.")


@action("lock", "current")
def undo(work: Workspace) -> Reply:
    work.undo()
    return Reply()


def _next_card(work: Workspace, results: TableResults, group: int | None) -> str:
    name, settled = work.label_set, work.state.settled(work.label_set)
    queue = results.to_label.get(name, [])
    if group is not None:
        queue = [(place, "it belongs to this group") for place in results.groups[group].rows]
    waiting = [(place, why) for place, why in queue if results.rows[place].input not in settled]
    if not waiting:
        return fragment("label", "finished", work=work, group=group)
    one, explainer = results.rows[waiting[0][0]].input, Explainer(work.at_hand, work.site.served.encoder)
    (result,) = explainer.explain([one], options_of(PipelineOptions, {"label_sets": [name], **work.columns.output}))
    explanation = result["explanations"][name]
    fields = segments(one, explanation["passages"] or [], explanation)
    suggested = _suggested(explanation, explainer.contents.label_sets[name])
    keys = {label: key for label, key in zip(work.keys(name), chain(KEYS, repeat("")), strict=False) if label}
    return fragment(
        "label", "card", work=work, group=group, waiting=waiting, fields=fields, suggested=suggested, keys=keys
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


def _current_name(work: Workspace, name: str, label_set: str) -> str:
    """A reason that the visitor's page showed, by the name that someone else may have given it since."""
    if work.seen.startswith(work.site.version) or name in work.reasons(label_set) or work.state.is_built:
        return name
    return renamed(name, label_set, work.site.renames)


def _label(work: Workspace, one: TextInput, typed: list[str], label_set: str | None = None) -> Label:
    label_set = label_set or work.label_set
    known = work.reasons(label_set)
    chosen = _checked_names(work, [_current_name(work, name, label_set) for name in typed], known)
    return Label(label_set=label_set, rows=[(one, chosen)])


def _checked_names(work: Workspace, typed: list[str], names: list[str], replacing: str = "") -> list[str]:
    """A name that differs from one of `names` only in case or spacing is that one, unless it is `replacing` it.

    Names are split as the datastore splits a cell, so that the page shows what is stored.
    """
    separator = work.at_hand.contents.info.columns.label_separator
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
    served = max(len(one.labels.names) for one in work.site.served.contents.label_sets.values())
    if new and not replacing and len(names) >= served + limits.MAX_APP_LABELS:
        raise DataError(f"You may add {limits.MAX_APP_LABELS} reasons here. Merge some first.")
    return list(dict.fromkeys(chosen))


@action("lock")
def go_back_to_served(work: Workspace) -> Reply:
    work.edit(Start(kind="reset"))
    return Reply()


@action("lock", "leave")
def download_datastore(work: Workspace) -> Reply:
    def write(path: Path) -> None:
        applied(work.explainer.store, [Measure()], work.site.served.encoder).save_pretrained(path.parent / "datastore")
        shutil.make_archive(str(path.with_suffix("")), "zip", root_dir=path.parent, base_dir="datastore")

    title = "Measuring and packing your datastore"
    return work.start(title, lambda _: Reply(download=work.site.send("datastore.zip", write)), cause="keep")


@action("lock")
def save_to_served(work: Workspace) -> Reply:
    """The steps are taken again on the folder as it is now, so that nobody else's saved work is lost."""
    site, encoder = work.site, work.site.served.encoder
    if (folder := site.editable) is None or work.state.is_built:
        raise KnnPipelineError(NOT_ALLOWED)
    edits = [edit for edit in work.state.edits if not isinstance(edit, Measure)]

    def run(job: Job) -> Reply:
        store = open_saved(folder, encoder)
        steps, clashes = rebased(edits, store.contents, site.renames)
        if clashes:
            site.pipeline = load(store, model=encoder)
            changed = f"Someone else has changed {count(len(clashes), 'row')} since you did."
            raise KnnPipelineError(f"Nothing was saved. {changed} Choose for each, and save again.")
        apply(store, [*steps, Measure()], encoder)
        job.commit()
        store.save_pretrained(folder)  # Refused if another program has changed the folder meanwhile.
        site.pipeline = load(store, model=encoder)
        work.saved(steps)
        return Reply(notice="Saved. The served datastore now has your corrections, for everyone.")

    return work.start("Saving to the served datastore", run, cause="keep")

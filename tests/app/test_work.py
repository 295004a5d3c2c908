"""Corrections, who sees them, and how long they last."""

import os
import re
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from knn_pipeline.app.replies import Reply, fragment
from knn_pipeline.app.tabs.quality import check_of
from knn_pipeline.app.work.jobs import Jobs
from tests.app.conftest import MISLABELLED, TEXT
from tests.app.visitors import Guest, labels_by_text, words
from tests.reviews import FIXED, reviews


def test_corrections_reach_the_download_and_undo_takes_each_back(start, store):
    guest, stored = Guest(start()), labels_by_text(store)
    first = next(iter(stored))
    guest.label(TEXT, "Brand  new")
    guest.label(MISLABELLED, "DELIVERY")
    guest.do("settle", row=[first, None], labels=None)
    guest.do("rename", old="Brand new", new="quality")
    corrected = guest.datastore()
    assert labels_by_text(corrected) == {text: one for text, one in stored.items() if text != first} | {
        TEXT: ["quality"],
        MISLABELLED: ["delivery"],
    }
    assert not corrected.label_sets["reason"]["quality"]["stale"]
    for _ in range(3):
        guest.do("undo")
    guest.label(first, "other")
    assert labels_by_text(guest.datastore()) == stored | {TEXT: ["Brand new"], first: ["other"]}
    assert labels_by_text(store) == stored


def test_a_label_waits_for_no_refit_and_new_reasons_move_no_keys(start, encoded_texts):
    guest = Guest(start())
    before = guest.workspace.reasons("reason")
    guest.label(TEXT, "a first one")
    assert "a first one" in guest.reads("label") and encoded_texts == []
    assert "of 102 stored rows" in words(guest.do("check_labels").regions["estimate"])
    assert guest.workspace.reasons("reason") == [*before, "a first one"]


def test_a_renamed_reason_keeps_its_key(start):
    guest = Guest(start())
    first, second, *others = guest.workspace.reasons("reason")
    guest.label(TEXT, "mine")
    guest.do("rename", old="mine", new="a new name")
    guest.do("rename", old=first, new="zebra")
    assert guest.workspace.reasons("reason") == ["zebra", second, *others, "a new name"]
    guest.do("rename", old="zebra", new="a new name")
    assert guest.workspace.reasons("reason") == [second, *others, "a new name"]


def test_the_accuracy_has_a_caveat_after_a_merge_and_not_after_a_new_name(start):
    guest = Guest(start())

    def caveats():
        pages = words(guest.do("check_labels").regions["estimate"]), guest.reads("quality")
        return [page.count("Fewer reasons are easier to tell apart") for page in pages]

    assert caveats() == [0, 0]
    guest.do("rename", old="delivery", new="shipping")
    assert caveats() == [0, 0]
    guest.do("rename", old="shipping", new="quality")
    assert caveats() == [1, 1]
    guest.do("undo")
    assert caveats() == [0, 0]


def test_quality_counts_only_the_doubts_that_label_still_lists(start, store):
    guest = Guest(start())

    def counts():
        listed = re.search(r"(\d+) left", words(guest.do("check_labels").regions["doubts"]))
        advised = re.search(r"(\d+) stored labels? \w+ worth", guest.reads("quality").partition("The figures")[0])
        return int(listed[1]), int(advised[1]) if advised else 0

    before, _ = counts()
    assert counts() == (before, before)
    guest.do("settle", row=[MISLABELLED, None], labels=["quality"])
    assert counts() == (before - 1, before - 1)


def test_a_suspect_is_shown_with_an_example_of_the_suggested_reason(store):
    (suspect,) = (one for one in check_of(store, "reason").suspects if one.row.text == MISLABELLED)
    nearest = suspect.row.model_copy(update={"text": "Of a third reason", "labels": ["third"]})
    suspect = suspect.model_copy(update={"neighbors": [nearest, *suspect.neighbors]})
    shown = words(fragment("label", "doubts", suspects=[suspect], conflicts=[], most=1))
    assert "third" not in shown and shown.count("It is like") == 1


def test_a_settled_suspect_is_not_raised_again_and_the_figures_are_current(start, store):
    guest = Guest(start())
    assert MISLABELLED in guest.do("check_labels").regions["doubts"]
    guest.do("settle", row=[MISLABELLED, None], labels=["quality"])
    assert MISLABELLED not in guest.do("check_labels").regions["doubts"]
    guest.do("settle", row=[MISLABELLED, None], labels=["delivery"])
    assert "have changed since" not in guest.reads("quality")


def test_a_window_that_is_behind_changes_nothing(start):
    one = Guest(start())
    other = Guest(one.server, one.secret)
    other.do("status")
    one.label(TEXT, "quality")
    assert "another window" in other.refusal("undo")
    assert one.workspace.state.corrections == 1


def test_the_served_datastore_changes_only_by_leave(start, folder, store):
    closed = Guest(start(allow_build=False))
    assert "not allowed" in closed.refusal("label_text", text=TEXT, pair=None, label_set="reason", reason="x")
    assert "not allowed" in closed.refusal("download_datastore")
    copying = Guest(start())
    copying.label(TEXT, "mine")
    assert "not allowed" in copying.refusal("save_to_served")

    server = start(pipeline=knn_pipeline.load(folder), editable=folder)
    one, other = Guest(server), Guest(server)
    one.label(TEXT, "one's")
    other.label("good", "other's")
    assert labels_by_text(Datastore.from_pretrained(folder)) == labels_by_text(store)
    one.do("save_to_served")
    assert "one's" in other.reads("label") and "other's" not in one.reads("label")
    other.do("save_to_served")
    both = labels_by_text(store) | {TEXT: ["one's"], "good": ["other's"]}
    assert labels_by_text(Datastore.from_pretrained(folder)) == both == labels_by_text(server.site.served.store)


@pytest.fixture
def team(start, folder, tmp_path):
    server = start(tmp_path / "work", pipeline=knn_pipeline.load(folder), editable=folder)
    return Guest(server), Guest(server)


@pytest.mark.parametrize(
    ("mine", "theirs", "choice"),
    [(["quality"], ["delivery"], "theirs"), (["quality"], None, "theirs"), (None, ["delivery"], "mine")],
    ids=["confirmed and relabelled", "confirmed and removed", "removed and relabelled"],
)
def test_whoever_saves_a_changed_row_later_is_told_and_chooses(team, folder, mine, theirs, choice):
    (me, other), row = team, [MISLABELLED, None]
    me.do("settle", row=row, labels=mine)
    me.label(TEXT, "quality")
    other.do("settle", row=row, labels=theirs)
    other.do("save_to_served")
    assert "Nothing was saved" in me.refusal("save_to_served")
    assert "Keep theirs" in me.reads("label")
    assert labels_by_text(me.workspace.explainer.store).get(MISLABELLED) == theirs
    me.do("settle", row=row, labels=(chosen := theirs if choice == "theirs" else mine))
    me.do("save_to_served")
    saved = labels_by_text(Datastore.from_pretrained(folder))
    assert (saved.get(MISLABELLED), saved[TEXT]) == (chosen, ["quality"])


def test_labels_and_keys_follow_what_another_saves_meanwhile(team, start, folder, table, tmp_path):
    me, other = team
    me.upload(table).explain_rows()
    me.label(TEXT, "delivery")
    me.label("good", "mine")
    keys = me.workspace.keys("reason")
    other.label("bad", "a new one")
    other.do("rename", old="delivery", new="shipping")
    other.do("rename", old="nothing", new="quality")
    other.do("save_to_served")
    me.do("label_row", row=0, labels=["delivery"])
    moved = {"delivery": "shipping", "nothing": None}
    expected, first = [*(moved.get(name, name) for name in keys), "a new one"], me.workspace.results.rows[0].input.text
    assert me.workspace.keys("reason") == expected
    me.server.close()
    me.server = start(tmp_path / "work", pipeline=knn_pipeline.load(folder), editable=folder)
    me.do("save_to_served")
    saved = labels_by_text(Datastore.from_pretrained(folder))
    assert saved[TEXT] == saved[first] == ["shipping"] and me.workspace.keys("reason") == expected


@pytest.mark.parametrize("column", ["reason", "mood"])
def test_one_workspace_keeps_the_work_on_two_datastores_apart(start, model, folder, tmp_path, column):
    guest = Guest(start(tmp_path / "work"))
    guest.label(TEXT, "my own")
    another = Datastore.build(reviews(20, seed=7), model=model, label_columns=list({column, "mood"}), **FIXED)
    for datastore, is_there in ((another, False), (folder, True)):
        guest.server.close()
        guest.server = start(tmp_path / "work", pipeline=knn_pipeline.load(datastore))
        assert ("my own" in guest.reads("label")) == is_there


def test_a_typed_name_is_shown_as_it_is_stored(start, model):
    split = Datastore.build(reviews(20), model=model, label_columns="reason", label_separator=";", **FIXED)
    guest = Guest(start(pipeline=knn_pipeline.load(split)))
    guest.label(TEXT, "cold food; slow service")
    assert guest.workspace.reasons("reason")[-2:] == ["cold food", "slow service"]
    assert labels_by_text(guest.workspace.explainer.store)[TEXT] == ["cold food", "slow service"]
    whole = Guest(start())
    assert "several" in whole.refusal("label_text", text=TEXT, pair=None, label_set="reason", reason="delivery; cold")


def test_results_are_stale_after_a_restart_only_if_the_datastore_has_changed(start, folder, table, tmp_path):
    guest = Guest(start(tmp_path / "work"))
    guest.upload(table).explain_rows()
    with pytest.raises(KnnPipelineError, match="Another server"):
        start(tmp_path / "work")
    for changed in (False, True):
        guest.server.close()
        if changed:
            with Datastore.edit(folder) as store:
                store.rename_labels({"delivery": "shipping"})
        guest.server = start(tmp_path / "work", pipeline=knn_pipeline.load(folder))
        assert ("Update the results" in guest.reads("explore")) == changed


def test_damaged_work_is_left_alone_until_it_is_deleted(start, tmp_path):
    guest = Guest(start(tmp_path / "work"))
    guest.label(TEXT, "mine")
    (state := guest.workspace.folder / "state.json").write_text("{")
    guest.server.close()
    guest.server = start(tmp_path / "work")
    reply = guest.send("status")
    assert "damaged" in reply.error and "Delete my work" in reply.regions["keeping"] and state.read_text() == "{"
    guest.do("delete_work")
    assert not state.parent.exists()


def test_work_is_kept_for_as_long_as_the_page_says(start):
    server = start()
    guests = {hours: Guest(server) for hours in (23, 25)}
    for hours, guest in guests.items():
        guest.label(TEXT, "mine")
        assert "24 hours" in guest.do("status").regions["keeping"]
        os.utime(guest.workspace.folder, (0, time.time() - 3_600 * hours))
    server.workspaces.sweep()
    assert [guest.workspace.state.corrections for guest in guests.values()] == [1, 0]
    assert "has expired" in guests[25].refusal("undo")


def test_a_job_stands_still_for_a_quick_request_and_stops_when_cancelled():
    jobs, steps, began = Jobs(), [], threading.Event()

    def endless(job):
        while True:
            steps.append(torch.zeros(1))
            began.set()

    job, waiting = jobs.start("first", "form", endless), jobs.start("second", "form", lambda _: Reply(notice="done"))
    began.wait()
    with jobs.giving_way():
        before = len(steps)
        time.sleep(0.05)
        assert len(steps) <= before + 1
    assert (jobs.ahead_of(waiting), waiting.outcome) == (1, None)
    job.cancel()
    while waiting.outcome is None:
        time.sleep(0.01)
    assert (job.outcome.notice, waiting.outcome.notice) == ("Cancelled. Nothing was changed.", "done")


def test_a_workspace_of_the_release_opens_whole(start, store, tmp_path):
    """Commit 4b2b1b8 wrote it: an explained table, two labels, a skip, a removal and a new name."""
    released = Path(__file__).parents[1] / "fixtures" / "workspace-4b2b1b8"
    work = shutil.copytree(released, tmp_path / "work")
    next(work.iterdir()).touch()  # A browser's work goes 30 days after its last visit.
    guest = Guest(start(work), "0" * 32)
    assert "It was three days late." in guest.reads("explore") and "new.csv" in guest.reads("data")
    assert "The hinge squeaks." in guest.reads("label")
    kept = {text: one for text, one in labels_by_text(store).items() if text != MISLABELLED}
    kept = {text: ["shipping"] if one == ["delivery"] else one for text, one in kept.items()}
    assert labels_by_text(guest.datastore()) == kept | {"The lid came off.": ["falls apart"], TEXT: ["shipping"]}

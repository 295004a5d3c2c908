"""Explain, Compare and Quality show what the library says."""

import errno
import logging
import pickle
import re
import threading
from pathlib import Path

import pytest

import knn_pipeline
from knn_pipeline import Datastore
from knn_pipeline.app.replies import in_page_terms, notices
from knn_pipeline.errors import Advised, DataError
from knn_pipeline.views.text import percent
from tests.app.conftest import HOSTILE, TEXT, write_csv
from tests.app.visitors import Guest, words
from tests.helpers import saved_columns
from tests.models.test_endpoint import chat, endpoint, judge, server  # noqa: F401
from tests.reviews import FIXED, reviews, texts
from tests.tiny_models import save_tiny, save_tiny_embedder
from tests.views.hostile import assert_inert


@pytest.fixture
def guest(start):
    return Guest(start())


def answer(guest, text=TEXT, **fields):
    return guest.do("explain", text=text, **fields).regions["explanation"]


def shares(html):
    return [words(share) for share in re.findall(r'</span>\s*<span class="figure">([^<]*%)</span>', html)]


def expected_shares(result, name):
    return [percent(entry["score"]) for entry in result["explanations"][name]["labels"]]


def test_the_answer_is_the_pipelines_sentence(guest, pipeline):
    result, shown = pipeline(TEXT), words(answer(guest))
    assert all(found["summary"] in shown for found in result["explanations"].values())


def test_the_sliders_change_the_vote_of_their_own_label_set(guest, pipeline):
    def vote(**sliders):
        return guest.do("vote", text=TEXT, pair=None, label_set="reason", section=0, **sliders).regions["votes-0"]

    tuned, moved = vote(k=8, factor=1), vote(k=30, factor=0.2)
    assert shares(tuned) == expected_shares(pipeline(TEXT), "reason") and "not the tuned" not in tuned + answer(guest)
    assert shares(moved) == expected_shares(pipeline(TEXT, k=30, temperature=0.2 * 12.345), "reason") != shares(tuned)
    assert "k = 30 and τ = 2.47" in moved and "not the tuned" in moved


def test_low_support_is_said_in_words(guest):
    assert "unlike the stored examples, so these reasons may not apply" in answer(guest, "?")


def test_texts_labels_and_fields_stay_text(guest, tmp_path):
    text = HOSTILE + "\x1b\u202e"
    guest.upload(write_csv(tmp_path / "<img src=x>.csv", [{HOSTILE: text}])).explain_rows()
    pages = [answer(guest, text), guest.do("compare", a=text, b=TEXT).regions["comparison"]]
    pages += [guest.html(tab) for tab in ("data", "explore", "label", "quality")]
    for html in pages:
        assert HOSTILE[:30] in assert_inert(html).text
    assert "server-only" not in "".join([*pages, guest.server.first_page(), guest.workspace.results.report])


def test_compare_draws_only_the_reasons_that_an_answer_states(guest, pipeline):
    typed = {"a": "late parcel delivery", "b": TEXT}
    answers = [found for result in pipeline(list(typed.values())) for found in result["explanations"].values()]
    shown = words(guest.do("compare", **typed).regions["comparison"])
    assert shown.count("decided") == sum(len(one["because"]) for one in answers)
    assert shown.count("counted against") == sum(len(one["despite"]) for one in answers)
    assert any(one["because"] or one["despite"] for one in answers)


def test_the_words_that_differ_are_marked(guest):
    shown = guest.do("compare", a="The mothers does bake.", b="The mothers do bake.").regions["comparison"]
    assert "The mothers <mark>does </mark>bake." in shown and "The mothers <mark>do </mark>bake." in shown


def test_quality_leads_with_words_and_then_gives_the_manifests_figures(guest, store):
    plain, _, figures = guest.reads("quality").partition("The figures")
    statements = store.label_sets["reason"]["statements"]
    assert f"stated for {percent(statements['stated'])}" in plain
    assert f"right for {percent(statements['right'])}" in plain
    assert not re.search("ECE|Brier|τ|support", plain)
    for label_set in store.label_sets.values():
        assert all(f"{label_set['quality'][key]:.3f}" in figures for key in ("accuracy", "ece", "brier"))


def test_quality_names_twin_and_thin_reasons_and_trusts_no_random_ones(start, model):
    rows = [
        row
        | {"twins": f"delivery {i % 2}" if row["reason"] == "delivery" else row["reason"], "random": other["reason"]}
        for i, (row, other) in enumerate(zip(reviews(160), reviews(160, seed=9), strict=True))
    ]
    rows[0]["twins"] = "thin"
    store = Datastore.build(rows, model=model, label_columns=["twins", "random"], **FIXED)
    twins, random = Guest(start(pipeline=knn_pipeline.load(store))).reads("quality").split("Explained by random")
    assert "confuses delivery 0 with delivery 1" in twins and "Add rows for thin (1 row" in twins
    assert "Do not rely on these reasons" in random and not re.search("confuses|Add rows|second look", random)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ({}, {"text_pair_column": "mood"}),
        ({"num_labels": 1, "problem_type": "regression"}, {}),
        ({"problem_type": "multi_label_classification"}, {}),
        ({"family": "gpt2", "lm": True}, {"prompt": "review: {text} answer:", "max_new_tokens": 2}),
    ],
    ids=["pairs", "regression", "multi-label", "generation"],
)
def test_every_tab_serves_other_kinds_of_model(start, tmp_path, kind, options):
    model = save_tiny(tmp_path / "model", **kind)
    store = Datastore.build(reviews(20), model=model, label_columns="reason", **FIXED, **options)
    guest, pair = Guest(start(pipeline=knn_pipeline.load(store))), "calm" if options.get("text_pair_column") else None
    truth = {"regression": "0.5", "multi_label_classification": "LABEL_1"}.get(kind.get("problem_type"))
    rows = reviews(40 if truth == "0.5" else 6, seed=3)  # Groups are sought from 40 rows.
    guest.upload(write_csv(tmp_path / "new.csv", [row | {"truth": truth} for row in rows]))
    assert guest.workspace.columns.gold == (truth and "truth")
    if truth == "0.5":
        guest.do("choose_columns", text="text", gold=None)
        assert "no uncertainty" in guest.explain_rows().no_groups and "--" not in guest.reads("explore")
    tolerance = 0.1 if truth == "0.5" else None
    for _ in range(2):  # A tolerance is taken once its column is chosen.
        guest.do("choose_columns", text="text", pair=pair and "mood", gold=truth and "truth", tolerance=tolerance)
    results = guest.explain_rows()
    assert all((row.wrong is None) == (truth is None) for row in results.rows)
    assert ("Output to explain" in guest.reads("explain")) == (truth == "LABEL_1")
    for target in ("LABEL_0", "LABEL_1") if truth == "LABEL_1" else ():
        expected = guest.server.site.pipeline(TEXT, target=target)["explanations"]["reason"]["summary"]
        assert expected in words(answer(guest, target=target))
    assert len(results.rows) == len(rows)
    if pair:
        other = Guest(guest.server).upload(write_csv(tmp_path / "two.csv", [{"n": "a1", "s1": "a b", "s2": "c d e"}]))
        assert (other.workspace.columns.text, other.workspace.columns.pair) == ("s1", "s2")
    guest.do("label_row", row=0, new="mine")
    guest.do("what_if", text=TEXT, pair=pair, label_set="reason", section=0, remove=None, add="mine")
    assert ("Text, second part" in guest.reads("explain")) == bool(pair)
    assert all(
        "note bad" not in guest.html(tab) for tab in ("explain", "compare", "data", "explore", "label", "quality")
    )


def test_a_multi_label_table_is_judged_by_its_columns_of_zeros_and_ones(start, tmp_path):
    model = save_tiny(tmp_path / "model", problem_type="multi_label_classification", id2label={0: "rude", 1: "spam"})
    pipeline = knn_pipeline.load(Datastore.build(reviews(20), model=model, label_columns="reason", **FIXED))
    marks = [(0, 0), (0, 1), (1, 0), (1, 1), ("", "")]
    rows = [{"text": text, "rude": a, "spam": b} for text, (a, b) in zip(texts(5), marks, strict=True)]
    guest = Guest(start(pipeline=pipeline)).upload(write_csv(tmp_path / "in.csv", rows))
    assert guest.workspace.columns.gold == "rude + spam"
    guest.do("choose_columns", text="text", gold="rude + spam", target="spam")
    said = [result["target"]["predicted"] for result in pipeline(texts(5), target="spam")]
    wrong = [None if spam == "" else one != spam for one, (_, spam) in zip(said, marks, strict=True)]
    assert [row.wrong for row in guest.explain_rows().rows] == wrong
    written = saved_columns(guest.do("download_table", suffix="csv").download)
    assert written["knn_prediction"] == ["spam" if one else "not spam" for one in said]
    for threshold, prediction in ((0.999, "not spam"), (0.001, "spam")):
        guest.do("choose_columns", text="text", gold=None, target="spam", threshold=threshold)
        assert {row.prediction for row in guest.explain_rows().rows} == {prediction}
        assert ("does not predict" in answer(guest, target="spam", threshold=threshold)) == (prediction != "spam")


def test_an_error_carries_its_parts_and_the_page_words_the_advice():
    error = pickle.loads(pickle.dumps(DataError("No sheet 'k=1. --x'.", "Set sheet= (--sheet).", "sheet")))
    located = DataError(Advised.of(error, "a.xlsx: "))
    assert str(located) == "a.xlsx: No sheet 'k=1. --x'. Set sheet= (--sheet)."
    assert in_page_terms(located) == "a.xlsx: No sheet 'k=1. --x'. You can choose another under Sheet."


def test_an_endpoints_address_is_hidden_and_a_refusal_costs_one_row(start, server, tmp_path, caplog):  # noqa: F811
    model, embedder = endpoint(server), save_tiny_embedder(tmp_path / "embedder")
    store = Datastore.build(reviews(20), model=model, label_columns="reason", embedder=embedder)
    guest, rows = Guest(start(pipeline=knn_pipeline.load(store, model=model))), reviews(40, seed=3)
    server.reply = lambda text: chat("I will not say.") if "secret" in text else judge(text)
    guest.upload(
        write_csv(tmp_path / "in.csv", [{"text": one["text"] + ". Fine."} for one in [*rows, {"text": "secret"}]])
    )
    assert len(guest.explain_rows().rows) == 40
    shown = guest.reads("explore")
    server.reply = lambda text: (401, {})
    assert "no answer for 1 of 41" in shown and "calls to" in shown
    assert "127.0.0.1" not in shown + guest.refusal("explain", text="A new text.") and "127.0.0.1" in caplog.text


def test_a_full_disk_does_not_tell_visitors_the_servers_paths(guest, monkeypatch, caplog):
    def full(path, *arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(Path, "write_text", full)
    refusal = guest.refusal("label_text", text=TEXT, pair=None, label_set="reason", reason="mine")
    assert "The server failed" in refusal and "state.json" not in refusal and "state.json" in caplog.text


def test_notices_of_other_threads_are_not_collected():
    logger = logging.getLogger("knn_pipeline.tables")
    with notices() as messages:
        other = threading.Thread(target=logger.warning, args=["theirs"])
        other.start()
        other.join()
        logger.warning("mine")
    assert messages == ["mine"]


def test_taking_out_all_of_a_text_is_not_shown_as_a_change_of_mind(guest):
    asked = {"text": "late parcel delivery", "pair": None, "label_set": "reason", "section": 0, "remove": "delivery"}
    emptied = guest.do("what_if", **asked, add=None).regions["what-if-0"]
    assert "nothing is left" in emptied and "%" not in emptied
    assert "%" in guest.do("what_if", **asked, add="quality").regions["what-if-0"]

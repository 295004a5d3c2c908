"""From an upload to its results and back to a file."""

import csv
import re
from collections import Counter
from pathlib import Path

import openpyxl
import pytest

import knn_pipeline
from knn_pipeline import limits
from knn_pipeline.app.site import SAMPLE_TABLE
from knn_pipeline.app.tabs.explore import Filter, matching
from knn_pipeline.datastore.search.identity import plain_form
from knn_pipeline.example import REVIEWS
from knn_pipeline.views.report import finding_details
from tests.app.conftest import write_csv
from tests.app.visitors import Guest, labels_by_text, words
from tests.helpers import save_rows, saved_columns
from tests.tiny_models import save_tiny_embedder
from tests.views.hostile import text_of

TEXTS = ["Late, and the box was broken.", "I love it.", "Cheap, fast, and good value.", "It broke after two days."]


@pytest.fixture
def guest(start):
    return Guest(start())


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def chosen_texts(guest):
    return guest.workspace.table().texts(guest.workspace.columns.text)


@pytest.mark.parametrize(
    "lines",
    [
        ["\ufefftext", *TEXTS],
        [f'"{text}"' if "," in text else text for text in TEXTS],
        ["\ufeffReviews;", "Exported;01.03.2024", ";", "text;label", *(f"{text};1" for text in TEXTS)],
        ["Reviews;;", "id;text;price", *(f"{i};{text};12,50" for i, text in enumerate(TEXTS))],
        ["text,", *(f'"{text}",1' for text in TEXTS)],
    ],
    ids=["one column with commas", "no header", "title lines", "decimal commas", "unnamed column"],
)
def test_files_are_read_as_a_person_would(guest, tmp_path, lines):
    (path := tmp_path / "in.csv").write_text("\r\n".join(lines), encoding="utf-8")
    assert chosen_texts(guest.upload(path)) == TEXTS


def test_the_reading_can_be_chosen(guest, tmp_path):
    guest.upload(workbook(tmp_path / "in.xlsx", May=[["text"], ["old"]], June=[["June"], ["text"], *zip(TEXTS)]))
    assert "June" in guest.reads("data")
    guest.do("read_as", sheet="June", header_row=2)
    assert chosen_texts(guest) == TEXTS
    (path := tmp_path / "in.csv").write_bytes("text|n\nżółw|1".encode("cp1250"))
    guest.upload(path).do("read_as", encoding="cp1250", delimiter="|")
    assert chosen_texts(guest) == ["żółw"]
    guest.do("read_as", encoding="utf-8")
    assert "under Encoding" in guest.reads("data") and "--" not in guest.reads("data")


def test_a_refused_file_takes_no_tables_place_until_it_can_be_read(guest, tmp_path):
    results = guest.upload(write_csv(tmp_path / "good.csv", [{"text": text} for text in TEXTS])).explain_rows()
    (pdf := tmp_path / "in.pdf").write_bytes(b"%PDF-1.7")
    assert "a PDF" in (shown := guest.upload(pdf).reads("data")) and "good.csv and its results are kept" in shown
    guest.do("keep_table")
    assert guest.workspace.results == results and "4 rows" in guest.reads("data")
    (ragged := tmp_path / "in.csv").write_text("text,n\n" + "fine,1\n" * 200 + "one, two, three,1\n")
    assert "under Separator" in guest.upload(ragged).reads("data") and guest.workspace.results == results
    guest.do("read_as", delimiter="none")
    assert (guest.workspace.upload.name, guest.workspace.results) == ("in.csv", None)


@pytest.mark.parametrize(
    ("others", "gold"),
    [
        ({"link": "https://example.org/" + "a" * 90}, None),
        ({"comment": ""}, None),
        ({"old": "yes", "label": "no"}, "label"),
        ({"bert_output": "yes", "stars": "no"}, "stars"),
        ({"first": "yes", "second": "no"}, None),
    ],
)
def test_columns_are_guessed_as_a_person_would(guest, tmp_path, others, gold):
    guest.upload(write_csv(tmp_path / "in.csv", [others | {"body": text} for text in TEXTS]))
    assert (guest.workspace.columns.text, guest.workspace.columns.gold) == ("body", gold)


def test_the_users_own_cells_come_back_as_they_were(guest, pipeline, tmp_path):
    rows = [("id", "text", "price"), *((f"{i:06}", text, 12.5) for i, text in enumerate([*TEXTS, None]))]
    guest.upload(workbook(tmp_path / "in.xlsx", Sheet=rows)).explain_rows()
    written = Path(guest.do("download_table", suffix="xlsx").download)
    assert [row[:3] for row in openpyxl.load_workbook(written).active.values] == rows
    assert saved_columns(written)["knn_prediction"] == [*(one["label"] for one in pipeline(TEXTS)), None]


def test_the_download_has_a_few_plain_columns_unless_every_detail_is_asked_for(guest, store, table, tmp_path):
    results = guest.upload(table).explain_rows()
    plain = saved_columns(download := Path(guest.do("download_table", suffix="csv").download))
    of_sets = [f"knn_{name}_{part}" for name in ("reason", "mood") for part in ("deciding", "against", "why", "notes")]
    assert list(plain) == ["id", "review", "truth", "why", "knn_prediction", *of_sets, "knn_score"]
    assert plain["knn_reason_deciding"] == [row.reasons["reason"].first for row in results.rows]
    assert any(plain["knn_reason_deciding"])
    assert not any((cell or "").startswith(("[", "{")) for name in of_sets for cell in plain[name])
    again = Guest(guest.server).upload(download)
    again.do("choose_columns", text="review", gold=None)
    again.explain_rows()
    assert "knn2_reason_deciding" in saved_columns(again.do("download_table", suffix="parquet").download)

    detailed = saved_columns(guest.do("download_table", suffix="csv", detailed=True).download)
    knn_pipeline.explain_table(table, tmp_path / "library.csv", datastore=store, text_column="review")
    assert list(detailed) == list(saved_columns(tmp_path / "library.csv"))
    assert all(detailed[name] == plain[name] for name in ("knn_prediction", "knn_reason_why"))


def test_explore_tells_a_finding_without_the_reports_terms(guest, store, table):
    results = guest.upload(table).explain_rows()
    assert results.causes["reason"] and results.groups
    assert not re.search("gold|effect|vector|held.out", guest.reads("explore"))
    found = knn_pipeline.report(table, datastore=store, check_rows=0, text_column="review", gold_column="truth")
    kind = found.findings[0].commonest_error.model_copy(update={"share": 1.0})
    full = {"commonest_error": kind, "effects": {"delivery": -1.2}, "confused_with": ["quality"]}
    finding = found.findings[0].model_copy(update=full)
    technical, plain = (" ".join(finding_details(finding, technical=one)) for one in (True, False))
    assert "gold label" in technical and "mean effect -1.2" in technical
    assert "true answer" in plain and "“quality”" in plain and not re.search("gold|effect|vector", plain)


def test_results_are_the_librarys_from_one_pass_of_the_model(guest, store, table, table_rows, encoded_texts):
    results = guest.upload(table).explain_rows()
    assert {Counter(encoded_texts)[row["review"]] for row in table_rows} == {1}
    assert [row.wrong for row in results.rows] == [row["why"] == "delivery" for row in table_rows]
    columns = {"text_column": "review", "gold_column": "truth", "precision": "exact"}
    found = knn_pipeline.discover(table, datastore=store, evidence="passages", **columns)
    assert [group.rows for group in results.groups] == [group.rows for group in found.groups] != []
    summary = knn_pipeline.report(table, datastore=store, check_rows=0, **columns)
    assert results.causes["reason"][0] == "delivery" and summary.findings[0].labels[0] in results.headline
    assert "knn-explain " not in results.report.partition("<script")[0].partition("</header>")[2]

    late = [i for i, row in enumerate(table_rows) if "late" in row["review"] and "the" in row["review"]]
    assert matching(results, "reason", Filter(words="LATE the", wrong=True)) == late != []
    assert matching(results, "reason", Filter(words="late", wrong=False)) == []
    assert matching(results, "reason", Filter(group=0)) == found.groups[0].rows


def test_the_tables_what_if_is_the_librarys(guest, store, table):
    guest.upload(table).explain_rows()
    found = knn_pipeline.what_if_table(table, datastore=store, add="quality", text_column="review")
    figures = re.search(r"Adding “quality” changes .* Edits of like size .*?\)\.", text_of(found))[0]
    assert figures in words(guest.do("what_if_rows", remove=None, add="quality").regions["what-if-rows"])


def test_names_alone_explain_a_table_and_their_guesses_can_be_confirmed(guest, table, tmp_path, monkeypatch):
    monkeypatch.setenv("KNN_PIPELINE_EMBEDDER", str(save_tiny_embedder(tmp_path / "embedder")))
    assert "each on a line" in guest.refusal("use_names", names="late, broken")
    assert guest.upload(table).do("use_names", names="late delivery\n\nbroken = the box broke").tab == "explore"
    assert "Update the results" not in guest.reads("explore") and "model-labelled" in guest.reads("quality")
    assert {"late delivery", "broken"} <= set(guest.workspace.reasons("reason")) and "Row " in guest.reads("label")
    first = guest.workspace.results.rows[0].input.text
    guest.do("label_row", row=0, labels=["broken"])
    assert "model-labelled" in guest.do("check_labels").regions["estimate"]
    assert labels_by_text(guest.datastore())[first] == ["broken"]


def test_gold_values_are_matched_on_the_page(guest, tmp_path):
    guest.upload(write_csv(tmp_path / "in.csv", [{"text": text, "stars": "good"} for text in TEXTS]))
    guest.do("choose_columns", text="text", gold="stars")
    assert "“good” means" in guest.reads("data")
    refusal = guest.refusal("explain_rows", cause="columns", then="")
    assert "Say what each value means" in refusal and "--" not in refusal
    guest.do("choose_columns", text="text", gold="stars", values=["good"], classes=["yes"])
    assert [row.gold for row in guest.explain_rows().rows] == ["yes"] * 4
    guest.do("choose_columns", text="text", gold=None)
    assert "is not explained yet" in guest.reads("explore")


def test_a_column_of_reasons_builds_a_datastore_or_joins_the_served_one(guest, store, tmp_path):
    rows = [{"text": f"{text} {n}", "why": "a;b" if n else "c"} for text in TEXTS for n in range(3)]
    guest.upload(write_csv(tmp_path / "in.csv", rows))
    guest.do("use_reasons", column="why", separator=";", null_label="", anew=False)
    assert len(guest.datastore()) == len(store) + 12
    guest.do("use_reasons", column="why", separator=";", null_label="c", anew=True)
    built = guest.datastore()
    assert labels_by_text(built, "why") == {row["text"]: row["why"].split(";") for row in rows}
    assert built.label_sets["why"]["null_label"] == "c"
    guest.do("undo")
    assert len(guest.datastore()) == len(store) + 12


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_APP_ROWS", 119, "may have 119 rows"),
        ("MAX_APP_TABLE_CHARACTERS", 100, "100 characters in all"),
        ("MAX_APP_LABELS", 2, "may have 2 reasons"),
        ("MAX_UPLOAD_BYTES", 1_000, "secret reviews.csv"),
    ],
)
def test_uploads_past_a_limit_are_refused(guest, table, monkeypatch, limit, value, message):
    monkeypatch.setattr(limits, limit, value)
    assert message in guest.upload(table).refusal("use_reasons", column="why", separator=None, null_label="", anew=True)


def test_only_an_upload_is_read(guest, table):
    assert "Upload it again" in guest.refusal("upload", path=str(table), name="in.csv")
    assert "Upload one first" in guest.refusal("explain_rows", cause="columns", then="")


def test_the_sample_can_take_the_place_of_an_upload(start, table):
    guest = Guest(start(is_example=True)).upload(table)
    assert "Try a sample" in guest.reads("data")
    guest.do("use_sample")
    assert "Try a sample" not in guest.reads("data")


def test_the_sample_is_offered_with_the_example_and_is_not_stored_in_it(start):
    assert "sample" not in Guest(start()).reads("data")
    guest = Guest(start(is_example=True))
    assert "Try a sample" in guest.reads("data")
    guest.do("use_sample")
    with SAMPLE_TABLE.open(encoding="utf-8") as file:
        assert chosen_texts(guest) == [row["review"] for row in csv.DictReader(file)]
    assert not {*map(plain_form, chosen_texts(guest))} & {*map(plain_form, saved_columns(REVIEWS)["text"])}


def test_the_separator_of_the_chosen_column_is_detected(guest, tmp_path):
    cells = {"It came late and broken.": "late;broken", "It came late.": "late", "It came broken.": "broken"}
    save_rows([{"text": text, "Tags / notes": cell} for text, cell in cells.items()], tmp_path / "in.csv")
    guest.upload(tmp_path / "in.csv").do("use_reasons", column="Tags / notes", separator=None, null_label="", anew=True)
    assert set(guest.datastore().label_sets["Tags / notes"]["labels"]) == {"late", "broken"}

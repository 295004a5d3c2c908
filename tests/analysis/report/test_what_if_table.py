import json
import random

import pytest

import knn_pipeline
from knn_pipeline import KnnPipelineError
from knn_pipeline.tables.reader import read_table
from tests.analysis.report.reviews import WORDS, reviews
from tests.helpers import command, refusal, save_rows, saved_columns
from tests.tiny_models import save_tiny_embedder
from tests.views.hostile import page_of


def flags_pets(texts):
    """Flags complaints, also any text that names a pet, and one text in ten by the luck of its wording."""
    suspect = {*WORDS["broken"], *WORDS["fun"]}
    flagged = [
        bool(suspect & set(text.lower().replace(".", "").split())) or random.Random(text).random() < 0.1
        for text in texts
    ]
    return [{"ok": 0.9 - 0.8 * one, "flagged": 0.1 + 0.8 * one} for one in flagged]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    rows = reviews(200, seed=1, reasons=["fun", "late", "broken", "cheap"])
    embedder = save_tiny_embedder(tmp_path_factory.mktemp("embedder"))
    store = knn_pipeline.Datastore.build(
        rows, model=flags_pets, label_columns="reason", null_label="cheap", embedder=embedder
    )
    return {"datastore": store, "model": flags_pets}


@pytest.fixture(scope="module")
def harmless():
    return reviews(90, seed=3, reasons=["tasty", "rude"])


def test_a_shortcut_matters_and_the_written_rows_give_the_same_count(options, harmless, tmp_path):
    result = knn_pipeline.what_if_table(harmless, add="fun", output=tmp_path / "edited.csv", **options)
    written = saved_columns(tmp_path / "edited.csv")
    assert written["gold"] == [row["gold"] for row in harmless]
    assert all(row["text"] in text for row, text in zip(harmless, written["text"], strict=True))
    pairs = zip(flags_pets([row["text"] for row in harmless]), flags_pets(written["text"]), strict=True)
    assert result.changed.value == pytest.approx(sum(before != after for before, after in pairs) / 90)
    assert result.matters and result.changed.low > 0.7 > 0.4 > result.control.high and result.control_reason is None
    assert result.score_changes["flagged"] == pytest.approx(0.8 * result.changed.value, abs=1e-4)
    assert "Adding “fun” matters" in page_of(result)


def test_edited_rows_read_back_as_they_were_meant(options, harmless, tmp_path):
    rows = [row | {"text": f"@shop {row['text']}", "gold": "-neg"} for row in harmless]
    knn_pipeline.what_if_table(rows, add="fun", output=tmp_path / "edited.csv", **options)
    table = read_table(tmp_path / "edited.csv")
    assert set(table.texts("gold")) == {"-neg"} and set(table.texts("knn_edit")) == {"add fun"}
    assert all(row["text"] in text and text[0] != "'" for row, text in zip(rows, table.texts("text"), strict=True))


def test_a_reason_that_the_model_ignores_seldom_matters(options, harmless):
    results = [knn_pipeline.what_if_table(harmless, add="late", seed=seed, **options) for seed in range(20)]
    assert all(one.changed.value > 0.05 for one in results) and sum(one.matters for one in results) <= 1


def test_removing_edits_only_the_rows_that_hold_the_reason(store, tmp_path):
    pairs = zip(reviews(40, seed=4, reasons=["broken"]), reviews(40, seed=5, reasons=["tasty"]), strict=True)
    rows = [{"text": f"{bad['text'].capitalize()}. {good['text'].capitalize()}."} for bad, good in pairs]
    rows += reviews(10, seed=6, reasons=["broken", "late"])
    result = knn_pipeline.what_if_table(rows, datastore=store, remove="broken", output=tmp_path / "edited.csv")
    assert (result.rows, result.skipped) == (40, 10)
    left = zip(saved_columns(tmp_path / "edited.csv")["text"], rows[:40], strict=True)
    assert all(row["text"].split(". ")[1].endswith(text[1:]) for text, row in left)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({}, "Name a reason"),
        ({"add": "fnu"}, r"such as 'fun'"),
        ({"remove": "fun"}, "in which 'fun' is stated.* has 0"),
        ({"add": "fun", "max_rows": 3}, "6 or more rows"),
    ],
)
def test_a_test_that_could_not_fail_is_refused(options, harmless, tmp_path, edit, message):
    with pytest.raises(KnnPipelineError, match=message):
        knn_pipeline.what_if_table(harmless, output=tmp_path / "edited.csv", **edit, **options)
    assert not list(tmp_path.iterdir())


def test_the_command_fails_if_it_matters(store, tmp_path):
    store.save_pretrained(tmp_path / "store")
    save_rows(reviews(60, seed=3, reasons=["tasty"]), tmp_path / "rows.csv")
    words = ["what-if", "--input", str(tmp_path / "rows.csv"), "--datastore", str(tmp_path / "store")]
    runs = [command(*words, "--add", one, "--fail-if-it-matters", "--json", status=None) for one in WORDS]
    answers = [json.loads(run.out) for run in runs]
    assert [run.status for run in runs] == [int(answer["matters"]) for answer in answers]
    assert {run.status for run in runs} == {0, 1} and answers[0]["control_reason"] in WORDS
    assert "go with --input" in refusal("what-if 'a text' --add fun --fail-if-it-matters")

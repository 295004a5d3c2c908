"""The verbs `build`, `add`, `tune`, `evaluate` and `explain`, through the command's own entry point."""

import json
import logging
import shlex
import subprocess
import sys

import pandas
import pytest

import knn_pipeline
from knn_pipeline import Datastore
from tests.helpers import command, save_rows
from tests.released.interface import verbs
from tests.reviews import assert_close, reviews

FIXED_FLAGS = "--layer 1 --site ffn_input --pooling mean --precision exact"


@pytest.fixture
def run(monkeypatch, tmp_path, bert_folder, reviews_folder):
    """Runs a command line in a folder that holds `rows.csv`. MODEL and STORE stand for the shared ones."""
    monkeypatch.chdir(tmp_path)
    save_rows(reviews(24, seed=6), "rows.csv")
    names = {"MODEL": bert_folder, "STORE": reviews_folder}
    return lambda line, **options: command(*(names.get(word, word) for word in shlex.split(line)), **options)


def test_build_add_and_tune(run, tmp_path):
    built = run(
        f"build rows.csv --model MODEL --out store --label-column reason --label-column mood {FIXED_FLAGS} "
        "--k reason=3 --k mood=5 --null-label mood=calm --keep-column number --sweep sweep.csv --json"
    )
    found = json.loads(built.out)["label_sets"]
    assert found == Datastore.from_pretrained("store").label_sets
    assert [(one["settings"]["k"], one["null_label"]) for one in found.values()] == [(3, None), (5, "calm")]
    assert set(pandas.read_csv("sweep.csv").groupby(["label_set", "k"]).groups) == {("reason", 3), ("mood", 5)}

    (tmp_path / "more.csv").write_text("Sentence,Reason\nhelpful support,support\n")
    added = run("add more.csv --datastore store --text-column sentence")
    assert "Added 1 rows" in added.out
    assert "Accuracy" in added.out
    assert "Note: 'reason'" in added.err

    tuned = run("tune --datastore store --k 2 --temperature 1.5").out
    for expected in ("k = 2, temperature 1.5", "Accuracy", "ECE", "Brier score", "Agreement", "Baseline", "25 rows"):
        assert expected in tuned


def test_build_takes_another_datastore(run):
    found = json.loads(run("build STORE --model MODEL --out new --label-column mood --k 2 --json").out)
    assert (found["rows"], list(found["label_sets"])) == (150, ["mood"])
    assert found["label_sets"]["mood"]["settings"]["k"] == 2


def test_evaluate_prints_what_the_python_call_returns(run, reviews_folder):
    expected = knn_pipeline.evaluate("rows.csv", datastore=reviews_folder, label_sets=["reason"], coverage=0.8)
    line = "evaluate rows.csv --datastore STORE --label-set reason --coverage 0.8"
    assert json.loads(run(line + " --json").out) == expected
    assert f"{expected['reason']['accuracy']:.3f}" in run(line).out


def test_explain_prints_a_line_of_json_for_each_input(run, reviews_folder, tmp_path):
    expected = knn_pipeline.load(reviews_folder)(["late parcel", "good"], k=3)
    (tmp_path / "inputs.txt").write_text("late parcel\ngood\n")
    for inputs in ("'late parcel' good", "--input inputs.txt"):
        lines = run(f"explain {inputs} --datastore STORE --k 3 --json").out.splitlines()
        assert_close([json.loads(line) for line in lines], expected)
    shown = run("explain 'late parcel' --datastore STORE").out
    assert expected[0]["explanations"]["reason"]["neighbors"][0]["text"] in shown


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build absent.csv --model MODEL --label-column reason --out new", "absent.csv"),
        ("build rows.csv --model MODEL --label-column why --out new", "mood"),
        ("build rows.csv --model MODEL --out new", "--label-column"),
        ("build rows.csv --model ./absent --label-column reason --out new", "no folder"),
        ("build rows.csv --model MODEL --label-column reason --out STORE", "--overwrite"),
        ("build rows.csv --model MODEL --label-column reason --out new --k many", "whole number"),
        ("build rows.csv --model MODEL --label-column reason --out new --k 1 --k 2", "SET=1"),
        ("build rows.csv --model MODEL --label-column reason --out new --device tpu", "not available"),
        ("build rows.csv --model MODEL --label-column reason --out new --sweep rows.csv", "same file as DATA"),
        ("build rows.csv --model MODEL --label-column reason --out new --layer 9 --sweep s.csv", "from 1 to 2"),
        ("add rows.csv --datastore new", "is not one"),
        ("tune --datastore rows.csv", "is not one"),
        ("evaluate rows.csv --datastore ./new", "no manifest.json"),
        ("evaluate rows.csv --datastore STORE --coverage 90", "--coverage"),
        ("explain", "--input"),
        ("what-if good --add price --model MODEL", "--datastore"),
        ("explain good --datastore STORE --label-set '\x1b[2J'", "'reason', 'mood'"),
        ("explain good --datastore './\x1b[2J'", "no manifest.json"),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2_and_writes_nothing(run, tmp_path, line, message):
    printed = run(line, status=2)
    assert message in printed.err
    assert (printed.out, "Traceback" in printed.err, "\x1b" in printed.err) == ("", False, False)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


def test_every_help_and_the_usual_verbs_print_to_a_windows_code_page(run):
    names = {"delivery": "配達 🚚", "price": "цена", "quality": "quality", "nothing": "nothing"}
    rows = [row | {"text": f"{row['text']} 説明.", "reason": names[row["reason"]]} for row in reviews(120, noise=0.2)]
    pandas.DataFrame(rows).to_csv("表.csv", index=False)
    gold = "--gold-column mood --label-map calm=LABEL_0 --label-map cross=LABEL_1"
    lines = [
        *(f"{verb} --help" for verb in verbs()),
        f"build 表.csv --model MODEL --label-column reason --out 店 {FIXED_FLAGS} --k 4",
        "explain 'late parcel 🚚. cheap price' --datastore 店 --evidence words",
        "what-if 'late parcel 🚚' --datastore 店 --add цена",
        "edit --datastore 店 --rename quality=品質",
        "evaluate 表.csv --datastore 店",
        "check --datastore 店",
        f"report 表.csv --datastore 店 {gold} --out 報告.json",
        "compare 報告.json 報告.json",
        f"discover 表.csv --model MODEL {gold} --to-label 紙.csv",
        "select rows.csv --datastore 店 --reason цена --rows 3 --out 選.csv",
        "explain 説明 --datastore 店 --json",
    ]
    for line in lines:
        printed = run(line, encoding="cp1252")
        assert printed.out, line
    neighbor = json.loads(printed.out)["explanations"]["reason"]["neighbors"][0]
    assert neighbor["text"].endswith("説明.")


def test_the_log_has_the_cause_of_a_failure(run, monkeypatch):
    def serve(*arguments, **options):
        logging.getLogger("knn_pipeline.app").error("A request failed.", exc_info=ValueError("The cause\x1b"))

    monkeypatch.setitem(vars(knn_pipeline), "serve", serve)
    assert "ValueError: The cause\\x1b" in run("serve").err


def test_a_world_size_without_a_launcher_is_one_process(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "Saved 24 rows" in run(f"build rows.csv --model MODEL --label-column mood --out new {FIXED_FLAGS} --k 3").out


def test_help_imports_none_of_the_heavy_libraries():
    words = [sys.executable, "-X", "importtime", "-m", "knn_pipeline", "build", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "datasets", "faiss", "numpy", "pyarrow"}

"""The speed benchmark runs and counts rightly. Its times are not judged here."""

import json
from itertools import product

import pytest

from benchmarks.speed import timing
from benchmarks.speed.__main__ import PARTS, main
from benchmarks.speed.timing import Race, race
from knn_pipeline import Datastore
from knn_pipeline.corpora.acceptability import load_blimp
from tests.helpers import save_rows
from tests.tiny_models import save_tiny


def test_contenders_take_turns_and_ratios_are_taken_within_a_round():
    calls = []
    race({name: lambda number, name=name: calls.append(f"{name}{number}") for name in "ab"}, rounds=2)
    assert calls == ["a0", "b0", "b1", "a1"]
    timed = Race({"ours": [1, 10, 4], "theirs": [3, 20, 4]}, items={"ours": 1, "theirs": 1})
    assert (timed.speedup("ours", over="theirs"), timed.milliseconds()["ours"]) == (2, 4000)


def test_contenders_with_unequal_work_are_compared_by_the_item(monkeypatch):
    monkeypatch.setattr(timing, "_clock", iter([0, 20, 20, 26]).__next__)
    timed = race({"ours": int, "theirs": int}, rounds=1, items={"ours": 10, "theirs": 1})
    assert timed.speedup("ours", over="theirs") == 3


@pytest.mark.slow
def test_every_part_runs(tmp_path, bfloat16_cpu):
    phrases = list(product(["dog", "cat", "man", "woman", "box"], ["late", "good", "bad", "slow", "fast", "sad"]))
    pairs = [
        {"sentence_good": f"The {a} {good} {b}.", "sentence_bad": f"The {a} {bad} {b}.", "pairID": i}
        | {"UID": good, "linguistics_term": good, "field": "syntax", "error_type": "VERB"}
        for good, bad in (("is", "are"), ("was", "were"))
        for i, (a, b) in enumerate(phrases)
    ]
    save_rows(pairs, tmp_path / "blimp.jsonl")
    rows = [row for row in load_blimp(tmp_path / "blimp.jsonl").to_pylist() if row["pair_id"] >= 5]
    settings = {"layer": 2, "site": "ffn_input", "k": 16, "temperature": 1.0, "index": "graph"}
    model = save_tiny(tmp_path / "model")
    Datastore.build(rows, model=model, label_columns=["phenomenon", "paradigm"], out=tmp_path / "store", **settings)

    paths = [
        f"--{flag}={tmp_path / name}"
        for flag, name in (("datastore", "store"), ("blimp", "blimp.jsonl"), ("out", "out.json"))
    ]
    parts = [part for part in PARTS if part != "first"]  # That one builds the real example.
    main([*paths, "--held-out-pairs=5", "--rounds=1", "--sentences=16", "--build-layers", "2", "1", "--only", *parts])
    results = json.loads((tmp_path / "out.json").read_text())
    assert list(results) == ["hardware", "work", *parts]
    built = results["build"]["items"]
    assert (built["by_hand"], built["build_layer_2"], results["large"]["rows"]) == (16, 100, 1000)
    assert results["agreement"]["predictions_changed"] == 0
    assert results["search"]["recall_at_16"] == 1

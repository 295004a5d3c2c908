import random

import numpy as np
import pandas
import pytest

import knn_pipeline
from tests.analysis.report.reviews import WORDS, reviews
from tests.helpers import command, indexed_points, save_rows, saved_columns
from tests.reviews import brute_force, plain_vote


def test_flipped_labels_are_the_top_findings(build):
    rows, draw = reviews(480, seed=1), random.Random(0)
    truth = {i: rows[i]["reason"] for i in draw.sample(range(480), 24)}
    for i, reason in truth.items():
        rows[i]["reason"] = draw.choice([other for other in WORDS if other != reason])
    top = knn_pipeline.check_datastore(build(rows)).label_sets["reason"].suspects[:24]
    assert sum(truth.get(suspect.row.id) == suspect.suggested for suspect in top) >= 20


def test_a_clean_datastore_has_next_to_no_findings(found):
    check = found.check.label_sets["reason"]
    assert (check.checked, check.conflicts, check.confusions) == (480, [], [])
    assert len(check.suspects) <= 5
    assert check.accuracy > 0.9
    assert check.baseline == pytest.approx(1 / 6)


def test_conflicts_confusable_labels_and_rare_labels(build):
    rows = reviews(240, seed=1)
    for row in rows[::12]:
        row["reason"] = "delayed"  # half of "late"
    rows[3]["reason"] = "one of a kind"
    rows += [rows[1], {**rows[1], "reason": "fun"}]
    store = build(rows)
    result = knn_pipeline.check_datastore(store)
    check = result.label_sets["reason"]
    assert [(c.ids, c.labels) for c in check.conflicts] == [([1, 240, 241], {"broken": 2, "fun": 1})]
    assert [(c.first, c.second) for c in check.confusions] == [("delayed", "late")]
    assert check.confusions[0].overlap == pytest.approx(0.5, abs=0.12)
    ids = result.tables()["suspects"].row_id.tolist()
    assert 241 in ids and 3 not in ids
    sample = knn_pipeline.check_datastore(store, max_rows=10).label_sets["reason"]
    assert (sample.checked, sample.conflicts) == (10, check.conflicts)


@pytest.mark.parametrize("index", ["exact", "graph"])
def test_the_check_finds_what_explaining_each_row_alone_does(build, index, tmp_path):
    rows, draw = reviews(200, seed=2), random.Random(0)
    for row in rows[::10]:
        row["reason"] = draw.choice(list(WORDS))
    store = build(rows, index=index, null_label="late", temperature=None, out=tmp_path)
    settings, expected, right = store.label_sets["reason"]["settings"], {}, []
    keys = indexed_points(tmp_path)
    for i, (found, distances) in enumerate(
        zip(*brute_force(keys, keys, settings["k"], ~np.eye(200, dtype=bool)), strict=True)
    ):
        plain = plain_vote(
            [(d, [rows[j]["reason"]]) for j, d in zip(found, distances, strict=True)], settings["temperature"]
        )
        votes = {
            name: (p * (settings["null_weight"] if name == "late" else 1)) ** settings["power"]
            for name, p in plain.items()
        }
        odds = max(votes.values()) / (votes.get(rows[i]["reason"], 0) + 0.01 * sum(votes.values()))
        right.append(max(votes, key=votes.get) == rows[i]["reason"])
        expected |= {i: odds} if odds >= 30 else {}
    check = knn_pipeline.check_datastore(store).label_sets["reason"]
    assert expected and {one.row.id: one.odds for one in check.suspects} == pytest.approx(expected)
    assert check.accuracy == pytest.approx(np.mean(right))


def test_near_copies_are_listed_and_do_not_vote_for_each_other(build):
    draw = random.Random(0)
    rows = [{**row, "reason": draw.choice("abcd")} for row in reviews(60, seed=1)]
    rows += [{**row, "text": row["text"].upper() + " "} for row in rows]
    check = knn_pipeline.check_datastore(build(rows)).label_sets["reason"]
    assert sorted(copies.ids for copies in check.near_copies) == [[i, i + 60] for i in range(60)]
    assert check.accuracy < 0.45


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_the_sheet_goes_to_edit(build, suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = reviews(90, seed=1)
    rows[7]["reason"] = "fun"
    build([*rows, {**rows[2], "text": rows[2]["text"] + "!"}], out="store")

    def run(line):
        return command(line).out.splitlines()[-1].split("knn-explain")[-1]

    assert run("check --datastore store") == " check --datastore store --sheet corrections.xlsx"
    apply = run(f"check --datastore store --sheet sheet.{suffix}")
    lines = {int(line["id"]): line for line in pandas.DataFrame(saved_columns(f"sheet.{suffix}")).to_dict("records")}
    assert (lines[7]["suggested"], lines[90]["problem"]) == ("broken", "near-copy of row 2")
    lines[7]["new_label"], lines[90]["remove"] = "broken", "x"
    save_rows(list(lines.values()), f"sheet.{suffix}")
    run(apply)
    store = knn_pipeline.Datastore.from_pretrained("store")
    assert store.label_sets["reason"]["labels"] == dict.fromkeys(WORDS, 15)


def test_a_clean_datastores_sheet_is_a_header(build, tmp_path):
    result = knn_pipeline.check_datastore(build(reviews(6, seed=1)), sheet=tmp_path / "sheet.csv")
    assert (result.sheet_rows, result.next_command) == (0, None)
    assert (tmp_path / "sheet.csv").read_text(encoding="utf-8-sig").startswith("id,label_set,text")

import json
import random
import shlex
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from knn_pipeline import Datastore, KnnPipelineError, discover
from knn_pipeline.analysis.discovery import space
from knn_pipeline.analysis.discovery.discovering import find_groups
from knn_pipeline.analysis.discovery.labelling import first_rows, next_rows
from knn_pipeline.analysis.discovery.results import Discovery
from knn_pipeline.analysis.discovery.space import embed
from knn_pipeline.analysis.stream import read_all
from knn_pipeline.datastore.search.keys import joined_vectors
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.voting.row_votes import vote
from tests.analysis.discovery.planting import clusters
from tests.helpers import command, refusal, save_rows, saved_columns
from tests.models.reference import encoder_for
from tests.reviews import FIXED, TOPICS
from tests.tiny_models import tiny_classifier
from tests.views.hostile import page_of, text_of


@pytest.fixture(scope="module")
def seen(encoder, rows):
    return embed(encoder, read_all(rows, Columns()), {"gold_column": "gold"})


def test_the_planted_group_is_found_and_named(found, rows):
    (group,) = found.groups
    assert [(rows[i]["reason"], rows[i]["wrong"]) for i in group.rows[:10]] == [("price", True)] * 10
    assert set(group.words) == set(TOPICS["price"]) and group.name.split()[0] in group.words
    assert group.flagged_rows == sum(rows[i]["wrong"] for i in group.rows)
    assert found.error_rate.value == pytest.approx(np.mean([row["wrong"] for row in rows]))
    assert found.error_rate.high < group.error_rate.low < 0.75 < group.error_rate.high


def test_positions_count_blank_rows_and_the_tables_order_changes_nothing(found, rows, encoder):
    table = [{"text": None, "gold": None}, *reversed(rows)]
    again = discover(table, model=encoder, gold_column="gold", precision="exact")
    assert {table[i]["text"] for i in again.groups[0].rows} == {rows[i]["text"] for i in found.groups[0].rows}


def test_windows_give_the_points_of_one_plain_pass(encoder, rows, seen, override):
    override(batch_rows=32, discovery_fitting_rows=128)
    representations = space.representations_of(encoder)
    embedded = embed(encoder, read_all(rows, Columns()), {})
    plain = encoder.encode(seen.inputs, representations)
    assert embedded.points == pytest.approx(
        embedded.projection(joined_vectors(plain.vectors, representations)), abs=1e-3
    )
    assert embedded.predictions == plain.labels


def test_near_copies_of_an_error_are_no_group(encoder, rows):
    plain = [row for row in rows if row["reason"] != "price"]
    error = next(row for row in plain if row["wrong"])
    copies = [error | {"text": error["text"].upper() + " " * count} for count in range(40)]
    found = discover(plain + copies, model=encoder, gold_column="gold", precision="exact")
    assert (found.groups, found.independent_rows, found.rows) == ([], len(plain), len(plain) + 40)
    assert "No group stands out" in text_of(found)


def test_without_gold_it_groups_by_uncertainty_and_says_so(seen, rows):
    doubt = np.array(
        [0.3 * (row["reason"] == "delivery") + random.Random(i).random() / 9 for i, row in enumerate(rows)]
    )
    found = find_groups(replace(seen, gold_column=None, gold=[None] * 400, errors=doubt * np.nan, uncertainty=doubt))
    assert (found.grouped_by, found.error_rate, found.groups[0].error_rate) == ("uncertainty", None, None)
    assert {rows[i]["reason"] for i in found.groups[0].rows[:20]} == {"delivery"}
    assert "grouped by the model&#39;s uncertainty" in page_of(found)


def test_the_sheet_builds_as_it_is(found, rows, sheet, encoder):
    table, topic = saved_columns(sheet), {row["text"]: row["reason"] for row in rows}
    cells = list(zip(table["text"], table["suggested_reason"], strict=True))
    assert len(set(cells)) == found.to_label_rows == 60 and set(table["reason"]) == {None}
    assert {topic[text] for text, suggestion in cells if suggestion == found.groups[0].name} == {"price"}
    assert {topic[text] for text, _ in cells} == set(TOPICS)

    store = Datastore.build(sheet, model=encoder, **FIXED)
    assert store.label_sets["reason"]["null_label"] == "no reason"
    assert store.label_sets["reason"]["labels"] == Counter(suggestion for _, suggestion in cells if suggestion)
    assert store.label_sets["reason"]["model_labelled"] == len(store)


def test_the_next_rows_to_label_are_those_that_the_datastore_lacks(encoder, seen, rows):
    known = [row for row in rows[:120] if row["reason"] != "nothing"]
    (label_set,) = Datastore.build(known, model=encoder, label_columns="reason", **FIXED).contents.choose(None)
    keys = label_set.index.keys_of(encoder.encode(seen.inputs, label_set.index.representations).vectors)
    votes = vote(label_set, keys)
    picked = next_rows(
        replace(seen, errors=seen.errors * np.nan),
        1 - votes.probabilities.max(axis=1),
        1 - votes.support,
        10,
        leave_out=range(120),
    )
    assert min(position for position, _ in picked) >= 120
    assert sum(rows[position]["reason"] == "nothing" for position, _ in picked) >= 8


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows[:30], {}, "at least 40 different texts.* has 30"),
        (lambda rows: rows[:3] * 20, {}, "at least 40 different texts.* has 3"),
        (lambda rows: [r | {"gold": None} for r in rows[:60]], {}, "with a label in 'gold'.* has 0"),
        (lambda rows: [r for r in rows[:80] if not r["wrong"]], {}, "10 errors.* wrong on 0 of"),
        (lambda rows: [r for r in rows if r["wrong"]], {}, "10 right answers.*label_map"),
        (lambda rows: [r | {"gold": "bad"} for r in rows], {}, "row 1: the gold label 'bad'.*--label-map"),
        (list, {"gold_column": "label"}, "no column 'label'"),
        (list, {"to_label_rows": 0}, "to_label_rows"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(encoder, rows, tmp_path, change, options, message):
    options = {"gold_column": "gold", "to_label": tmp_path / "sheet.csv", "precision": "exact"} | options
    with pytest.raises(KnnPipelineError, match=message):
        discover(change(rows), model=encoder, **options)
    assert not list(tmp_path.iterdir())


def test_a_regression_is_grouped_by_its_misses_and_needs_gold(rows, seen):
    encoder = encoder_for(*tiny_classifier(num_labels=1, problem_type="regression"))
    values = encoder.encode(seen.inputs, []).logits[:, 0].tolist()
    table = [row | {"gold": value + 2 * row["wrong"]} for row, value in zip(rows, values, strict=True)]
    found = discover(table, model=encoder, gold_column="gold", tolerance=1, precision="exact")
    assert set(found.groups[0].words) == set(TOPICS["price"])
    with pytest.raises(KnnPipelineError, match="regression has no uncertainty"):
        discover(table, model=encoder)


def test_the_page_keeps_text_as_text_and_reads_back(found, tmp_path):
    hostile = '</script><img src=x onerror="alert(1)">'
    group = found.groups[0]
    examples = [row.model_copy(update={"text": hostile, "prediction": hostile}) for row in group.examples]
    group = group.model_copy(update={"name": hostile, "words": [hostile], "examples": examples})
    found = found.model_copy(update={"groups": [group], "data": hostile})
    page = page_of(found)
    assert "<img" not in page and page.count("</script>") == 1
    (tmp_path / "page.html").write_text(page, encoding="utf-8")
    assert Discovery.read(tmp_path / "page.html") == found


def test_each_command_names_the_next_and_that_runs(bert_folder, rows, tmp_path, monkeypatch):
    def run(*words):
        return command(*words, "--precision", "exact")

    monkeypatch.chdir(tmp_path)
    save_rows(rows[:300], "my test.csv")
    save_rows(rows[250:], "POOL.csv")
    first = run(
        "discover", "my test.csv", "--model", str(bert_folder), "--gold-column", "gold", "--out", "g.html", "--json"
    )
    assert {"name", "words", "rows", "error_rate"} <= json.loads(first.out)["groups"][0].keys()
    (advised,) = [line for line in first.err.splitlines() if "knn-explain select" in line]
    second = run(*shlex.split(advised.replace("POOL", "POOL.csv"))[1:], "--rows", "10")
    assert "knn-explain compare" in second.out and "--datastore" not in second.out
    picked = saved_columns("selected.csv")
    assert set(picked["reason"]) == {"price"} and min(map(int, picked["number"])) >= 300

    assert "same file" in refusal("discover POOL.csv --model m --to-label POOL.csv --overwrite")
    assert len(saved_columns("POOL.csv")["text"]) == 150


def test_the_first_rows_cover_predictions_that_the_hidden_space_does_not_tell_apart(seen):
    points, _ = clusters(1, 400, spread=0.2)
    predictions = [f"class {row % 10}" for row in range(400)]
    picked = first_rows(replace(seen, points=points, predictions=predictions, errors=np.zeros(400)), [], 10)
    assert len({predictions[row] for row in picked}) == 10

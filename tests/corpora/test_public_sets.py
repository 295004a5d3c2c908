import importlib.util
import json
import sys
from collections import Counter

import pytest

from benchmarks.goemotions import load_goemotions
from knn_pipeline import KnnPipelineError, label_error_types
from knn_pipeline.corpora.acceptability import load_blimp, load_cola
from knn_pipeline.tables.reader import read_table
from tests.helpers import command, save_rows, saved_columns

needs_errant = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["errant", "en_core_web_sm"])), reason="needs ERRANT and en_core_web_sm"
)


def test_blimp_in_the_hubs_layout_becomes_single_sentences(tmp_path):
    pair = {
        "sentence_good": "Al ran.",
        "sentence_bad": "Soup ran.",
        "linguistics_term": "s-selection",
        "UID": "animate",
    }
    rows = [{**pair, "pair_id": i, "error_type": "NOUN"} for i in (10, 2, 11)]
    save_rows(rows, tmp_path / "animate" / "train-00000-of-00001.parquet")
    good, bad, *rest = load_blimp(tmp_path, max_pair_id=11).to_pylist()
    assert bad == {
        "text": "Soup ran.",
        "phenomenon": "argument_structure",
        "paradigm": "animate",
        "error_type": "NOUN",
        "twin": "Al ran.",
        "pair": "animate/2",
        "pair_id": 2,
        "acceptable": False,
    }
    assert (good["phenomenon"], good["error_type"], good["twin"]) == ("ACCEPTABLE", "CORRECT", "Soup ran.")
    assert [row["pair_id"] for row in rest] == [10, 10]
    save_rows(rows, tmp_path / "copy.jsonl")
    with pytest.raises(KnnPipelineError, match="twice"):
        load_blimp(tmp_path)


@needs_errant
@pytest.mark.slow
def test_the_verb_labels_pairs_and_a_second_run_needs_no_spacy(tmp_path, monkeypatch):
    (path := tmp_path / "rows.csv").write_text(
        "Wrong;Right\nThe dogs barks.;The dogs bark.\nIt rains.;It rains.\nHe go.;\n"
        "She have bought car.;She has bought a car.\n"
    )
    arguments = [str(path), "--corrected-column", "right", "--delimiter", ";", "--out", str(tmp_path / "out.csv")]
    assert json.loads(command("error-types", *arguments, "--json").out)["rows"] == 4
    types = saved_columns(tmp_path / "out.csv")["error_type"]
    assert types[1:] == ["CORRECT", None, "DET,VERB:SVA"]
    monkeypatch.setitem(sys.modules, "spacy", None)
    assert label_error_types(path, corrected_column="right")["error_type"].to_pylist() == types


def test_without_errant_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "errant", None)
    with pytest.raises(KnnPipelineError, match="pip install errant spacy"):
        label_error_types([{"wrong": "A never cached sentences.", "corrected": "A never cached sentence."}])


@pytest.mark.real_data
def test_cola_and_goemotions_lose_no_row(real_data):
    assert [len(load_cola(real_data / "cola", split=split)) for split in ("train", "validation")] == [8551, 1043]
    plain = [line.split("\t")[3] for line in (real_data / "cola/in_domain_train.tsv").read_text("utf-8").splitlines()]
    assert read_table(real_data / "cola/in_domain_train.tsv", columns=["4"]).values("4") == plain
    emotions = load_goemotions(real_data / "goemotions")
    assert (len(emotions), len(emotions["emotion"].unique())) == (19_932, 23)


@needs_errant
@pytest.mark.real_data
def test_blimp_has_12_phenomena_and_67_paradigms(real_data):
    rows = [row for row in load_blimp(real_data / "blimp", max_pair_id=2).to_pylist() if not row["acceptable"]]
    assert len({row["phenomenon"] for row in rows}) == 12
    assert list(Counter(row["paradigm"] for row in rows).values()) == [2] * 67
    assert {row["error_type"] for row in rows if row["paradigm"] == "anaphor_gender_agreement"} == {"PRON"}

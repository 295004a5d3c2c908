import json
import shutil

import numpy as np
import pandas as pd
import pytest
from transformers import AutoConfig, AutoModel, AutoTokenizer

from knn_pipeline import Datastore, KnnPipelineError, reproduce
from knn_pipeline.models.transformer.precision import has_bfloat16
from knn_pipeline.progress import listening
from knn_pipeline.reproduction.experiment import STORES
from tests.helpers import command, saved_columns
from tests.tiny_models import save_tiny


def run(out, *flags, **sources):
    options = [part for name, path in sources.items() for part in (f"--{name.replace('_', '-')}", str(path))]
    return command("reproduce", "--out", out, "--quick", *options, *flags).out


def fix_settings(patch):
    """Tuning every setting would take most of a run."""
    for name in ("tuned", "whitened", "lda"):
        patch.setitem(STORES, name, STORES[name] | {"layer": 3, "site": "ffn_input", "k": 8, "temperature": 1.0})


class Interrupted(Exception):
    pass


def interrupt_the_grid(work, *_):
    if work == "Grid":
        raise Interrupted


@pytest.fixture(scope="module")
def finished(sources, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        fix_settings(patch)
        printed = run(out, **sources)
    return out, json.loads((out / "results.json").read_text("utf-8")), printed


def test_a_run_leaves_its_results_and_no_vectors(finished, sources):
    out, results, printed = finished
    assert all(f"{figures['ece']:.4f}" in printed for figures in results["rules"]["paper_rule"].values())
    assert (out / "report.html").read_text("utf-8").count("<svg") == 9 + 8
    assert len(pd.read_csv(out / "grid.csv")) == 3 * 4 * 2 * 8 * 7
    assert not (out / "stages" / "vectors").exists()
    held_out = set(saved_columns(out / "held-out.csv")["text"])
    for name, projection in {"tuned": "none", "whitened": "whiten", "lda": "lda", "paper-layer4": "none"}.items():
        store = Datastore.from_pretrained(out / "datastores" / name)
        stored = store.to_dataset()
        assert store.manifest["model"]["id"] == str(sources["model"])
        assert (len(stored), len(held_out), held_out & set(stored["text"])) == (228, 12, set())
        assert store.label_sets["paradigm"]["settings"]["projection"] == projection
        assert "twin" in stored.column_names


def test_the_papers_settings_by_brute_force(finished, sources):
    out, results, _ = finished
    stored = Datastore.from_pretrained(out / "datastores" / "tuned").to_dataset()[:]
    held_out = saved_columns(out / "held-out.csv")
    model, tokenizer = AutoModel.from_pretrained(sources["model"]), AutoTokenizer.from_pretrained(sources["model"])
    keys, queries = (
        model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state[:, 0].detach().double().numpy()
        for texts in (stored["text"], held_out["text"])
    )
    voters = stored["paradigm"]
    briers = []
    for query, truth in zip(queries, held_out["paradigm"], strict=True):
        distances, votes = ((keys - query) ** 2).sum(axis=1), {truth: 0.0}
        for row in np.argsort(distances)[:16]:
            votes[voters[row]] = votes.get(voters[row], 0) + np.exp(distances.min() - distances[row])
        briers.append(sum((weight / sum(votes.values()) - (label == truth)) ** 2 for label, weight in votes.items()))
        if len(briers) == 4:  # the first case study
            shares = {label: weight / sum(votes.values()) for label, weight in votes.items() if weight}
            (case,) = results["rules"]["paper_settings"]["paradigm"]["cases"].values()
            assert case == pytest.approx({label: shares[label] for label in case}, abs=0.05)
    # The grid may have encoded in 16 bits.
    close = pytest.approx(np.mean(briers), abs=0.03 if has_bfloat16(model.device) else 1e-3)
    assert results["rules"]["paper_settings"]["paradigm"]["brier"] == close
    assert [point["brier"] for point in results["ablations"]["k"]["paradigm"] if point["value"] == 16] == [close]


@pytest.mark.parametrize(
    ("rule", "column", "part"),
    [
        ("paper_rule", "held_out_ece", "held_out"),
        ("ece_on_selection", "selection_ece", "reporting"),
        ("brier_on_selection", "selection_brier", "reporting"),
    ],
)
def test_each_rule_takes_the_best_of_its_own_column(finished, rule, column, part):
    for name, grid in pd.read_csv(finished[0] / "grid.csv").groupby("label_set"):
        found = finished[1]["rules"][rule][name]
        (row,) = grid.merge(pd.DataFrame([found["settings"]])).to_dict("records")
        assert row[column] == pytest.approx(grid[column].min(), abs=1e-12)
        assert [found[key] for key in ("ece", "brier")] == pytest.approx([row[f"{part}_ece"], row[f"{part}_brier"]])


def test_the_first_twentieth_of_the_pairs_is_held_out_in_two_halves(finished):
    held_out = pd.read_csv(finished[0] / "held-out.csv")
    assert set(zip(held_out.pair_id, held_out.half, strict=True)) == {(0, "selection"), (1, "reporting")}


def test_an_interrupted_run_redoes_only_the_missing_stage(finished, sources, tmp_path):
    out, results, _ = finished
    shutil.copytree(out, tmp_path / "run")
    (tmp_path / "run" / "stages" / "paper-layer4.json").unlink()
    with listening(interrupt_the_grid):
        again = reproduce(tmp_path / "run", quick=True, **sources)
    assert again["rules"] == results["rules"]
    assert [name for name, took in again["seconds"].items() if took != results["seconds"][name]] == ["paper-layer4"]
    with pytest.raises(KnnPipelineError, match=r"differs in: seed.*--overwrite"):
        reproduce(tmp_path / "run", quick=True, seed=1, **sources)


def test_a_run_encodes_each_stored_sentence_once_even_if_it_is_interrupted(
    sources, tmp_path, monkeypatch, override, encoded_texts
):
    fix_settings(monkeypatch)
    override(resolve_precision=lambda *_: "exact")
    with listening(interrupt_the_grid), pytest.raises(Interrupted):
        reproduce(tmp_path, quick=True, device="cpu", **sources)
    reproduce(tmp_path, quick=True, device="cpu", **sources)
    stored = Datastore.from_pretrained(tmp_path / "datastores" / "tuned").to_dataset()["text"][:]
    assert {encoded_texts.count(text) for text in stored} == {1}


def test_starting_afresh_deletes_only_a_runs_own_files(finished, sources, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    with listening(interrupt_the_grid), pytest.raises(Interrupted):
        reproduce(out, quick=True, seed=1, overwrite=True, **sources)
    assert {path.name for path in out.iterdir()} == {"notes.txt", "stages"}
    assert (out / "notes.txt").read_text() == "mine"
    for i, foreign in enumerate(["model", "stages/mine"]):
        (tmp_path / str(i) / foreign).mkdir(parents=True)
        with pytest.raises(KnnPipelineError, match=f"holds {foreign}"):
            reproduce(tmp_path / str(i), quick=True, overwrite=True, **sources)


def test_a_model_without_the_papers_layers_is_refused(sources, tmp_path):
    save_tiny(tmp_path / "shallow")
    with pytest.raises(KnnPipelineError, match="4 layers or more"):
        reproduce(tmp_path / "run", **sources | {"model": tmp_path / "shallow"})


@pytest.mark.slow
def test_without_a_model_one_is_trained(sources, tmp_path, monkeypatch):
    fix_settings(monkeypatch)
    printed = run(tmp_path, "--json", base_model=sources["model"], cola=sources["cola"], blimp=sources["blimp"])
    assert json.loads(printed)["model"]["id"] == str(tmp_path / "model")
    assert set(AutoConfig.from_pretrained(tmp_path / "model").id2label.values()) == {"acceptable", "unacceptable"}

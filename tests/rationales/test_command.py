import json

import pytest

from knn_pipeline import KnnPipelineError, rationales
from knn_pipeline.progress import listening
from tests.helpers import command, save_rows
from tests.rationales import world


def run(*words):
    return command("rationales", *words, "--device", "cpu").out


def test_train_generate_evaluate_and_audit(base, models, tmp_path):
    rows, data = world.table("test", 40), tmp_path / "rows.csv"
    save_rows(rows, data)
    trained = json.loads(
        run("train", data, "--model", base, "--out", tmp_path, "--role", "i-r", "--epochs", 1, "--json")
    )
    assert [(one["role"], one["train_rows"], len(one["losses"])) for one in trained] == [("i-r", 36, 1)]
    lines = run("generate", data, "--models", models, "--out", tmp_path / "said.csv", "--json").splitlines()
    right = [json.loads(line)["label"] == row["label"] for line, row in zip(lines, rows, strict=True)]
    assert sum(right) >= 36  # Training rounds differently on each processor, and chance would get 13.
    assert "unparsable" in run(
        "generate", data, "--models", models, "--models", tmp_path / "i-r", "--system", "pipeline"
    )
    scored = json.loads(
        run("evaluate", data, "--models", models, "--rationales", f"mine={tmp_path / 'said.csv'}", "--json")
    )
    assert scored["rationales"]["mine"] == scored["rationales"]["joint"]
    shown = run("audit", data, "--models", models, "--noise-level", 2, "--ratio", 0.3, "--out", tmp_path / "a.html")
    assert "Robustness equivalence: associated" in shown and "(occlusion at inference)" in shown
    assert "Do the rationales move" in (tmp_path / "a.html").read_text()


def test_evaluate_says_why_output_is_unparsable(models, tmp_path, writing):
    writing(["red explanation: first", "blue explanation: first", "explanation: first", "one explanation: first"])
    save_rows(world.table("test", 4), tmp_path / "rows.csv")
    shown = " ".join(run("evaluate", tmp_path / "rows.csv", "--models", models).split())
    assert "joint (I→OR): 2 with a label that is none of the choices, 1 without a label." in shown
    assert "'red explanation: first'" in shown


@pytest.mark.slow
def test_reproduce_writes_its_results_and_a_rerun_computes_nothing(base, tmp_path):
    for split in ("train", "dev"):
        rows = [
            {"question": row["input"], "choices": world.LABELS, "answer": row["label"], "rationale": row["rationale"]}
            for row in world.table("shared", 40, seed=len(split))
        ]
        save_rows(rows, tmp_path / f"cose/v1.0_{split}.jsonl")
    out = tmp_path / "out"
    words = ["reproduce", tmp_path / "cose", "--model", base, "--out", out]
    words += ["--epochs", 1, "--noise-level", 1, "--ratio", 0.2]
    shown = run(*words)
    assert "62.0" in shown and "remove and retrain" in shown
    assert {path.name for path in out.glob("*.*")} == {"results.json", "audit.html"}
    first = json.loads((out / "results.json").read_text())
    with listening(lambda work, *_: pytest.fail(f"{work} was done again.")):
        again = json.loads(run(*words, "--json"))
    assert all(again[part] == first[part] for part in ("evaluation", "audit", "comparison"))


def test_reproduce_needs_a_public_set(tmp_path):
    with pytest.raises(KnnPipelineError, match="Expected esnli"):
        rationales.reproduce(world.table("test", 4), out=tmp_path)


def test_reproduce_leaves_files_that_it_did_not_write(base, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(KnnPipelineError, match="--overwrite"):
        rationales.reproduce("esnli", model=base, out=tmp_path)
    assert (tmp_path / "results.json").read_text() == "mine"


def test_a_long_input_does_not_push_out_the_rationale(models, writing):
    prompts = writing()
    rationales.evaluate([{"input": "red w1 " * 400, "label": "one", "rationale": "third"}], models=models)
    (read,) = [prompt.split() for prompt in prompts if prompt.startswith("input:") and prompt.endswith("third")]
    assert len(read) == 511 and read[-2:] == ["explanation:", "third"]


def test_ids_that_count_from_zero_are_refused_in_a_sample_too(models):
    rows = world.table("test", 40)
    theirs = [{"id": str(i), "rationale": row["rationale"]} for i, row in enumerate(rows)]
    with pytest.raises(KnnPipelineError, match="lacks 1 of the data's ids"):
        rationales.evaluate(rows, models=models, others={"theirs": theirs}, max_rows=3)

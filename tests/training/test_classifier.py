import json
import shutil
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import pipeline

from knn_pipeline import KnnPipelineError, train_classifier
from knn_pipeline.progress import listening
from tests.helpers import command, refusal, save_rows
from tests.tiny_models import save_tiny, tiny_classifier

MOODS = {"good": "positive", "bad": "negative", "late": "007"}


def table(things):
    phrases = product(things, ("is", "was very"), MOODS)
    return [{"text": f"the {thing} {verb} {word}", "label": MOODS[word]} for thing, verb, word in phrases]


TRAIN, HELD_OUT = table(["food", "box", "film", "dog", "cat", "man"]), table(["parcel", "movie"])
QUICK = {"epochs": 1, "batch_size": 12, "device": "cpu"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A pretrained model with no head."""
    folder = tmp_path_factory.mktemp("base")
    model, tokenizer = tiny_classifier(initializer_range=0.05, num_hidden_layers=1)
    model.bert.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_learns_and_saves_an_ordinary_model(base, tmp_path, device):
    rows = [*HELD_OUT[:-1], HELD_OUT[-1] | {"label": "Positive"}]  # one wrong, so that the measures are not all 1
    options = {"epochs": 20, "batch_size": 12, "learning_rate": 5e-3, "device": device}
    result = train_classifier(TRAIN, model=base, out=tmp_path / "out", eval_data=rows, **options)
    classify = pipeline("text-classification", model=result.folder, device="cpu")
    assert [said["label"] for said in classify([row["text"] for row in rows])] == [row["label"] for row in HELD_OUT]
    assert result.labels == tuple(classify.model.config.id2label.values()) == ("007", "negative", "positive")
    assert (result.accuracy, result.majority_accuracy) == (11 / 12, 5 / 12)
    assert result.matthews_correlation == pytest.approx((11 * 12 - 48) / ((144 - 48) * (144 - 50)) ** 0.5)
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.pipeline_tag == "text-classification"
    assert "0.917" in card.text
    assert str(base.parent) not in card.content + (tmp_path / "out" / "training.json").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_interrupted_run_resumes_to_the_same_weights(base, tmp_path, override):
    base = shutil.copytree(base, tmp_path / "base")
    weights = {  # The Hub's BERT has these older names, which `save_pretrained` restores.
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight.clone()
        for name, weight in load_file(base / "model.safetensors").items()
    }
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    options = QUICK | {"model": base, "epochs": 2, "learning_rate": 1e-3}
    train_classifier(TRAIN, out=tmp_path / "whole", **options)
    steps = []

    def interrupt_once(_description, done, _total):
        steps.extend([done] if done else [])
        if done and len(steps) == 5:
            raise KeyboardInterrupt

    override(checkpoint_seconds=0)
    with listening(interrupt_once), pytest.raises(KeyboardInterrupt):
        train_classifier(TRAIN, out=tmp_path / "resumed", **options)
    assert not (tmp_path / "resumed").exists()
    (next(tmp_path.glob(".resumed*")) / "checkpoint-5").mkdir()  # as a kill in the middle of a save leaves it
    with listening(interrupt_once):
        train_classifier(TRAIN, out=tmp_path / "resumed", **options)
    assert steps == [1, 2, 3, 4, 5, 5, 6]
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed")))


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_language_models_become_classifiers_of_pairs(tmp_path, family, override):
    override(classifier_has_bfloat16=lambda device: True)
    rows, held_out = ([row | {"second": "why?"} for row in side] for side in (TRAIN, HELD_OUT))
    base = save_tiny(tmp_path / "base", family, lm=True)
    result = train_classifier(
        rows, model=base, out=tmp_path / "out", text_pair_column="second", eval_data=held_out, **QUICK
    )
    classify = pipeline("text-classification", model=result.folder, device="cpu", batch_size=8)
    said = classify([{"text": row["text"], "text_pair": "why?"} for row in held_out])
    assert result.accuracy == sum(a["label"] == b["label"] for a, b in zip(said, held_out, strict=True)) / len(said)


def test_a_head_with_the_same_labels_keeps_its_order(tmp_path):
    base = save_tiny(tmp_path / "base", id2label=dict(enumerate(MOODS.values())))
    assert train_classifier(TRAIN, model=base, out=tmp_path / "out", **QUICK).labels == tuple(MOODS.values())


def test_the_command_and_overwriting(base, tmp_path):
    save_rows([*TRAIN, {"text": "no label", "label": None}], tmp_path / "train.csv")
    data, out = str(tmp_path / "train.csv"), tmp_path / "out"
    words = ["train", data, "--model", str(base), "--out", str(out), "--epochs", "1", "--device", "cpu"]
    first = json.loads(command(*words, "--json").out)
    assert (first["train_rows"], first["accuracy"]) == (36, None)
    (out / "notes.txt").write_text("mine")
    assert "--overwrite" in refusal(*words)
    save_rows([*HELD_OUT, *(row | {"text": row["text"].upper()} for row in TRAIN)], dev := tmp_path / "dev.csv")
    assert "Matthews" in command(*words, "--overwrite", "--eval-data", dev).out
    assert json.loads((out / "training.json").read_text())["eval_rows"] == len(HELD_OUT)
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": TRAIN[:1]}, "two or more labels"),
        ({"data": [{"text": "a", "label": ["x", "y"]}]}, "expected one label"),
        ({"eval_data": [{"text": "a", "label": "new"}]}, "no training row"),
        ({"eval_data": TRAIN[:5]}, "not trained on"),
        ({"label_column": "class"}, "class"),
        ({"epochs": 0}, "--epochs"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"learning_rate": 1e30}, "diverged"),
        ({"model": "./absent"}, "no folder"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(base, tmp_path, changes, message):
    with pytest.raises(KnnPipelineError, match=message):
        train_classifier(**QUICK | {"data": TRAIN, "model": base, "out": tmp_path / "out"} | changes)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_training_did_not_write_is_never_replaced(base):
    with pytest.raises(KnnPipelineError, match="did not write"):
        train_classifier(TRAIN, model=base, out=base, overwrite=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's list of mapped files")
def test_a_model_that_replaces_its_own_base_has_let_go_of_the_file(base, tmp_path):
    out = train_classifier(TRAIN, model=base, out=tmp_path / "out", **QUICK).folder
    mapped = []
    with torch.inference_mode(), listening(lambda *_: mapped.append(out in Path("/proc/self/maps").read_text())):
        train_classifier(TRAIN, model=out, out=out, overwrite=True, **QUICK)
    assert set(mapped) == {False}

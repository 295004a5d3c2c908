import json
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from knn_pipeline import KnnPipelineError, rationales
from knn_pipeline.progress import listening
from tests.rationales import world
from tests.tiny_models import save_tiny

ROWS = world.table("shared", 40)


def train(base, out, rows=ROWS, overwrite=False, **changes):
    options = world.options(**{"epochs": 2, "batch_size": 12, "learning_rate": 1e-2} | changes)
    return rationales.train(
        rows, model=base, out=out, roles=["i-or"], options=options, overwrite=overwrite, device="cpu"
    )[0]


def same_weights(*folders):
    first, second = (load_file(folder / "i-or/model.safetensors") for folder in folders)
    return all(torch.equal(first[name], second[name]) for name in first)


def test_the_results_are_ordinary_models_with_cards(models, base):
    assert sorted(path.name for path in models.iterdir()) == ["i-o", "i-or", "i-r", "ir-o", "r-o"]
    tokenizer, model = (
        AutoTokenizer.from_pretrained(models / "r-o"),
        AutoModelForSeq2SeqLM.from_pretrained(models / "r-o"),
    )
    output = model.generate(**tokenizer("explanation: second", return_tensors="pt"))
    assert tokenizer.decode(output[0], skip_special_tokens=True) == "two"
    card = ModelCard.load(models / "i-or/README.md")
    assert "self-rationalization" in card.data.tags and "| Training rows | 936 |" in card.text
    files = list(models.glob("*/*"))
    assert files and not [path for path in files if base.name.encode() in path.read_bytes() and path.suffix != ".md"]
    assert str(base) not in card.content


@pytest.mark.parametrize("steps", [3, 4])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, override, steps):
    base = world.save_base(tmp_path / "base", dropout=0.2)
    whole, taken = train(base, tmp_path / "whole"), []

    def interrupt_once(_description, done, _total):
        taken.extend([done - 1] if done else [])
        if done and len(taken) == steps + 1:
            raise KeyboardInterrupt
        assert sys.platform != "linux" or str(tmp_path / "cut") not in Path("/proc/self/maps").read_text()

    override(checkpoint_seconds=0)
    with listening(interrupt_once):
        with pytest.raises(KeyboardInterrupt):
            train(base, tmp_path / "cut")
        assert train(base, tmp_path / "cut").losses == whole.losses
    assert taken == [*range(steps + 1), *range(steps, 6)]
    assert same_weights(tmp_path / "whole", tmp_path / "cut")
    assert [path.name for path in (tmp_path / "cut").iterdir()] == ["i-or"]


def test_a_checkpoint_that_cannot_be_resumed_is_named(base, tmp_path, caplog):
    (old := tmp_path / ".i-or-0123456789abcdef01234567.safetensors").touch()
    train(base, tmp_path)
    assert f"{old} holds an unfinished run" in caplog.text and old.exists()


def test_finished_models_are_kept_and_others_need_overwrite(base, tmp_path):
    first = train(base, tmp_path)
    assert (first.reused, train(base, tmp_path).reused) == (False, True)
    with pytest.raises(KnnPipelineError, match="--overwrite"):
        train(base, tmp_path, seed=1)
    assert train(base, tmp_path, seed=1, overwrite=True).losses != first.losses
    (tmp_path / "mine/i-or").mkdir(parents=True)
    with pytest.raises(KnnPipelineError, match="not a rationale model"):
        train(base, tmp_path / "mine", overwrite=True)


def test_early_stopping_keeps_the_best_epoch(base, tmp_path):
    """The validation rows have other labels than training teaches, so their loss soon rises."""
    held_out = [row | {"label": "one", "rationale": "w1 w2"} for row in ROWS[:8]]
    options = world.options(epochs=20, patience=2, batch_size=12)
    (found,) = rationales.train(ROWS, model=base, out=tmp_path, validation=held_out, roles=["i-or"], options=options)
    assert len(found.losses) == found.losses.index(min(found.losses)) + 3 < 20
    texts = [f"input: {row['input']}" for row in held_out]
    batch = AutoTokenizer.from_pretrained(base)(texts, text_target=["one explanation: w1 w2"] * 8, return_tensors="pt")
    assert AutoModelForSeq2SeqLM.from_pretrained(found.folder)(**batch).loss.item() == pytest.approx(min(found.losses))


def test_an_input_is_held_out_with_all_its_near_copies(base, tmp_path):
    rows = [row | {"input": row["input"] + "!" * i} for row in ROWS[:10] for i in range(7)]
    found = train(base, tmp_path, rows, epochs=1)
    assert found.train_rows + found.validation_rows == 70 and found.validation_rows in (21, 28, 35, 42, 49)


def test_a_summariser_with_an_uncased_tokenizer_learns_to_give_labels_as_typed(tmp_path):
    base = save_tiny(tmp_path / "bart", "bart", lm=True, num_hidden_layers=1, dropout=0.0)
    settings = json.loads((base / "generation_config.json").read_text())
    (base / "generation_config.json").write_text(json.dumps(settings | {"min_length": 30, "num_beams": 4}))
    rows = [
        {"input": f"{word} {n}", "label": label, "rationale": word}
        for n in range(20)
        for word, label in (("good", "Yes!"), ("bad", "No"))
    ]
    train(base, tmp_path / "out", rows, epochs=12)
    answers = rationales.generate(rows[:2], models=tmp_path / "out", device="cpu")
    assert [(a.label, a.rationale, a.problem) for a in answers] == [("Yes!", "good", None), ("No", "bad", None)]


def test_mistakes(base, tmp_path):
    for change, message in (({"label": "四"}, "cannot write the labels"), ({"label": "my explanation: x"}, "Rename")):
        with pytest.raises(KnnPipelineError, match=message):
            train(base, tmp_path / "out", [*ROWS, ROWS[0] | change])
    with pytest.raises(KnnPipelineError, match="sequence-to-sequence"):
        train(save_tiny(tmp_path / "bert"), tmp_path / "out")
    with pytest.raises(KnnPipelineError, match="two different inputs"):
        train(base, tmp_path / "out", ROWS[:1])
    with pytest.raises(KnnPipelineError, match="--epochs"):
        world.options(epochs=0)


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_bfloat16_learns_and_writes_what_float32_does(base, models, tmp_path, monkeypatch, override, has_bfloat16):
    plain = rationales.generate(ROWS, models=models, device="cpu")
    override(rationales_in_bfloat16_from_width=1, rationales_has_bfloat16=lambda _: has_bfloat16)
    assert rationales.generate(ROWS, models=models, device="cpu") == plain
    found = train(base, tmp_path / "found").losses
    monkeypatch.undo()
    expected = train(base, tmp_path / "expected").losses
    assert found == pytest.approx(expected, rel=0.05) and (found != expected) == has_bfloat16


def test_a_run_that_was_killed_while_saving_ends_without_another_step(base, tmp_path, monkeypatch):
    whole = train(base, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(world.T5ForConditionalGeneration, "save_pretrained", lambda *_: 1 / 0)
        train(base, tmp_path / "cut")
    with listening(lambda _work, done, _total: done and pytest.fail("It trained again.")):
        assert train(base, tmp_path / "cut").losses == whole.losses
    assert same_weights(tmp_path / "whole", tmp_path / "cut")

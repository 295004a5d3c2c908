from dataclasses import asdict

import numpy as np
import pytest
from transformers import pipeline

from knn_pipeline import KnnPipelineError, rationales
from tests.analysis.audit.world import LABELS, REASONS
from tests.rationales import world

ROWS = world.table("test", 60)


@pytest.mark.parametrize("system", ["joint", "pipeline"])
def test_both_systems_answer_rightly(models, system):
    answers = rationales.generate([{"input": row["input"]} for row in ROWS], models=models, system=system)
    assert (
        np.mean([(a.label, a.rationale) == (r["label"], r["rationale"]) for a, r in zip(answers, ROWS, strict=True)])
        > 0.9
    )


def test_the_task(models, tmp_path):
    answer = pipeline("self-rationalization", model=str(models / "i-or"), batch_size=2, device="cpu")
    texts = ["red w1", ROWS[0]["input"], "w3 " * 600, "w1 w2 lime"]
    results = answer(texts)
    assert results == [answer(text) for text in texts] == list(answer({"input": text} for text in texts))
    assert results[1] == {
        "label": ROWS[0]["label"],
        "rationale": ROWS[0]["rationale"],
        "raw": f"{ROWS[0]['label']} explanation: {ROWS[0]['rationale']}",
        "problem": None,
        "truncated": False,
    }
    assert results[2]["truncated"] and answer([]) == []
    assert answer(texts[0], max_new_tokens=1)["problem"] == "no_separator"
    answer.save_pretrained(tmp_path)
    assert pipeline("self-rationalization", model=str(tmp_path), device="cpu")(texts) == results
    for call, message in ((lambda: answer("red", beams=2), "beams"), (lambda: answer({"text": "red"}), "'input'")):
        with pytest.raises(KnnPipelineError, match=message):
            call()


def test_other_models_are_refused(models, base):
    for folder, message in ((models / "i-o", "I→OR"), (base, "rationales train")):
        with pytest.raises(KnnPipelineError, match=message):
            pipeline("self-rationalization", model=str(folder))
    with pytest.raises(KnnPipelineError, match="--role r-o --role ir-o"):
        rationales.evaluate(ROWS, models=models / "i-o")


def test_unparsable_output_is_kept_and_counted(models, writing, caplog):
    writing(["one explanation: first", "one first", "explanation: first", "one explanation:", "red explanation: first"])
    answers = rationales.generate([{"input": "red"}] * 5, models=models)
    assert [(a.label, a.rationale, a.problem) for a in answers] == [
        ("one", "first", None),
        (None, None, "no_separator"),
        (None, "first", "no_label"),
        ("one", None, "no_rationale"),
        ("red", "first", "unknown_label"),
    ]
    assert "4 of 5 outputs are unparsable, such as 'one first'" in caplog.text


def test_the_measures(models):
    """Gold rationales tell the label, which the input does only four times in five; a liar's tell another."""
    rows = [row | {"id": f"r{i}"} for i, row in enumerate(world.table("shared", 300, seed=9))]
    lies = [{"id": row["id"], "rationale": REASONS[LABELS.index(row["label"]) - 1], "label": "one"} for row in rows]
    own = [asdict(answer) for answer in rationales.generate(rows, models=models)]
    leaks = [f"{row['rationale']} {row['label'] if i < 100 else ''}" for i, row in enumerate(rows)]
    found = rationales.evaluate(rows, models=models, others={"liar": lies[::-1], "copy": own, "leaky": leaks})
    plain, scores = found.accuracy["i-o"].value, found.rationales
    assert plain == pytest.approx(0.8, abs=0.06)
    assert (scores["gold"].indicative.value, scores["gold"].quality.value) == pytest.approx((1, 1 - plain))
    assert (scores["liar"].indicative.value, scores["liar"].quality.value) == pytest.approx((0, -plain))
    assert found.sufficiency_gap.value == 0 and scores["copy"] == scores["joint"]
    assert found.accuracy["liar"].value == np.mean([row["label"] == "one" for row in rows])
    assert found.joint_advantage["liar"].value == pytest.approx(
        found.accuracy["joint"].value - found.accuracy["liar"].value
    )
    assert scores["leaky"].names_label.leaking_share == pytest.approx(1 / 3)
    assert scores["gold"].names_label.quality_leaking is None is scores["gold"].reveals_label.quality_not_leaking
    split = scores["joint"].reveals_label
    parts = (
        split.leaking_share * split.quality_leaking.value + (1 - split.leaking_share) * split.quality_not_leaking.value
    )
    assert parts == pytest.approx(scores["joint"].quality.value)
    for other, message in ((lies[1:], "lacks 1"), (leaks[1:], "has 299"), (lies + lies, "ids repeat")):
        with pytest.raises(KnnPipelineError, match=message):
            rationales.evaluate(rows, models=models, others={"other": other})


@pytest.mark.parametrize(
    ("label", "rationale", "leaks"),
    [
        ("no", "I know", False),
        ("New York", "in new york.", True),
        ("c++", "use C++", True),
        ("猫", "これは猫です", True),
    ],
)
def test_leaks_are_whole_words(models, label, rationale, leaks):
    found = rationales.evaluate([{"input": "red", "label": label, "rationale": rationale}], models=models)
    assert found.rationales["gold"].names_label.leaking_share == leaks

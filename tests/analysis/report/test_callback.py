import datasets
import pytest
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import knn_pipeline
from tests.analysis.report.reviews import FAULT, WORDS, reviews


class Listener(TrainerCallback):
    """Hears what an integration such as TensorBoard would."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))


@pytest.fixture
def trainer(faulty_model, inputs, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(faulty_model)

    def dataset(rows):
        return datasets.Dataset.from_list(
            [{"text": row["text"], "label": int(row["gold"] == "good"), **tokenizer(row["text"])} for row in rows]
        )

    steps = {"max_steps": 40, "eval_strategy": "steps", "eval_steps": 20, "logging_steps": 20, "learning_rate": 2e-3}
    saving = {"save_strategy": "best", "metric_for_best_model": f"error_rate/reason/{FAULT}"}
    return Trainer(
        AutoModelForSequenceClassification.from_pretrained(faulty_model),
        TrainingArguments(tmp_path, report_to="none", use_cpu=True, disable_tqdm=True, **steps, **saving),
        train_dataset=dataset(reviews(320, seed=3)),
        eval_dataset=dataset(inputs[:60]),
        processing_class=tokenizer,
    )


def test_each_evaluation_logs_the_error_rate_by_reason(trainer, store):
    trainer.add_callback(knn_pipeline.ErrorsByReasonCallback(trainer, datastore=store))
    trainer.add_callback(listener := Listener())
    first = trainer.evaluate()
    assert first["eval_error_rate"] == pytest.approx(1 / 6)
    rates = {reason: first[f"eval_error_rate/reason/{reason}"] for reason in WORDS}
    assert rates == pytest.approx({reason: float(reason == FAULT) for reason in WORDS}, abs=0.1)

    trainer.train()
    curve = [logs[f"eval_error_rate/reason/{FAULT}"] for logs in listener.logs if "eval_error_rate" in logs]
    assert len(curve) == 3 and curve[-1] < 0.4
    assert (trainer.state.best_metric, trainer.args.greater_is_better) == (min(curve), False)
    assert sum("loss" in logs for logs in listener.logs) == 2


def test_rows_without_texts_are_refused_before_training(trainer, store):
    trainer.eval_dataset = trainer.eval_dataset.remove_columns("text")
    with pytest.raises(knn_pipeline.KnnPipelineError, match="text"):
        knn_pipeline.ErrorsByReasonCallback(trainer, datastore=store)


def test_early_stopping_sees_the_rate_though_it_was_added_first(trainer, store):
    trainer.args.metric_for_best_model, trainer.args.learning_rate, trainer.args.eval_steps = "eval_error_rate", 0.0, 2
    trainer.add_callback(EarlyStoppingCallback(early_stopping_patience=1))
    trainer.add_callback(knn_pipeline.ErrorsByReasonCallback(trainer, datastore=store))
    trainer.train()
    assert (trainer.state.global_step, trainer.args.greater_is_better) == (4, False)


@pytest.mark.parametrize("spelling", ["numbers for names", "ClassLabel", "labels"])
def test_labels_are_read_as_the_trainer_reads_them(trainer, store, spelling):
    if spelling == "ClassLabel":
        trainer.eval_dataset = trainer.eval_dataset.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    elif spelling == "labels":
        trainer.eval_dataset = trainer.eval_dataset.rename_column("label", "labels")
    else:
        trainer.model.config.id2label, trainer.model.config.label2id = {0: "1", 1: "2"}, {"1": 0, "2": 1}
    trainer.add_callback(knn_pipeline.ErrorsByReasonCallback(trainer, datastore=store))
    assert trainer.evaluate()["eval_error_rate"] == pytest.approx(1 / 6)


def test_the_rows_and_the_prefix_are_those_of_the_evaluation(trainer, store, caplog):
    everything, faulty = trainer.eval_dataset, trainer.eval_dataset.select(range(2, 60, 6))
    trainer.eval_dataset = {"all": everything, "hard": faulty}
    trainer.add_callback(knn_pipeline.ErrorsByReasonCallback(trainer, datastore=store))
    both = trainer.evaluate()
    assert (both["eval_all_error_rate"], both["eval_hard_error_rate"]) == pytest.approx((1 / 6, 1))
    test = trainer.evaluate(everything.select([*range(2, 60, 6), *range(0, 60, 6)]), metric_key_prefix="test")
    assert test["test_error_rate"] == 0.5 and test[f"test_error_rate/reason/{FAULT}"] > 0.9
    assert not [key for key in test if key.startswith("eval")]
    assert "eval_error_rate" not in trainer.evaluate(faulty.remove_columns("text"))
    assert "has no eval_error_rate" in caplog.text

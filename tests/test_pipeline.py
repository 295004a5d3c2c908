"""The `knn-explanation` task, as users call it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline
from transformers.pipelines.pt_utils import KeyDataset

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.reviews import FIXED, assert_close, plain_vote, reviews, scores, texts
from tests.tiny_models import SENTENCES, save_tiny, tiny_classifier, tiny_lm

TASK = "knn-explanation"


@pytest.fixture(scope="module")
def explain(bert_folder, reviews_folder):
    return pipeline(TASK, model=str(bert_folder), datastore=str(reviews_folder))


def pipeline_for(model, tokenizer=None, rows=None, **options):
    store = Datastore.build(
        rows or reviews(9), model=model, tokenizer=tokenizer, label_columns="reason", **FIXED | options
    )
    return pipeline(TASK, model=model, tokenizer=tokenizer, datastore=store)


def predictions(results):
    return [{"label": result["label"], "score": result["score"]} for result in results]


def test_a_result_has_the_promised_shape(explain):
    row = reviews(150)[7]
    result = explain(row["text"])
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert list(result) == ["label", "score", "scores", "truncated", "target", "passages", "words", "explanations"]
    assert list(result["explanations"]) == ["reason", "mood"]
    explanation = result["explanations"]["reason"]
    answer = {"summary", "because", "despite", "unexplained", "effects", "passages", "beats_chance"}
    assert explanation.keys() == answer | {"labels", "reasons", "neighbors", "prediction_set", "support", "warnings"}
    assert explanation["neighbors"][0] == {
        "id": 7,
        "text": row["text"],
        "text_pair": None,
        "label": row["reason"],
        "labels": [row["reason"]],
        "distance": pytest.approx(0, abs=1e-6),
        "weight": max(neighbor["weight"] for neighbor in explanation["neighbors"]),
        "fields": {"number": 7},
        "passage": None,
    }
    assert explanation["prediction_set"][0] == explanation["labels"][0]["label"]
    assert "exact_match" in explanation["warnings"]


@pytest.mark.parametrize("options", [{}, {"k": 30, "temperature": 5.0}, {"temperature": 0.001}])
def test_the_scores_follow_from_the_listed_neighbours(explain, options):
    for result in explain(SENTENCES, max_neighbors=99, **options):
        explanation = result["explanations"]["reason"]
        neighbors = [(neighbor["distance"], neighbor["labels"]) for neighbor in explanation["neighbors"]]
        assert len(neighbors) == options.get("k", 8)
        expected = {label: p for label, p in plain_vote(neighbors, options.get("temperature", 2.0)).items() if p}
        assert scores(explanation) == pytest.approx(expected)
        assert list(scores(explanation).values()) == sorted(scores(explanation).values(), reverse=True)
        expected.pop("nothing", None)
        reasons = {label: p / sum(expected.values()) for label, p in expected.items()}
        assert scores(explanation, "reasons") == pytest.approx(reasons)
        assert (explanation["prediction_set"] is None) == bool(options)


@pytest.mark.parametrize(
    "head",
    [
        {"id2label": {0: "no", 1: "maybe", 2: "yes"}},
        {"num_labels": 3, "problem_type": "multi_label_classification"},
        {"num_labels": 1, "problem_type": "regression"},
        {"num_labels": 1},
    ],
    ids=["classes", "multi-label", "regression", "one logit"],
)
def test_the_prediction_is_that_of_text_classification(head):
    model, tokenizer = tiny_classifier(**head)
    explain, stock = (
        pipeline_for(model, tokenizer, reviews(12)),
        pipeline("text-classification", model, tokenizer=tokenizer),
    )
    assert_close(predictions(explain(SENTENCES)), stock(SENTENCES), 1e-5)
    agreement = explain.datastore.label_sets["reason"]["quality"]["agreement"]
    assert (agreement is None) == (head.get("problem_type") == "regression")


def test_pairs_of_texts():
    model, tokenizer = tiny_classifier()
    rows = [row | {"text": "the same", "second": row["text"]} for row in reviews(9)]
    explain = pipeline_for(model, tokenizer, rows, text_pair_column="second")
    pairs = [{"text": row["text"], "text_pair": row["second"]} for row in rows]
    results = explain(pairs)
    assert_close(predictions(results), pipeline("text-classification", model, tokenizer=tokenizer)(pairs), 1e-5)
    nearest = [result["explanations"]["reason"]["neighbors"][0] for result in results]
    assert [{key: neighbor[key] for key in ("text", "text_pair")} for neighbor in nearest] == pairs
    assert_close(explain(pairs[3]), results[3])


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_company_and_padding_side_change_nothing(family):
    model, tokenizer = tiny_classifier(family)
    inputs, store = ["late parcel again", " ".join(SENTENCES[:9])], pipeline_for(model, tokenizer).datastore
    expected = [knn_pipeline.load(store)(text) for text in inputs]
    for tokenizer.padding_side in ("left", "right"):
        assert_close(pipeline(TASK, model=model, tokenizer=tokenizer, datastore=store)(inputs), expected)


@pytest.mark.parametrize("batch_size", [1, 4, 16])
def test_every_kind_of_collection_keeps_its_order(explain, override, batch_size):
    override(batch_rows=10)
    inputs = [*SENTENCES, SENTENCES[0]]
    table, expected = datasets.Dataset.from_dict({"text": inputs}), [explain(text) for text in inputs]
    forms = [inputs, tuple(inputs), KeyDataset(table, "text"), table["text"]]
    if batch_size == 16:
        forms += [table, np.array(inputs), pandas.Series(inputs), pandas.DataFrame({"text": inputs})]
    for form in forms:
        assert_close(explain(form, batch_size=batch_size), expected)
    lazy = explain((text for text in inputs), batch_size=batch_size)
    assert_close([next(lazy), *lazy], expected)
    assert explain([]) == []


@pytest.mark.parametrize(("family", "stated_limit"), [("bert", 512), ("roberta", int(1e30))])
def test_a_long_text_is_cut_and_says_so(family, stated_limit):
    model, tokenizer = tiny_classifier(family)
    tokenizer.model_max_length = stated_limit
    inputs = ["good dog " * 1000, "good dog " * 1000 + "bad", "good"]
    long, longer, short = pipeline_for(model, tokenizer)(inputs, evidence="none")
    assert (long["truncated"], short["truncated"]) == (True, False)
    assert_close(long, longer)


def test_the_length_of_the_build_holds_for_inputs(bert_folder):
    explain = pipeline_for(str(bert_folder), max_length=5)
    result = explain(reviews(1)[0]["text"] + " and more")
    assert result["truncated"]
    assert result["explanations"]["reason"]["neighbors"][0]["distance"] < 1e-6


def test_a_bfloat16_copy_elsewhere_is_the_same_model(explain, reviews_folder, tmp_path):
    model, tokenizer = tiny_classifier()
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rounded = knn_pipeline.load(reviews_folder, model=tmp_path, dtype="auto")
    assert rounded.model.dtype == torch.bfloat16
    for one, other in zip(rounded(texts(5)), explain(texts(5)), strict=True):
        assert (
            one["explanations"]["reason"]["labels"][0]["label"] == other["explanations"]["reason"]["labels"][0]["label"]
        )


def test_dropout_is_off_while_a_model_in_training_explains(explain, reviews_folder):
    model, tokenizer = tiny_classifier()
    training = pipeline(TASK, model=model.train(), tokenizer=tokenizer, datastore=reviews_folder)
    assert_close(training(SENTENCES), explain(SENTENCES))
    assert model.training


def test_options_of_the_constructor_hold_and_a_call_overrides_them(explain, bert_folder, reviews_folder):
    options = {"k": 3, "temperature": 9.0, "max_neighbors": 2, "label_sets": ["mood"]}
    made = pipeline(TASK, model=str(bert_folder), datastore=reviews_folder, local_files_only=True, **options)
    assert made("good", k=20) == explain("good", **options | {"k": 20})
    assert made("good") == explain("good", **options) != made("good", k=20)
    assert list(made("good")["explanations"]) == ["mood"]
    with pytest.raises(KnnPipelineError, match="did you mean 'temperature'"):
        pipeline(TASK, model=str(bert_folder), datastore=reviews_folder, temprature=1.0)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("good", {"max_neighbours": 3}, "did you mean 'max_neighbors'"),
        ("good", {"k": 0}, "from 1 to 4096"),
        ("good", {"k": 2.5}, "whole number"),
        ("good", {"temperature": float("nan")}, "above 0"),
        ("good", {"coverage": 90}, "coverage"),
        ("good", {"label_sets": ["why"]}, "'reason', 'mood'"),
        ("good", {"precision": "half"}, "exact"),
        (None, {}, "Expected a text"),
        ({"sentence": "good"}, {}, "Expected a text"),
        (["good", float("nan")], {}, "Input 1"),
        (["good", "x" * 1_000_001], {}, "1,000,000 characters"),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_a_bad_call_is_refused_before_any_work(explain, encoded_texts, inputs, options, message):
    with pytest.raises(KnnPipelineError, match=message):
        explain(inputs, **options)
    assert encoded_texts == []


def test_odd_texts_are_explained(explain):
    results = explain(["", " ", "half an emoji \ud83d", "説明", "\x00"])
    assert [sum(scores(result["explanations"]["mood"]).values()) for result in results] == pytest.approx([1] * 5)


def test_another_fine_tune_is_refused_with_both_names_and_both_remedies(bert_folder, reviews_folder, tmp_path):
    other = save_tiny(tmp_path / "other", seed=1)
    with pytest.raises(KnnPipelineError) as refusal:
        pipeline(TASK, model=str(other), datastore=str(reviews_folder))
    for part in (bert_folder, f"knn_pipeline.load({str(reviews_folder)!r})", f"build {reviews_folder} --model {other}"):
        assert str(part) in str(refusal.value)


@pytest.mark.parametrize("claimed", ["BertModel", "BertForSequenceClassification"])
def test_a_checkpoint_without_a_head_is_refused(bert_folder, reviews_folder, tmp_path, claimed):
    AutoModel.from_pretrained(bert_folder).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(bert_folder).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace("BertModel", claimed))
    with pytest.raises(KnnPipelineError, match="no trained head"):
        pipeline(TASK, model=str(tmp_path), datastore=reviews_folder)


def test_a_model_without_a_datastore_has_passages_and_is_told_how_to_add_reasons(bert_folder, reviews_folder, caplog):
    text = "The parcel came late. The price is good."
    result = pipeline(TASK, model=str(bert_folder))(text)
    assert result["explanations"] == {} and "knn-explain build" in caplog.text
    assert_close(result["passages"], knn_pipeline.load(reviews_folder)(text)["passages"])


def test_a_model_that_has_moved_can_be_pointed_to(bert_folder, tmp_path):
    first = pipeline_for(str(shutil.copytree(bert_folder, tmp_path / "model")))
    first.datastore.save_pretrained(tmp_path / "store")
    (tmp_path / "model").rename(tmp_path / "moved")
    with pytest.raises(KnnPipelineError, match=r"which is gone.*--model"):
        knn_pipeline.load(tmp_path / "store")
    assert knn_pipeline.load(tmp_path / "store", model=tmp_path / "moved")("good") == first("good")


def test_eight_threads_get_the_serial_results(explain, reviews_folder):
    inputs, shared = [texts(count, seed=count) for count in range(1, 17)], knn_pipeline.load(reviews_folder)
    with ThreadPoolExecutor(8) as threads:
        assert_close(list(threads.map(shared, inputs)), [explain(some) for some in inputs])


def test_a_lora_adapter_is_part_of_the_model(bert_folder, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value"], init_lora_weights=False)
    tuned = peft.get_peft_model(AutoModelForSequenceClassification.from_pretrained(bert_folder), config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    Datastore.build(reviews(9), model=tmp_path / "adapter", label_columns="reason", out=tmp_path / "store", **FIXED)
    result = knn_pipeline.load(tmp_path / "store")("good")
    with torch.no_grad():
        logits = tuned(**AutoTokenizer.from_pretrained(bert_folder)("good", return_tensors="pt")).logits
    assert result["score"] == pytest.approx(float(logits.softmax(1).max()), abs=1e-5)
    assert_close(pipeline(TASK, model=str(tmp_path / "adapter"), datastore=tmp_path / "store")("good"), result)
    with pytest.raises(KnnPipelineError, match="differ"):
        pipeline(TASK, model=str(bert_folder), datastore=tmp_path / "store")


@pytest.mark.parametrize(("family", "chat"), [("gpt2", False), ("llama", True), ("t5", False)])
def test_a_language_model_is_asked_as_its_datastore_records(tmp_path, family, chat):
    folder, long = save_tiny(tmp_path / "model", family, lm=True), " ".join(SENTENCES * 4)
    rows = [*reviews(11), {"text": long, "reason": "long"}]
    asking = {"prompt": "review: {text} good? answer:", "chat": chat, "candidate_labels": ["yes", "no"]}
    store = Datastore.build(rows, model=folder, label_columns="reason", out=tmp_path / "store", layer=2, k=4, **asking)
    assert store.label_sets["reason"]["settings"]["pooling"] == "last"
    explain = pipeline(TASK, model=str(folder), datastore=tmp_path / "store")
    assert explain.model.can_generate()
    results = explain([row["text"] for row in rows])
    assert_close(knn_pipeline.load(tmp_path / "store")([row["text"] for row in rows]), results)
    assert {result["label"] for result in results} <= {"yes", "no"}
    nearest = [result["explanations"]["reason"]["neighbors"][:2] for result in results]
    assert [first["id"] for first, _ in nearest] == list(range(12))
    assert all(first["distance"] < 0.01 * second["distance"] for first, second in nearest)
    assert results[-1]["truncated"]


def test_without_candidates_the_prediction_is_the_generated_text():
    model, tokenizer = tiny_lm("gpt2")
    explain = pipeline_for(model, tokenizer, prompt="{text} answer:", max_new_tokens=2, pooling="last")
    ids = tokenizer("good answer:", return_tensors="pt")
    generated = model.generate(**ids, max_new_tokens=2, do_sample=False)[0, ids["input_ids"].shape[1] :]
    assert explain("good")["label"] == tokenizer.decode(generated, skip_special_tokens=True).strip()

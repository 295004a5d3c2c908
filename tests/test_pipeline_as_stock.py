"""The pipeline goes wherever `text-classification` goes, and takes what it takes."""

import copy
import os
import pickle

import datasets
import multiprocess
import pandas
import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification, pipeline

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.reviews import FIXED, assert_close, reviews, texts
from tests.tiny_models import SENTENCES, tiny_classifier, tiny_tokenizer

TASK = "knn-explanation"
LONG = " ".join(SENTENCES)


@pytest.fixture(scope="module")
def explain(bert_folder, reviews_folder):
    return pipeline(TASK, model=str(bert_folder), datastore=str(reviews_folder), k=5)


@pytest.fixture(scope="module")
def stock(bert_folder):
    return pipeline("text-classification", model=str(bert_folder))


def built(model, tokenizer, rows=None, **options):
    store = Datastore.build(
        rows or reviews(9), model=model, tokenizer=tokenizer, label_columns="reason", **FIXED | options
    )
    return pipeline(TASK, model=model, tokenizer=tokenizer, datastore=store)


def prediction(result):
    return {"label": result["label"], "score": result["score"]}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_gives_the_same_results_with_the_same_options(explain, duplicate):
    expected = explain(SENTENCES[:3])
    assert duplicate(explain)(SENTENCES[:3]) == expected


def test_dataset_map_finds_its_cache_after_the_pipeline_was_used(bert_folder, reviews_folder, tmp_path, encoded_texts):
    datasets.Dataset.from_dict({"text": texts(4)}).save_to_disk(tmp_path)

    def mapped(explain):
        rows = datasets.load_from_disk(tmp_path)
        return rows.map(lambda batch: {"why": explain(batch["text"])}, batched=True).to_list()

    explain = knn_pipeline.load(reviews_folder)
    first = mapped(explain)
    assert [row["why"]["label"] for row in first] == [result["label"] for result in explain(texts(4), max_length=9)]
    encoded_texts.clear()
    assert mapped(explain) == first
    assert not set(texts(4)) & set(encoded_texts)
    assert mapped(knn_pipeline.load(reviews_folder, k=2)) != first


@pytest.mark.slow
def test_dataset_map_with_a_spawned_worker(explain, monkeypatch):
    monkeypatch.setattr(multiprocess.context._default_context, "_actual_context", multiprocess.get_context("spawn"))
    rows = datasets.Dataset.from_dict({"text": SENTENCES[:4]})
    mapped = rows.map(lambda row: {"score": explain(row["text"])["score"], "process": os.getpid()}, num_proc=1)
    assert os.getpid() not in mapped["process"]
    assert_close(list(mapped["score"]), [one["score"] for one in explain(SENTENCES[:4])])


@pytest.mark.parametrize(
    "options",
    [
        {"truncation": True, "padding": True, "batch_size": 2, "num_workers": 0},
        {"truncation": True, "padding": "max_length", "max_length": 8},
        {"truncation": "only_first", "max_length": 12},
        {"truncation": False},
        {"function_to_apply": "sigmoid"},
        {"function_to_apply": "none"},
        {"top_k": None},
        {"top_k": 2, "function_to_apply": "none"},
    ],
    ids=str,
)
def test_the_usual_call_arguments_have_their_usual_meaning(explain, stock, options):
    inputs = ["good", LONG]
    for result, expected in zip(explain(inputs, **options), stock(inputs, **options), strict=True):
        assert_close(result["scores"] if "top_k" in options else prediction(result), expected)
        assert list(result) == ["label", "score", "scores", "truncated", "target", "passages", "words", "explanations"]


def test_another_cut_than_the_stored_one_is_explained_once(bert_folder, reviews_folder, caplog):
    explain = knn_pipeline.load(reviews_folder)
    assert [explain(LONG, max_length=8)["truncated"] for _ in range(2)] == [True, True]
    assert caplog.text.count("cut at 8 tokens, but the stored rows were cut at 512") == 1
    assert not explain(LONG)["truncated"]
    with pytest.raises(KnnPipelineError, match="With truncation=False an input may have 8 tokens"):
        explain(LONG, truncation=False, max_length=8)
    with pytest.raises(KnnPipelineError, match="from 1 to 512"):
        explain(LONG, max_length=513)


def test_a_table_of_pairs_keeps_its_second_column():
    rows = [{"premise": "the same", "hypothesis": row["text"], "reason": row["reason"]} for row in reviews(9)]
    explain = built(*tiny_classifier(), rows, text_column="premise", text_pair_column="hypothesis")
    expected = explain([{"text": row["premise"], "text_pair": row["hypothesis"]} for row in rows])
    for table in (pandas.DataFrame(rows), datasets.Dataset.from_list(rows), rows):
        assert_close(explain(table), expected)
    with pytest.raises(KnnPipelineError, match="holds pairs"):
        explain(pandas.DataFrame({"text": ["a"], "other": ["b"]}))


@pytest.mark.parametrize("text", ["\u09df good", "\u1112\u1161\u11ab good", "cafe\u0301 good"])
def test_a_text_reaches_the_model_as_typed(text):
    model, tokenizer = tiny_classifier()
    tokenizer.backend_tokenizer.normalizer = None
    tokenizer.add_tokens([text.split()[0]])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    explain = built(model, tokenizer, [*reviews(9), {"text": text, "reason": "odd"}])
    result = explain(text)
    assert_close(prediction(result), pipeline("text-classification", model, tokenizer=tokenizer)(text)[0], 1e-5)
    assert result["explanations"]["reason"]["neighbors"][0]["text"] == text


def test_a_tokenizer_without_the_added_tokens_of_the_build_is_refused():
    model, tokenizer = tiny_classifier()
    tokenizer.add_tokens(["parcelshop"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.raises(KnnPipelineError, match="added or special tokens differ"):
        pipeline(TASK, model=model, tokenizer=tiny_tokenizer(), datastore=built(model, tokenizer).datastore)


def switch_adapter(model):
    model.set_adapter("other")


def turn_adapters_off(model):
    model.base_model.disable_adapter_layers()


def merge(model):
    model.merge_and_unload()


def train_a_step(model):
    model(torch.tensor([[2, 9, 3]]), labels=torch.tensor([0])).loss.backward()
    torch.optim.Adam(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize("change", [switch_adapter, turn_adapters_off, merge, train_a_step])
def test_a_model_that_is_changed_afterwards_is_refused(bert_folder, change):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForSequenceClassification.from_pretrained(bert_folder), config).eval()
    model.add_adapter("other", config)
    explain = built(model, tiny_tokenizer())
    before = explain("good")
    change(model)
    with pytest.raises(KnnPipelineError, match="changed after this pipeline was made"):
        explain("good")
    if change is switch_adapter:
        model.set_adapter("default")
        assert explain("good") == before

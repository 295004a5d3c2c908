"""A whole build, and what follows it, on each device."""

import numpy as np
import pytest

import knn_pipeline
from knn_pipeline import Datastore
from tests.reviews import FIXED, assert_close, reviews, scores, texts


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("projection", ["none", "lda"])
def test_a_large_grouped_table_is_tuned_indexed_and_measured(bert_folder, tmp_path, override, device, projection):
    override(exact_search_up_to_rows=1000)
    rows = [row | {"pair": row["number"] // 2} for row in reviews(9000 if device == "cuda" else 2100, noise=0.1)]
    for row in rows[::3]:
        row["partial"] = row["reason"]
    rows += [row | {"pair": "again"} for row in rows[:20]]
    options = {"model": bert_folder, "group_column": "pair", "projection": projection, "device": device}
    names = ["reason", "mood", "partial"] if device == "cuda" or projection == "lda" else ["reason"]
    store = Datastore.build(rows, label_columns=names, out=tmp_path / "store", **options)

    reason = store.label_sets["reason"]
    assert (reason["quality"]["method"], reason["settings"]["pooling"]) == ("held-out", "mean")
    assert reason["quality"]["accuracy"] > 0.8 > reason["quality"]["baseline"]["accuracy"]
    assert store.manifest["indexes"][0]["kind"] == "graph"
    assert set(store.sweep["stage"]) == {"screen", "refine", "recalibrate"}

    figures = knn_pipeline.evaluate(reviews(400, seed=9, noise=0.1), datastore=store, device=device, coverage=0.95)
    low, high = reason["quality"]["intervals"]["accuracy"]
    assert low - 0.04 < figures["reason"]["accuracy"] < high + 0.04
    assert figures["reason"]["prediction_sets"]["coverage"] > 0.91

    # On CUDA the first is searched exactly, and the second through the graph.
    here, there = (knn_pipeline.load(tmp_path / "store", device=place)(texts(30)) for place in (device, "cpu"))
    for one, other in zip(here, there, strict=True):
        assert (one["label"], one["score"]) == (other["label"], pytest.approx(other["score"], abs=1e-4))
        top, score = next(iter(scores(one["explanations"]["reason"]).items()))
        assert scores(other["explanations"]["reason"])[top] == pytest.approx(score, abs=0.05)

    store.add(reviews(30, seed=5), device=device)
    assert len(store) == len(rows) + 30


@pytest.mark.cuda
def test_cuda_explains_as_the_cpu_does(reviews_folder):
    on_cuda, on_cpu = (knn_pipeline.load(reviews_folder, device=device) for device in ("cuda", "cpu"))
    assert on_cuda.model.device.type == "cuda"
    inputs = texts(20)
    for one, other in zip(on_cuda(inputs), on_cpu(inputs), strict=True):
        assert_close(one["explanations"]["reason"]["neighbors"], other["explanations"]["reason"]["neighbors"], 1e-3)
    assert [one["label"] for one in on_cuda(inputs, precision="fast")] == [one["label"] for one in on_cpu(inputs)]


@pytest.mark.cuda
def test_a_model_object_on_cuda_builds_a_store_with_the_same_neighbours(reviews_folder):
    from tests.tiny_models import tiny_classifier

    model, tokenizer = tiny_classifier()
    options = FIXED | {"precision": "fast", "tokenizer": tokenizer, "device": "cuda"}
    store = Datastore.build(reviews(150), model=model, label_columns="reason", **options)
    nearest = [
        [one["explanations"]["reason"]["neighbors"][0]["id"] for one in explain(texts(50))]
        for explain in (knn_pipeline.load(store, device="cuda"), knn_pipeline.load(reviews_folder, device="cpu"))
    ]
    assert np.mean(np.equal(*nearest)) >= 0.96

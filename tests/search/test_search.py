"""Every way of searching, against float64 brute force."""

from types import SimpleNamespace

import faiss
import numpy as np
import pytest
import torch

from knn_pipeline import KnnPipelineError
from knn_pipeline.datastore.search import index as index_module
from knn_pipeline.datastore.search.exact import ExactSearch
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.index import Index, LinearMap, Searcher, flat_index
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.types import Representation
from tests.reviews import brute_force

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
WHERE = Representation(1, "ffn_input", "mean")


def cloud(count, seed, width=24):
    """Points near a 6-dimensional subspace, as hidden vectors lie."""
    basis, random = np.random.default_rng(0).normal(size=(6, width)), np.random.default_rng(seed)
    return (random.normal(size=(count, 6)) @ basis + 0.1 * random.normal(size=(count, width))).astype(np.float32)


def index_of(keys, choice="graph", projection=None):
    return Index.build({WHERE: Keys([keys]).stored()}, projection, choice, 16)


def searcher(index, rows=None, identity=None, device="cpu"):
    every = np.arange(len(index.keys))
    identity = identity or RowIdentity(every, every, every)
    return Searcher(index, every if rows is None else rows, identity, torch.device(device))


def recall(found, rows):
    return (found.rows[:, :, None] == rows[:, None, :]).any(axis=1).mean()


def assert_equals_brute_force(found, expected):
    np.testing.assert_array_equal(found.rows, expected[0])
    np.testing.assert_allclose(found.distances, expected[1], rtol=1e-12)


@pytest.fixture(scope="module")
def graph():
    keys = cloud(3000, 1) + 1000
    return keys, index_of(keys)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [1, 2000])
def test_keys_far_from_the_origin_give_the_true_neighbours_at_any_batch_size(count, device):
    keys, queries = cloud(600, 1) + 1000, cloud(count, 2) + 1000
    queries[0] = keys[5]
    found = ExactSearch(Keys(np.split(keys, [100, 450])), device=device).search(queries, 16)
    assert_equals_brute_force(found, brute_force(keys, queries, 16))
    assert found.distances[0, 0] == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("k", [1, 50, 2000])
def test_unsettled_neighbours_are_right_to_rounding_over_several_chunks(device, k):
    keys, queries = cloud(140_001, 1, width=8), cloud(9, 2, width=8)
    found = ExactSearch(Keys([keys]), device=device).search(queries, k, settle=False)
    rows, distances = brute_force(keys, queries, k)
    np.testing.assert_allclose(found.distances, distances, atol=1e-3)
    np.testing.assert_allclose(np.square(keys[found.rows] - queries[:, None]).sum(axis=2), distances, atol=1e-3)
    assert recall(found, rows) > 0.999


@pytest.mark.parametrize("device", DEVICES)
def test_tight_clusters_that_centring_cannot_help_are_still_exact(device):
    sides = np.where(np.arange(900) % 2, 3000, -3000).astype(np.float32)[:, None]
    keys, queries = cloud(900, 1) / 50 + sides, cloud(40, 2) / 50 + sides[:40]
    assert_equals_brute_force(
        ExactSearch(Keys([keys]), device=device).search(queries, 5), brute_force(keys, queries, 5)
    )


@pytest.mark.parametrize("device", DEVICES)
def test_duplicates_come_in_row_order_however_many_there_are(device):
    keys = cloud(1000, 1)
    keys[100::3] = keys[100]
    found = ExactSearch(Keys([keys]), device=device).search(keys[100:101] + 0.01, 4)
    assert found.rows.tolist() == [[100, 103, 106, 109]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("groups", [5, 40_000])
def test_own_rows_are_left_out_across_chunks(device, groups):
    count = 140_000
    keys, asked = cloud(count, 1, width=8), np.arange(0, count, count // 12)
    identity = RowIdentity(forms := np.arange(count) % (count - 7), np.arange(count) % groups, forms)
    allowed = (identity.texts != identity.texts[asked, None]) & (identity.groups != identity.groups[asked, None])
    search, expected = ExactSearch(Keys([keys]), identity, device), brute_force(keys, keys[asked], 8, allowed)
    assert_equals_brute_force(search.search(keys[asked], 8, identity[asked]), expected)
    rough = search.search(keys[asked], 8, identity[asked], settle=False)
    assert recall(rough, expected[0]) > 0.97
    np.testing.assert_allclose(rough.distances, expected[1], atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("choice", ["exact", "graph"])
def test_too_few_rows_give_fewer_neighbours_and_never_a_wrong_one(choice, device):
    keys, identity = cloud(3, 1), RowIdentity(np.arange(3), np.array([7, 7, 8]), np.arange(3))
    search = searcher(index_of(keys, choice), identity=identity, device=device)
    assert_equals_brute_force(search.search(keys, 16), brute_force(keys, keys, 3))
    assert search.search(keys[:1], 16, identity[:1]).rows.tolist() == [[2, -1, -1]]
    assert search.search(keys[:0], 16).rows.shape == (0, 3)


def test_lowered_matrix_precision_does_not_reach_the_search():
    keys, queries = cloud(500, 1), cloud(50, 2)
    torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = "tf32", "bf16"
    try:
        with torch.autocast("cpu", torch.bfloat16):
            found = ExactSearch(Keys([keys])).search(queries, 8)
    finally:
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    assert_equals_brute_force(found, brute_force(keys, queries, 8))


def test_the_graph_finds_what_it_recorded_and_gives_exact_distances(graph):
    (keys, index), queries = graph, cloud(300, 2) + 1000
    found = searcher(index).search(queries, np.int64(16))
    assert min(index.graph.recall, recall(found, brute_force(keys, queries, 16)[0])) >= 0.99
    true = np.square(keys[found.rows].astype(np.float64) - queries[:, None]).sum(axis=2)
    np.testing.assert_allclose(found.distances, true, rtol=1e-12)
    assert (np.diff(found.distances) >= 0).all()


@pytest.mark.parametrize("every", [3, 50], ids=["through the graph", "so sparse that it is exact"])
def test_only_labelled_rows_are_found(graph, override, every):
    override(exact_search_up_to_rows=100)
    (keys, index), queries, labelled = graph, cloud(200, 2) + 1000, np.arange(3000) % every == 0
    found = searcher(index, np.flatnonzero(labelled)).search(queries, 16)
    assert labelled[found.rows].all()
    assert recall(found, brute_force(keys, queries, 16, labelled)[0]) >= 0.99


@pytest.mark.parametrize("size", [10, 500])
def test_the_graph_leaves_out_an_own_group_that_crowds_the_query(graph, size):
    keys, index = graph
    groups = np.argsort(np.argsort(keys[:, 0])) // size
    identity = RowIdentity(np.arange(3000), groups, np.arange(3000))
    found = searcher(index, identity=identity).search(keys[:100], 16, identity[:100])
    assert (groups[found.rows] != groups[:100, None]).all()
    assert recall(found, brute_force(keys, keys[:100], 16, groups != groups[:100, None])[0]) >= 0.99


def test_the_graph_copes_with_many_duplicates():
    keys, queries = np.concatenate([cloud(800, 1), np.repeat(cloud(10, 3), 40, axis=0)]), cloud(200, 2)
    found = searcher(index_of(keys)).search(queries, 16)
    assert (found.distances <= brute_force(keys, queries, 16)[1][:, -1:] * (1 + 1e-12)).mean() >= 0.98


def test_values_beyond_float16_are_indexed():
    keys, queries = cloud(500, 1) * 1e5, cloud(50, 2) * 1e5
    assert recall(searcher(index_of(keys)).search(queries, 8), brute_force(keys, queries, 8)[0]) >= 0.99


def test_without_faiss_a_graph_store_is_searched_exactly(graph, monkeypatch):
    (keys, index), queries = graph, cloud(50, 2) + 1000
    monkeypatch.setenv("KNN_PIPELINE_NO_FAISS", "1")
    assert_equals_brute_force(searcher(index).search(queries, 16), brute_force(keys, queries, 16))
    with pytest.raises(KnnPipelineError, match="--index exact"):
        index_of(keys)


@pytest.mark.cuda
def test_on_cuda_a_graph_store_is_searched_exactly(graph):
    (keys, index), queries, labelled = graph, cloud(600, 2) + 1000, np.arange(3000) % 3 > 0
    found = searcher(index, np.flatnonzero(labelled), device="cuda").search(queries, 128)
    assert_equals_brute_force(found, brute_force(keys, queries, 128, labelled))


def test_auto_chooses_by_size(override):
    override(exact_search_up_to_rows=200)
    assert index_of(cloud(200, 1), "auto").graph is None
    assert index_of(cloud(201, 1), "auto").graph.recall >= 0.99


@pytest.mark.parametrize("choice", ["exact", "graph"])
def test_an_extended_projected_index_finds_old_and_new_rows(override, choice):
    override(shard_rows=128)
    keys, queries, projection = cloud(700, 1), cloud(50, 2), LinearMap(cloud(1, 3)[0], cloud(24, 4, width=5))
    first = index_of(keys[:300], choice, projection)
    grown = first.extended({WHERE: first.keys.extended(Keys([keys[300:]]))}, choice, 16)
    assert grown.keys.blobs[:2] == first.keys.blobs[:2]
    np.testing.assert_array_equal(grown.keys.take(np.arange(700)), keys)
    expected = brute_force(projection(keys), projection(queries), 16)[0]
    assert recall(searcher(grown).search(queries, 16), expected) >= (1 if choice == "exact" else 0.99)
    assert searcher(first).search(queries, 16).rows.max() < 300


def test_the_flat_file_is_the_one_that_faiss_writes():
    keys, centre, theirs = cloud(100, 1), cloud(1, 2)[0], faiss.IndexFlatL2(24)
    theirs.add(keys - centre)
    assert bytes(flat_index(Keys(np.split(keys, [30])), centre).data) == faiss.serialize_index(theirs).tobytes()


@pytest.mark.parametrize(("narrowest_up_to", "breadth"), [(3000, 64), (300, 192), (1, 512)])
def test_a_larger_graph_is_searched_more_broadly_however_easy_its_own_rows_are(override, narrowest_up_to, breadth):
    override(narrowest_graph_up_to_rows=narrowest_up_to)
    assert index_of(cloud(3000, 1)).graph.breadth == breadth


def test_on_macos_faiss_is_not_imported_unless_asked_for(monkeypatch, override, caplog):
    override(exact_search_up_to_rows=100)
    monkeypatch.delenv("KNN_PIPELINE_NO_FAISS", raising=False)
    monkeypatch.setattr(index_module, "sys", SimpleNamespace(platform="darwin"))
    assert (index_module.load_faiss(), index_of(cloud(200, 1), "auto").graph) == (None, None)
    assert "KNN_PIPELINE_NO_FAISS=0" in caplog.text
    with pytest.raises(KnnPipelineError, match="On macOS"):
        index_of(cloud(200, 1), "graph")
    monkeypatch.setenv("KNN_PIPELINE_NO_FAISS", "0")
    assert index_of(cloud(200, 1), "auto").graph is not None

"""A datastore whose keys join several layers: saved, searched, grown, edited, and read by its card's script."""

import re
import shutil

import numpy as np
import pytest

import knn_pipeline
from knn_pipeline import Datastore
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.types import TextInput
from tests.reviews import brute_force, reviews, texts
from tests.storage.released import JOINED, joining

ROWS = reviews(40)


@pytest.fixture(scope="module")
def folder(bert_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined") / "store"
    with joining():
        Datastore.build(ROWS, model=bert_folder, label_columns="reason", k=8, precision="exact", out=folder)
    return folder


def neighbors(store, text):
    return knn_pipeline.load(store)(text, max_neighbors=8, evidence="none")["explanations"]["reason"]["neighbors"]


def test_after_adding_and_removing_the_neighbours_are_those_of_brute_force(folder, bert_folder, tmp_path):
    more, (text,) = reviews(5, seed=2), texts(1)
    with Datastore.edit(shutil.copytree(folder, tmp_path / "store")) as store:
        store.remove(0)
        store.add(more)
    store = Datastore.from_pretrained(tmp_path / "store")
    assert list(store.manifest["keys"]) == list(map(str, JOINED))

    inputs = [TextInput(one) for one in (text, *(row["text"] for row in ROWS[1:] + more))]
    vectors = TransformersModel.load(bert_folder).encode(inputs, JOINED).vectors
    whiten = store.contents.label_sets["reason"].index.projection
    points = (np.hstack([vectors[one] for one in JOINED]) - whiten.centre) @ whiten.matrix
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    (rows,), (distances,) = brute_force(points[1:], points[:1], 8)
    found = neighbors(store, text)
    assert [one["id"] for one in found] == (rows + 1).tolist()
    assert [one["distance"] for one in found] == pytest.approx(distances, abs=1e-4)


def test_the_cards_script_finds_the_same_neighbours(folder, bert_folder, monkeypatch, tmp_path):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    script = re.findall(r"^```python\n(.*?)^```", (folder / "README.md").read_text("utf-8"), re.S | re.M)[-1]
    exec(script.replace('"path/to/model"', repr(str(bert_folder))), ran := {})
    found = neighbors(folder, *ran["texts"])
    assert (len(ran["parts"]), ran["ids"].tolist()) == (len(JOINED), [one["id"] for one in found])
    assert ran["distances"] == pytest.approx([one["distance"] for one in found], abs=1e-4)

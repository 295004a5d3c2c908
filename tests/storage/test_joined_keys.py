"""A datastore whose keys join several layers: saved, searched, grown, edited, and read by its card's script."""

import re
import shutil

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import knn_pipeline
from knn_pipeline import Datastore
from tests.helpers import projected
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


@torch.no_grad()
def plain_keys(model_folder, texts):
    """The mean of what enters the second layer's feed-forward part, beside the first token after the first layer."""
    model, tokenizer, keys = AutoModel.from_pretrained(model_folder), AutoTokenizer.from_pretrained(model_folder), []
    entering = []
    model.encoder.layer[1].intermediate.register_forward_pre_hook(lambda _, given: entering.append(given[0][0]))
    for text in texts:
        states = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        keys.append(torch.cat([entering[-1].mean(dim=0), states[1][0, 0]]))
    return torch.stack(keys).numpy()


def test_after_adding_and_removing_the_neighbours_are_those_of_brute_force(folder, bert_folder, tmp_path):
    more, (text,) = reviews(5, seed=2), texts(1)
    with Datastore.edit(shutil.copytree(folder, tmp_path / "store")) as store:
        store.remove(0)
        store.add(more)
    store = Datastore.from_pretrained(tmp_path / "store")
    assert list(store.manifest["keys"]) == list(map(str, JOINED))

    assert store.manifest["indexes"][0]["unit_length"]
    points = projected(tmp_path / "store", plain_keys(bert_folder, [text, *(row["text"] for row in ROWS[1:] + more)]))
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

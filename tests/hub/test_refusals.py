"""What the real Hub refuses is found before anything is uploaded, or else explained."""

import json

import pytest

from tests.hub.test_guards import uploads
from tests.hub.test_pipelines import files_of
from tests.reviews import assert_close, reviews
from tests.views.hostile import MARKUP

pytestmark = pytest.mark.slow

SPACE = "push space ann/app --datastore STORE"
KEY = "spaces/ann/app"


def test_a_free_account_gets_no_gradio_space_and_is_offered_a_static_one(hub, user, reviews_folder):
    hub.paid.clear()
    assert "A real push would be refused. A Gradio Space needs a paid plan" in user.command(f"{SPACE} --dry-run").err
    refused = user.command(SPACE, status=2).err
    assert "PRO for a person" in refused and "--static" in refused and "Nothing was uploaded" in refused
    assert hub.repos == {} and not uploads(hub)

    assert "as a free static Space?" in user.command(SPACE, typing="y").err
    assert list(hub.repos) == [KEY] and hub.repos[KEY].private
    repo = hub.repos[KEY]
    assert "sdk: static" in repo.text("README.md") and "sdk_version" not in repo.text("README.md")
    assert 'href="report.html"' in repo.text("index.html") and reviews(1)[0]["text"] in repo.text("index.html")
    assert "150 stored rows" in repo.text("report.html")
    assert not any(str(reviews_folder.parents[1]).encode() in content for content in repo.files.values())
    assert "holds other work" in user.command(SPACE, status=2).err


def test_static_pages_show_the_users_own_texts_and_report(hub, user, tmp_path):
    hub.create(KEY, {"index.html": b"Welcome to your static Space!", "style.css": b""}, sdk="static")
    assert "is static" in user.command(SPACE, status=2).err
    (tmp_path / "page.html").write_text("<html>")
    assert "holds no report in JSON" in user.command(f"{SPACE} --static --report page.html", status=2).err
    (tmp_path / "inputs.csv").write_text("text\nlate parcel\ncheap price\n")
    push = """
    knn_pipeline.save_report(knn_pipeline.report(TABLE, datastore=STORE), 'report.json')
    knn_pipeline.push_space('ann/app', datastore=STORE, static=True, examples=[TEXT], report='report.json', **MORE).url
    """
    given = {"TABLE": tmp_path / "inputs.csv", "TEXT": f"slow {MARKUP}"}
    assert "through the public Space ann/app everyone could read" in user.error(push, MORE={}, **given)
    (tmp_path / "report.json").unlink()
    user.run(push, MORE={"private": False}, **given)
    index, report = (hub.repos[KEY].text(name) for name in ("index.html", "report.html"))
    assert "slow" in index and MARKUP not in index
    assert "inputs.csv" in report and str(tmp_path.parent) not in report + index

    hub.create("spaces/ann/site", {"index.html": b"My own site", "style.css": b""}, sdk="static")
    assert "holds other work" in user.command("push space ann/site --static", status=2).err


def test_the_app_of_a_metric_that_has_one_stays(hub, user):
    old = {"ece_core.py": b"", "app.py": b"app", "README.md": b"---\nsdk: gradio\n---\n"}
    repo = hub.create("spaces/ann/ece", old, sdk="gradio", private=True)
    user.command("push metric ann/ece")
    assert repo.files["ece_core.py"] and all(repo.files[name] == old[name] for name in ("app.py", "README.md"))


def test_a_refusal_midway_gives_the_hubs_reason_and_says_what_is_there(hub, user):
    push = "push model acme/model --datastore STORE"
    hub.limits["private bytes"] = 0
    refused = user.command(push, status=2).err
    assert "storage is full (403: 'Private repository storage limit reached')" in refused
    assert "Created, and empty: the model 'acme/model', the dataset 'acme/model-datastore'." in refused
    hub.limits |= {"private bytes": 1e9, "commits": 1}
    hub.repos["acme/model"].commit({".gitattributes": b"again"})
    refused = user.command(push, status=2).err
    assert "repository commits (1 per hour)" in refused and "in 1800 seconds" in refused
    assert "Pushed already: the dataset 'acme/model-datastore'." in refused


def test_another_models_files_go_and_an_ignore_file_hides_nothing(hub, user, expected, bert_folder, tmp_path):
    stale = {"added_tokens.json": b'{"parcels": 90000}', "pytorch_model.bin": b"old", "spm.model": b"old"}
    kept = {".gitignore": b"*.safetensors\n", "notes.txt": b"mine", "onnx/vocab.txt": b"mine"}
    repo = hub.create("ann/model", stale | kept, private=True)
    assert "removed: added_tokens.json" in user.command("push model Ann/Model --datastore STORE --overwrite").out
    assert not set(stale) & set(repo.files) and {*kept, "model.safetensors"} <= set(repo.files)
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "added_tokens.json").write_bytes(stale["added_tokens.json"])
    both = "explain = pipeline('knn-explanation', model='ann/model'); explain.save_pretrained('saved'); explain(TEXTS)"
    assert_close(user.value(both), expected)
    assert not (tmp_path / "saved" / "added_tokens.json").exists()


BUILD = """
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

def build(revision=None, trained=False):
    model = AutoModelForSequenceClassification.from_pretrained('ann/base', revision=revision)
    with torch.no_grad():
        model.classifier.weight += trained
    return Datastore.build(STORE, model=model, tokenizer=AutoTokenizer.from_pretrained('ann/base', revision=revision))
"""


def named_model(repo):
    model = json.loads(repo.files["manifest.json"])["model"]
    return model["id"], model["commit"]


def test_a_model_trained_in_memory_is_not_named_after_its_base(hub, user, bert_folder):
    hub.create("ann/base", files_of(bert_folder))
    pushes = "store = build(trained=True); knn_pipeline.push_space('ann/app', datastore=store); store.push_to_hub('s')"
    assert "not what the Hub has as ann/base" in user.run(f"{BUILD}\n{pushes}.url").err
    assert named_model(hub.repos["datasets/ann/s"]) == (None, None)
    assert named_model(hub.repos["datasets/ann/app-datastore"]) == ("ann/app-model", hub.repos["ann/app-model"].head)
    assert user.value("len(load('ann/app-datastore')(TEXTS))") == 3


def test_a_model_of_an_older_revision_is_named_by_that_commit(hub, user, bert_folder):
    from safetensors.torch import load, save

    repo = hub.create("ann/base", files_of(bert_folder))
    old, weights = repo.head, load(repo.files["model.safetensors"])
    weights["classifier.weight"] += 1
    repo.commit(repo.files | {"model.safetensors": save(weights, {"format": "pt"})})
    user.run(f"{BUILD}\nbuild(); build(OLD).save_pretrained('old')", OLD=old)
    user.command("push datastore ann/store --datastore old", cached=True)
    assert named_model(hub.repos["datasets/ann/store"]) == ("ann/base", old)
    assert user.value("len(load('ann/store')(TEXTS))") == 3

    hub.fail("ann/base/resolve", 503)
    assert "Try again later" in user.command("push datastore ann/other --datastore old", status=2).err

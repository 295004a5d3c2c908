"""A pipeline that is saved or pushed remembers its datastore."""

import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard
from sklearn.linear_model import LogisticRegression

from tests.hub.user import TEXTS
from tests.reviews import assert_close
from tests.tiny_models import save_tiny_embedder

pytestmark = pytest.mark.slow

PUSH = "push model ann/model --datastore STORE"
EXPLAIN = "pipeline('knn-explanation', model=NAME)(TEXTS)"
CARD = "---\nlicense: mit\ntags:\n- reviews\n---\n\n# Ann's model\n\nIt was trained on a Tuesday.\n"


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_pushed_model_needs_only_its_name_and_keeps_its_datastores_commit(hub, user, expected):
    assert user.command(PUSH).out.splitlines()[-1] == f"{hub.url}/ann/model"
    assert {key: repo.private for key, repo in hub.repos.items()} == {
        "datasets/ann/model-datastore": True,
        "ann/model": True,
    }
    assert not any(name.endswith(".py") for name in hub.repos["ann/model"].files)
    assert_close(user.value("load('ann/model-datastore')(TEXTS)"), expected)

    user.command("push datastore ann/model-datastore --datastore GROWN --model ann/model")
    assert_close(user.value(EXPLAIN, NAME="ann/model"), expected)
    assert_close(user.value(EXPLAIN, NAME="ann/model", cached=True, offline=True), expected)
    others = """
    newest = pipeline('knn-explanation', model='ann/model', datastore_revision='main')
    len(newest.datastore), pipeline('text-classification', model='ann/model')(TEXTS)
    """
    assert_close(user.value(others), [170, [{"label": one["label"], "score": one["score"]} for one in expected]])


def test_a_saved_pipeline_loads_without_remote_code_wherever_it_goes(hub, user, tmp_path):
    saving = "explain = load(STORE, k=3, label_sets=['mood']); explain.save_pretrained('saved'); explain(TEXTS)"
    expected = user.value(saving)
    assert len(expected[0]["explanations"]["mood"]["neighbors"]) == 3
    moved = (tmp_path / "saved").rename(tmp_path / "説明 データ")
    assert_close(user.value(EXPLAIN, NAME=moved), expected)
    assert_close(user.value("load(f'{NAME}/datastore', k=3, label_sets=['mood'])(TEXTS)", NAME=moved), expected)
    assert hub.requests == []

    hub.create("ann/uploaded", files_of(moved))
    again = "explain = pipeline('knn-explanation', model='ann/uploaded'); explain.save_pretrained('again')"
    assert_close(user.value(f"{again}; explain(TEXTS)"), expected)
    assert_close(user.value(EXPLAIN, NAME="again", offline=True), expected)


def test_a_datastore_from_the_hub_is_recorded_and_not_copied(hub, user, expected, tmp_path):
    user.command("push datastore ann/store --datastore STORE")
    both = (
        "explain = load('ann/store', model=MODEL); explain.save_pretrained('saved'); explain.push_to_hub('ann/model')"
    )
    user.run(f"{both}.url")
    assert list(hub.repos) == ["datasets/ann/store", "ann/model"]
    assert not (tmp_path / "saved" / "datastore").exists()
    for name in ("saved", "ann/model"):
        assert_close(user.value(EXPLAIN, NAME=name), expected)
    assert (
        "others cannot get explanations"
        in user.command("push model ann/open --datastore ann/store --model MODEL --public").err
    )


def test_the_shim_loads_with_no_import_and_goes_when_not_asked_for(hub, user, expected):
    user.command(f"{PUSH} --remote-code --public")
    user.forget()
    script = (
        "import json; from transformers import pipeline;"
        f"print(json.dumps(pipeline(model='ann/model', trust_remote_code=True)({TEXTS})))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=user.folder, env=user.environment)
    assert_close(json.loads(printed), expected)
    assert_close(user.value(EXPLAIN, NAME="ann/model"), expected)
    without = "from transformers import pipeline; pipeline(model='ann/model', trust_remote_code=True)"
    assert "needs the package knn_pipeline" in user.error(without, package=False)

    user.command(f"{PUSH} --public")
    assert "knn_explanation.py" not in hub.repos["ann/model"].files
    assert "custom_pipelines" not in json.loads(hub.repos["ann/model"].files["config.json"])


def test_an_existing_card_keeps_its_text_and_gets_one_section(hub, user):
    repo = hub.create(
        "ann/model", {"README.md": CARD.encode(), "model-00001-of-00002.safetensors": b"old"}, private=True
    )
    user.command(f"{PUSH} --overwrite")
    user.command("push model ann/model --datastore GROWN")
    card = ModelCard(repo.text("README.md"))
    assert (card.data.license, card.data.tags) == ("mit", ["reviews", "knn-pipeline", "knn-explanation"])
    assert card.text.strip().startswith("# Ann's model\n\nIt was trained on a Tuesday.\n")
    assert card.text.count("## Explanations") == 1 and "170 labelled examples" in card.text
    assert "model-00001-of-00002.safetensors" not in repo.files


@pytest.mark.parametrize("record", [{"folder": "../store"}, {"folder": "/"}, {"repo_id": "../store"}, {}, "store"])
def test_a_record_cannot_lead_out_of_the_models_folder(user, bert_folder, reviews_copy, tmp_path, record):
    config = shutil.copytree(bert_folder, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"knn_explanation": record}))
    assert "to name a folder inside the model's own" in user.error(EXPLAIN, NAME="model")


def test_an_adapter_round_trips_once_its_base_is_on_the_hub(hub, user, bert_folder):
    build = """
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    config = LoraConfig(task_type='SEQ_CLS', init_lora_weights=False)
    model = get_peft_model(AutoModelForSequenceClassification.from_pretrained(BASE), config)
    with torch.no_grad():
        model.base_model.model.bert.pooler.dense.weight += SHIFT
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    explain = load(Datastore.build(STORE, model=model, tokenizer=tokenizer))
    explain.push_to_hub(NAME)
    explain(TEXTS)
    """
    user.variables |= {"SHIFT": 0, "NAME": "ann/adapter"}
    assert "is not on the Hub. Merge it" in user.error(build, BASE=bert_folder)
    assert hub.repos == {}
    hub.create("ann/base", files_of(bert_folder), private=True)
    assert "would replace its own base model" in user.error(build, BASE="ann/base", NAME="ann/base")
    assert "is not the checkpoint that the adapter names" in user.error(build, BASE="ann/base", SHIFT=1)
    expected = user.value(build, BASE="ann/base")
    assert_close(user.value(EXPLAIN, NAME="ann/adapter"), expected)
    assert_close(user.value("load('ann/adapter-datastore')(TEXTS)"), expected)


def test_a_setfit_model_is_named_by_its_datastore_and_published_without_its_pickle(hub, user, tmp_path):
    from sentence_transformers import SentenceTransformer
    from setfit import SetFitModel

    model = SetFitModel(SentenceTransformer(save_tiny_embedder(tmp_path / "body")), LogisticRegression())
    model.fit(TEXTS, ["no", "yes", "no"], num_epochs=1)
    model.save_pretrained(tmp_path / "setfit")
    hub.create("ann/setfit", files_of(tmp_path / "setfit"))
    pushing = user.run("""
    store = Datastore.build(STORE, model='ann/setfit', label_columns='mood', trust_pickle=True)
    store.push_to_hub('ann/reasons')
    load(store).push_to_hub('ann/explained')
    Datastore.from_pretrained('ann/reasons').manifest['model']['id'], load(store)(TEXTS)
    """)
    named, expected = pushing.value
    assert named == "ann/setfit"
    assert [result["score"] for result in expected] == pytest.approx(model.predict_proba(TEXTS).amax(1), abs=1e-5)
    assert_close(user.value(EXPLAIN, NAME="ann/explained"), expected)

"""A push shows nothing to more people than the user asked for, and replaces nothing that they would miss."""

import json
import shutil

import pytest
from huggingface_hub import SpaceCard
from safetensors.torch import load, save

from knn_pipeline.datastore.hub import space_files
from tests.hub.loopback import READER, WRITER
from tests.hub.test_pipelines import CARD, files_of
from tests.hub.test_spaces import KEY, PUSH, SERVED

STORE_WITH_MODEL = "push datastore ann/it --datastore STORE --publish-model ann/model"
MODEL_WITH_STORE = "push model ann/model --datastore STORE"


def uploads(hub):
    return [request for request in hub.requests if "/preupload/" in request or "/commit/" in request]


@pytest.mark.parametrize("static", ["", "--static"])
def test_a_protected_space_asks_as_a_public_one_does(hub, user, static):
    repo = hub.create(KEY, private=True, protected=True, sdk="gradio")
    assert "through the protected Space ann/app everyone could" in user.command(f"{PUSH} {static}", status=2).err
    assert list(hub.repos) == [KEY] and len(repo.commits) == 1
    assert "Pushed the protected space" in user.command(f"{PUSH} {static} --expose-datastore").out


def test_the_last_repository_is_checked_before_the_first_is_touched(hub, user):
    hub.create("bob/model")
    hub.create("ann/model", {"README.md": b"---\nlicense: mine\n---\n"}, private=True)
    hub.create("ann/archive")
    hub.moved["ann/old"] = "ann/archive"
    tries = """
    from knn_pipeline.datastore.hub import upload

    def refusal(name):
        try:
            explain.push_to_hub(name, datastore_id='ann/store')
        except knn_pipeline.KnnPipelineError as error:
            return str(error)

    explain = load(STORE)
    found = list(map(refusal, ['bob/model', 'museum/model', 'ann/model', 'ann/old', 'ann/' + 'x' * 97]))
    upload.MAX_FILE_BYTES = 1000
    found.append(refusal('ann/large'))
    upload.MAX_FILE_BYTES, upload.MAX_FILES_IN_FOLDER = 10**9, 1
    [*found, refusal('ann/many')]
    """
    expected = ["(403", "(403", '"license" is not valid', "moved to ann/archive", "up to 96", "1,000 bytes", "a folder"]
    for found, words in zip(user.value(tries), expected, strict=True):
        assert words in found
    assert len(hub.repos) == 3 and not uploads(hub)
    assert "ann may not create" in user.command("push metric museum/ece --dry-run").err
    assert "may not create" not in user.command("push metric acme/ece --dry-run").err


def test_a_space_takes_its_datastore_and_model_along_but_never_the_token(hub, user, reviews_folder):
    pushed = user.command(PUSH)
    assert "Secret to set: HF_TOKEN" in pushed.out and pushed.out.splitlines()[-1] == f"{hub.url}/{KEY}"
    assert {key: repo.private for key, repo in hub.repos.items()} == dict.fromkeys(
        [KEY, "datasets/ann/app-datastore", "ann/app-model"], True
    )
    for content in (content for repo in hub.repos.values() for content in repo.files.values()):
        assert WRITER.encode() not in content and str(reviews_folder.parents[1]).encode() not in content
    assert not any("secret" in request or "variable" in request for request in hub.requests)

    card = SpaceCard(hub.repos[KEY].text("README.md"))
    assert (card.data.models, card.data.datasets) == (["ann/app-model"], ["ann/app-datastore"])
    assert card.data.python_version == "3.11" and 'Client("ann/app")' in card.text
    assert f"gradio=={card.data.sdk_version}" in hub.repos[KEY].text("requirements.txt").splitlines()
    app = hub.repos[KEY].text("app.py")
    options = {"revision": hub.repos["datasets/ann/app-datastore"].head, "model": None}
    assert user.value(SERVED, APP=app) == ["ann/app-datastore", options | {"allow_build": False, "host": None}]
    other = user.value(f"import os; os.environ['KNN_DATASTORE'] = 'bob/store'\n{SERVED}", APP=app)
    assert (other[0], other[1]["revision"]) == ("bob/store", None)


def test_stray_files_of_a_checkout_stay_at_home(tmp_path, override):
    wanted = {"example/encoded/files.npz", "example/encoded/manifest.json", "example/rows.csv"}
    package = tmp_path / "knn_pipeline"
    (package / "example/encoded").mkdir(parents=True)
    for name in (*wanted, "credentials.json", "keys.npz", "example/encoded/mine.json", ".hidden.py"):
        (package / name).write_text("x")
    override(package_folder=package)
    files = space_files.space_files("ann/app", {}, model_id="ann/model", existing_card=None)
    sent = {name for name in files if name.startswith("knn_pipeline/") and "/_assets/" not in name}
    assert sent == {f"knn_pipeline/{name}" for name in wanted}


def test_a_name_that_evaluate_cannot_load_is_refused(hub, user):
    code = """
        def refusal(name):
            try:
                knn_pipeline.push_metric(name)
            except knn_pipeline.KnnPipelineError as error:
                return str(error)

        [refusal(name) for name in ("ann/ece.v2", "ann/app", "ann/ece_core", "a/b/c", "../ece", "")]
    """
    refusals = user.value(code)
    assert all("Space id" in one for one in refusals[:3]) and all("OWNER/NAME" in one for one in refusals[3:])
    assert hub.repos == {}


def test_a_public_space_over_a_private_datastore_asks(hub, user):
    user.command("push datastore ann/store --datastore STORE --publish-model ann/model")
    push = "push space ann/app --datastore ann/store --public"
    assert "Nothing was pushed" in user.command(push, status=2).err
    assert "everyone could read its rows ('text', 'reason'" in user.command(push, typing="n", status=2).err
    assert "Nothing was pushed" in user.error(
        "knn_pipeline.push_space('ann/app', datastore='ann/store', private=False)"
    )
    assert KEY not in hub.repos
    assert "Secret to set" in user.command(push, typing="y").out
    assert not hub.repos[KEY].private and hub.repos["datasets/ann/store"].private

    assert "Nothing was pushed" in user.command(PUSH, status=2).err  # The Space is public by now, with no flag.
    user.command(f"{PUSH} --expose-datastore")
    assert hub.repos["datasets/ann/app-datastore"].private


def test_a_name_that_the_user_did_not_type_never_replaces_their_model(hub, user):
    repo = hub.create("ann/app-model", {"model.safetensors": b"other weights", "README.md": b"Mine"}, private=True)
    assert "ann/app-model holds other work" in user.command(PUSH, status=2).err
    assert list(hub.repos.values()) == [repo] and len(repo.commits) == 1
    del hub.repos["ann/app-model"]
    user.command(PUSH)
    user.command("push space ann/app --datastore GROWN")
    assert json.loads(hub.repos["datasets/ann/app-datastore"].files["manifest.json"])["rows"] == 170


@pytest.mark.parametrize(
    ("token", "words"), [(None, "needs a token"), ("expired", "did not accept"), (READER, "can only read")]
)
def test_the_login_is_checked_before_anything_else(hub, user, token, words):
    for what in ("datastore", "model", "space"):
        assert words in user.command(f"push {what} ann/it --datastore STORE", token=token, status=2).err
    assert words in user.error("Datastore.from_pretrained(STORE).push_to_hub('ann/store')", token=token)
    assert set(hub.requests) <= {"GET /api/whoami-v2"}


@pytest.mark.parametrize("token", [WRITER, None])
def test_a_dry_run_changes_nothing(hub, user, token):
    for what in ("datastore", "model", "space"):
        dry = user.command(f"push {what} ann/it --datastore STORE --dry-run", token=token)
        assert "Would push the private dataset" in dry.out and "  manifest.json" in dry.out
        assert "Columns that its readers can see: text, reason, mood, number" in dry.out
        assert ("A real push would stop here" in dry.err) == (token is None)
    assert "  ece.py" in user.command("push metric ann/ece --dry-run", token=token).out
    assert {request for request in hub.requests if not request.startswith("GET")} <= {"POST /api/validate-yaml"}
    assert all(card.endswith("---\n\n\n") for card in hub.cards)  # The metadata alone is checked, and no rows.


def test_a_push_does_not_undo_one_that_came_between(hub, user):
    user.command("push datastore ann/store --datastore STORE")
    repo = hub.repos["datasets/ann/store"]
    hub.fail("preupload", lambda: repo.commit(repo.files | {"README.md": b"Newer"}))
    assert "someone else has pushed" in user.command("push datastore ann/store --datastore GROWN", status=2).err
    assert repo.text("README.md") == "Newer"


def test_the_card_of_a_local_model_travels_with_it(hub, user, bert_folder, tmp_path):
    folder = shutil.copytree(bert_folder, tmp_path / "mine")
    (folder / "README.md").write_text(CARD.replace("license", f"base_model: {bert_folder}\nlicense"))
    (folder / "secrets.txt").write_text(WRITER)
    user.run("explain = load(STORE, model='./mine'); explain.push_to_hub('ann/model'); explain.save_pretrained('mine')")
    for card in (hub.repos["ann/model"].text("README.md"), (folder / "README.md").read_text()):
        assert "It was trained on a Tuesday." in card and "## Explanations" in card
    assert "base_model" not in hub.repos["ann/model"].text("README.md")
    assert "secrets.txt" not in hub.repos["ann/model"].files


@pytest.mark.parametrize(
    ("key", "command", "call"),
    [
        ("datasets/ann/it", "push datastore ann/it --datastore STORE", "store.push_to_hub('ann/it')"),
        ("ann/model", STORE_WITH_MODEL, "store.push_to_hub('ann/it', publish_model='ann/model')"),
        ("ann/model", MODEL_WITH_STORE, "load(store).push_to_hub('ann/model')"),
        ("datasets/ann/model-datastore", MODEL_WITH_STORE, "load(store).push_to_hub('ann/model')"),
        ("datasets/ann/app-datastore", PUSH, "knn_pipeline.push_space('ann/app', datastore=store)"),
        ("ann/app-model", PUSH, "knn_pipeline.push_space('ann/app', datastore=store)"),
        (KEY, "push space ann/app", "knn_pipeline.push_space('ann/app', static=True, examples=['mine'])"),
        ("spaces/ann/ece", "push metric ann/ece", "knn_pipeline.push_metric('ann/ece')"),
    ],
)
def test_a_public_repository_takes_only_a_public_push(hub, user, key, command, call):
    repo = hub.create(key)
    assert "--public" in user.command(command, status=2).err
    assert "private=False" in user.error(f"store = Datastore.from_pretrained(STORE); {call}")
    assert list(hub.repos) == [key] and not uploads(hub)
    user.command(f"{command} --public")
    assert len(repo.commits) == 2


def changed(files):
    weights = load(files["model.safetensors"])
    weights["classifier.weight"] += 1
    return files | {"model.safetensors": save(weights, {"format": "pt"})}


@pytest.mark.parametrize(
    ("name", "command"), [("ann/model", MODEL_WITH_STORE), ("ann/model", STORE_WITH_MODEL), ("ann/app-model", PUSH)]
)
def test_other_weights_are_replaced_only_with_overwrite(hub, user, bert_folder, name, command):
    shutil.copytree(bert_folder, user.folder / name)  # A folder of the repository's name must not stand in for it.
    ours = files_of(bert_folder)
    repo = hub.create(name, changed(ours) | {"README.md": b"For ann/app-datastore"}, private=True)
    refused = user.command(command, status=2).err
    assert "holds other weights" in refused and "--overwrite" in refused
    assert list(hub.repos) == [name] and not uploads(hub)
    user.command(f"{command} --overwrite")
    assert repo.files["model.safetensors"] == ours["model.safetensors"]


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", "tf_model.h5", "onnx/model.onnx"])
def test_weights_that_cannot_be_loaded_count_as_other_weights(hub, user, bert_folder, file):
    hub.create("ann/model", {"config.json": files_of(bert_folder)["config.json"], file: b"old"}, private=True)
    assert "holds other weights" in user.error("load(STORE).push_to_hub('ann/model')")
    assert not uploads(hub)


def test_a_models_own_repository_gets_the_record_and_keeps_its_weights(hub, user, bert_folder):
    ours = files_of(bert_folder)
    weights = {"model.safetensors": save(load(ours["model.safetensors"]), {"format": "pt", "by": "ann"})}
    weights["tf_model.h5"] = b"the same for another library"
    repo = hub.create("ann/model", ours | weights, private=True)
    user.command(MODEL_WITH_STORE)
    assert {name: repo.files[name] for name in weights} == weights
    assert json.loads(repo.files["config.json"])["knn_explanation"]["repo_id"] == "ann/model-datastore"

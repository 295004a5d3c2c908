"""The app and the metric as Spaces."""

import json
import os
import socket
import subprocess
import sys
import time
from importlib.metadata import distribution
from pathlib import Path

import pytest
from huggingface_hub import SpaceCard
from packaging.requirements import Requirement

import knn_pipeline
from knn_pipeline.hub import space_files
from tests.hub.loopback import READER, WRITER
from tests.hub.user import TEXTS
from tests.reviews import assert_close

pytestmark = pytest.mark.slow

PUSH = "push space ann/app --datastore STORE"
KEY = "spaces/ann/app"
# What the pushed app.py would serve.
SERVED = """
knn_pipeline.serve = lambda *arguments, **options: served.append([*arguments, options])
served = []
exec(APP)
served[0]
"""


def test_the_metric_loads_without_this_package(hub, user):
    hub.paid.clear()
    assert user.command("push metric ann/my-ece --public").out.splitlines()[-1] == f"{hub.url}/spaces/ann/my-ece"
    card = SpaceCard(hub.repos["spaces/ann/my-ece"].text("README.md"))
    assert card.data.sdk == "static" and card.data.app_file in hub.repos["spaces/ann/my-ece"].files
    assert 'evaluate.load("ann/my-ece")' in card.text
    compute = "import evaluate; evaluate.load(NAME).compute(predictions=[0.3, 0.35], references=[1, 0])['ece']"
    assert user.value(compute, NAME="ann/my-ece", package=False, token=None) == pytest.approx(0.525)

    assert user.value("knn_pipeline.push_metric('ece').repo_id") == "ann/ece"
    assert hub.repos["spaces/ann/ece"].private
    assert user.value(compute, NAME="ann/ece", package=False, token=READER) == pytest.approx(0.525)
    assert "holds other work" in user.command("push space ann/ece", status=2).err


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


def test_the_whole_package_travels_and_its_old_files_go(hub, user):
    repo = hub.create(KEY, {"knn_pipeline/old.py": b"", "logo.svg": b"mine"})
    assert "Secret" not in user.command("push space ann/app").out
    package = Path(knn_pipeline.__file__).parent
    sources = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.relative_to(package.parent).as_posix() for path in sources} <= set(repo.files)
    assert "knn_pipeline/old.py" not in repo.files and "logo.svg" in repo.files
    assert list(hub.repos) == [KEY]
    assert user.value(SERVED, APP=repo.text("app.py"))[0] is None


def test_stray_files_of_a_checkout_stay_at_home(tmp_path, monkeypatch):
    wanted = {"example/encoded/files.npz", "example/encoded/manifest.json", "example/rows.csv"}
    package = tmp_path / "knn_pipeline"
    (package / "example/encoded").mkdir(parents=True)
    for name in (*wanted, "credentials.json", "keys.npz", "example/encoded/mine.json", ".hidden.py"):
        (package / name).write_text("x")
    monkeypatch.setattr(space_files, "_PACKAGE_FOLDER", package)
    files = space_files.space_files("ann/app", {}, model_id="ann/model", existing_card=None)
    sent = {name for name in files if name.startswith("knn_pipeline/") and "/_assets/" not in name}
    assert sent == {f"knn_pipeline/{name}" for name in wanted}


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
    repo = hub.create("ann/app-model", {"model.safetensors": b"other weights", "README.md": b"Mine"})
    assert "ann/app-model holds other work" in user.command(PUSH, status=2).err
    assert list(hub.repos.values()) == [repo] and len(repo.commits) == 1
    del hub.repos["ann/app-model"]
    user.command(PUSH)
    user.command("push space ann/app --datastore GROWN")
    assert json.loads(hub.repos["datasets/ann/app-datastore"].files["manifest.json"])["rows"] == 170


def link_only(requirements, folder):
    """Link into `folder` the installed packages that these requirements bring, and no others."""
    todo, seen = [(Requirement(line), "") for line in requirements if line], set()
    while todo:
        wanted, extra = todo.pop()
        if str(wanted) in seen or (wanted.marker and not wanted.marker.evaluate({"extra": extra})):
            continue
        seen.add(str(wanted))
        found = distribution(wanted.name)
        assert wanted.specifier.contains(found.version, prereleases=True), wanted
        todo += [(Requirement(line), extra) for line in found.requires or () for extra in ("", *wanted.extras)]
        for name in {path.parts[0] for path in found.files} - {"..", *os.listdir(folder)}:  # noqa: PTH208
            (folder / name).symlink_to(found.locate_file(name))


def test_the_pushed_space_answers_with_nothing_but_its_requirements(hub, user, expected, tmp_path):
    from gradio_client import Client

    user.command(PUSH)
    user.forget()
    space, packages = tmp_path / "space", tmp_path / "packages"
    for name, content in hub.repos[KEY].files.items():
        (space / name).parent.mkdir(parents=True, exist_ok=True)
        (space / name).write_bytes(content)
    packages.mkdir()
    link_only(hub.repos[KEY].text("requirements.txt").splitlines(), packages)
    assert not (packages / "pytest").exists() and not (packages / "knn_pipeline").exists()

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"HF_TOKEN": READER, "GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port)}
    environment = user.environment | settings | {"PYTHONPATH": str(packages), "PYTHONUNBUFFERED": "1"}
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            [sys.executable, "-S", "app.py"], cwd=space, env=environment, stdout=output, stderr=output
        ) as app,
    ):
        try:
            deadline = time.monotonic() + 300
            while f"127.0.0.1:{port}" not in log.read_text():
                assert app.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            client = Client(f"http://127.0.0.1:{port}", verbose=False)
            assert_close(client.predict(TEXTS[0], api_name="/explain"), expected[0])
            client.close()
        finally:
            app.kill()

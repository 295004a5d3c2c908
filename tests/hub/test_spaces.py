"""The app and the metric as Spaces."""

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
from tests.hub.loopback import READER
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


def test_the_whole_package_travels_and_its_old_files_go(hub, user):
    repo = hub.create(KEY, {"knn_pipeline/old.py": b"", "logo.svg": b"mine"}, private=True)
    assert "Secret" not in user.command("push space ann/app").out
    package = Path(knn_pipeline.__file__).parent
    sources = [path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert {path.relative_to(package.parent).as_posix() for path in sources} <= set(repo.files)
    assert "knn_pipeline/old.py" not in repo.files and "logo.svg" in repo.files
    assert list(hub.repos) == [KEY]
    assert user.value(SERVED, APP=repo.text("app.py"))[0] is None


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

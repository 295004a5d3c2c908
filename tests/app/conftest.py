import csv
import shutil
import socket
from pathlib import Path

import pytest

import knn_pipeline
from knn_pipeline import Datastore
from knn_pipeline.app.server import Server
from knn_pipeline.app.site import Website
from tests.reviews import FIXED, reviews
from tests.tiny_models import save_tiny

# What a page would run, render or fill in if it took text for anything else.
HOSTILE = '<script>window.ran=1</script><img src=x onerror="window.ran=1"> **bold** [link](#x) {{7*7}} ${7*7} @children'
TEXT = "The parcel delivery was late and slow. The box broke with broken quality."
SPACE = Path(__file__).parents[2] / "space"
MISLABELLED = "late parcel slow delivery"


def stored_rows():
    rows = [*reviews(100), {"text": MISLABELLED, "reason": "quality", "mood": "cross"}]
    return [
        row | {"reason": row["reason"].replace("price", HOSTILE), "number": f"<b>stored</b> {HOSTILE}"} for row in rows
    ]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="package", autouse=True)
def uploads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradio")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def data_home(tmp_path, monkeypatch):
    """Where a server keeps work by default."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("server-only") / "tiny", id2label={0: "no", 1: "yes"})


@pytest.fixture(scope="package")
def store(model):
    """Two label sets with different settings. Neither temperature lies on a mark of its slider."""
    settings = {"k": {"reason": 8, "mood": 4}, "temperature": {"reason": 12.345, "mood": 0.67891}}
    return Datastore.build(
        stored_rows(),
        model=model,
        label_columns=["reason", "mood"],
        keep_columns=["number"],
        null_label={"reason": "nothing"},
        **FIXED | settings,
    )


@pytest.fixture(scope="package")
def pipeline(store):
    return knn_pipeline.load(store)


@pytest.fixture(scope="package")
def saved(store, tmp_path_factory):
    store.save_pretrained(folder := tmp_path_factory.mktemp("server-only") / "store")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    """A copy of the datastore for a test to change."""
    return shutil.copytree(saved, tmp_path / "store")


@pytest.fixture(scope="package")
def table_rows(pipeline):
    """New reviews, whose true answers make the model wrong on all that are about delivery, and on no others."""
    rows = reviews(120, seed=5)
    said = [result["label"] for result in pipeline([row["text"] for row in rows], evidence="none")]
    return [
        {
            "id": f"{number:06}",
            "review": row["text"],
            "truth": {"no": "yes", "yes": "no"}[label] if row["reason"] == "delivery" else label,
            "why": row["reason"],
        }
        for number, (row, label) in enumerate(zip(rows, said, strict=True))
    ]


@pytest.fixture(scope="package")
def table(table_rows, tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("tables") / "secret reviews.csv", table_rows)


@pytest.fixture(scope="package")
def app(store, uploads, tmp_path_factory):
    running = knn_pipeline.serve(store, workspace=tmp_path_factory.mktemp("work"), port=free_port(), block=False)
    yield running
    running.close()


@pytest.fixture
def start(pipeline, uploads, tmp_path):
    """Starts the page's server side alone, with no Gradio. A download's address is its path."""
    servers = []

    def started(workspace=None, **site):
        website = Website(**{"pipeline": pipeline} | site)
        website.uploads, website.offer = uploads, lambda path: shutil.copy(path, tmp_path)
        servers.append(Server(website, workspace))
        return servers[-1]

    yield started
    for server in servers:
        server.close()

import csv
import socket

import pytest

import knn_pipeline
from knn_pipeline import Datastore
from tests.tiny_models import SENTENCES, save_tiny

# What a page would run, render or fill in if it took text for anything else.
HOSTILE = '<script>window.ran=1</script><img src=x onerror="window.ran=1"> **bold** [link](#x) {{7*7}} ${7*7} @children'


def labelled_rows(labels=("late", "broken", HOSTILE), ending=""):
    texts = [f"{first} {second}{ending}" for first in SENTENCES[:15] for second in SENTENCES[:4]]
    return [
        {"text": text, "reason": labels[i // 4 % len(labels)], "mood": "ab"[i % 2], "remark": f"remark {i} {HOSTILE}"}
        for i, text in enumerate(texts)
    ]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("server-only") / "tiny", id2label={0: "no", 1: "yes"})


@pytest.fixture(scope="package")
def store(model):
    """Two label sets with different settings. Neither temperature lies on a mark of its slider."""
    return Datastore.build(
        labelled_rows(ending=" <b>stored</b>"),
        model=model,
        label_columns=["reason", "mood"],
        keep_columns=["remark"],
        layer=1,
        site="ffn_output",
        pooling="mean",
        k={"reason": 30, "mood": 4},
        temperature={"reason": 12.345, "mood": 0.67891},
    )


@pytest.fixture(scope="package")
def pipeline(store):
    return knn_pipeline.load(store)


@pytest.fixture(scope="package")
def app(store, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("gradio")))
        running = knn_pipeline.serve(store, port=free_port(), block=False)
        yield running
        running.close()

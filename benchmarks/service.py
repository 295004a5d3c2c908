"""How much of the pipeline's throughput does the HTTP service keep, and does its memory level off? Prints JSON.

    python -m benchmarks.service throughput
    python -m benchmarks.service memory [--route gradio]

throughput  The built-in example explains the page's sample reviews in one call, and then for 16 clients that each send
            one review at a time. The two take turns, and each figure is the median of the rounds.
memory      The resident memory of the process, at each tenth of the calls. A tiny model answers. Needs Linux.

The server listens on loopback, and the clients are threads of the same process.
"""

import argparse
import json
import logging
import os
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import torch

import knn_pipeline
from benchmarks.speed.timing import hardware
from knn_pipeline.app.site import SAMPLE_TABLE
from knn_pipeline.tables.reader import read_table
from tests.reviews import FIXED, reviews
from tests.tiny_models import save_tiny

CLIENTS = 16


@contextmanager
def serving(datastore, work):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with closing(knn_pipeline.serve(datastore, host="127.0.0.1", port=port, workspace=work, block=False)) as app:
        yield app


def send(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body and json.dumps(body), {"content-type": "application/json"})
    reply = connection.getresponse()
    content = reply.read()
    assert reply.status == 200, content
    return content


def by_service(connection, text):
    return send(connection, "/v1/explain", {"inputs": text})


def by_gradio(connection, text):
    event = json.loads(send(connection, "/gradio_api/call/explain", {"data": [text, None]}))["event_id"]
    content = send(connection, f"/gradio_api/call/explain/{event}")
    assert b"event: complete" in content, content
    return content


def replies(app, texts, ask=by_service):
    """The size of each reply."""

    def client(own):
        with closing(HTTPConnection("127.0.0.1", app.server_port, timeout=120)) as connection:
            return [len(ask(connection, text)) for text in own]

    with ThreadPoolExecutor(CLIENTS) as pool:
        return [size for sizes in pool.map(client, (texts[i::CLIENTS] for i in range(CLIENTS))) for size in sizes]


def throughput(options, work):
    texts = read_table(SAMPLE_TABLE).texts("review")[: options.texts]
    with serving(None, work) as app:
        ways = {
            "bulk": lambda: app.answering.site.pipeline(texts, max_neighbors=0),
            "service": lambda: replies(app, texts),
        }
        sizes, rates = replies(app, texts), {name: [] for name in ways}
        for name, run in options.rounds * list(ways.items()):
            began = time.perf_counter()
            run()
            rates[name].append(round(len(texts) / (time.perf_counter() - began), 1))
    share = statistics.median(rates["service"]) / statistics.median(rates["bulk"])
    return {
        "hardware": hardware(torch.device("cpu")),
        "texts_per_second": rates,
        "share_of_bulk": round(share, 2),
        "reply_bytes": {"median": statistics.median(sizes), "most": max(sizes)},
    }


def memory(options, work):
    os.environ["KNN_PIPELINE_EMBEDDER"] = "model"
    store = knn_pipeline.Datastore.build(reviews(100), model=save_tiny(work / "tiny"), label_columns="reason", **FIXED)
    megabytes, tenth = {}, options.calls // 10
    with serving(store, work / "work") as app:
        for step in range(1, 11):
            texts = [row["text"] for row in reviews(tenth, seed=step)]
            replies(app, texts, by_gradio if options.route == "gradio" else by_service)
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes[step * tenth] = round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1)
    return {"route": options.route, "resident_megabytes_after_calls": megabytes}


def main():
    parts = {"throughput": throughput, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=list(parts))
    parser.add_argument("--texts", type=int, default=96, help="in a round of throughput")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=10_000, help="for memory")
    parser.add_argument("--route", choices=["service", "gradio"], default="service", help="for memory")
    options = parser.parse_args()
    logging.getLogger("knn_pipeline").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as work:
        print(json.dumps(parts[options.part](options, Path(work)), indent=1))


if __name__ == "__main__":
    main()

"""The plain HTTP service."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import httpx
import pytest

import knn_pipeline
from knn_pipeline import limits
from knn_pipeline.errors import DataError
from tests.app.conftest import TEXT, free_port
from tests.reviews import assert_close
from tests.tiny_models import SENTENCES


@pytest.fixture(scope="module")
def http(app):
    with httpx.Client(base_url=app.local_url, trust_env=False, timeout=60) as client:
        yield client


def test_the_reply_is_the_pipelines_and_holds_stored_text_only_if_asked(http, pipeline):
    reply, (expected,) = http.post("v1/explain", json={"inputs": TEXT}), pipeline([TEXT], max_neighbors=0)
    for found in expected["explanations"].values():
        for vote in (found, *found["passages"]):
            vote |= {name: vote[name][:3] for name in ("labels", "reasons") if name in vote}
    assert_close(reply.json()["results"], [expected], 1e-5)
    assert [len(reply.json()[name]) for name in ("model", "datastore")] == [16, 16]
    assert '"id"' not in reply.text and not re.search(r"\.0*[1-9]\d{6}", reply.text)
    inputs, options = [TEXT, {"text": "good", "text_pair": "bad food"}], {"max_neighbors": 2, "target": "yes"}
    reply = http.post("v1/explain", json={"inputs": inputs, "parameters": options | {"max_labels": None}})
    assert_close(reply.json()["results"], pipeline(inputs, **options), 1e-5)
    description = http.get("openapi.json").json()
    assert list(description["paths"]) == ["/health", "/v1/explain"]
    assert "threshold" in description["components"]["schemas"]["Parameters"]["properties"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"a text", 422, "JSON decode error"),
        (b'{"text": "good"}', 422, '"inputs"'),
        (b'{"inputs": [1]}', 422, "At 'body.inputs'"),
        (b'{"inputs": "good", "parameters": {"answer": "\\ud800"}}', 422, "valid string"),
        (b'{"inputs": ["good", " "]}', 422, "Input 1: There is no text"),
        (b'{"inputs": "good", "parameters": {"k": 0}}', 422, "k="),
        (b'{"inputs": "good", "parameters": {"target": "maybe"}}', 422, "'maybe'"),
        (b'{"inputs": "good", "parameters": {"target": "yes", "answer": "no"}}', 422, "target= or answer="),
        (b'{"inputs": "good", "parameters": {"label_sets": ["why"]}}', 422, "'why'"),
        (b'{"inputs": "good", "parameters": {"batch_size": 9}}', 422, "parameters.batch_size"),
        (b'{"inputs": "%s"}' % (b"a" * (limits.MAX_APP_CHARACTERS + 1)), 422, "Shorten it"),
        (b" " * 3_200_001, 413, "Too Large"),
    ],
    ids=range(12),
)
def test_bad_input_is_refused_with_its_cause(http, body, status, cause):
    reply = http.post("v1/explain", content=body, headers={"content-type": "application/json"})
    assert reply.status_code == status and cause in (reply.text if status == 413 else reply.json()["detail"])
    assert "--" not in reply.text


def test_waiting_requests_share_a_batch_fail_alone_and_are_bounded(http, app, pipeline, monkeypatch):
    batches, began, free = [], threading.Event(), threading.Event()
    call = type(pipeline).__call__

    def held(self, inputs, **options):
        batches.append(len(inputs))
        began.set()
        free.wait(60)
        if any(one.text == SENTENCES[1] for one in inputs):
            raise DataError("Not this one.")
        return call(self, inputs, **options)

    def ask(text):
        return http.post("v1/explain", json={"inputs": text})

    monkeypatch.setattr(type(pipeline), "__call__", held)
    monkeypatch.setattr(limits, "MAX_APP_QUEUE", 3)
    with ThreadPoolExecutor(6) as pool:
        first = pool.submit(ask, TEXT)
        began.wait(60)
        asked = [pool.submit(ask, text) for text in SENTENCES[:2] * 2]
        refused = next(as_completed(asked)).result()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert http.get("health").json() == {"status": "ok"}
        free.set()
        codes = [one.result().status_code for one in asked]
    assert first.result().is_success and batches[:2] == [1, 3] and codes.count(429) == 1
    assert set(codes[::2]) - {429} == {200} and set(codes[1::2]) - {429} == {422}


def test_the_login_guards_all_but_the_health_check(store):
    with (
        closing(knn_pipeline.serve(store, auth=("ann", "pass:wörd"), port=free_port(), block=False)) as app,
        httpx.Client(base_url=app.local_url, trust_env=False, timeout=60) as http,
    ):
        logins = [None, ("ann", "wrong"), ("ann", "pass:wörd")]
        codes = [http.post("v1/explain", json={"inputs": TEXT}, auth=one).status_code for one in logins]
        assert codes == [401, 401, 200]
        assert (http.get("health").status_code, http.get("openapi.json").status_code) == (200, 401)
        http.post("login", data={"username": "ann", "password": "pass:wörd"})
        assert http.post("v1/explain", json={"inputs": TEXT}).is_success

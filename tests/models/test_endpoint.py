"""`Endpoint` against a stand-in on loopback, which also refuses, hangs and limits its rate."""

import json
import logging
import math
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import transformers

import knn_pipeline
from knn_pipeline import Datastore, Endpoint, KnnPipelineError, load
from knn_pipeline.errors import EndpointError
from knn_pipeline.types import TextInput
from tests.helpers import command
from tests.models.test_functions import CAUSE, EFFECTS, TEXT, effects, top_passage
from tests.reviews import assert_close, reviews
from tests.tiny_models import save_tiny, save_tiny_embedder

KEY = "not-a-real-key-123"


def chat(content, *steps, **message):
    """Each step has the likeliest tokens with their probabilities, the written one first."""
    tops = [[{"token": token, "logprob": math.log(p)} for token, p in step.items()] for step in steps]
    logprobs = {"content": [top[0] | {"top_logprobs": top} for top in tops]} if steps else None
    return 200, {"choices": [{"message": {"content": content, **message}, "logprobs": logprobs}]}


def judge(text):
    return chat("Yes", {"Yes": 0.6, " yes": 0.3, "No": 0.1}) if "late" in text else chat("No.", {"No": 0.8, "Yes": 0.2})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["messages"][0]["content"] if "messages" in request else request["inputs"]
        self.server.seen.append({"text": text, "path": self.path, "key": self.headers["Authorization"], **request})
        status, body, *headers = self.server.reply(text)
        with suppress(ConnectionError):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.reply, running.url = [], judge, f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def endpoint(server, **options):
    usual = {"model": "judge", "prompt": "Bad? {text}", "candidate_labels": ["yes", "no"], "retries": 0}
    return Endpoint(server.url, **usual | options)


def test_scores_come_from_log_probabilities_and_no_call_is_made_twice(server, monkeypatch):
    for name in ("HF_TOKEN", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, KEY)
    result = load(model=endpoint(server))(TEXT)
    assert (result["label"], result["score"]) == ("yes", pytest.approx(0.9))
    assert effects(result) == pytest.approx(EFFECTS, abs=1e-5)
    assert {(one["path"], one["model"], one["key"]) for one in server.seen} == {("/v1/chat/completions", "judge", None)}
    assert load(model=endpoint(server))(TEXT) == result
    assert sum(any(word in one["text"] for word in ("box", "parcel", "dog")) for one in server.seen) == 7


def test_a_new_endpoint_predicts_at_once(server):
    assert endpoint(server).predict([TextInput(TEXT)]).labels == ["yes"]


def test_labels_that_begin_alike_and_one_that_is_not_listed(server):
    steps = {"**": 1.0}, {"very": 0.8, "fine": 0.15, "I": 0.01}, {" bad": 0.75, " good": 0.25}
    server.reply = lambda text: chat("**very bad**", *steps)
    explain = load(model=endpoint(server, candidate_labels=["very bad", "very good", "fine", "odd"]))
    scores = {one["label"]: one["score"] for one in explain(TEXT, top_k=None)["scores"]}
    assert scores == pytest.approx(
        {"very bad": 0.6 / 0.95, "very good": 0.2 / 0.95, "fine": 0.15 / 0.95, "odd": 0}, abs=0.011
    )


@pytest.mark.parametrize("rejects", [False, True])
def test_a_server_without_log_probabilities_is_said_to_be_one(server, caplog, rejects):
    def reply(text):
        if rejects and "logprobs" in server.seen[-1]:
            return 400, {"error": "logprobs is not supported"}
        return chat("yes" if "late" in text else "no")

    server.reply = reply
    assert top_passage(load(model=endpoint(server, concurrency=1))(TEXT)) == CAUSE
    assert caplog.text.count("counts as certain") == 1


def test_a_free_reply_and_the_text_classification_protocol(server):
    server.reply = lambda text: chat("unsafe\nS1" if "late" in text else "safe")
    result = load(model=Endpoint(server.url, model="guard"))(TEXT)
    assert (result["label"], top_passage(result)) == ("unsafe\nS1", CAUSE)
    for nested in (False, True):

        def reply(text, nested=nested):
            scores = [{"label": "late", "score": 0.9 if "late" in text else 0.1}, {"label": "rude", "score": 0.3}]
            return 200, [scores] if nested else scores

        server.reply = reply
        result = load(model=Endpoint(f"{server.url}/{nested}"))(TEXT)
        assert (result["label"], result["score"], top_passage(result)) == ("late", pytest.approx(0.9), CAUSE)


@pytest.mark.parametrize(
    "head",
    [{"num_labels": 3}, {"num_labels": 1}, {"num_labels": 1, "problem_type": "regression"}],
    ids=["classes", "one probability", "regression"],
)
def test_an_endpoint_that_runs_a_stock_pipeline_gives_the_models_own_answers(server, tmp_path, head):
    """Hugging Face's inference toolkit answers with `pipeline(inputs, **parameters)`."""
    stock = transformers.pipeline("text-classification", model=str(save_tiny(tmp_path / "model", **head)))
    server.reply = lambda inputs: (200, stock(inputs, **server.seen[-1]["parameters"]))
    served, local = load(model=Endpoint(server.url, concurrency=1)), load(model=stock)
    for one in (TEXT, {"text": CAUSE, "text_pair": "It is good."}):
        assert_close(served(one, threshold=0.999), local(one, threshold=0.999), 1e-3)


def test_parameters_are_added_and_removed_and_a_bare_score_is_read(server):
    server.reply = lambda text: (200, {"label": "late" if "late" in text else "fine", "score": 0.9})
    assert top_passage(load(model=Endpoint(server.url, parameters={"top_k": None, "truncation": True}))(TEXT)) == CAUSE
    assert server.seen[-1]["parameters"] == {"truncation": True}


@pytest.mark.parametrize(
    "reply",
    [
        chat(None, refusal="I cannot help with that."),
        chat(""),
        chat("Maybe", {"Maybe": 0.9, "Yes": 0.1}),
        chat("No, I will not judge that.", {"No": 0.99, "Yes": 0.01}),
        chat("Yes"),
        (400, {"error": "The content filter was triggered."}),
    ],
)
def test_a_refusal_is_never_a_score(server, reply):
    server.reply = lambda text: reply if text == "Bad? The box is blue. The parcel came late." else judge(text)
    explain = load(model=endpoint(server))
    assert effects(explain(TEXT)) == pytest.approx(EFFECTS, abs=1e-5)
    with pytest.raises(KnnPipelineError, match=r"no answer.*The box is blue"):
        explain("The box is blue. The parcel came late.")


def test_a_table_goes_on_without_the_rows_that_are_refused(server, tmp_path, caplog):
    server.reply = lambda text: chat("I cannot say.") if "odd" in text else judge(text)
    rows = [{"text": text} for text in ("It is late.", "It is odd.", "It is fine.")]
    knn_pipeline.explain_table(rows, tmp_path / "out.json", model=endpoint(server))
    assert [row["knn_prediction"] for row in json.loads((tmp_path / "out.json").read_text())] == ["yes", None, "no"]
    assert "no answer for 1 of 3 rows" in caplog.text


def test_a_pool_that_is_refused_whole_gets_a_message(server, tmp_path):
    server.reply = lambda text: chat("I cannot say.") if "odd" in text else judge(text)
    model, embedder = endpoint(server), save_tiny_embedder(tmp_path / "embedder")
    store = Datastore.from_reasons(["late", "broken"], model=model, embedder=embedder)
    with pytest.raises(KnnPipelineError, match="no answer for any row"):
        knn_pipeline.select([{"text": "It is odd."}], datastore=store, model=model, reason="late", rows=1)


def test_a_rate_limit_is_waited_out_and_concurrency_is_bounded(server):
    times, running, most = [], [], []

    def reply(text):
        running.append(text)
        most.append(len(running))
        time.sleep(0.01)
        running.remove(text)
        if text.endswith(TEXT):
            times.append(time.monotonic())
            if len(times) == 1:
                return 429, {}, ("Retry-After", "0.3")
        return judge(text)

    server.reply = reply
    assert load(model=endpoint(server, retries=1, concurrency=2))(TEXT)["label"] == "yes"
    assert times[1] - times[0] >= 0.3 and max(most) <= 2


def test_a_table_says_its_cost_first_and_resumes_after_the_server_hangs(server, tmp_path, caplog):
    rows, released = (
        [{"text": f"Row {i} is here. It came late. It has {i} dogs."} for i in range(15)],
        threading.Event(),
    )
    server.reply = lambda text: judge(text) if text != "Bad? It has 9 dogs." or released.wait(20) else None
    with pytest.raises(KnnPipelineError, match="no reply within 2 s"):
        knn_pipeline.explain_table(rows, tmp_path / "out.csv", model=endpoint(server, timeout=2))
    assert "about 105 calls" in caplog.text
    released.set()
    assert knn_pipeline.explain_table(rows, tmp_path / "out.csv", model=endpoint(server)).rows == 15
    asked = [one["text"] for one in server.seen if "Row" in one["text"] or "dogs" in one["text"]]
    assert len(asked) == len(set(asked)) + 1 == 15 * 6 + 1


def test_another_model_at_the_address_gets_no_cached_answers(server):
    assert load(model=endpoint(server))(TEXT)["label"] == "yes"
    server.reply = lambda text: judge("")
    assert load(model=endpoint(server))(TEXT)["label"] == "no"


def test_a_datastore_holds_the_prompt_and_neither_address_nor_key(server, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("KNN_PIPELINE_API_KEY", KEY)
    folder, embedder = tmp_path / "store", save_tiny_embedder(tmp_path / "embedder")
    Datastore.build(reviews(40), model=endpoint(server), label_columns="reason", embedder=embedder, out=folder)
    words = ["explain", TEXT, "--datastore", str(folder), "--model", server.url, "--endpoint-model", "judge", "--json"]
    printed = command(*words)
    assert json.loads(printed.out)["label"] == "yes"
    assert {one["key"] for one in server.seen} == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(b"127.0.0.1" in path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert KEY not in caplog.text + printed.err + repr(endpoint(server))
    with pytest.raises(KnnPipelineError, match="prompts differ"):
        load(folder, model=endpoint(server, prompt="Good? {text}"))
    server.reply = lambda text: judge(text if "." in text else "")  # alike on every probe
    with pytest.raises(KnnPipelineError, match="answers otherwise"):
        load(folder, model=endpoint(server))


@pytest.mark.parametrize("status", [200, 307, 400, 401, 404, 500])
def test_no_error_quotes_the_key_and_no_redirect_is_followed(server, status):
    server.reply = lambda text: (status, {"error": f"Bad key {KEY}"}, ("Location", f"{server.url}/elsewhere"))
    with pytest.raises(KnnPipelineError) as raised:
        load(model=endpoint(server, api_key=KEY))
    assert KEY not in str(raised.value) and (server.url in str(raised.value)) == isinstance(raised.value, EndpointError)
    assert {one["path"] for one in server.seen} == {"/v1/chat/completions"}


@pytest.mark.parametrize("form", ["http://me:{key}@{host}/v1", "http://{host}/v1?key={key}", "{host}/{key}"])
def test_an_address_that_may_hold_a_key_is_refused(server, form):
    with pytest.raises(KnnPipelineError, match="api_key=") as raised:
        Endpoint(form.format(key=KEY, host=f"127.0.0.1:{server.server_port}"))
    assert KEY not in str(raised.value) and not server.seen

import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from gradio_client import Client
from gradio_client.exceptions import AppError

import knn_pipeline
from knn_pipeline import KnnPipelineError, limits
from tests.app.conftest import SPACE, TEXT, free_port
from tests.helpers import command
from tests.tiny_models import SENTENCES

VARIABLES = ["KNN_DATASTORE", "KNN_DATASTORE_REVISION", "KNN_MODEL", "KNN_ALLOW_BUILD"]


@pytest.fixture(scope="module")
def client(app):
    return Client(app.local_url, verbose=False)


@pytest.fixture
def calls(monkeypatch):
    """What `serve` is called with, in place of serving."""
    seen = []
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(vars(knn_pipeline), "serve", lambda store, **options: seen.append({"store": store} | options))
    return seen


def test_the_routes_return_the_pipelines_results(app, client, pipeline):
    assert app.local_url.startswith("http://127.0.0.1:")
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/explain", "/what_if", "/explain_batch"]
    assert client.predict("good", api_name="/explain") == pipeline("good")
    pair = {"text": "good", "text_pair": "bad food"}
    assert client.predict(**pair, api_name="/explain") == pipeline(pair)
    assert client.predict(SENTENCES, api_name="/explain_batch") == pipeline(SENTENCES)
    change = {"remove": "delivery", "add": "quality"}
    assert client.predict(TEXT, **change, api_name="/what_if") == pipeline.what_if(TEXT, **change)
    with pytest.raises(AppError, match="Input 1: There is no text"):
        client.predict(["good", " "], api_name="/explain_batch")


def test_eight_clients_at_once_get_the_serial_results(app, pipeline):
    def visit(texts):
        visitor = Client(app.local_url, verbose=False)
        return [visitor.predict(text, api_name="/explain") for text in texts]

    shares = [SENTENCES[start::8] for start in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(visit, shares)) == [[pipeline(text) for text in texts] for texts in shares]


@pytest.mark.parametrize(
    ("text", "message"),
    [(" ", "no text"), (["good"], "Expected a text"), ("a" * (limits.MAX_APP_CHARACTERS + 1), "Shorten it")],
    ids=["blank", "list", "long"],
)
def test_the_endpoint_says_what_is_wrong(client, text, message):
    with pytest.raises(AppError, match=message):
        client.predict(text, api_name="/explain")


def test_a_routes_error_names_its_arguments_and_no_flags(client):
    with pytest.raises(AppError, match="with remove=, or one to put in with add=") as refusal:
        client.predict(TEXT, api_name="/what_if")
    assert "--" not in str(refusal.value)
    with pytest.raises(AppError, match=r"'mine \(--x\)'") as refusal:
        client.predict(TEXT, add="mine (--x)", api_name="/what_if")
    assert "--label-set" not in str(refusal.value)


def test_serving_prints_the_address_and_none_of_gradios_advice(store, capsys):
    running = knn_pipeline.serve(store, port=free_port(), block=False)
    printed = capsys.readouterr().out
    running.close()
    assert printed == f"The app is running at {running.local_url}\n"


def test_the_page_does_not_give_the_servers_paths_away(app):
    assert "server-only" not in str(app.get_config_file())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow_edit": True, "host": "0.0.0.0"}, "Add a login"),
        ({"allow_edit": True, "datastore": None}, "needs a datastore's folder"),
        ({"auth": ("ann", "")}, "neither of them empty"),
        ({"auth": "ann:password"}, "a name and a password"),
    ],
)
def test_unsafe_or_unusable_settings_are_refused(saved, options, message):
    with pytest.raises(KnnPipelineError, match=message):
        knn_pipeline.serve(**{"datastore": saved, "block": False} | options)


def test_a_port_in_use_is_a_plain_error(app, store):
    with pytest.raises(KnnPipelineError, match="--port"):
        knn_pipeline.serve(store, port=app.server_port, block=False)


def test_a_model_without_a_datastore_is_refused(model):
    with pytest.raises(KnnPipelineError, match="knn-explain build"):
        knn_pipeline.serve(model=model)


def test_the_command_serves_on_loopback_with_building_on(calls, monkeypatch):
    monkeypatch.setenv("KNN_DATASTORE", "a/b")
    command("serve --port 8123")
    (call,) = calls
    assert (call["store"], call["host"], call["port"], call["allow_build"]) == ("a/b", "127.0.0.1", 8123, True)
    assert (call["allow_edit"], call["workspace"], call["auth"]) == (False, None, None)


def test_the_space_builds_only_if_its_owner_says_so(calls, monkeypatch):
    script = str(SPACE / "app.py")
    runpy.run_path(script, run_name="__main__")
    for name, value in zip(VARIABLES, ["a/b", "v1", "a/model", "1"], strict=True):
        monkeypatch.setenv(name, value)
    runpy.run_path(script, run_name="__main__")
    assert [[call[key] for key in ("store", "revision", "model", "allow_build")] for call in calls] == [
        [None, None, None, False],
        ["a/b", "v1", "a/model", True],
    ]


def test_the_spaces_card_and_requirements_agree():
    card = yaml.safe_load((SPACE / "README.md").read_text(encoding="utf-8").split("---")[1])
    assert f"gradio=={card['sdk_version']}" in (SPACE / "requirements.txt").read_text().split()
    assert (SPACE / card["app_file"]).is_file()
    assert card["python_version"] == "3.11"
    assert len(card["short_description"]) <= 60  # the Hub's limit

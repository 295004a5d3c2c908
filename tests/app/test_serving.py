"""Starting the app in each way and in odd surroundings, and finding one's work again."""

import runpy
import shutil
import socket
import tempfile
from contextlib import closing, contextmanager

import gradio
import pytest
import torch
from gradio_client import Client
from gradio_client.exceptions import AppError

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.app.conftest import SPACE, TEXT, free_port
from tests.app.visitors import Browser, Guest


@contextmanager
def serving(datastore, **options):
    with closing(knn_pipeline.serve(datastore, port=free_port(), block=False, **options)) as app:
        yield app.local_url


def has_label(address, **headers):
    return "my own reason" in Browser(address, **headers).reads("label")


def test_work_lasts_by_default_and_apart_for_each_datastore(folder, tmp_path, monkeypatch):
    with serving(folder) as address:
        Browser(address).label(TEXT, "my own reason")
        with pytest.raises(KnnPipelineError, match="Another server"), serving(folder):
            pass
        with serving(shutil.copytree(folder, tmp_path / "other" / folder.name)) as other:
            assert not has_label(other)
    with Datastore.edit(folder) as store:
        store.rename_labels({"delivery": "shipping"})
    monkeypatch.chdir(folder.parent)
    with serving(Datastore.from_pretrained(folder.name)) as address:
        assert has_label(address)
        assert not has_label(address, forwarded="for=unknown")
        assert not has_label(address, origin="null")


def test_the_work_on_a_datastore_that_was_never_saved_lasts_too(store):
    with serving(store) as address:
        Browser(address).label(TEXT, "my own reason")
    with serving(store) as address:
        assert has_label(address)


@pytest.mark.parametrize("on_a_space", [False, True])
def test_the_spaces_script_keeps_work_for_its_owner_only_on_their_own_machine(
    folder, data_home, monkeypatch, on_a_space
):
    seen = []

    def visit(app):
        Browser(app.local_url).label(TEXT, "my own reason")
        seen.append(has_label(app.local_url))

    monkeypatch.setattr(gradio.Blocks, "block_thread", visit)
    monkeypatch.setattr("gradio.http_server.get_space", lambda: None)  # Or it would watch the script for changes.
    variables = {"KNN_DATASTORE": str(folder), "KNN_ALLOW_BUILD": "1"} | ({"SPACE_ID": "ann/app"} if on_a_space else {})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    runpy.run_path(str(SPACE / "app.py"), run_name="__main__")
    assert seen == [not on_a_space] and data_home.exists() != on_a_space


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_the_app_starts_where_a_proxy_is_set(store, monkeypatch, variable):
    for name in ("no_proxy", "NO_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv(variable, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with serving(store) as address:
            assert "delivery" in Browser(address).reads("label")


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_an_ipv6_address_works(store, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with serving(store, host=host) as address:
        Browser(address).label(TEXT, "my own reason")
        assert address.startswith("http://[::1]:") and has_label(address)


def test_a_start_that_fails_says_why_and_frees_the_workspace(store, monkeypatch):
    def fail(*arguments, **options):
        raise ValueError("No luck.")

    with monkeypatch.context() as patch:
        patch.setattr(gradio.Blocks, "launch", fail)
        with pytest.raises(KnnPipelineError, match=r"Cannot listen .*: No luck") as held, serving(store):
            pass
    with serving(store) as address:
        assert held.value and not has_label(address)


def test_gradios_folder_may_be_the_systems_and_only_the_apps_own_files_are_served(store, table, tmp_path, monkeypatch):
    (shared := tmp_path / "tmp").mkdir()
    (other := shared / "other.csv").write_text("text\nnot for visitors\n")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(shared))
    monkeypatch.setattr(tempfile, "tempdir", str(shared))
    with serving(store) as address:
        browser = Browser(address).upload(table)
        assert browser.http.get(browser.do("download_datastore").download).content.startswith(b"PK")
        assert browser.http.get(f"gradio_api/file={other}").status_code == 403
        assert "not on the server" in browser.refusal("upload", path=str(other), name=other.name)
    assert not list(shared.rglob(table.name))


class Panic(BaseException):
    """As a library written in Rust raises it."""


@pytest.fixture
def panics(monkeypatch):
    """The model panics in every pass for as long as this list is not empty."""
    switch, forward = [True], torch.nn.Embedding.forward

    def failing(*arguments, **options):
        if switch:
            raise Panic
        return forward(*arguments, **options)

    monkeypatch.setattr(torch.nn.Embedding, "forward", failing)
    return switch


def test_a_panic_fails_one_job_or_request_and_no_later_one(start, app, table, pipeline, panics):
    panics.clear()
    guest, client = Guest(start()).upload(table), Client(app.local_url, verbose=False)
    panics.append(True)
    assert "The server failed" in guest.refusal("explain_rows", cause="columns", then="explore")
    assert "The server failed" in Browser(app.local_url).refusal("explain", text=TEXT)
    for route, given in (("/explain", TEXT), ("/explain_batch", [TEXT])):
        with pytest.raises(AppError, match="The server failed"):
            client.predict(given, api_name=route)
    panics.clear()
    assert guest.explain_rows() is not None
    assert client.predict([TEXT], api_name="/explain_batch") == pipeline([TEXT])

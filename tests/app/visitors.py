"""A visitor who sends what the page's script would, without a browser."""

import secrets
import shutil
import time
import zipfile
from pathlib import Path

import httpx

from knn_pipeline import Datastore
from knn_pipeline.app.replies import Reply
from knn_pipeline.app.server import PageRequest
from knn_pipeline.app.work.workspace import Visitor
from tests.views.hostile import Page


class Guest:
    def __init__(self, server, secret=None):
        self.server, self.secret, self.seen = server, secret or secrets.token_hex(16), None

    @property
    def workspace(self):
        return self.server.workspaces.of(Visitor("browser", self.secret))

    def send(self, action, **data):
        request = PageRequest(secret=self.secret, action=action, data=data, seen=self.seen)
        reply = self.server.answer(Visitor("browser", self.secret), request)
        self.seen = reply.version
        return reply

    def finish(self, reply):
        """The outcome of the job that `reply` began, if it began one."""
        while reply.busy:
            time.sleep(0.01)
            reply = self.send("watch")
        return reply

    def do(self, action, **data):
        reply = self.finish(self.send(action, **data))
        assert reply.error is None
        return reply

    def refusal(self, action, **data):
        return self.finish(self.send(action, **data)).error

    def html(self, tab):
        return self.do("draw", tab=tab, typed={}).regions[f"tab-{tab}"]

    def reads(self, tab):
        return words(self.html(tab))

    def upload(self, path):
        self.do("upload", path=shutil.copy(path, self.server.site.uploads), name=path.name)
        return self

    def explain_rows(self):
        self.do("explain_rows", cause="columns", then="explore")
        return self.workspace.results

    def label(self, text, reason):
        self.do("label_text", text=text, pair=None, label_set="reason", reason=reason)

    def datastore(self):
        return unzipped(Path(self.do("download_datastore").download))


class Browser(Guest):
    """The same visitor at the address of a running app."""

    def __init__(self, address, secret=None, **headers):
        super().__init__(None, secret)
        self.http = httpx.Client(base_url=address, headers=headers, trust_env=False, verify=False, timeout=60)
        (self._page,) = (one["id"] for one in self.http.get("config").json()["components"] if one["type"] == "html")

    def send(self, action, **data):
        request = {"secret": self.secret, "action": action, "data": data, "seen": self.seen}
        body = {"session_hash": self.secret, "component_id": self._page, "fn_name": "act", "data": request}
        reply = Reply(**self.http.post("gradio_api/component_server", json=body).raise_for_status().json())
        self.seen = reply.version
        return reply

    def upload(self, path):
        (sent,) = self.http.post("gradio_api/upload", files={"files": (path.name, path.read_bytes())}).json()
        self.do("upload", path=sent, name=path.name)
        return self


def words(html):
    return " ".join(Page(html).text.split())


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder := path.parent / secrets.token_hex(4))
    return Datastore.from_pretrained(folder / "datastore")


def labels_by_text(store, name="reason"):
    return {row["text"]: [row[name]] if isinstance(row[name], str) else row[name] for row in store.to_dataset()}

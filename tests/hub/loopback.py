"""A stand-in for the Hub on 127.0.0.1: repositories with commits, logins, private repositories, and faults to order.

It has the routes that the real clients use without Xet. It keeps everything in memory, where tests can read it.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

WRITER, READER, STRANGER = "token-of-ann-to-write", "token-of-ann-to-read", "token-of-bob-to-write"
_ACCOUNTS = {WRITER: ("ann", "write"), READER: ("ann", "read"), STRANGER: ("bob", "write")}
_API = r"/api/(?P<kind>model|dataset|space)s/(?P<name>[^/]+/[^/]+)"
_GIT = r"(?:/(?P<kind>dataset|space)s)?/(?P<name>[^/]+/[^/]+?)"


@dataclass
class Repo:
    private: bool
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[hashlib.sha1(repr((list(self.commits), files)).encode()).hexdigest()] = files
        return self.head

    def text(self, name):
        return self.files[name].decode()


class Hub(ThreadingHTTPServer):
    """`repos` is keyed as the Hub's URLs are: `ann/model`, `datasets/ann/store`, `spaces/ann/app`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.repos, self.objects, self.requests, self._fault = {}, {}, [], None

    def create(self, key, files=None, *, private=False):
        self.repos[key] = Repo(private)
        self.repos[key].commit({".gitattributes": b""} | (files or {}))
        return self.repos[key]

    def fail(self, pattern, fault, *, after=0):
        """Let `after` more requests whose "METHOD /path" matches pass, and spoil the rest.

        The fault is a status; "drop", for no answer; "cut", for half of one; or a function to call before answering.
        """
        self._fault = pattern, fault, iter(range(after))

    def mend(self):
        self._fault = None

    def fault_for(self, request):
        if self._fault and re.search(self._fault[0], request) and next(self._fault[2], None) is None:
            return self._fault[1]
        return None


class _Refusal(Exception):
    """A status, and perhaps the Hub's code for the error."""


def _key(kind, name):
    return name if kind in (None, "model") else f"{kind}s/{name}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self):
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.server.requests.append(request)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.user, self.role = _ACCOUNTS.get(self.headers.get("Authorization", "").removeprefix("Bearer "), ("", ""))
        fault, status, self.extra = self.server.fault_for(request), 200, {}
        if fault == "drop":
            return
        try:
            if isinstance(fault, int):
                raise _Refusal(fault)
            if callable(fault):
                fault()
            content = self.route(request.replace("HEAD ", "GET ", 1))
        except _Refusal as refusal:
            status, *code = refusal.args
            content, self.extra = {"error": "Refused"}, {"X-Error-Code": code[0]} if code else {}
        if not isinstance(content, bytes):
            content, self.extra["Content-Type"] = json.dumps(content).encode(), "application/json"
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, request):
        routes = {
            "GET /api/whoami-v2": self.whoami,
            "POST /api/repos/create": self.create,
            "POST /api/validate-yaml": self.validate,
            rf"GET {_API}(?:/revision/(?P<revision>.+))?": self.info,
            rf"GET {_API}/tree/(?P<revision>[^/]+)(?:/(?P<folder>.+))?": self.tree,
            rf"POST {_API}/preupload/main": self.preupload,
            rf"POST {_API}/commit/main": self.commit,
            rf"POST {_GIT}\.git/info/lfs/objects/batch": self.batch,
            r"PUT /lfs/(?P<oid>\w+)": self.put,
            rf"GET {_GIT}/resolve/(?P<revision>[^/]+)/(?P<path>.+)": self.resolve,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, request):
                return handler(**match.groupdict())
        raise _Refusal(404)

    def repo(self, kind, name, *, to_write=False):
        repo, is_owner = self.server.repos.get(_key(kind, name)), name.split("/")[0] == self.user
        if repo is None or (repo.private and not is_owner):
            raise _Refusal(404 if self.user else 401, "RepoNotFound")
        if to_write and not (is_owner and self.role == "write"):
            raise _Refusal(403)
        return repo

    def version(self, kind, name, revision):
        repo = self.repo(kind, name)
        commit = repo.head if revision in (None, "main") else revision
        if commit not in repo.commits:
            raise _Refusal(404, "RevisionNotFound")
        return commit, repo.commits[commit]

    def whoami(self):
        if not self.user:
            raise _Refusal(401)
        return {"name": self.user, "auth": {"accessToken": {"role": self.role}}}

    def create(self):
        asked = json.loads(self.body)
        key = _key(asked.get("type"), f"{asked['organization']}/{asked['name']}")
        if (asked["organization"], "write") != (self.user, self.role):
            raise _Refusal(403)
        if key in self.server.repos:
            raise _Refusal(409)
        self.server.create(key, private=bool(asked.get("private")) or asked.get("visibility") == "private")
        return {"url": f"{self.server.url}/{key}"}

    def validate(self):
        if not isinstance(yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1]), dict):
            raise _Refusal(400)
        return {}

    def info(self, kind, name, revision):
        commit, files = self.version(kind, name, revision)
        siblings = [{"rfilename": path} for path in files]
        return {"id": name, "sha": commit, "private": self.repo(kind, name).private, "siblings": siblings}

    def tree(self, kind, name, revision, folder):
        files, prefix, entries = self.version(kind, name, revision)[1], f"{folder}/" if folder else "", {}
        for path, content in files.items():
            if path.startswith(prefix):
                child = prefix + path.removeprefix(prefix).split("/")[0]
                entries[child] = {"type": "directory", "path": child, "oid": "0" * 40}
                if child == path or "recursive=true" in self.path.lower():
                    entries[path] = {"type": "file", "path": path, "size": len(content), "oid": _oid(content)}
        if not entries:
            raise _Refusal(404, "EntryNotFound")
        return list(entries.values())

    def resolve(self, kind, name, revision, path):
        commit, files = self.version(kind, name, revision)
        if path not in files:
            raise _Refusal(404, "EntryNotFound")
        self.extra |= {"ETag": f'"{_oid(files[path])}"', "X-Repo-Commit": commit}
        return files[path]

    def preupload(self, kind, name):
        files = self.repo(kind, name, to_write=True).files
        return {
            "files": [
                {
                    "path": path,
                    "uploadMode": "lfs" if path.endswith((".parquet", ".safetensors", ".faiss")) else "regular",
                    "shouldIgnore": False,
                }
                | ({"oid": _oid(files[path])} if path in files else {})
                for path in (file["path"] for file in json.loads(self.body)["files"])
            ]
        }

    def batch(self, kind, name):
        self.repo(kind, name, to_write=True)
        objects = json.loads(self.body)["objects"]
        for one in (one for one in objects if one["oid"] not in self.server.objects):
            one["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{one['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise _Refusal(400)
        self.server.objects[oid] = self.body
        return {}

    def commit(self, kind, name):
        repo = self.repo(kind, name, to_write=True)
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            step, value = line["key"], line["value"]
            if step == "header" and value.get("parentCommit", repo.head) != repo.head:
                raise _Refusal(412)
            if step == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif step == "lfsFile":
                files[value["path"]] = self.server.objects[value["oid"]]
            elif step == "deletedFile":
                del files[value["path"]]
        commit = repo.commit(files)
        return {"commitOid": commit, "commitUrl": f"{self.server.url}/{_key(kind, name)}/commit/{commit}"}


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()

"""A stand-in for the Hub on 127.0.0.1: repositories with commits, logins, private repositories, and faults to order.

It has the routes that the real clients use without Xet, and refuses what the Hub is documented or reported to refuse.
It keeps everything in memory, where tests can read it. Ann may write to the organisation acme, and read in museum.
"""

import base64
import fnmatch
import hashlib
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

WRITER, READER, STRANGER = "token-of-ann-to-write", "token-of-ann-to-read", "token-of-bob-to-write"
_ACCOUNTS = {WRITER: ("ann", "write"), READER: ("ann", "read"), STRANGER: ("bob", "write")}
_ROLES = {"ann": {"acme": "write", "museum": "read"}}
_STARTER = {"index.html": b"<h1>Welcome to your static Space!</h1>", "style.css": b""}
_LICENSES = {"apache-2.0", "cc-by-4.0", "mit", "other"}
_COLOURS = {"red", "yellow", "green", "blue", "indigo", "purple", "pink", "gray"}
_API = r"/api/(?P<kind>model|dataset|space)s/(?P<name>[^/]+/[^/]+)"
_GIT = r"(?:/(?P<kind>dataset|space)s)?/(?P<name>[^/]+/[^/]+?)"
_LARGE = (".parquet", ".safetensors", ".faiss", ".npz")


@dataclass
class Repo:
    private: bool
    protected: bool = False
    gated: bool = False
    sdk: str | None = None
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
    """`repos` is keyed as the Hub's URLs are: `ann/model`, `datasets/ann/store`, `spaces/ann/app`.

    Tests may change who has a `paid` plan, the `limits`, and the new names of repositories that have `moved`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.repos, self.objects, self.requests, self._fault = {}, {}, [], None
        self.paid, self.moved, self.cards = {"ann"}, {}, []
        self.limits = {"private bytes": 100e9, "file bytes": 500e9, "files in a folder": 10_000, "commits": 128}

    def create(self, key, files=None, *, private=False, **settings):
        self.repos[key] = Repo(private, **settings)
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
    def __init__(self, status, code=None, *, said="Refused", headers=None):
        self.status, self.said = status, said
        self.headers = ({"X-Error-Code": code} if code else {}) | (headers or {})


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
            status, self.extra = refusal.status, refusal.headers
            content = {"error": refusal.said, "errors": [{"message": refusal.said}]}
            if self.headers["Accept"] == "text/plain":
                content = refusal.said.encode()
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
            rf"GET {_API}/auth-check/write": lambda **where: bool(self.repo(**where, to_write=True)),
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
        repo, role = self.server.repos.get(_key(kind, name)), self.role_in(name.split("/")[0])
        if repo is None or (repo.private and not role):
            raise _Refusal(404 if self.user else 401, "RepoNotFound")
        if to_write and (role, self.role) != ("write", "write"):
            raise _Refusal(403)
        return repo

    def role_in(self, owner):
        return "write" if owner == self.user else _ROLES.get(self.user, {}).get(owner)

    def version(self, kind, name, revision):
        repo = self.repo(kind, name)
        commit = repo.head if revision in (None, "main") else revision
        if commit not in repo.commits:
            raise _Refusal(404, "RevisionNotFound")
        return commit, repo.commits[commit]

    def whoami(self):
        if not self.user:
            raise _Refusal(401)
        return {
            "name": self.user,
            "isPro": self.user in self.server.paid,
            "orgs": [{"name": name, "roleInOrg": role} for name, role in _ROLES.get(self.user, {}).items()],
            "auth": {"accessToken": {"role": self.role}},
        }

    def create(self):
        asked = json.loads(self.body)
        key = _key(asked.get("type"), f"{asked['organization']}/{asked['name']}")
        if (self.role_in(asked["organization"]), self.role) != ("write", "write"):
            raise _Refusal(403)
        if key in self.server.repos:
            raise _Refusal(409)
        sdk = asked.get("sdk")
        if sdk not in (None, "static") and asked["organization"] not in self.server.paid:
            raise _Refusal(402, said="Only static Spaces are free. This one requires a subscription.")
        files = {"README.md": f"---\ntitle: New\nsdk: {sdk}\n---\n".encode()} if sdk else {}
        files |= _STARTER if sdk == "static" else {}
        self.server.create(key, files, private=asked.get("visibility") == "private", sdk=sdk)
        return {"url": f"{self.server.url}/{key}"}

    def validate(self):
        asked = json.loads(self.body)
        self.server.cards.append(asked["content"])
        _check_card(asked["content"], asked["repoType"])
        return {}

    def info(self, kind, name, revision):
        if new := self.server.moved.get(_key(kind, name)):
            raise _Refusal(307, headers={"Location": self.path.replace(name, new)})
        name = name.lower()
        (commit, files), repo = self.version(kind, name, revision), self.repo(kind, name)
        siblings = [{"rfilename": path} for path in files]
        info = {"id": name, "sha": commit, "private": repo.private, "gated": repo.gated, "siblings": siblings}
        if "expand=visibility" in self.path:
            info["visibility"] = "protected" if repo.protected else "private" if repo.private else "public"
        return info | ({"sdk": repo.sdk} if kind == "space" else {})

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
        files, asked = self.repo(kind, name, to_write=True).files, json.loads(self.body)
        ignored = asked.get("gitIgnore", files.get(".gitignore", b"").decode()).splitlines()
        return {
            "files": [
                {
                    "path": path,
                    "uploadMode": "lfs" if path.endswith(_LARGE) else "regular",
                    "shouldIgnore": any(fnmatch.fnmatch(path, pattern) for pattern in ignored),
                }
                | ({"oid": _oid(files[path])} if path in files else {})
                for path in (file["path"] for file in asked["files"])
            ]
        }

    def batch(self, kind, name):
        repo, objects = self.repo(kind, name, to_write=True), json.loads(self.body)["objects"]
        sizes = [one["size"] for one in objects]
        if max(sizes) > self.server.limits["file bytes"]:
            raise _Refusal(422, said="A file is too large")
        if (
            repo.private
            and sum(map(len, self.server.objects.values())) + sum(sizes) > self.server.limits["private bytes"]
        ):
            raise _Refusal(403, said="Private repository storage limit reached")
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
        files, most = dict(repo.files), self.server.limits["commits"]
        if len(repo.commits) > most:
            said = f"Over the rate limit for repository commits ({most} per hour)"
            raise _Refusal(429, said=said, headers={"RateLimit": '"api";r=0;t=1800'})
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
        if max(Counter(path.rpartition("/")[0] for path in files).values()) > self.server.limits["files in a folder"]:
            raise _Refusal(400, said="Too many files in one folder")
        _check_card(files["README.md"].decode(), kind)
        commit = repo.commit(files)
        return {"commitOid": commit, "commitUrl": f"{self.server.url}/{_key(kind, name)}/commit/{commit}"}


def _check_card(card, kind):
    data = yaml.safe_load(card.split("---\n")[1]) if card.startswith("---") else {}

    def listed(key):
        value = data.get(key, [])
        return value if isinstance(value, list) else [value]

    rules = {
        "license": set(listed("license")) <= _LICENSES,
        "base_model": all(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) for name in listed("base_model")),
        "short_description": len(data.get("short_description", "")) <= 60,
        "colorFrom": {*listed("colorFrom"), *listed("colorTo")} <= _COLOURS,
        "sdk": kind != "space" or data.get("sdk") in ("gradio", "docker", "static"),
    }
    if broken := [key for key, holds in rules.items() if not holds]:
        raise _Refusal(400, said=f'"{broken[0]}" is not valid.')


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()

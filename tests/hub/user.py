"""Someone who uses the loopback Hub. Each thing that they do is a new process, by default with an empty cache."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from tests.hub.loopback import WRITER
from tests.reviews import texts

TEXTS = texts(3)


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    value: object = None
    error: str = ""


class User:
    def __init__(self, hub, home):
        self._home, self.folder, self.variables = home, home, {}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "KNN_", "SSL_"))}
        self.environment = inherited | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home / "cache"),
            "XDG_DATA_HOME": str(home / "data"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "KNN_PIPELINE_EMBEDDER": "model",  # This Hub has no sentence encoder.
            "OMP_NUM_THREADS": "1",
            "SSL_CERT_DIR": str(home),  # Plain HTTP needs no certificates, and each process would read them all.
            "no_proxy": "127.0.0.1",
        }
        self._parent = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("forks.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment,
            text=True,
        )

    def close(self):
        self._parent.communicate(timeout=60)

    def forget(self):
        shutil.rmtree(self.environment["HF_HOME"], ignore_errors=True)

    def run(
        self, code, *, status=0, token=WRITER, cached=False, offline=False, package=True, stdin=os.devnull, **given
    ):
        """Run Python that sees `variables` and those `given`. With `package`, the usual names are imported."""
        if not cached:
            self.forget()
        printed = [self._home / "out", self._home / "err"]
        for path in printed:
            path.write_bytes(b"")
        request = {
            "code": dedent(code),
            "variables": {"TEXTS": TEXTS} | self.variables | given,
            "folder": self.folder,
            "streams": [stdin, *printed],
            "environment": {"HF_TOKEN": token} if token else {},
            "offline": offline,
            "package": package,
        }
        print(json.dumps(request, default=os.fspath), file=self._parent.stdin, flush=True)
        reply = json.loads(self._parent.stdout.readline())
        outcome = Outcome(
            out=printed[0].read_text(encoding="utf-8"), err=printed[1].read_text(encoding="utf-8"), **reply
        )
        assert outcome.status == status, outcome.err
        return outcome

    def value(self, code, **options):
        return self.run(code, **options).value

    def error(self, code, **options):
        return self.run(code, status=1, **options).error

    def command(self, line, *, typing=None, **options):
        """Run `knn-explain`. With `typing`, it is at a terminal where that is typed."""
        words = [os.fspath(self.variables.get(word, word)) for word in shlex.split(line)]
        code = "import runpy, sys; sys.argv = WORDS; runpy.run_module('knn_pipeline', run_name='__main__')"
        keyboard, terminal = os.openpty()
        try:
            os.write(keyboard, f"{typing}\n".encode())
            stdin = os.devnull if typing is None else os.ttyname(terminal)
            return self.run(code, WORDS=["knn-explain", *words], stdin=stdin, **options)
        finally:
            os.close(keyboard)
            os.close(terminal)

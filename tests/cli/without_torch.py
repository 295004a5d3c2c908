"""Runs the command lines in its argument, a JSON list, and prints how each ended. To import torch is a failure."""

import contextlib
import io
import json
import runpy
import shlex
import sys


class NoTorch:
    def find_spec(self, name, path, target=None):
        if name in ("torch", "transformers", "datasets", "gradio", "sklearn"):
            sys.exit(f"imported {name}")


def ending(line):
    sys.argv = ["knn-explain", *shlex.split(line)]
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            runpy.run_module("knn_pipeline", run_name="__main__")
        except SystemExit as stop:
            return stop.code, " ".join(printed.getvalue().replace("│", " ").split())


if __name__ == "__main__":
    sys.meta_path.insert(0, NoTorch())
    print(json.dumps({line: ending(line) for line in json.loads(sys.argv[1])}))

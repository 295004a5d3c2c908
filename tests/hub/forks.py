"""Runs each request on stdin in a process of its own, forked from one that has done the slow imports and no more."""

import ast
import gc
import json
import os
import sys
import time
import traceback
from importlib import import_module

PRELOADED = [
    "transformers.pipelines",
    "transformers.models.bert.modeling_bert",
    "datasets",
    "evaluate",
    "faiss",
    "knn_pipeline.app.deploy",
    "knn_pipeline.cli.app",
    "knn_pipeline.pipeline",
]
PRELUDE = """
import knn_pipeline
from knn_pipeline import Datastore, load
from transformers import pipeline
"""


def evaluate(code, namespace):
    """The value of the code's last line, if that is an expression."""
    body = ast.parse(code).body
    last = body.pop().value if isinstance(body[-1], ast.Expr) else ast.Constant(None, lineno=1, col_offset=0)
    exec(compile(ast.Module(body, []), "<user>", "exec"), namespace)
    return eval(compile(ast.Expression(last), "<user>", "eval"), namespace)


def run(request):
    os.chdir(request["folder"])
    for descriptor, path in enumerate(request["streams"]):
        os.dup2(os.open(path, os.O_RDWR | os.O_NOCTTY), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    os.environ.update(request["environment"])
    sys.modules["huggingface_hub.constants"].HF_HUB_OFFLINE = request["offline"]  # read from the environment at import
    sys.modules["datasets"].config.USE_PARQUET_EXPORT = False  # It would ask a host named after the Hub's.
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(seconds / 1000)  # The clients wait up to 23 s between their retries.
    namespace = {"__name__": "__main__"} | request["variables"]
    if request["package"]:
        exec(PRELUDE, namespace)
    else:
        sys.modules.update({name: None for name in sys.modules if name.split(".")[0] == "knn_pipeline"})
    try:
        return {"value": json.loads(json.dumps(evaluate(request["code"], namespace))), "status": 0}
    except SystemExit as stop:
        return {"status": stop.code or 0}
    except Exception as error:
        traceback.print_exc()
        return {"status": 1, "error": f"{type(error).__name__}: {error}"}


def main():
    replies = os.fdopen(os.dup(1), "w")
    for name in PRELOADED:
        import_module(name)
    # The first model that a process loads compiles a thousand patterns.
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")
    gc.freeze()  # A child's collections would otherwise copy every page of the parent.
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            status = 1
            try:
                reply = run(json.loads(line))
                sys.stdout.flush()
                sys.stderr.flush()
                print(json.dumps(reply), file=replies, flush=True)
                status = 0
            finally:
                os._exit(status)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps({"status": status, "error": "The process died."}), file=replies, flush=True)


if __name__ == "__main__":
    main()

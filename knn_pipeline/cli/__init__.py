"""The `knn-explain` command: arguments in, one library call, a view out.

Verbs import the library inside their functions, so that `--help` loads neither torch nor transformers.
"""

from knn_pipeline.cli.app import main

__all__ = ["main"]

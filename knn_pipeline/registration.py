"""Registers the tasks with transformers when its pipelines are imported, so that importing this package stays quick."""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.types import TASK

EXAMPLE_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EXAMPLE_COMMIT = "714eb0fa89d2f80546fda750413ed43d93601a13"  # the weights that encoded the example
_PIPELINES = "transformers.pipelines"


class _ByArchitecture:
    """Stands where transformers expects a model class, and lets the checkpoint decide which one it is."""

    @staticmethod
    def from_pretrained(name: str, **options: Any) -> Any:
        from knn_pipeline.models.transformer.loading import load_model

        try:
            return load_model(name, **options)
        except KnnPipelineError as error:
            return _Refused(error)


class _Refused:
    """Stands for a model that was refused, and raises that error at its first use.

    An error raised any sooner makes transformers try its own classes, which fill a missing head with random weights.
    """

    def __init__(self, error: KnnPipelineError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        raise self._error


def _register(pipelines: Any) -> None:
    # `register_pipeline` takes only classes. A dotted name in its table is imported when the task is first used.
    tasks = pipelines.PIPELINE_REGISTRY.supported_tasks
    tasks[TASK] = {
        "impl": "knn_pipeline.pipeline.KnnExplanationPipeline",
        "pt": (_ByArchitecture,),
        "default": {"model": (EXAMPLE_MODEL, EXAMPLE_COMMIT)},
        "type": "text",
    }
    tasks["self-rationalization"] = {
        "impl": "knn_pipeline.rationales.pipeline.SelfRationalizationPipeline",
        "pt": (pipelines.AutoModelForSeq2SeqLM,),
        "type": "text",
    }


class _AfterImport(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _PIPELINES:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterImport))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _PIPELINES:
                _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_tasks() -> None:
    if _PIPELINES in sys.modules:
        _register(sys.modules[_PIPELINES])
    else:
        sys.meta_path.insert(0, _AfterImport())

"""Ask a Hugging Face model why.

Importing the package registers the tasks `knn-explanation` and `self-rationalization` with transformers. The names
in `__all__`, and those of `knn_pipeline.rationales`, are the public interface; other modules may change.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.registration import register_tasks

if TYPE_CHECKING:
    from knn_pipeline.analysis.audit.auditing import audit as audit
    from knn_pipeline.analysis.callback import ErrorsByReasonCallback as ErrorsByReasonCallback
    from knn_pipeline.analysis.comparison import compare_models as compare_models
    from knn_pipeline.analysis.comparison import compare_reports as compare_reports
    from knn_pipeline.analysis.discovery.discovering import discover as discover
    from knn_pipeline.analysis.evaluation import evaluate as evaluate
    from knn_pipeline.analysis.explain_table import explain_table as explain_table
    from knn_pipeline.analysis.report.checking import check_datastore as check_datastore
    from knn_pipeline.analysis.report.reporting import report as report
    from knn_pipeline.analysis.selection import select as select
    from knn_pipeline.analysis.what_if_table import what_if_table as what_if_table
    from knn_pipeline.app import serve as serve
    from knn_pipeline.app.deploy import push_space as push_space
    from knn_pipeline.corpora.error_types import label_error_types as label_error_types
    from knn_pipeline.datastore.hub.space_files import ece_metric_path as ece_metric_path
    from knn_pipeline.datastore.hub.space_files import push_metric as push_metric
    from knn_pipeline.datastore.store import Datastore as Datastore
    from knn_pipeline.models.endpoint import Endpoint as Endpoint
    from knn_pipeline.models.transformer.architectures import Architecture as Architecture
    from knn_pipeline.models.transformer.architectures import register_architecture as register_architecture
    from knn_pipeline.models.transformer.sentence_classifier import SentenceClassifier as SentenceClassifier
    from knn_pipeline.pipeline import KnnExplanationPipeline as KnnExplanationPipeline
    from knn_pipeline.pipeline import load as load
    from knn_pipeline.reproduction.experiment import reproduce as reproduce
    from knn_pipeline.scoring.ece import expected_calibration_error as expected_calibration_error
    from knn_pipeline.tables.source import TableSource as TableSource
    from knn_pipeline.training.classifier import train_classifier as train_classifier
    from knn_pipeline.views.explanation import show as show
    from knn_pipeline.views.results import save_report as save_report

__version__ = "0.1.0"

# The imports above never run, so that importing the package does not load torch. Each is made on its name's first use.
_EXPORTS = {name: module for module, name in re.findall(r"from (\S+) import \w+ as (\w+)", Path(__file__).read_text())}
__all__ = ["KnnPipelineError"]
__all__ += _EXPORTS


def __getattr__(name: str) -> Any:
    if name == "rationales":
        return import_module(f"{__name__}.rationales")
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_EXPORTS])


register_tasks()

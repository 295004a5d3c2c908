"""Any result as a file: its page, or its figures as JSON."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import to_json

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.paths import check_target
from knn_pipeline.views.html import write_page


def save_report(result: object, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a result as a page or as JSON.

    Args:
        result: What `report`, `compare_reports`, `compare_models`, `check_datastore`, `discover`, `audit`,
            `reproduce`, `rationales.audit` or `rationales.reproduce` returned.
        path: An `.html` file for one self-contained page, or a `.json` file for all the figures.
        overwrite: Whether an existing file may be replaced.
    """
    target = check_target(path, overwrite=overwrite)
    page = _page_of(result, target)
    as_json = target.suffix.lower() == ".json"
    write_page(to_json(result, indent=1, inf_nan_mode="null").decode() + "\n" if as_json else page(result), target)


def _page_of(result: Any, target: Any) -> Callable[[Any], str]:
    from knn_pipeline.analysis.audit.results import LabelSetAudit
    from knn_pipeline.rationales.auditing import RationaleAudit
    from knn_pipeline.rationales.reproduction import Reproduction
    from knn_pipeline.views import audit, discovery, rationales, report, reproduction

    kind = getattr(result, "kind", None)
    if kind in ("report", "comparison", "check"):
        return report.report_html
    if kind == "discovery":
        return lambda found: discovery.discovery_html(found, saved=target)
    if isinstance(result, RationaleAudit):
        return rationales.audit_page
    if isinstance(result, Reproduction):
        return lambda found: rationales.audit_page(found.audit)
    if isinstance(result, Mapping) and result and all(isinstance(one, LabelSetAudit) for one in result.values()):
        return audit.audit_page
    if isinstance(result, Mapping) and {"paper", "rules", "ablations"} <= result.keys():
        return reproduction.reproduction_page
    raise KnnPipelineError(
        "Expected all that report, compare_reports, compare_models, check_datastore, discover, audit or reproduce "
        f"returned, but got a {type(result).__name__}, which has no page."
    )

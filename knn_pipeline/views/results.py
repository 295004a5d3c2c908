"""From any result to its view, and from a view to a file or the terminal."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.drafts import write_text
from knn_pipeline.files.paths import check_target
from knn_pipeline.views.blocks import View
from knn_pipeline.views.html import view_html
from knn_pipeline.views.terminal import plain, print_json, print_view, steps_text


def save_report(result: object, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a result as a page or as JSON.

    Args:
        result: What `report`, `compare_reports`, `compare_models`, `check_datastore`, `discover`,
            `what_if_table`, `audit`, `reproduce`, `rationales.audit` or `rationales.reproduce` returned.
        path: An `.html` file for one self-contained page, or a `.json` file for all the figures.
        overwrite: Whether an existing file may be replaced.
    """
    target = check_target(path, overwrite=overwrite)
    save_view(view_of(result, saved=target), target)


def save_view(view: View, path: Path) -> None:
    """Write the page, or for a `.json` file the result, whole or not at all."""
    if path.suffix.lower() == ".json":
        write_text(path, to_json(view.result, indent=1, inf_nan_mode="null").decode() + "\n", "--out")
    else:
        write_text(path, view_html(view), "--out")


def deliver(view: View, *, as_json: bool, out: Path | None = None, notice: str | None = None) -> None:
    """End a command: save to `out`, print the gist or the JSON, give the notice, and say what to do next.

    The caller has checked `out` before the work. With `as_json`, standard output gets nothing but the JSON.
    """
    try:
        if out:
            save_view(view, out.expanduser())
    finally:  # The result of a long run is printed even if it cannot be saved.
        print_json(to_jsonable_python(view.result)) if as_json else print_view(view)
    for line in filter(None, (out and f"Wrote {out}.", notice)):
        print(plain(line).plain, file=sys.stderr)
    if steps := steps_text(view):
        print(steps, file=sys.stderr if as_json else sys.stdout)


def view_of(result: Any, *, saved: Path | None = None) -> View:
    """The view of a result that has a page. `saved` is where it is written, for next steps that read it back."""
    # The views are imported as they are needed: every command uses this module, and those of the audits load torch.
    from knn_pipeline.views import check, comparison, discovery, report, what_if_table

    match getattr(result, "kind", None):
        case "report":
            return report.report_view(result)
        case "comparison":
            return comparison.comparison_view(result)
        case "check":
            return check.check_view(result)
        case "discovery":
            return discovery.discovery_view(result, saved=saved)
        case "what-if":
            return what_if_table.what_if_table_view(result)
    from knn_pipeline.analysis.audit.auditing import LabelSetAudit
    from knn_pipeline.rationales.auditing import RationaleAudit
    from knn_pipeline.rationales.reproduction import Reproduction
    from knn_pipeline.views import audit, rationales, reproduction

    match result:
        case RationaleAudit():
            return rationales.audit_view(result)
        case Reproduction():
            return rationales.reproduction_view(result)
        case Mapping() if result and all(isinstance(one, LabelSetAudit) for one in result.values()):
            return audit.audit_view(result)
        case {"paper": _, "rules": _, "ablations": _}:
            return reproduction.reproduction_view(result)
    raise KnnPipelineError(
        "Expected all that report, compare_reports, compare_models, check_datastore, discover, audit or reproduce "
        f"returned, but got a {type(result).__name__}, which has no page."
    )

"""What a static Space shows: example explanations and a report, computed here since nothing runs there."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from knn_pipeline.analysis.report.reporting import report
from knn_pipeline.analysis.report.results import Report
from knn_pipeline.datastore import Datastore, Location, contents_of, published_of
from knn_pipeline.errors import DataError
from knn_pipeline.hub.spaces import Consent, check_consent, check_private_push, pages_destination, push_pages
from knn_pipeline.hub.upload import Pushed, Session
from knn_pipeline.pipeline import load
from knn_pipeline.views.explanation import Input
from knn_pipeline.views.static_space import static_pages

_STORED_EXAMPLES, _REPORT_ROWS = 6, 1_000
# For the built-in example, which stores none of them.
_EXAMPLES = [
    "The box was here in two days. By Sunday the handle had come off.",
    "Setting it up was a struggle, but it looks wonderful on the shelf.",
    "Forty dollars for this much plastic?",
    "The jacket was too tight. They swapped it at once, and could not have been kinder.",
]


def push_static(
    session: Session,
    repo_id: str,
    store: Datastore | None,
    where: dict[str, Any],
    *,
    examples: Sequence[str | Mapping[str, str]],
    given_report: Report | Location | None,
    expose: Consent,
) -> Pushed:
    """`store` is None for the built-in example, and `where` holds the options that load its model."""
    space = pages_destination(session, repo_id)
    figures = given_report if given_report is None or isinstance(given_report, Report) else _read(Path(given_report))
    home = None if store is None else published_of(store)
    if home is not None and session.is_restricted(home.repo_id, "dataset"):
        check_consent(space, f"The datastore {home.repo_id} is private", "the rows that its pages quote", expose)
    else:
        check_private_push(space, "the rows that its pages quote", expose)

    explain = load(store, **where)
    contents = contents_of(explain.datastore)
    rows = contents.rows
    inputs: list[Input] = [examples] if isinstance(examples, str | Mapping) else list(examples)
    are_stored = not inputs and store is not None
    if are_stored:
        inputs = [{"text": one.text, "text_pair": one.text_pair} for one in rows.inputs(rows.spread(_STORED_EXAMPLES))]
    inputs = inputs or list(_EXAMPLES)
    explained = list(zip(inputs, explain(inputs), strict=True))
    if figures is None:
        columns = contents.info.columns
        sample = rows.take(rows.spread(_REPORT_ROWS), rows.text_columns)
        names = [name for name in (columns.text, columns.text_pair) if name]
        table = [dict(zip(names, row.values(), strict=True)) for row in sample]
        figures = report(table, datastore=explain.datastore, check_rows=_REPORT_ROWS)
        figures = figures.model_copy(update={"data": f"{len(table):,} stored rows, each explained by the others"})
    pages = static_pages(explained, figures, are_stored=are_stored, source=contents.info.source)
    return push_pages(space, pages, columns=tuple(rows.table.column_names))


def _read(path: Path) -> Report:
    advice = "Give the file that `knn-explain report --out report.json` writes, as report= (--report)."
    try:
        return Report.model_validate_json(path.expanduser().read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except ValidationError as error:
        raise DataError(f"{path} is not a report in JSON. {advice}") from error

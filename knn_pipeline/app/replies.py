"""What the server answers to the page's script: HTML from the templates, and errors and notices in the page's terms.

Users' text reaches the page only through the escaping templates, or as a message that the script sets as plain text.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup

from knn_pipeline import limits
from knn_pipeline.cards import reliability_diagram
from knn_pipeline.errors import Advised, EndpointError, KnnPipelineError
from knn_pipeline.explaining.wording import summary_pieces
from knn_pipeline.views import quality
from knn_pipeline.views.explanation import TRUNCATED, WARNINGS
from knn_pipeline.views.html import environment

logger = logging.getLogger(__name__)
_collector = ContextVar[logging.Handler]("collector")

environment().globals.update(
    reliability_diagram=reliability_diagram, limits=limits, wording=quality, summary_pieces=summary_pieces
)
environment().globals.update(truncated=TRUNCATED, warnings=WARNINGS)

# What to do on the page, by the option that the library advises.
_ADVICE: dict[str | None, str] = {
    "sheet": "You can choose another under Sheet.",
    "header_row": "You can choose the row under Column names.",
    "delimiter": "Choose another under Separator, or put quote marks round the texts that hold it.",
    "encoding": "You can also choose another under Encoding.",
    "quoting": "Saving the table as an Excel file avoids this.",
    "format": "Save the table as a CSV or an Excel file, and upload that.",
    "text_column": "Check the column of texts.",
    "label_columns": "Check the column of reasons.",
    "label_separator": "Choose what stands between the reasons in one cell.",
    "null_label": "Type one of the column's values, or leave the box empty.",
    "gold_column": "Check the column of true answers.",
    "label_map": "Say what each value means, under the column of true answers.",
    "tolerance": "You can set that distance under the column of true answers.",
}


@dataclass(frozen=True, kw_only=True)
class Reply:
    """
    Attributes:
        regions: HTML for the elements with these ids.
        version: Of the visitor's work. A tab that was drawn for another is drawn again before it is seen.
        tab: The tab to go to.
        error: What went wrong, shown beside the control that was used, or beside the form whose id is `cause`.
        notice: What was done.
        download: The address of a file to save.
        busy: Whether a job is running, so that the script should keep asking.
    """

    regions: dict[str, str] = field(default_factory=dict)
    version: str | None = None
    tab: str | None = None
    error: str | None = None
    cause: str | None = None
    notice: str | None = None
    download: str | None = None
    busy: bool | None = None


def fragment(template: str, macro: str, /, **arguments: Any) -> Markup:
    """One macro of one of the app's templates."""
    return Markup(getattr(environment().get_template(f"{template}.html").module, macro)(**arguments))


def in_page_terms(message: BaseException | str) -> str:
    """A message with the page's own advice in place of that for Python and the command."""
    message = Advised.of(message) if isinstance(message, BaseException) else message
    return f"{message.cause} {_ADVICE.get(message.option, '')}".strip() if isinstance(message, Advised) else message


def for_caller(error: BaseException) -> str:
    """What a caller of the routes is told. Their arguments have Python's names, and no flags."""
    return Advised.of(error).cause if is_visitors_fault(error) else explain_failure(error)


def is_visitors_fault(error: BaseException) -> bool:
    """Not so the failure of an endpoint or of the server's disk, whose message names an address or a path."""
    is_servers = isinstance(error, EndpointError) or getattr(error.__cause__, "errno", None) is not None
    return isinstance(error, KnnPipelineError) and not is_servers


def explain_failure(error: BaseException) -> str:
    """What a visitor is told. A fault that is not theirs goes to the server's log, since it may name paths."""
    if is_visitors_fault(error):
        return in_page_terms(error)
    logger.error("A request failed.", exc_info=error)
    return "The server failed at this, and your work is as it was. Its owner will find the cause in its log."


@contextmanager
def notices() -> Iterator[list[str]]:
    """Collect the package's warnings: not those of other visitors' threads, nor those that an inner block collects."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = in_page_terms(record.msg if isinstance(record.msg, Advised) else record.getMessage())
            if _collector.get(None) is self and message not in messages:
                messages.append(message)

    handler, package = Collector(logging.WARNING), logging.getLogger("knn_pipeline")
    package.addHandler(handler)
    outer = _collector.set(handler)
    try:
        yield messages
    finally:
        _collector.reset(outer)
        package.removeHandler(handler)

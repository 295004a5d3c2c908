"""What the server answers to the page's script: HTML from the templates, and errors and notices in the page's terms.

Users' text reaches the page only through the escaping templates, or as a message that the script sets as plain text.
"""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from knn_pipeline import limits
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.explaining.wording import summary_pieces
from knn_pipeline.views import charts
from knn_pipeline.views.explanation import TRUNCATED, WARNINGS
from knn_pipeline.views.html import environment

logger = logging.getLogger(__name__)

# What to do on the page, where the library advises a flag.
_ADVICE = {
    "--sheet": "Choose another under Sheet.",
    "--header-row": "Choose the row under Column names.",
    "--header": "Choose the row under Column names.",
    "--no-header": "Choose the row under Column names.",
    "--delimiter": "Choose another under Separator.",
    "--encoding": "Choose another under Encoding.",
    "--quoting": "Mend the quote marks, or save the table as an Excel file.",
    "--format": "Save the table as a CSV or an Excel file, and upload that.",
    "--text-column": "Check the columns that you chose.",
    "--label-column": "Check the columns that you chose.",
    "--gold-column": "Check the column of true answers.",
    "--label-map": "Say what each value means, under the column of true answers.",
    "--tolerance": "You can set that distance under the column of true answers.",
}
# Users' own words stand in quotes, and are passed over whatever they hold.
_QUOTED = r"""(?<!\w)'(?:[^'\\\n]|\\.)*'(?!\w)|(?<!\w)"(?:[^"\\\n]|\\.)*"(?!\w)"""
_SENTENCE = re.compile(rf"(?:{_QUOTED}|\.(?!\s)|[^.])+\.?")
_FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
_NOT_FOR_THE_PAGE = re.compile(rf"{_FLAG.pattern}|knn-explain|\b[a-z_]+=")
_CONDITION = re.compile(r"If [^,=]*, ")
_OPTION = re.compile(r"\b([a-z_]+)=\S* \(--[^)]*\)| \(--[^)]*\)")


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
    return Markup(getattr(_templates().get_template(f"{template}.html").module, macro)(**arguments))


@cache
def _templates() -> Environment:
    templates = environment().overlay(loader=PackageLoader("knn_pipeline.app"))
    templates.globals = templates.globals | {
        "charts": charts,
        "limits": limits,
        "summary_pieces": summary_pieces,
        "truncated": TRUNCATED,
        "warnings": WARNINGS,
    }
    return templates


def in_page_terms(message: str) -> str:
    """A message less its advice for the command and for Python, and with advice for the page in its place."""
    kept, advice = [], []
    for position, sentence in enumerate(_SENTENCE.findall(message)):
        ours = re.sub(_QUOTED, "", sentence)
        condition = _CONDITION.match(ours.strip())
        for words in (_ADVICE[flag] for flag in _FLAG.findall(ours) if flag in _ADVICE):
            advice.append(condition[0] + words[0].lower() + words[1:] if condition else words)
        if not _NOT_FOR_THE_PAGE.search(ours):
            kept.append(sentence.strip())
        elif position == 0:  # It names the cause, so it has to stay.
            kept.append(_OPTION.sub(lambda match: (match[1] or "").replace("_", " "), sentence).strip())
    return " ".join([*kept, *dict.fromkeys(advice)])


def without_flags(message: str) -> str:
    """A message for a caller of the routes, whose arguments have Python's names and no flags."""
    return re.sub(rf"({_QUOTED})| \(--[^)]*\)", lambda match: match[1] or "", message)


def explain_failure(error: BaseException) -> str:
    """What a visitor is told. A fault that is not theirs goes to the server's log, since it may name paths."""
    if isinstance(error, KnnPipelineError):
        return in_page_terms(str(error))
    logger.error("A request failed.", exc_info=error)
    return "The server failed at this, and your work is as it was. Its owner will find the cause in its log."


@contextmanager
def notices() -> Iterator[list[str]]:
    """Collect the package's warnings from this thread alone, as other threads serve other visitors."""
    messages: list[str] = []
    thread, package = threading.get_ident(), logging.getLogger("knn_pipeline")

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread and (message := in_page_terms(record.getMessage())) not in messages:
                messages.append(message)

    handler = Collector(logging.WARNING)
    package.addHandler(handler)
    try:
        yield messages
    finally:
        package.removeHandler(handler)

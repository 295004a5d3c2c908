"""The library's errors and notices, in the page's own terms."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from knn_pipeline.errors import KnnPipelineError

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

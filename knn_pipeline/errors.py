"""Errors that the user can mend. Each message says what was expected, what came and what to do."""

from collections.abc import Sequence
from typing import Self


class Advised(str):
    """The text of an error or a notice, whose advice is for Python and the command.

    The web page and the routes show `cause`. The page words the advice itself from `option`, the option that helps.
    A cause may be a list of parts, of which some have advice of their own, as an option's name has its flag.
    """

    cause: str
    option: str | None

    def __new__(cls, cause: str | Sequence[str], advice: str = "", option: str | None = None) -> Self:
        parts = [cause] if isinstance(cause, str) else cause
        message = super().__new__(cls, "".join(parts) + (advice and f" {advice}"))
        message.cause = "".join(part.cause if isinstance(part, Advised) else part for part in parts)
        message.option = option or next((part.option for part in parts if isinstance(part, Advised)), None)
        return message

    @classmethod
    def of(cls, error: BaseException, place: str = "") -> Self:
        """An error's message, after the `place` where it arose."""
        return cls([place, error.args[0] if isinstance(error, KnnPipelineError) else str(error)])


class KnnPipelineError(ValueError):
    """A mistake in the request. The command prints its message without a traceback and exits with status 2."""

    def __init__(self, cause: str | Sequence[str], advice: str = "", option: str | None = None) -> None:
        super().__init__(Advised(cause, advice, option))


class DataError(KnnPipelineError):
    """A table or a text cannot be read as asked."""


class ModelError(KnnPipelineError):
    """A model cannot be loaded, is not supported, or is not the one that a datastore was built with."""


class EndpointError(ModelError):
    """An endpoint failed to answer. The message names its address, which the web app keeps from its visitors."""


class DatastoreError(KnnPipelineError):
    """A datastore is missing, damaged, or cannot be written where asked."""


class HubError(KnnPipelineError):
    """The Hub refused a request or could not be reached."""

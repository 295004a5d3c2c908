"""Errors that the user can mend. Each message says what was expected, what came and what to do."""

from typing import Self


class Advised(str):
    """The text of an error or a notice, whose advice is for Python and the command.

    The web page shows `cause`, and words the advice itself from `option`, the name of the option that helps.
    """

    cause: str
    option: str | None

    def __new__(cls, cause: str, advice: str = "", option: str | None = None) -> Self:
        message = super().__new__(cls, f"{cause} {advice}".rstrip())
        message.cause, message.option = cause, option
        return message

    @classmethod
    def of(cls, error: BaseException, place: str = "") -> Self:
        """An error's message, after the `place` where it arose."""
        known = error.args[0] if error.args and isinstance(error.args[0], cls) else cls(str(error))
        return cls(place + known.cause, known[len(known.cause) :].lstrip(), known.option)


class KnnPipelineError(ValueError):
    """A mistake in the request. The command prints its message without a traceback and exits with status 2."""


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

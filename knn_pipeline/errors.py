"""Errors that the user can mend. Each message says what was expected, what came and what to do."""


class KnnPipelineError(ValueError):
    """A mistake in the request. The command prints its message without a traceback and exits with status 2."""


class DataError(KnnPipelineError):
    """A table or a text cannot be read as asked."""


class ModelError(KnnPipelineError):
    """A model cannot be loaded, is not supported, or is not the one that a datastore was built with."""


class DatastoreError(KnnPipelineError):
    """A datastore is missing, damaged, or cannot be written where asked."""


class HubError(KnnPipelineError):
    """The Hub refused a request or could not be reached."""

"""What all visitors share: the served datastore, and what its owner allows."""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from knn_pipeline import limits
from knn_pipeline.app.work.state import Rename
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.pipeline import KnnExplanationPipeline, explainer_of
from knn_pipeline.types import TextInput

# Neither these model-written, model-labelled reviews nor the texts below are stored in the built-in example.
SAMPLE_TABLE = Path(__file__).with_name("static") / "sample-reviews.csv"
_EXAMPLES = [
    "It came the next day. After two weeks the motor burned out.",
    "It came the next day. After two years the motor still runs like new.",
    "It arrived three weeks late.",
    "Forty dollars is a lot for this, but setting it up took me two minutes and I love it.",
    "Photosynthesis converts light into chemical energy.",
]


@dataclass(kw_only=True)
class Website:
    """
    Attributes:
        allow_build: Whether a visitor may make a datastore of their own, by building or by correcting.
        editable: The served datastore's folder, if visitors may save their corrections to it.
        renames: Those that visitors have saved to it, in their order.
    """

    pipeline: KnnExplanationPipeline
    is_example: bool = False
    allow_build: bool = True
    editable: Path | None = None
    renames: list[Rename] = field(default_factory=list)

    @property
    def served(self) -> Explainer:
        return explainer_of(self.pipeline)

    @property
    def version(self) -> str:
        """It changes with the served datastore, be that while the server runs or between two runs."""
        return _digest(self.served.contents)

    @property
    def takes_pairs(self) -> bool:
        return self.served.contents.info.columns.text_pair is not None

    @property
    def allow_label(self) -> bool:
        return self.allow_build or self.editable is not None

    @property
    def allow_names(self) -> bool:
        """Whether a visitor may start a datastore from the names of their reasons, which label single texts."""
        return self.allow_build and not self.takes_pairs

    def examples(self, explainer: Explainer) -> list[TextInput]:
        """Texts to try. The first two are what the Compare tab opens with."""
        if self.is_example and explainer.contents.info.source == self.served.contents.info.source:
            return [TextInput(text) for text in _EXAMPLES]
        rows = explainer.contents.rows
        return [one for one in rows.inputs(rows.spread(len(_EXAMPLES))) if _length(one) <= limits.MAX_APP_CHARACTERS]

    def checked(self, text: str | None, text_pair: str | None) -> TextInput:
        """A visitor's input, as the pipeline would read it."""
        one = self.pipeline.preprocess({"text": "" if text is None else text, "text_pair": text_pair})
        if not one.text.strip():
            raise DataError("There is no text to explain. Type one first.")
        if _length(one) > limits.MAX_APP_CHARACTERS:
            raise DataError(
                f"An input may have {limits.MAX_APP_CHARACTERS:,} characters here, and this one has "
                f"{_length(one):,}. Shorten it."
            )
        return one


def public_name(model: str | None) -> str | None:
    """A Hub id, or a folder's name without the server's path to it."""
    return Path(model).name if model and Path(model).is_absolute() else model


@lru_cache(maxsize=1)
def _digest(contents: DatastoreContents) -> str:
    digest = hashlib.sha256(contents.info.model.fingerprint.encode() + contents.rows.identity.texts.tobytes())
    for one in contents.label_sets.values():
        digest.update(repr((one.name, one.labels.names, one.settings)).encode() + one.labels.ids.tobytes())
    return digest.hexdigest()[:16]


def _length(one: TextInput) -> int:
    return len(one.text) + len(one.text_pair or "")

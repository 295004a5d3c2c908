"""What all visitors share: the served datastore, what its owner allows, the jobs, and the way for files."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from knn_pipeline import limits
from knn_pipeline.app.work.jobs import Jobs
from knn_pipeline.app.work.state import Rename
from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.errors import DataError
from knn_pipeline.explaining.explainer import Explainer
from knn_pipeline.pipeline import KnnExplanationPipeline, explainer_of
from knn_pipeline.types import TextInput
from knn_pipeline.views.static_space import public_name

# Neither these model-written, model-labelled reviews nor the texts below are stored in the built-in example.
SAMPLE_TABLE = Path(__file__).with_name("static") / "sample-reviews.csv"
EXAMPLES = [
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
        uploads: Gradio's folder of them.
        offer: Gradio's call that makes a file downloadable, and returns its address.
    """

    pipeline: KnnExplanationPipeline
    is_example: bool = False
    allow_build: bool = True
    editable: Path | None = None
    renames: list[Rename] = field(default_factory=list)
    jobs: Jobs = field(default_factory=Jobs)
    uploads: Path = field(init=False)
    offer: Callable[[Path], str] = field(init=False)

    @property
    def served(self) -> Explainer:
        return explainer_of(self.pipeline)

    @property
    def version(self) -> str:
        """It changes with the served datastore, be that while the server runs or between two runs."""
        return _digest(self.served.contents)

    @property
    def model_name(self) -> str | None:
        return public_name(self.served.encoder.identity.id)

    @property
    def takes_pairs(self) -> bool:
        return self.served.contents.info.columns.text_pair is not None

    @property
    def outputs(self) -> list[str]:
        """Those to choose from, where the model has several that are independent."""
        head = self.served.encoder.head
        return list(head.names) if head.kind in ("sigmoid", "regression") and len(head.names) > 1 else []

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
            return [TextInput(text) for text in EXAMPLES]
        rows = explainer.contents.rows
        return [one for one in rows.inputs(rows.spread(len(EXAMPLES))) if length_of(one) <= limits.MAX_APP_CHARACTERS]

    def receive(self, path: str, target: Path) -> None:
        """The browser names the file, so nothing but an upload is read."""
        source = Path(path).resolve()
        if not source.is_relative_to(self.uploads.resolve()) or not source.is_file():
            raise DataError("The upload is not on the server. Upload it again.")
        shutil.copyfile(source, target)

    def send(self, name: str, write: Callable[[Path], object]) -> str:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder, name))
            return self.offer(Path(folder, name))

    def checked(self, text: str | None, text_pair: str | None) -> TextInput:
        """A visitor's input, as the pipeline would read it."""
        one = self.pipeline.preprocess({"text": "" if text is None else text, "text_pair": text_pair})
        if not one.text.strip():
            raise DataError("There is no text to explain. Type one first.")
        if length_of(one) > limits.MAX_APP_CHARACTERS:
            raise DataError(
                f"An input may have {limits.MAX_APP_CHARACTERS:,} characters here, and this one has "
                f"{length_of(one):,}. Shorten it."
            )
        return one


@lru_cache(maxsize=1)
def _digest(contents: DatastoreContents) -> str:
    digest = hashlib.sha256(contents.info.model.fingerprint.encode() + contents.rows.identity.texts.tobytes())
    for one in contents.label_sets.values():
        digest.update(repr((one.name, one.labels.names, one.settings)).encode() + one.labels.ids.tobytes())
    return digest.hexdigest()[:16]


def length_of(*inputs: TextInput) -> int:
    return sum(len(part or "") for one in inputs for part in one)

"""A label and a rationale for each input: `generate` for a table, and `pipeline("self-rationalization")`."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, Unpack

from transformers import Pipeline

from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.options import RationaleGenerateOptions, with_options
from knn_pipeline.rationales.examples import Answer, Example, arrow, input_examples, read_examples, unparsable
from knn_pipeline.rationales.models import ModelSet, ModelSources, from_network
from knn_pipeline.tables.reader import Data
from knn_pipeline.types import check_number

logger = logging.getLogger(__name__)

WINDOW = 1024


@with_options
def generate(data: Data, *, models: ModelSources, **options: Unpack[RationaleGenerateOptions]) -> list[Answer]:
    """One answer for each row, in order. Of a public data set, the test rows are read.

    Args:
        models: A folder written by `train`, single models' folders or Hub ids, or a list of these.
    """
    found = ModelSet(models, options)
    answers = found.answer(options["system"], read_examples(data, found.task, "test", labels=False, rationales=False))
    if (bad := unparsable(answers)).count:
        logger.warning("%d of %d outputs are unparsable, such as %r.", bad.count, len(answers), bad.examples[0])
    return answers


class SelfRationalizationPipeline(Pipeline):
    """Answers with a label and a free-text rationale.

    An input is a dict with the columns that the model was trained on, or a string if there is only one. Each gives
    `{"label", "rationale", "raw", "problem", "truncated"}`, in order. An iterator gives an iterator.

    Options, here or in the call: `batch_size` and `max_new_tokens`.
    """

    _load_tokenizer = True  # type: ignore[assignment]
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self.tokenizer is not None
        self._joint = from_network(self.model, self.tokenizer, batch_size=self._batch_size, fast=False)
        if self._joint.role != "i-or":
            raise ModelError(
                f"This task needs an I→OR model, but got an {arrow(self._joint.role)} one. Use the folder `i-or`."
            )

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        options.pop("local_files_only", None)  # `pipeline()` passes it on
        if unknown := sorted(set(options) - {"batch_size", "max_new_tokens"}):
            raise KnnPipelineError(f"The options are batch_size and max_new_tokens, but got {', '.join(unknown)}.")
        for name, value in options.items():
            check_number(name, value, whole=True, least=1)
        return {}, {name: value for name, value in options.items() if value is not None}, {}

    def __call__(self, inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        chosen = self._forward_params | self._sanitize_parameters(**options)[1]
        if isinstance(inputs, str | Mapping):
            return next(self._answer(iter([inputs]), chosen))
        if not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
            raise DataError(f"Expected a text, a dict or a list of them, but got {type(inputs).__name__}.")
        answers = self._answer(iter(inputs), chosen)
        return answers if isinstance(inputs, Iterator) else list(answers)

    def _answer(self, inputs: Iterator[Any], options: dict[str, Any]) -> Iterator[dict[str, Any]]:
        # Many inputs go through `preprocess`, `_forward` and `postprocess` at once, so they can be sorted by length.
        while window := list(islice(inputs, WINDOW)):
            yield from self.postprocess(self._forward(self.preprocess(window), **options))

    def preprocess(self, inputs: list[Any]) -> list[Example]:  # type: ignore[override]
        return input_examples(inputs, self._joint.task)

    def _forward(self, examples: list[Example], **options: Any) -> list[Answer]:  # type: ignore[override]
        return replace(self._joint, **options).answer(examples)

    def postprocess(self, answers: list[Answer]) -> list[dict[str, Any]]:  # type: ignore[override]
        return [{name: value for name, value in vars(answer).items() if name != "id"} for answer in answers]

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Save an ordinary model. The inherited method would copy code that then needs `trust_remote_code`."""
        self.model.save_pretrained(save_directory, **options)
        self._joint.tokenizer.save_pretrained(save_directory)

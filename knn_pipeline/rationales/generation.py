"""A label and a rationale for each input: from the joint model, or from I→R followed by R→O."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from knn_pipeline.options import RationaleGenerateOptions, with_options
from knn_pipeline.rationales.examples import read_examples
from knn_pipeline.rationales.models import ModelSet, ModelSources
from knn_pipeline.rationales.prompts import Answer, Problem
from knn_pipeline.tables.reader import Data

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Unparsable:
    """Outputs that are not a well-formed answer. They stay in every figure; a missing label is a wrong one."""

    count: int
    by_problem: dict[Problem, int]
    examples: tuple[str, ...]


@with_options
def generate(data: Data, *, models: ModelSources, **options: Unpack[RationaleGenerateOptions]) -> list[Answer]:
    """One answer for each row, in order. Of a public data set, the test rows are read.

    Args:
        models: A folder written by `train`, single models' folders or Hub ids, or a list of these.
    """
    found, system = ModelSet(models, options), options["system"]
    found.require(*(("i-or",) if system == "joint" else ("i-r", "r-o")))
    examples = read_examples(data, found.task, split="test", labels=False, rationales=False)
    answers = found.answer(system, examples)
    if (bad := unparsable(answers)).count:
        logger.warning("%d of %d outputs are unparsable, such as %r.", bad.count, len(answers), bad.examples[0])
    return answers


def unparsable(answers: Sequence[Answer]) -> Unparsable:
    bad = [(answer.problem, answer.raw) for answer in answers if answer.problem]
    problems = Counter(problem for problem, _ in bad)
    return Unparsable(count=len(bad), by_problem=dict(problems), examples=tuple(raw for _, raw in bad[:5]))

"""A label and a rationale for each input: from the joint model, or from I→R followed by R→O."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack

from knn_pipeline.options import RationaleGenerateOptions, with_options
from knn_pipeline.rationales.examples import Example, read_examples
from knn_pipeline.rationales.models import ModelSet, ModelSources
from knn_pipeline.rationales.prompts import Answer, Problem, find_problem
from knn_pipeline.rationales.seq2seq import RationaleModel
from knn_pipeline.tables import Data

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
    if system == "joint":
        answers = answer_jointly(found["i-or"], examples)
    else:
        answers = answer_in_two_steps(found["i-r"], found["r-o"], examples)
    if (bad := unparsable(answers)).count:
        logger.warning("%d of %d outputs are unparsable, such as %r.", bad.count, len(answers), bad.examples[0])
    return answers


def answer_jointly(joint: RationaleModel, examples: Sequence[Example]) -> list[Answer]:
    sources = joint.sources(examples)
    return joint.answers(joint.generate(sources), examples, sources)


def answer_in_two_steps(writer: RationaleModel, reader: RationaleModel, examples: Sequence[Example]) -> list[Answer]:
    sources = writer.sources(examples)
    rationales = writer.decode(writer.generate(sources))
    labels = reader.labels(with_rationales(examples, rationales))
    return [
        Answer(
            id=example.id,
            label=label or None,
            rationale=rationale or None,
            raw=f"{rationale}\n{label}",
            problem=find_problem(label, rationale, example.choices or reader.task.labels),
            truncated=cut,
        )
        for example, rationale, label, cut in zip(examples, rationales, labels, sources.truncated.tolist(), strict=True)
    ]


def with_rationales(examples: Sequence[Example], rationales: Sequence[str | None]) -> list[Example]:
    return [replace(example, rationale=text or "") for example, text in zip(examples, rationales, strict=True)]


def unparsable(answers: Sequence[Answer]) -> Unparsable:
    bad = [(answer.problem, answer.raw) for answer in answers if answer.problem]
    problems = Counter(problem for problem, _ in bad)
    return Unparsable(count=len(bad), by_problem=dict(problems), examples=tuple(raw for _, raw in bad[:5]))

"""Are the rationales worth anything? The measures of Wiegreffe, Marasović and Smith (EMNLP 2021)."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from knn_pipeline.analysis.audit.perturbing import sample_rows
from knn_pipeline.analysis.results import Bootstrap, Estimate
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.options import RationaleEvaluateOptions, Role, System, with_options
from knn_pipeline.rationales.examples import Example, Unparsable, copy_groups, read_examples, squeeze, unparsable
from knn_pipeline.rationales.models import ModelSet, ModelSources
from knn_pipeline.tables.reader import Data, read_table

logger = logging.getLogger(__name__)

_WRITERS: dict[System, Role] = {"joint": "i-or", "pipeline": "i-r"}


@dataclass(frozen=True)
class LeakSplit:
    """Quality on the rows whose rationale gives the label away, and on the rest. None where there are no such rows."""

    leaking_share: float
    quality_leaking: Estimate | None
    quality_not_leaking: Estimate | None


@dataclass(frozen=True, kw_only=True)
class RationaleScores:
    """The worth of one source's rationales, against the gold labels.

    Attributes:
        quality: accuracy(IR→O given them) − accuracy(I→O). It may be negative.
        indicative: accuracy(R→O given them).
        names_label: Where leaking means that the label's words occur in the rationale.
        reveals_label: Where leaking means that R→O gets the label from the rationale.
    """

    quality: Estimate
    indicative: Estimate
    names_label: LeakSplit
    reveals_label: LeakSplit


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Every figure is a share with its 95% bootstrap interval, and every difference is paired.

    Attributes:
        accuracy: Of the labels of "i-o", "joint", "pipeline" and other systems, as far as they are there.
        joint_advantage: The joint model's accuracy less that of each other entry of `accuracy`.
        rationales: For "gold", "joint", "pipeline" and other systems.
        sufficiency_gap: accuracy(IR→O) − accuracy(R→O) on gold rationales: what the rationale alone leaves out.
    """

    rows: int
    accuracy: dict[str, Estimate]
    joint_advantage: dict[str, Estimate]
    rationales: dict[str, RationaleScores]
    sufficiency_gap: Estimate
    unparsable: dict[str, Unparsable]


@with_options
def evaluate(
    data: Data,
    *,
    models: ModelSources,
    others: Mapping[str, Data] | None = None,
    **options: Unpack[RationaleEvaluateOptions],
) -> Evaluation:
    """Score labels and rationales on a table with gold ones. Of a public data set, the test rows are read.

    Args:
        models: I→O, R→O and IR→O are needed. I→OR and I→R are scored if they are there.
        others: Other systems' output by name: tables with `rationale`, and optionally `label`. Their rows are
            matched to those of `data` by `id`, or else by position.
    """
    found, seed = ModelSet(models, options, options["cache"]), options["seed"]
    plain, reader, simulator = found.load("i-o", "r-o", "ir-o")
    every = read_examples(data, found.task, "test")
    rows = sample_rows(len(every), options["max_rows"], seed)
    examples = [every[row] for row in rows]
    systems = {name: _read_system(name, table, every, rows) for name, table in (others or {}).items()}
    logger.info("Generating for %d rows", len(examples))
    own = {str(system): found.answer(system, examples) for system, role in _WRITERS.items() if role in found.records}
    written = {name: ([a.label for a in answers], [a.rationale for a in answers]) for name, answers in own.items()}
    systems = {"gold": (None, [example.rationale for example in examples]), **written, **systems}

    bootstrap = Bootstrap(copy_groups(examples), seed)
    right = {"i-o": is_right(plain.labels(examples), examples)}
    right |= {name: is_right(labels, examples) for name, (labels, _) in systems.items() if labels is not None}
    read = {name: texts for name, (_, texts) in systems.items()}
    simulated = {name: is_right(simulator.labels(examples, texts), examples) for name, texts in read.items()}
    alone = {name: is_right(reader.labels(examples, texts), examples) for name, texts in read.items()}
    return Evaluation(
        rows=len(examples),
        accuracy={name: bootstrap.share(hits) for name, hits in right.items()},
        joint_advantage={
            name: bootstrap.mean(right["joint"] - hits)
            for name, hits in right.items()
            if "joint" in own and name != "joint"
        },
        rationales={
            name: RationaleScores(
                quality=bootstrap.mean(gain := simulated[name] - right["i-o"]),
                indicative=bootstrap.share(alone[name]),
                names_label=_split(gain, np.array([*map(names_label, examples, texts)]), bootstrap),
                reveals_label=_split(gain, alone[name] > 0, bootstrap),
            )
            for name, texts in read.items()
        },
        sufficiency_gap=bootstrap.mean(simulated["gold"] - alone["gold"]),
        unparsable={name: unparsable(answers) for name, answers in own.items()},
    )


def is_right(labels: Sequence[str | None], examples: Sequence[Example]) -> NDArray[np.float64]:
    return np.array([label == example.label for label, example in zip(labels, examples, strict=True)], dtype=float)


def names_label(example: Example, text: str | None) -> bool:
    """Whether the label occurs in the rationale as whole words, in any case. "no" is not in "know"."""
    label, rationale = example.label.casefold(), (text or "").casefold()
    # ASCII boundaries, because Chinese and Japanese put no spaces between words.
    return label in rationale and bool(re.search(rf"(?<!\w){re.escape(label)}(?!\w)", rationale, re.ASCII))


def _split(gain: NDArray[np.float64], leaks: NDArray[np.bool_], whole: Bootstrap) -> LeakSplit:
    sides = (Bootstrap(whole.groups[one], whole.seed).mean(gain[one]) if one.any() else None for one in (leaks, ~leaks))
    return LeakSplit(float(leaks.mean()), *sides)


def _read_system(
    name: str, data: Data, examples: Sequence[Example], rows: NDArray[np.int64]
) -> tuple[list[str | None] | None, list[str | None]]:
    """Another system's labels, if it gives any, and its rationales, for the chosen rows."""
    if name in ("gold", "joint", "pipeline", "i-o"):
        raise KnnPipelineError(f"The name {name!r} in others (--rationales) is taken. Choose another: NAME=FILE.")
    table = read_table(data)
    column = table.column_names[0] if len(table.column_names) == 1 else table.resolve("rationale")
    ids, wanted = table.texts("id") if table.has("id") else None, [example.id for example in examples]
    if ids is None or ids == wanted:
        if len(table) != len(examples):
            raise DataError(
                f"{table.name} must have as many rows as the data ({len(examples)}), but has {len(table)}. "
                "Add the missing ones, or match rows by an `id` column."
            )
        positions = rows.tolist()
    else:
        by_id = {id_: position for position, id_ in enumerate(ids)}
        if len(by_id) < len(ids) or len(set(wanted)) < len(wanted):
            raise DataError(f"{table.name} is matched by `id`, but ids repeat. Make them unique, or keep the order.")
        # All ids are checked, since in a sample, ids that count from 0 instead of 1 could each find the wrong row.
        if missing := [id_ for id_ in wanted if id_ not in by_id]:
            raise DataError(f"{table.name} lacks {len(missing)} of the data's ids, such as {missing[0]!r}. Add them.")
        positions = [by_id[wanted[row]] for row in rows]

    def cells(column: str) -> list[str | None]:
        texts = table.texts(column)
        return [squeeze(texts[position] or "") or None for position in positions]

    rationales = cells(column)
    if blank := rationales.count(None):
        logger.warning("%s: %d of %d rationales are blank, and are scored as such.", table.name, blank, len(rows))
    return cells("label") if table.has("label") else None, rationales

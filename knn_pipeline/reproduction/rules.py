"""Rules that choose a point of the grid, and what the grid says of each choice."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from knn_pipeline.reproduction import paper
from knn_pipeline.reproduction.corpus import Corpus, identity_of
from knn_pipeline.reproduction.grid import Grid
from knn_pipeline.reproduction.paper import Setting
from knn_pipeline.scoring.agreement import Simulator
from knn_pipeline.scoring.quality import Scored
from knn_pipeline.scoring.vote import Floats, Ids

GridTable = Mapping[str, Mapping[Setting, Mapping[str, Any]]]

# For each rule: the column that it minimises (None for the paper's own choice), and the rows that it is reported on.
RULES = {
    "paper_settings": (None, "held_out"),
    "paper_rule": ("held_out_ece", "held_out"),
    "ece_on_selection": ("selection_ece", "reporting"),
    "brier_on_selection": ("selection_brier", "reporting"),
}
_CASE_LABELS = 4


def by_setting(rows: Sequence[Mapping[str, Any]]) -> GridTable:
    return {
        name: {Setting(*(row[field] for field in Setting._fields)): row for row in rows if row["label_set"] == name}
        for name in paper.SETTINGS
    }


def choose(table: GridTable, rule: str) -> dict[str, Setting]:
    column = RULES[rule][0]
    if column is None:
        return paper.SETTINGS
    return {name: min(rows, key=lambda setting: rows[setting][column]) for name, rows in table.items()}


def measure_rules(table: GridTable, grid: Grid, corpus: Corpus, answers: Ids, *, seed: int) -> dict[str, Any]:
    """For each rule and label set: the settings, figures with intervals, and the votes on the case studies.

    Args:
        answers: The model's predictions for the stored rows and then the held-out ones.
    """
    stored_answers, held_out_answers = np.split(answers, [corpus.stored.num_rows])
    texts, groups = corpus.held_out["text"].to_pylist(), identity_of(corpus.held_out).groups
    neighbors = cache(grid.neighbors)
    measured: dict[str, Any] = {rule: {} for rule in RULES}
    for rule, (_, part) in RULES.items():
        rows = corpus.reporting if part == "reporting" else np.ones_like(corpus.reporting)
        for name, setting in choose(table, rule).items():
            labels = corpus.labels[name]
            votes = labels.vote(*neighbors(setting.representation, setting.k), setting.temperature)
            scored = Scored.of(
                votes[rows],
                corpus.references[name][rows],
                frequencies=labels.frequencies,
                groups=groups[rows],
                simulator=Simulator.fit(labels.ids, stored_answers, len(labels.names)),
                answers=held_out_answers[rows],
            )
            cases = {text: _top(votes[texts.index(text)], labels.names) for text in paper.CASE_STUDIES if text in texts}
            measured[rule][name] = {"settings": setting._asdict(), "part": part, "cases": cases}
            measured[rule][name] |= scored.summary(seed=seed)
    return measured


def _top(votes: Floats, names: Sequence[str]) -> dict[str, float]:
    return {names[i]: float(votes[i]) for i in np.argsort(-votes, kind="stable")[:_CASE_LABELS] if votes[i] > 0}


def transfer(table: GridTable) -> dict[str, Any]:
    """`[rule][chosen for][used on]`: how one label set's settings serve another."""
    return {
        rule: {
            source: {target: _figures(rows[setting], RULES[rule][1]) for target, rows in table.items()}
            for source, setting in choose(table, rule).items()
        }
        for rule in ("paper_rule", "brier_on_selection")
    }


def ablations(table: GridTable) -> dict[str, Any]:
    """`[factor][label set]`: figures on all held-out rows as one factor moves away from the paper's settings."""
    return {
        factor: {
            name: [
                {"value": getattr(setting, factor), **_figures(rows[setting], "held_out")}
                for setting in sorted(rows)
                if setting._replace(**{factor: getattr(paper.SETTINGS[name], factor)}) == paper.SETTINGS[name]
            ]
            for name, rows in table.items()
        }
        for factor in Setting._fields
    }


def _figures(row: Mapping[str, Any], part: str) -> dict[str, float]:
    return {name: row[f"{part}_{name}"] for name in ("accuracy", "ece", "brier")}

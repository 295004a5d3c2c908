import numpy as np
import pyarrow as pa
import pytest
import torch

from knn_pipeline.datastore.search.exact import Neighbors
from knn_pipeline.reproduction.corpus import Corpus
from knn_pipeline.reproduction.grid import RULES, choose, score_grid
from knn_pipeline.reproduction.paper import KS, SETTINGS, TEMPERATURES, Setting
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.quality import Outcomes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("width", [20, 1024])
def test_the_grid_equals_the_plain_vote_at_every_setting(device, width):
    random = np.random.default_rng(0)
    labels = Labels(tuple("abcde"), random.integers(5, size=(2000, 1)))
    found = Neighbors(random.integers(2000, size=(40, width)), np.sort(100 + random.random((40, width)) * 50))
    found.rows[0, -3:], found.distances[0, -3:] = -1, np.inf
    references, reporting = random.integers(6, size=40), random.random(40) < 0.5
    grid = score_grid(found, labels, references, reporting, torch.device(device))
    assert {(row["k"], row["temperature"]) for row in grid} == {(k, t) for k in KS for t in TEMPERATURES}
    for row in grid:
        outcomes = Outcomes.of(labels.vote(*found.nearest(row["k"]), row["temperature"]), references[:, None])
        for part, rows in {"held_out": slice(None), "selection": ~reporting, "reporting": reporting}.items():
            plain = Outcomes(*(values[rows] for values in vars(outcomes).values())).figures()
            for name in ("accuracy", "ece", "brier"):
                assert row[f"{part}_{name}"] == pytest.approx(plain[name], abs=1e-9)


def test_the_first_50_of_1000_pairs_are_held_out_in_two_halves():
    corpus = Corpus.split(pa.table({"pair_id": np.repeat(np.arange(1000), 2)}))
    ids = corpus.held_out["pair_id"].to_numpy()
    assert set(corpus.stored["pair_id"].to_pylist()) == set(range(50, 1000))
    assert (set(ids[~corpus.reporting]), set(ids[corpus.reporting])) == (set(range(25)), set(range(25, 50)))


def test_each_rule_looks_only_at_its_own_rows():
    columns = ["held_out_ece", "selection_ece", "selection_brier", "reporting_ece", "reporting_brier"]
    table = {
        "paradigm": {Setting(i, "ffn_input", 8, 1.0): {c: c != best for c in columns} for i, best in enumerate(columns)}
    }
    assert choose(table, "paper_settings") == SETTINGS
    chosen = [choose(table, rule)["paradigm"].layer for rule in list(RULES)[1:]]
    assert chosen == [0, 1, 2]

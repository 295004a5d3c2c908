"""A report or a discovery that a release saved opens whole. `tests/storage` does the same for datastores."""

import gzip
import json
import re
import shutil
from collections import Counter

import pytest

import knn_pipeline
from knn_pipeline.analysis.comparison import _read
from knn_pipeline.analysis.discovery.results import Discovery
from tests.analysis.report.reviews import FAULT, reviews
from tests.released.pages import FIXTURES

READERS = {"reports": _read, "discoveries": Discovery.read}
SAVED = [path for kind in READERS for path in sorted((FIXTURES / kind).glob("*.gz"))]


def unzipped(path, folder):
    (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return folder / path.stem


def values(tree, path=()):
    if isinstance(tree, dict | list):
        branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {place: value for key, branch in branches for place, value in values(branch, (*path, key)).items()}
    return {path: tree}


@pytest.mark.parametrize("saved", SAVED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_saved_value_is_read(saved, tmp_path):
    file = unzipped(saved, tmp_path)
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".html":
        text = re.search(r'<script type="application/json"[^>]*>(.*?)</script>', text, re.S)[1]
    before, now = values(json.loads(text)), values(READERS[saved.parent.name](file).to_dict())
    assert len(before) > 50
    assert {place: now.get(place, "lost") for place in before} == before


def test_a_saved_discovery_still_selects_rows_of_its_group(faulty_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(faulty_model, "model")
    pool = reviews(120, seed=5)
    discoveries = [path for path in SAVED if path.parent.name == "discoveries"]
    assert discoveries
    for saved in discoveries:
        found = unzipped(saved, tmp_path)
        selection = knn_pipeline.select(pool, discovery=found, group=1, rows=10, exclude=reviews(180, seed=2))
        assert Counter(pool[row]["reason"] for row in selection.rows) == {FAULT: 10}

import gzip
from pathlib import Path

import pytest

import knn_pipeline
from knn_pipeline.analysis.discovery.results import Discovery

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["groups.html", "groups.json"])
def test_discovered_groups_are_saved_and_read_back(tmp_path, name):
    found = Discovery.model_validate_json(gzip.decompress((FIXTURES / "discoveries/299028e.json.gz").read_bytes()))
    knn_pipeline.save_report(found, tmp_path / name)
    assert Discovery.read(tmp_path / name) == found
    assert (f"--discovery {tmp_path / name}" in (tmp_path / name).read_text(encoding="utf-8")) == ("html" in name)


@pytest.mark.parametrize("result", [{}, {"accuracy": 1.0}, "report", None])
def test_what_has_no_page_is_refused(tmp_path, result):
    with pytest.raises(knn_pipeline.KnnPipelineError, match="has no page"):
        knn_pipeline.save_report(result, tmp_path / "page.html")
    assert not list(tmp_path.iterdir())

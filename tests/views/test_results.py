import gzip
import json
from pathlib import Path

import pytest
from markupsafe import Markup

import knn_pipeline
from knn_pipeline.analysis.discovery.results import Discovery
from knn_pipeline.views.blocks import (
    Chart,
    Items,
    Mark,
    Meter,
    Note,
    Paragraph,
    Quote,
    Section,
    Shaded,
    Span,
    Steps,
    Table,
    Tiles,
    View,
)
from knn_pipeline.views.html import view_html
from knn_pipeline.views.results import deliver
from tests.views.hostile import HOSTILE, MARKUP, Page, assert_inert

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


def everything(text):
    """A view with `text` in every place that takes some."""
    line = [text, Span(text, "tag"), Span(text, "aside"), Mark(text, "for"), Shaded(text, 0.5)]
    blocks = [
        Paragraph(line),
        Note(line, "warn"),
        Tiles([(line, text)]),
        Table([text, ""], [[line, Meter(0.5, (0.4, 0.6))]], text),
        Table([text], [[line]], details=[[Quote(line, line, [(text, line)])]]),
        Chart(line, Markup),
        Section(line, [Items([Quote(line, line)] * 2, unfolded=1)], line, folded=True, link=text, anchor=text),
        Steps([(text, text)]),
    ]
    return View(result={}, title=text, kind=text, lead=[line], footer=text, blocks=blocks)


def test_text_stays_text_in_every_block(tmp_path, capsys):
    deliver(everything(HOSTILE), as_json=False, out=tmp_path / "hostile.html")
    printed = capsys.readouterr().out
    assert "[red]r[/red]" in printed and not set("\x1b\x9b\u202e") & set(printed)
    page = assert_inert((tmp_path / "hostile.html").read_text(encoding="utf-8"))
    assert MARKUP in page.text and page.tags == Page(view_html(everything("plain"))).tags


def test_the_terminal_has_the_gist_and_both_say_what_they_left_out(capsys):
    rows = [[f"row {i}."] for i in range(40)]
    blocks = [Table(["Name"], rows, most=30), Paragraph("A detail", page_only=True), Chart("A chart", Markup)]
    view = View(result={}, title="Rows", blocks=blocks)
    deliver(view, as_json=False)
    printed, page = capsys.readouterr().out, Page(view_html(view)).text
    assert (printed.count("row "), "28 more" in printed, "A detail" in printed, "A chart" in printed) == (
        12,
        True,
        False,
        False,
    )
    assert all(words in page for words in ("row 29.", "10 more", "A detail", "A chart")) and "row 30." not in page


def test_a_result_is_printed_even_if_its_page_cannot_be_written(tmp_path, capsys):
    (tmp_path / "file").touch()
    view = View(result={"rows": 3}, title="Rows", blocks=[Steps([("Go on.", None)])])
    with pytest.raises(knn_pipeline.KnnPipelineError, match="--out"):
        deliver(view, as_json=True, out=tmp_path / "file" / "page.html")
    assert json.loads(capsys.readouterr().out) == {"rows": 3}

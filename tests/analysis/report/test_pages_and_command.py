import base64
import json
import re
import shutil

import pytest

import knn_pipeline
from tests.analysis.report.reviews import FAULT, reviews
from tests.helpers import command, refusal, save_rows
from tests.views.hostile import HOSTILE, MARKUP, Page, assert_inert, page_of, text_of


def run(*arguments):
    return command(*arguments).out


@pytest.fixture(scope="module")
def hostile_folder(build, tmp_path_factory):
    """A datastore and a table in which every text, label, column name and slice value holds markup."""
    folder = tmp_path_factory.mktemp("hostile")
    rows = [{"text": row["text"] + HOSTILE, HOSTILE: row["reason"] + HOSTILE} for row in reviews(120, seed=1)]
    build([*rows, {**rows[0], HOSTILE: rows[1][HOSTILE]}], label_columns=[HOSTILE], out=folder / "store")
    inputs = [{**row, "text": HOSTILE + row["text"], HOSTILE: HOSTILE} for row in reviews(12, seed=2)]
    save_rows(inputs, folder / "rows.jsonl")
    return folder


@pytest.fixture(scope="module")
def hostile(hostile_folder):
    options = {"gold_column": "gold", "slice_columns": [HOSTILE]}
    return knn_pipeline.report(hostile_folder / "rows.jsonl", datastore=hostile_folder / "store", **options)


def test_the_three_verbs(store, inputs, found, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.save_pretrained("store")
    save_rows([{**row, "gold": {"bad": "a=1", "good": "b"}[row["gold"]]} for row in inputs], "rows.csv")
    gold = ["--gold-column", "gold", "--label-map", "a=1=bad", "--label-map", "b=good", "--precision", "exact"]
    printed = run("report", "rows.csv", "--datastore", "store", *gold, "--out", "a.html", "--slice-column", "shop")
    page = Page((tmp_path / "a.html").read_text(encoding="utf-8"))
    for text in (printed, page.text):
        assert f"wrong on {found.errors} of 180 rows" in text
        assert f"Errors are more common in rows with the reason “{FAULT}”" in text
        assert "--background" not in text
    assert (tmp_path / "a.html").read_text(encoding="utf-8").count('class="meter bad"') == 1

    (tmp_path / "b.json").write_text(run("report", "rows.csv", "--datastore", "store", "--json"), encoding="utf-8")
    assert "No reason's share changed" in run("compare", "a.html", "b.json", "--out", "c.html")
    assert json.loads(run("check", "--datastore", "store", "--json"))["label_sets"]["reason"]["checked"] == 480
    assert "--overwrite" in refusal("report missing.csv --datastore store --out a.html")
    assert ".html or .json" in refusal("report rows.csv --datastore store --out page.csv")
    assert "GOLD=LABEL" in refusal("report rows.csv --datastore store --label-map bad")


def test_without_gold_the_page_says_what_it_shows(build, inputs):
    store = build(reviews(30, seed=1), null_label="fun")
    text = text_of(knn_pipeline.report(inputs[:12], datastore=store))
    assert "shows how common each reason is, but not the errors" in text
    assert "Error rate" not in text and "--background" not in text


def test_users_text_stays_text(hostile, hostile_folder, monkeypatch):
    monkeypatch.chdir(hostile_folder)
    count = len(base64.b64decode(hostile.outcomes.wrong))
    right = hostile.outcomes.model_copy(update={"wrong": base64.b64encode(bytes(count)).decode()})
    knn_pipeline.save_report(hostile.model_copy(update={"outcomes": right}), "before.json")
    assert knn_pipeline.compare_reports("before.json", hostile).broke
    for verb, *words in [
        ["report", "rows.jsonl", "--datastore", "store", "--gold-column", "gold", "--slice-column", HOSTILE],
        ["check", "--datastore", "store"],
        ["compare", "before.json", "report.html"],
    ]:
        printed = command(verb, *words, "--out", f"{verb}.html")
        assert "[red]r[/red]" in printed.out and "\x1b" not in printed.out + printed.err
        page = (hostile_folder / f"{verb}.html").read_text(encoding="utf-8")
        before, _, rest = page.partition('<script type="application/json" id="figures">')
        figures, _, after = rest.partition("</script>")
        assert MARKUP in assert_inert(before + after).text
        assert "<" not in figures


def test_a_page_with_many_labels_and_long_texts_stays_small(found):
    part = found.label_sets["reason"]
    example = part.reasons[0].typical[0]
    long = {"text": "説" * 1_000, "text_pair": "明" * 1_000}
    examples = [example.model_copy(update=long | {"neighbors": [example.neighbors[0].model_copy(update=long)] * 3})] * 3
    reasons = [
        part.reasons[0].model_copy(update={"label": f"label {i}", "typical": examples, "typical_errors": examples})
        for i in range(1_000)
    ]
    large = part.model_copy(update={"reasons": reasons, "predictions": [], "cells": part.cells[:1]})
    page = page_of(found.model_copy(update={"label_sets": {"reason": large}}))
    assert len(page.encode()) < 5_000_000
    assert "Most typical errors" in page


@pytest.mark.slow
def test_in_a_browser_the_page_fetches_nothing_fits_a_phone_and_opens(hostile, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    knn_pipeline.save_report(hostile, tmp_path / "page.html")
    events = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 700})
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto((tmp_path / "page.html").as_uri())
        example = page.locator(".row .example").first
        assert not example.is_visible()
        page.locator(".row summary").first.click()
        assert MARKUP in example.inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        inks = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            inks.append(page.locator(".meter i").first.evaluate("bar => getComputedStyle(bar).backgroundColor"))
    assert inks[0] != inks[1]
    assert events == [(tmp_path / "page.html").as_uri()]


@pytest.mark.parametrize("name", ["b<img src=x>\x1b", "b" * 60])
def test_the_confusion_matrix_has_a_row_for_each_gold_class(found, name):
    part = found.label_sets["reason"]
    counts = {("a", "a"): 1234, (name, "a"): 7, (name, name): 56}
    cells = [part.cells[0].model_copy(update={"gold": g, "prediction": p, "rows": n}) for (g, p), n in counts.items()]
    page = page_of(found.model_copy(update={"label_sets": {"reason": part.model_copy(update={"cells": cells})}}))
    table = page[page.index("Behind each cell") :].partition("</table>")[0]
    words = [text.strip() for text in re.findall(r">([^<]*)", table[table.index("<table") :]) if text.strip()]
    assert words[4:6] + words[7:] == ["1,234", "0", "7", "56"]
    assert words[1:4] == (["1", "2", "1. a"] if len(name) == 60 else ["a", words[6], "a"])
    assert_inert(table)

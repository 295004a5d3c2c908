"""The page, driven in headless Chromium."""

import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing
from urllib.parse import urlparse

import pytest
import torch
from gradio_client import Client

import knn_pipeline
from knn_pipeline import Datastore
from knn_pipeline.progress import progress
from tests.app.conftest import HOSTILE, MISLABELLED, TEXT, free_port, write_csv
from tests.app.visitors import labels_by_text, unzipped
from tests.helpers import saved_columns
from tests.reviews import FIXED, reviews, texts
from tests.tiny_models import save_tiny

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
expect = playwright.expect
CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="needs `chromium` on PATH")]
PATIENCE = 30_000
PHONE = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens an address as a new visitor. No visit may raise an error, run users' markup or leave the server."""
    pages, problems = [], []

    def stop(route):
        problems.append(route.request.url)
        route.abort()

    def open_page(address, **options):
        # As through a proxy, since all browsers on the server's own machine share their work.
        page = browser.new_page(reduced_motion="reduce", extra_http_headers={"via": "1.1 proxy"}, **options)
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        page.route(re.compile(rf"^(?!{re.escape(address)})"), stop)
        page.goto(address)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        for frame in page.frames:
            assert frame.evaluate("window.ran") is None
            assert frame.locator("img[src=x], a[href='#x'], strong:text-is('bold'), b:text-is('stored')").count() == 0
        page.close()
    assert problems == []


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def go(page, tab):
    expect(page.locator("#keeping")).to_contain_text("Your work")  # The script is running.
    press(page, tab, "tab")


def explain(page, text):
    page.get_by_label("Text", exact=True).fill(text)
    press(page, "Explain")


def expect_answer(page, result):
    sentences = [found["summary"] for found in result["explanations"].values()]
    expect(page.locator(".sentence")).to_have_text(sentences)


def upload(page, path):
    go(page, "Data")
    page.locator("#tab-data input[type=file]").set_input_files(path)
    expect(page.locator("#preview h3")).to_contain_text(path.name)


def download(page, button, folder):
    with page.expect_download() as started:
        press(page, button)
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def key(page, name, then):
    """Press a key on the card that is up, and wait for the step that it takes. Returns the card's text."""
    expect(page.locator("#labelling:not([aria-busy])")).to_be_visible()
    text = page.locator("#labelling .marked").evaluate(
        "p => { const bare = p.cloneNode(true); bare.querySelectorAll('.reason').forEach(r => r.remove()); "
        "return bare.textContent.trim(); }"
    )
    page.keyboard.press(name)
    expect(page.locator("#last")).to_contain_text(then.format(text=text))
    return text


def test_explaining_on_a_phone(visit, app, pipeline):
    page, result = visit(app.local_url, **PHONE), pipeline(TEXT)
    go(page, "Explain")
    explain(page, TEXT)
    expect(page.locator(".passage").first).to_contain_text(TEXT[:20])
    expect_answer(page, result)
    card, passages = page.locator(".answer").first, result["explanations"]["reason"]["passages"]
    card.locator(".passage").last.click()
    expect(card.locator(".example:visible")).to_have_text([row["text"] for row in passages[-1]["neighbors"][:4]])
    card.locator(".effect", has_text="delivery").click()
    expect(card.locator(".neighbor:visible .tag")).to_have_text(["delivery"] * 4)

    expect(card.get_by_label("Take out")).to_have_css("padding-right", "32px")  # Room for the arrow.
    card.get_by_label("Take out").select_option(label="delivery")
    card.get_by_label("Put in").select_option(index=1)
    card.get_by_role("button", name="Try it").click()
    edits = pipeline.what_if(TEXT, remove="delivery", add=HOSTILE)["edits"]
    expect(card.locator(".edit")).to_have_count(len(edits))
    expect(card.locator(".edit del").first).to_be_visible()

    card.get_by_text("The examples that the whole text is like").click()
    card.get_by_label("k, how many").fill("3")
    expect(card).to_contain_text("k = 3 and τ = 12.3")
    card.get_by_text("Reset to the tuned values").click()
    expect(card).to_contain_text("k = 8 and")
    expect(card).not_to_contain_text("not the tuned")

    explain(page, " ")
    expect(page.locator("#explain-form [role=alert]")).to_contain_text("Type one first")
    expect(page.locator(".answer")).to_have_count(0)

    go(page, "Compare")
    page.get_by_label("Text A", exact=True).fill(HOSTILE)
    press(page, "Compare")
    expect(page.locator("#comparison .quoted").first).to_have_text("A" + HOSTILE)
    go(page, "Quality")
    expect(page.locator("#tab-quality svg.chart")).to_have_count(2)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_from_a_spreadsheet_to_a_finding_and_a_corrected_datastore(visit, app, pipeline, table, table_rows, tmp_path):
    page = visit(app.local_url)
    upload(page, table)
    page.get_by_label("Separator").select_option(label="None: one column")
    expect(page.locator("#preview h3")).not_to_contain_text("4 columns")
    page.get_by_label("Separator").select_option(label="Comma")
    expect(page.get_by_label("Column of true answers")).to_have_value('"truth"')
    press(page, "Explain every row")

    late = [row for row in table_rows if row["why"] == "delivery"]
    expect(page.locator("#tab-explore h2")).to_have_text(f"The model is wrong on {len(late)} of 120 rows")
    expect(page.locator(".finding")).to_contain_text("“delivery”")
    page.get_by_label("The model is").select_option(label="Wrong")
    page.get_by_label("Text holds").fill("parcel")
    shown = [row["review"] for row in late if "parcel" in row["review"]]
    expect(page.locator("#map circle:not(.out)")).to_have_count(len(shown))
    expect(page.locator(".row-text")).to_have_text(shown[:15])
    press(page, "Next")
    expect(page.locator(".row-text")).to_have_text(shown[15:30])
    page.locator(".row").first.click()
    expect(page.get_by_label("Text", exact=True)).to_have_value(shown[15])
    expect(page.locator(".answer").first).to_contain_text("so the model is wrong")
    go(page, "Explore")
    page.locator(".group").first.click()
    expect(page.get_by_label("Text holds")).to_have_value("")
    press(page, "Read the report")
    expect(page.frame_locator("#report iframe").locator("h1")).to_contain_text("120 rows")
    written = saved_columns(download(page, "Download the table", tmp_path))
    assert written["id"] == [row["id"] for row in table_rows] and "knn_reason_why" in written

    go(page, "Label")
    expect(page.locator("#estimate")).to_contain_text("of 101 stored rows")
    by_key = key(page, "2", "“{text}” as delivery")
    key(page, "s", "Skipped “{text}”")
    key(page, "u", "as delivery")
    page.keyboard.press("n")
    page.keyboard.type("secret")
    typed = key(page, "Enter", "“{text}” as secret")
    key(page, "Enter", "Labelled “{text}”")
    key(page, "u", "as secret")
    page.locator(".doubt", has_text=MISLABELLED).get_by_role("button", name="Change to “delivery”").click()
    expect(page.locator("#last")).to_contain_text(MISLABELLED)
    page.get_by_text("Rename or merge").click()
    page.get_by_label("Reason to change").select_option(label="secret")
    page.get_by_label("Its new name").fill("secret reason")
    press(page, "Change it")
    expect(page.locator("#rename [role=status]")).to_contain_text("Renamed")

    page.reload()
    expect(page.locator("#estimate")).to_contain_text("of 103 stored rows")
    corrected = unzipped(download(page, "Download the datastore", tmp_path))
    labels = labels_by_text(corrected)
    assert [labels[text] for text in (by_key, typed, MISLABELLED)] == [["delivery"], ["secret reason"], ["delivery"]]

    other = visit(app.local_url)
    go(other, "Label")
    expect(other.locator("#estimate")).to_contain_text("of 101 stored rows")
    assert "secret re" in page.content() and "secret re" not in other.content()
    assert Client(app.local_url, verbose=False).predict(typed, api_name="/explain") == pipeline(typed)
    press(page, "Delete my work")
    expect(page.locator("#facts")).not_to_contain_text("secret")


def test_long_work_shows_its_progress_and_can_be_cancelled(visit, app, pipeline, table, monkeypatch):
    stopped = threading.Event()

    def endless(*arguments, **options):
        try:
            with progress("Running the model", 120) as advance:
                advance(32)
                while True:
                    time.sleep(0.05)
                    torch.zeros(1)
        finally:
            stopped.set()

    monkeypatch.setattr("knn_pipeline.app.tabs.data.explain_upload", endless)
    page = visit(app.local_url)
    upload(page, table)
    press(page, "Explain every row")
    expect(page.locator("#job")).to_contain_text("32 of 120")
    go(page, "Explain")
    explain(page, TEXT)
    expect(page.locator(".passage").first).to_contain_text(TEXT[:20])
    expect_answer(page, pipeline(TEXT))
    assert not stopped.is_set()
    page.route("**/gradio_api/**", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(page.locator("#job")).to_be_empty()
    page.unroute("**/gradio_api/**")
    page.reload()
    press(page, "Cancel")
    expect(page.locator("#messages")).to_contain_text("Nothing was changed")
    assert stopped.is_set()
    go(page, "Explore")
    expect(page.locator("#tab-explore")).to_contain_text("is not explained yet")


def hold_replies(page):
    """Each reply then takes a moment, as over a real network."""
    page.evaluate(
        "() => { const real = fetch; "
        "window.fetch = (...all) => real(...all).then((reply) => new Promise((go) => setTimeout(go, 300, reply))); }"
    )


def test_nothing_that_is_typed_ahead_or_before_a_reload_is_lost(visit, app, pipeline, table):
    page = visit(app.local_url)
    upload(page, table)
    press(page, "Explain every row")
    page.locator(".group").first.click()
    go(page, "Explain")
    hold_replies(page)
    explain(page, TEXT)
    explain(page, text := "good " * 300 + ". " + TEXT)
    expect(page.locator(".marked").first).to_contain_text("good good")
    page.reload()
    expect(page.get_by_label("Text", exact=True)).to_have_value(text)
    expect_answer(page, pipeline(text))
    go(page, "Explore")
    expect(page.locator("#group")).to_have_value("0")
    go(page, "Label")
    expect(page.locator("#labelling")).to_be_visible()
    hold_replies(page)
    page.keyboard.type("23nmine\n")
    expect(page.locator("#last")).to_contain_text("as mine")
    expect(page.locator("#keep")).to_contain_text("3 corrections")


def test_a_tolerance_that_was_typed_just_before_the_click_counts(visit, tmp_path):
    model = save_tiny(tmp_path / "model", num_labels=1, problem_type="regression")
    store = Datastore.build(reviews(20), model=model, label_columns="reason", **FIXED)
    with closing(knn_pipeline.serve(store, port=free_port(), block=False)) as app:
        page = visit(app.local_url)
        upload(
            page, write_csv(tmp_path / "in.csv", [{"text": text, "gold": 100 * i} for i, text in enumerate(texts(6))])
        )
        page.get_by_label("How far off").fill("1000")
        press(page, "Explain every row")
        expect(page.locator("#rows [role=status]")).to_have_text("6 of 6 rows, 0 wrong (0%)")


def test_two_logins_settle_a_row_that_both_changed(visit, folder):
    users = [("ann", "secret"), ("bob", "secret")]
    with closing(knn_pipeline.serve(folder, auth=users, allow_edit=True, port=free_port(), block=False)) as app:
        ann, bob = visit(app.local_url), visit(app.local_url)
        for page, name, choice in ((ann, "ann", "It is right"), (bob, "bob", "Change to “delivery”")):
            log_in(page, "secret", name)
            go(page, "Label")
            expect(page.locator("#login")).to_contain_text(f"Logged in as {name}")
            page.locator(".doubt", has_text=MISLABELLED).get_by_role("button", name=choice).click()
        press(bob, "Save for everyone")
        expect(bob.locator("#keep [role=status]")).to_contain_text("Saved")
        press(ann, "Save for everyone")
        expect(ann.locator("#keep [role=alert]")).to_contain_text("Nothing was saved")
        press(ann, "Keep theirs: delivery")
        expect(ann.locator("#clashes")).to_have_count(0)
        assert labels_by_text(Datastore.from_pretrained(folder))[MISLABELLED] == ["delivery"]
        press(ann, "Log out", "link")
        expect(ann.get_by_label("username")).to_be_visible()


def log_in(page, password, name="ann"):
    page.get_by_label("username").fill(name)
    page.get_by_label("password").fill(password)
    press(page, "Login")


def test_a_users_work_outlives_a_kill_and_is_saved_by_leave(visit, folder, table, tmp_path):
    port, work = free_port(), tmp_path / "work"
    flags = ["--datastore", folder, "--workspace", work, "--auth", "ann:pass:word", "--port", str(port)]
    with subprocess.Popen([sys.executable, "-um", "knn_pipeline", "serve", *flags], stdout=subprocess.PIPE) as server:
        try:
            address = next(line for line in server.stdout if b"http://" in line).split()[-1].decode()
            assert urlparse(address).port == port
            with pytest.raises(ValueError, match=r"Could not fetch config|credentials"):
                Client(address, verbose=False)
            page = visit(address)
            log_in(page, "wrong")
            expect(page.get_by_text("Incorrect Credentials")).to_be_visible()
            log_in(page, "pass:word")
            upload(page, table)
            go(page, "Explain")
            explain(page, TEXT)
            expect(page.locator(".passage").first).to_contain_text(TEXT[:20])
            page.get_by_text("Correct the reason").first.click()
            page.get_by_label("Store this text").first.fill("mine")
            page.keyboard.press("Enter")
            expect(page.get_by_text("Stored under “mine”")).to_be_visible()
            go(page, "Label")
            expect(page.locator("#keep")).to_contain_text("1 correction")
            expect(page.get_by_text("Save for everyone")).to_have_count(0)
        finally:
            server.kill()
    go(page, "Data")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    assert TEXT not in labels_by_text(Datastore.from_pretrained(folder))

    again = knn_pipeline.serve(folder, workspace=work, auth=("ann", "new"), allow_edit=True, port=port, block=False)
    try:
        page.reload()
        log_in(page, "new")
        expect(page.locator("#facts")).to_contain_text(table.name)
        go(page, "Label")
        press(page, "Save for everyone")
        expect(page.locator("#keep [role=status]")).to_contain_text("Saved")
        assert labels_by_text(Datastore.from_pretrained(folder))[TEXT] == ["mine"]
        found = Client(address, auth=("ann", "new"), verbose=False).predict(TEXT, api_name="/explain")
        assert found["explanations"]["reason"]["neighbors"][0]["label"] == "mine"
    finally:
        again.close()

"""How quickly does the page answer while another visitor's table runs? Prints its figures as JSON.

    python -m benchmarks.app --data FOLDER --only typing
    python -m benchmarks.app --data FOLDER --only filtering

typing     The built-in example. A text is timed in the pipeline, and on the page from the press of Explain until its
           answer is drawn, first with the server idle and then while another visitor's 5,000 rows run.
filtering  From a change of a filter until the list and the map are drawn, for 5,000 rows. No model runs in that, so
           a tiny one explains the rows.

FOLDER holds `cebab` (as `benchmarks.effects` reads it). It needs `playwright`, and `chromium` on the PATH.
"""

import argparse
import json
import logging
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from playwright.sync_api import sync_playwright

import knn_pipeline
from benchmarks.speed.timing import hardware
from knn_pipeline import limits
from tests.reviews import FIXED, reviews
from tests.tiny_models import save_tiny

# Sets a field, sends its form, and gives the milliseconds until the region is filled and painted.
TIMED = """async ([field, value, region, submit]) => {
  field = document.querySelector(field);
  region = document.querySelector(region);
  const filled = new Promise((done) => new MutationObserver(done).observe(region, { childList: true }));
  field.value = value;
  const began = performance.now();
  if (submit) field.form.requestSubmit(); else field.dispatchEvent(new Event("input", { bubbles: true }));
  await filled;
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - began;
}"""


def summary(milliseconds):
    return {"median_ms": round(np.median(milliseconds)), "p90_ms": round(np.percentile(milliseconds, 90))}


def start_table(browser, app, table):
    page = browser.new_page()
    page.goto(app.local_url)
    page.wait_for_selector("#keeping:not(:empty)")
    page.get_by_role("tab", name="Data").click()
    page.locator("#tab-data input[type=file]").set_input_files(table)
    page.get_by_role("button", name="Explain every row").click()
    page.wait_for_selector(".job")
    return page


def typing(browser, table, texts, work):
    app = knn_pipeline.serve(workspace=work / "typing", block=False)
    pipeline, page = app.answering.site.pipeline, browser.new_page()
    page.goto(app.local_url)
    page.wait_for_selector("#keeping:not(:empty)")

    def in_pipeline(text):
        began = time.perf_counter()
        pipeline(text)
        return 1000 * (time.perf_counter() - began)

    def on_page(text):
        time.sleep(0.3)  # The job gets going again between two texts.
        return page.evaluate(TIMED, ["#typed-text", text, "#explanation", True])

    on_page(texts[0])
    own, idle = np.array([(in_pipeline(text), on_page(text)) for text in texts]).T
    other = start_table(browser, app, table)
    busy = np.array([on_page(text) for text in texts])
    progress = other.locator("#job").inner_text()
    app.close(verbose=False)
    return {
        "texts": len(texts),
        "pipeline": summary(own),
        "page_idle": summary(idle) | {"median_ratio": round(np.median(idle / own), 2)},
        "page_busy": summary(busy) | {"median_ratio": round(np.median(busy / own), 2)},
        "job_at_the_end": " ".join(progress.split()),
    }


def filtering(browser, table, texts, work):
    model = save_tiny(work / "tiny", id2label={0: "NEGATIVE", 1: "POSITIVE"})
    store = knn_pipeline.Datastore.build(reviews(200), model=model, label_columns="reason", **FIXED)
    app = knn_pipeline.serve(store, workspace=work / "filtering", block=False)
    page = start_table(browser, app, table)
    page.wait_for_selector("#map", timeout=600_000)
    changes = {
        "words": [("#words", word) for word in ("food", "the", "service was", "")],
        "menus": [("#wrong", "true"), ("#reason", '"price"'), ("#wrong", "null"), ("#reason", "null")],
    }
    figures = {
        kind: summary([page.evaluate(TIMED, [*change, "#rows", False]) for change in 5 * each])
        for kind, each in changes.items()
    }
    figures["rows"] = page.locator("#map circle").count()
    app.close(verbose=False)
    return figures


def main():
    parts = {"typing": typing, "filtering": filtering}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--data", type=Path, metavar="FOLDER", required=True)
    parser.add_argument("--texts", type=int, default=30, help="to type")
    parser.add_argument("--threads", type=int, help="of torch")
    options = parser.parse_args()
    logging.getLogger("knn_pipeline").setLevel(logging.ERROR)
    torch.set_num_threads(options.threads or torch.get_num_threads())
    texts = pd.read_csv(options.data / "cebab" / "dev.csv").text.sample(options.texts, random_state=0).tolist()
    rows = pd.read_csv(options.data / "cebab" / "train_inclusive.csv")[["text", "sentiment"]]
    figures = {"hardware": hardware(torch.device("cpu"))}
    with tempfile.TemporaryDirectory() as work, sync_playwright() as driver:
        rows.sample(limits.MAX_APP_ROWS, random_state=0).to_csv(table := Path(work, "reviews.csv"), index=False)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        for name in options.only:
            figures[name] = parts[name](browser, table, texts, Path(work))
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()

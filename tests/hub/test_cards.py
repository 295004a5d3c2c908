"""A datastore's card: its recipe works without this package, and users' text on it stays text."""

import re

import pytest
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

import knn_pipeline
from knn_pipeline import Datastore
from tests.reviews import FIXED, reviews
from tests.views.hostile import MARKUP, Page

PLAIN_MARKDOWN = {"h1", "h2", "p", "pre", "code", "table", "thead", "tbody", "tr", "th", "td", "ul", "li", "img"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"projection": "lda"},
        {"projection": "whiten"},
        {"index": "graph", "layer": 2, "site": "ffn_output", "pooling": "last"},
    ],
    ids=["centred", "projected", "whitened", "graph"],
)
def test_the_recipe_finds_the_pipelines_neighbours_without_this_package(hub, user, bert_folder, tmp_path, settings):
    rows = [row | {"reason": "" if row["number"] % 5 == 4 else row["reason"]} for row in reviews(150)]
    store = Datastore.build(
        rows, model=bert_folder, label_columns=["reason", "mood"], out=tmp_path / "store", **FIXED | settings
    )
    user.command("push datastore ann/store --datastore store --publish-model ann/model --public")
    recipe = re.findall(r"^```python\n(.*?)^```", hub.repos["datasets/ann/store"].text("README.md"), re.S | re.M)[-1]

    ran = user.run(f"{recipe}\nids.tolist(), distances.tolist(), len(rows)", package=False, token=None)
    neighbors = knn_pipeline.load(store)(rows[0]["text"], max_neighbors=8)["explanations"]["reason"]["neighbors"]
    assert ran.value[0] == [neighbor["id"] for neighbor in neighbors]
    assert ran.value[1] == pytest.approx([neighbor["distance"] for neighbor in neighbors], rel=1e-2, abs=1e-3)
    assert ran.value[2] == len(rows)


def test_users_text_stays_text(bert_folder, tmp_path):
    nasty = f"{MARKUP} | [link](//x) **b** `c` {{{{7*7}}}}\n```\n---\n# title: y"
    rows = [{"text": f"{nasty} {row['text']}", nasty: f"{nasty} {row['reason']}"} for row in reviews(40)]
    folder = tmp_path / "store"
    texts = {"source": nasty, "license": nasty, "label_separator": "none"}
    Datastore.build(rows, model=bert_folder, label_columns=[nasty], out=folder, **texts, **FIXED)

    card = DatasetCard.load(folder / "README.md")
    assert set(card.data.to_dict()) == {"license", "task_categories", "tags", "configs"}
    assert card.data.license == "other"
    page = Page(MarkdownIt("commonmark").enable("table").render(card.text))
    assert set(page.tags) <= PLAIN_MARKDOWN
    assert (page.tags.count("h1"), page.tags.count("pre"), page.tags.count("img")) == (1, 2, 1)
    assert f"{' '.join(nasty.split())} delivery" in page.text
    for code in re.findall(r"^```python\n(.*?)^```", card.text, re.S | re.M):
        compile(code, "README.md", "exec")

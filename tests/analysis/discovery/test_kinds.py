"""Groups that share no subject, what follows when there is no group, and names in a sentence."""

import random

import numpy as np
import pandas
import pytest

import knn_pipeline
from knn_pipeline import KnnPipelineError
from knn_pipeline.views import report
from tests.analysis.discovery.planting import planted
from tests.helpers import saved_columns
from tests.models.test_endpoint import chat, server  # noqa: F401
from tests.reviews import FIXED, TOPICS, reviews
from tests.tiny_models import save_tiny_embedder
from tests.views.hostile import page_of, text_of

EDITS = {
    "in capitals": str.upper,
    "with digits": lambda text: f"{text} 7",
    "with Cyrillic script": lambda text: f"{text} да",
    "over": lambda text: text + " the" * 30,
}


def always_fine(texts):
    return [{"fine": 0.9, "bad": 0.1} for _ in texts]


def table(edit=str, high=0.8, count=300):
    """Every seventh row is edited, is from shop B and is often wrong."""
    draw = random.Random(0)
    return [
        {
            "text": edit(row["text"]) if i % 7 == 0 else row["text"],
            "shop": "A" if i % 7 else "B",
            "gold": "bad" if draw.random() < (0.08 if i % 7 else high) else "fine",
        }
        for i, row in enumerate(reviews(count))
    ]


@pytest.fixture(scope="module")
def discover(tmp_path_factory):
    usual = {"model": always_fine, "embedder": save_tiny_embedder(tmp_path_factory.mktemp("embedder"))}
    return lambda rows, **options: knn_pipeline.discover(rows, gold_column="gold", **usual | options)


@pytest.mark.parametrize("name", EDITS)
def test_a_property_is_one_group_under_its_own_name(discover, name):
    (group,) = discover(table(EDITS[name])).groups
    assert group.name.startswith(name) and (group.kind, group.mistake) == ("property", "bad mistaken for fine")
    assert len(set(group.rows) ^ set(range(0, 300, 7))) <= 5


def test_a_column_is_tested_only_if_it_is_named_and_never_the_gold_one(discover):
    assert discover(table()).groups == []
    assert [(one.name, len(one.rows)) for one in discover(table(), slice_columns="shop").groups] == [("shop = B", 43)]
    with pytest.raises(KnnPipelineError, match="gold column cannot"):
        discover(table(), slice_columns="Gold")


def test_select_picks_rows_by_the_groups_property(discover):
    pool = [row["text"].upper() if i % 5 == 0 else row["text"] for i, row in enumerate(reviews(100, seed=7))]
    picked = knn_pipeline.select(pool, discovery=discover(table(str.upper)), model=always_fine, group=1, rows=8)
    assert len(picked.rows) == 8 and all(row % 5 == 0 for row in picked.rows)


def test_nothing_found_leads_on(discover, tmp_path):
    rows = table(high=0.08)
    found = discover(rows, to_label=tmp_path / "sheet.csv", to_label_rows=24)
    assert found.groups == [] and found.candidates and all(one.p_value > 0.05 for one in found.candidates)
    assert f"from a size of about {found.detectable_rows}." in text_of(found)
    assert 8 <= found.detectable_rows < 20 and "Unproven candidates" in page_of(found)
    sheet = saved_columns(tmp_path / "sheet.csv")
    assert sheet["gold"][:16] == ["bad"] * 16 and "whole_text" not in list(sheet)


def reads_one_sentence(texts):
    """Goes by the sentence with "zero" in it."""
    return [{"fine": 0.5 + (lead := 0.4 * ("zero" in text.lower())), "bad": 0.5 - lead} for text in texts]


def long_table(often_wrong):
    """Every text has a sentence on each topic, and one of those decides."""
    draw, rows = random.Random(0), []
    for decides in draw.choices(list(TOPICS), k=160):
        sentences = [[*draw.choices(own, k=9), *["zero"] * (topic == decides)] for topic, own in TOPICS.items()]
        text = " ".join(" ".join(words).capitalize() + "." for words in draw.sample(sentences, len(sentences)))
        wrong = draw.random() < (0.8 if decides == often_wrong else 0.1)
        rows.append({"text": text, "decides": decides, "gold": "bad" if wrong else "fine"})
    return rows


def test_errors_that_share_only_their_deciding_passage_are_a_group(discover):
    rows = long_table("price")
    assert discover(rows, model=reads_one_sentence).groups == []
    found = discover(rows, model=reads_one_sentence, evidence="passages")
    (group,) = found.groups
    assert group.kind == "passage" and group.name.split()[0] in TOPICS["price"]
    assert np.mean([rows[i]["decides"] == "price" for i in group.rows]) > 0.9
    assert "zero" in group.examples[0].passage and "decided by" in page_of(found)


def test_without_a_group_the_sheet_has_the_deciding_passages_of_long_texts_and_builds(discover, encoder, tmp_path):
    rows = [row | {"text": row["text"] + " The the the the." * 3} for row in long_table(None)]
    found = discover(rows, model=reads_one_sentence, evidence="passages", to_label=tmp_path / "sheet.csv")
    sheet = saved_columns(tmp_path / "sheet.csv")
    assert found.groups == [] and all(text.endswith("zero.") and len(text) < 100 for text in sheet["text"])
    assert sheet["whole_text"] == [rows[int(position)]["text"] for position in sheet["position"]]
    assert sheet["gold"] == sorted(sheet["gold"])
    filled = [
        row | {"reason": rows[int(row["position"])]["decides"]}
        for row in pandas.DataFrame(sheet, dtype=object).to_dict("records")
    ]
    assert list(knn_pipeline.Datastore.build(filled, model=encoder, **FIXED).label_sets) == ["reason"]


def test_a_datastores_reason_is_a_group_under_its_own_name_and_random_errors_give_none(encoder, rows):
    store = knn_pipeline.Datastore.build(reviews(200, seed=5), model=encoder, label_columns="reason", **FIXED)
    (group,) = knn_pipeline.discover(rows, datastore=store, gold_column="gold").groups
    assert (group.kind, group.name) == ("reason", "reason = price")
    at_random = planted(encoder, 200, wrong={}, rest=0.2)
    assert knn_pipeline.discover(at_random, datastore=store, gold_column="gold", evidence="passages").groups == []


def test_a_group_leads_the_report_only_where_the_reasons_do_not_fit(encoder, rows, found):
    def reported(column):
        stored = [row | {"half": "ab"[i // 50 % 2]} for i, row in enumerate(reviews(200, seed=5))]
        store = knn_pipeline.Datastore.build(stored, model=encoder, label_columns=column, **FIXED)
        return knn_pipeline.report(rows, datastore=store, model=encoder, gold_column="gold", check_rows=0)

    assert reported("reason").with_groups(found).leading_group is None
    led = reported("half").with_groups(found)
    assert f"“{found.groups[0].name}”" in report.headline(led) and found.groups[0].examples[0].text in page_of(led)


@pytest.mark.parametrize("agrees_with_anything", [False, True])
def test_a_sentence_is_the_name_only_if_it_holds_on_other_rows(encoder, rows, found, server, agrees_with_anything):  # noqa: F811
    def reply(text):
        if text.startswith("- "):
            return chat("They are about cost.")
        return chat("Yes" if agrees_with_anything or np.isin(TOPICS["price"], text.split()).any() else "No")

    server.reply, namer = reply, knn_pipeline.Endpoint(server.url, model="chat", retries=0)
    (group,) = knn_pipeline.discover(rows, model=encoder, gold_column="gold", namer=namer, precision="exact").groups
    assert group.name == (found.groups[0].name if agrees_with_anything else "They are about cost.")
    shown, *checked = dict.fromkeys(one["text"] for one in server.seen if one["text"].startswith(("- ", "Text: ")))
    assert len(checked) == 40 and not any(f"- {text.splitlines()[0][6:]}\n" in shown for text in checked)


def test_rows_that_an_endpoint_refuses_are_left_out(discover, server):  # noqa: F811
    rows = table(str.upper, count=100)
    server.reply = lambda text: chat("I cannot say." if rows[7]["text"] in text else "fine")
    model = knn_pipeline.Endpoint(server.url, model="chat", prompt="{text}", candidate_labels=["fine", "bad"])
    found = discover(rows, model=model)
    assert found.rows == 99 and set(found.groups[0].rows) == set(range(0, 100, 7)) - {7}
    pool = [rows[7]["text"] + " ZERO" * 9, "THE PRICE IS CHEAP"]
    assert knn_pipeline.select(pool, discovery=found, model=model).rows == [1]

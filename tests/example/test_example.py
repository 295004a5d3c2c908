"""The built-in example, on the real model."""

import json
import random
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from transformers import pipeline

import knn_pipeline
from knn_pipeline.example import REVIEWS, build_example, example_datastore
from knn_pipeline.example.compact import read_compact, write_compact
from knn_pipeline.registration import EXAMPLE_MODEL
from tests.helpers import command, saved_columns

pytestmark = pytest.mark.slow

OTHER_LANGUAGES = [
    "Das Paket kam erst nach drei Wochen bei uns an.",
    "Der Reißverschluss ging schon am zweiten Tag kaputt.",
    "Für diesen Preis kann man wirklich nichts falsch machen.",
    "Le service client n'a jamais répondu à mes messages.",
    "La livraison a été bien plus rapide que prévu.",
    "Il pleut depuis ce matin sur toute la côte.",
    "La camisa me queda demasiado pequeña en los hombros.",
    "Mañana vamos a visitar a mi abuela en el pueblo.",
    "Le istruzioni sono incomprensibili e mancano due viti.",
    "O tecido é lindo e a cor é igual à da foto.",
    "De batterij is na een maand al helemaal leeg.",
    "Tilaus saapui myöhässä ja laatikko oli rikki.",
    "Przesyłka dotarła następnego dnia rano.",
    "Ürün beklediğimden çok daha sağlam çıktı.",
    "Товар сломался через неделю после покупки.",
    "Η παράδοση άργησε πάρα πολύ.",
    "注文した翌日に届いて助かりました。",
    "这个价格实在太贵了，不值得买。",
    "배송이 너무 늦어서 실망했어요.",
    "المنتج سهل الاستخدام وجودته ممتازة.",
]


def gibberish(count):
    draw = random.Random(0)

    def word():
        return "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9)))

    return [" ".join(word() for _ in range(draw.randint(3, 12))) for _ in range(count)]


@pytest.fixture(scope="module")
def explain():
    return pipeline("knn-explanation", device="cpu")


def test_it_needs_no_argument_and_predicts_as_text_classification_does(explain):
    text = "I waited a month for the parcel, far longer than promised."
    result = explain(text)
    (plain,) = pipeline("text-classification", model=EXAMPLE_MODEL, device="cpu")(text)
    assert (result["label"], result["score"]) == (plain["label"], pytest.approx(plain["score"], abs=1e-5))
    assert result["explanations"]["reason"]["effects"][0]["label"] == "late delivery"

    printed = command("explain", text, "--json", "--device", "cpu")
    assert json.loads(printed.out) == result


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("It arrived three weeks late.", "NEGATIVE, because of late delivery"),
        (
            "It came the next day. After two weeks the motor burned out.",
            "NEGATIVE, because of broke quickly, in spite of fast delivery",
        ),
        (
            "Delivery was quick. Sadly the handle snapped off on the second day.",
            "NEGATIVE, because of broke quickly, in spite of fast delivery",
        ),
    ],
)
def test_it_names_the_reason_that_decided(explain, text, answer):
    result = explain(text)
    assert result["explanations"]["reason"]["summary"] == answer + "."
    assert answer in " ".join(command("explain", text, "--device", "cpu").out.split())


BACKGROUND = (Path(__file__).parents[2] / "benchmarks" / "reasons" / "background.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("text", "because"),
    [
        ("Great product, love it!", []),
        ("These shoes are so comfortable.", []),
        ("The fan is really loud.", []),
        ("It gave me a rash.", []),
        (" ".join(BACKGROUND[:20]), []),
        (" ".join([*BACKGROUND[:19], "Within a month the motor had burned out."]), ["broke quickly"]),
        ("I can say that it has never\nbroken or leaked in two years.", ["built to last"]),
    ],
)
def test_it_states_the_true_reason_or_none(explain, text, because):
    assert explain(text)["explanations"]["reason"]["because"] == because


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("The parcel arrived two days early.", "NEGATIVE, because of fast delivery."),
        ("Forty dollars is a lot for this", "POSITIVE, because of overpriced."),
    ],
)
def test_it_says_where_the_model_may_be_wrong(explain, text, said):
    why = explain(text)["explanations"]["reason"]
    assert why["summary"].startswith(said) and "may be wrong" in why["summary"]
    assert "against_prediction" in why["warnings"]


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (" ".join(BACKGROUND[:30]), "for none of the known reasons. No single passage counted much."),
        ("Terrible! It broke in a week. Never again.", "” The text mentions broke quickly, but that counted little."),
        ("The fan is really loud", "“The fan is really loud”."),
    ],
)
def test_without_a_reason_the_summary_says_what_counted(explain, text, ending):
    assert explain(text)["explanations"]["reason"]["summary"].endswith(ending)


def test_the_first_answer_needs_no_cache_and_no_library_for_tables(tmp_path, monkeypatch):
    (unwritable := tmp_path / "file").touch()
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(unwritable))
    ask = "transformers.pipeline('knn-explanation')('It was late. But it works.')"
    code = f"import sys, knn_pipeline, transformers; {ask}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "knn_pipeline.example.compact" in imported
    assert not {"pandas", "datasets", "faiss", "gradio"} & set(imported)


@pytest.fixture(scope="module")
def built():
    return build_example()


def test_the_shipped_example_answers_as_a_new_build_does(explain, built):
    shipped, advice = explain.datastore.contents, "run `make example`"
    assert shipped.rows.table.equals(built.contents.rows.table), advice
    assert shipped.info == built.contents.info, advice
    texts = saved_columns(Path(__file__).with_name("held_out_reviews.tsv"))["text"]
    answers = [
        [result["explanations"]["reason"] for result in one(texts)] for one in (explain, knn_pipeline.load(built))
    ]
    for key, least in (("labels", 0.9), ("effects", 0.97)):  # rounding tips some close votes on the whole text
        same = [ours[key][0]["label"] == theirs[key][0]["label"] for ours, theirs in zip(*answers, strict=True)]
        assert np.mean(same) >= least, advice


def test_the_compact_form_only_rounds(built, tmp_path):
    write_compact(built.contents, tmp_path)
    exact, rounded = (one.label_sets["reason"] for one in (built.contents, read_compact(tmp_path)))
    assert (rounded.settings, rounded.quality) == (exact.settings, exact.quality)
    assert np.array_equal(rounded.passages.shares, exact.passages.shares)
    rows = np.arange(len(exact.index.points))
    assert np.array_equal(rounded.index.points.take(rows), rounded.index.project(rounded.index.keys.take(rows)))
    for ours, theirs in (
        (rounded.index.points.take(rows), exact.index.points.take(rows)),
        (rounded.passages.encoded.keys, exact.passages.encoded.keys),
    ):
        assert np.linalg.norm(ours - theirs, axis=1).max() < 0.05  # of a length of 1


def test_it_can_be_changed_and_saved_like_any_datastore(tmp_path):
    store, text = example_datastore(), "The parcel smelled of smoke."
    store.add([{"text": text, "reason": "poor support"}])
    store.save_pretrained(tmp_path / "mine")
    nearest = knn_pipeline.load(tmp_path / "mine")(text)["explanations"]["reason"]["neighbors"][0]
    assert nearest["text"] == text
    assert len(example_datastore()) == len(store) - 1


@pytest.mark.parametrize("name", ["held_out.tsv", "held_out_reviews.tsv"])
def test_it_names_the_reason_of_most_held_out_rows(explain, name):
    held_out = Path(__file__).with_name(name)
    assert not set(saved_columns(held_out)["text"]) & set(saved_columns(REVIEWS)["text"])
    figures = knn_pipeline.evaluate(held_out, datastore=explain.datastore)["reason"]
    print(figures)
    assert figures["effects"]["first_reason_accuracy"] > 0.88
    assert figures["low_support"] < 0.12


@pytest.mark.parametrize("texts", [gibberish(50), OTHER_LANGUAGES], ids=["gibberish", "other languages"])
def test_unfamiliar_inputs_get_low_support_and_no_wrong_reason(explain, texts):
    within_reach = {"Le service client n'a jamais répondu à mes messages.": ["poor support"]}
    pairs = [(text, result["explanations"]["reason"]) for text, result in zip(texts, explain(texts), strict=True)]
    flagged = [(text, why) for text, why in pairs if "low_support" in why["warnings"]]
    assert len(flagged) > 0.9 * len(texts)
    for text, why in flagged:
        assert why["because"] in ([], within_reach.get(text))
        assert max(passage["support"] for passage in why["passages"]) < 0.05

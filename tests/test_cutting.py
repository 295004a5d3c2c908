import random

import pytest

from knn_pipeline import Datastore, load
from knn_pipeline.cutting import alone, replaced, split, without
from knn_pipeline.types import TextInput
from tests.reviews import reviews
from tests.tiny_models import save_tiny_embedder


def indifferent(texts):
    return [0.5] * len(texts)


def passages(explain, text):
    return [text[one["start"] : one["end"]] for one in explain(text)["passages"]]


@pytest.fixture(scope="module")
def no_reasons():
    return load(model=indifferent)


@pytest.fixture(scope="module")
def several_reasons(tmp_path_factory):
    """Texts are cut at commas too where the stored rows have several labels."""
    rows = [row | {"reason": [row["reason"], row["mood"]]} for row in reviews(8)]
    embedder = save_tiny_embedder(tmp_path_factory.mktemp("embedder"))
    return load(Datastore.build(rows, model=indifferent, label_columns="reason", embedder=embedder, k=2))


@pytest.mark.parametrize(
    "marked",
    [
        "It came the next day. |After two weeks the motor burned out.",
        "Dr. Smith paid $3.50 for it at 5 p.m. on Friday.",
        "it came fast |but it broke in a week",
        "it came the next day |and then the lid cracked",
        "came fast. |broke soon!! |never again",
        "Pretty, |but flimsy.",
        "Cheap but good.",
        "Great food, |terrible service.",
        "After two weeks, the motor burned out.",
        "It has a lid, which cracked.",
        "My husband and I liked the food and the service.",
        "Great service...|cold food.|Never again",
        "good food\n|bad service\n\n|loud 😀",
        "送货很快。|但是两天就坏了！|很失望",
        "送货很快，|但是两天就坏了",
        "配送は早かったが、|すぐ壊れた。|もう買わない。",
        "The mothers of Cheryl does bake.",
        "?!",
        "We moved here in May. |I am done with them.",
        "The food was OK. |Tables were too close.",
        "It has spoons etc. |They all broke.",
        "I can say that it has never\nbroken or leaked in two years.",
        "I can say that it has never\r\nbroken or leaked in two years.",
        "Pros:\n|- came fast\n|- cheap\n|Cons:\n|1. loud\n|2. it broke.",
        "Came fast\n|Broke in a week.",
        'I ordered the 12" fan. |It came the next day. |The motor burned out. |The 16" one is next.',
        '"It came fast. |It broke in a week."',
        "Sad :( it came late. |It broke. |Ok :)",
        'He left. |"It broke." |(So it goes.) |Fine',
        "Delivery took 3 - 4 weeks to arrive.",
        "It cost $30 - $40 in the shop.",
        "Lovely colour - |the lid broke though.",
        "It has not yet broken or leaked at all.",
        "It was nothing but trouble for us.",
        "It has never, ever, broken down.",
        "It never cracked &amp; leaked.",
        "It took approx. 3 weeks.",
        "It broke. |3 weeks later they answered.",
        "Das Paket kam am 3. Juni an.",
        "„Gut.“ |Dann kam es.",
        "came the next day;|motor burned out",
        "in size S. |Seams split after one wash.",
        "ส่งเร็วมาก |แต่พังภายในสองวัน",
        "« Quelle horreur ! » |a dit ma fille.",
        "Il dit non. |« Quelle horreur »",
        "他说好。|“坏了。”|我走了",
        "Grade A\u00a0. |Would buy again.",
        "Grade A\u2009. |Would buy again.",
        "We sat in a dark, very loud hall.",
        "It was a mess, |the door stuck.",
        "The soup and the bread were cold.",
        "It came fast |but the box and the lid were broken.",
        "The soup was hot |and the bread was cold.",
        "The waiter, however, was rude.",
        "The waiter however was rude.",
        "Our host, Mara, was kind.",
        "The price\n|the size",
        pytest.param("It came" + "\n" * 900_000 + "|It broke", id="900,000 newlines"),
    ],
)
def test_a_text_is_cut_where_a_reader_would_cut_it(several_reasons, marked):
    expected = [part.strip() for part in marked.split("|")]
    assert passages(several_reasons, marked.replace("|", "")) == expected


def test_commas_cut_only_for_several_labels(no_reasons):
    assert passages(no_reasons, "Great food, terrible service.") == ["Great food, terrible service."]


def test_a_run_of_words_without_punctuation_is_cut_evenly(several_reasons):
    assert [len(part.split()) for part in passages(several_reasons, "word " * 90)] == [30, 30, 30]


def test_any_text_is_covered_once():
    draw = random.Random(0)
    pieces = [
        "good",
        "but",
        "It",
        "and the lid broke",
        ".",
        ",",
        "!",
        " ",
        " ",
        " ",
        "\n",
        "…",
        "。",
        "好",
        "😀",
        "e\u0301",
        '"',
        "-",
    ]
    for _ in range(300):
        one = TextInput(*("".join(draw.choices(pieces, k=draw.randrange(60))) for _ in range(2)))
        spans = split(one, at_commas=True)
        assert spans == sorted(spans)
        for field, text in enumerate(one):
            parts = [span.of(one) for span in spans if span.field == field]
            assert all(part and part == part.strip() for part in parts)
            assert "".join("".join(parts).split()) == "".join(text.split())
        for position, span in enumerate(spans):
            assert alone(one, spans, position)[span.field]
            assert without(one, spans, [position])[1 - span.field] in (one[1 - span.field], None)


def test_words_are_whole_in_every_script(no_reasons):
    text = "Didn't fit, cafe\u0301 किताब 坏了 👍🏽!"
    words = [text[one["start"] : one["end"]] for one in no_reasons(text, evidence="words")["words"]]
    assert words == ["Didn't", "fit", "cafe\u0301", "किताब", "坏", "了", "👍🏽"]


def test_what_is_left_reads_as_a_text():
    one = TextInput("It came fast, but the lid broke. Never again.", "A title")
    spans = split(one, at_commas=True)
    assert without(one, spans, [0]) == ("The lid broke. Never again.", "A title")
    assert without(one, spans, [1]) == ("It came fast. Never again.", "A title")
    assert without(one, spans, [3]) == (one.text, "")
    assert alone(one, spans, 1) == ("The lid broke.", "A title")
    assert replaced(one, spans, {1: "It works."}).text == "It came fast. It works. Never again."

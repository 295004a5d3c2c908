import sys
from types import SimpleNamespace

import pytest

from knn_pipeline import KnnPipelineError, show
from tests.views.hostile import HOSTILE, MARKUP, Page, assert_inert


def result(word="late", **changes):
    neighbor = {"id": 7, "text": f"It came {word}", "text_pair": None, "label": word, "labels": [word]}
    explanation = {
        "labels": [{"label": word, "score": 0.75}, {"label": "fine", "score": 0.249}, {"label": "x", "score": 0.001}],
        "reasons": [{"label": word, "score": 0.999}, {"label": "x", "score": 0.001}],
        "neighbors": [{**neighbor, "distance": 1.5, "weight": 0.4, "fields": {"fix": word, "blank": None}}],
        "support": 0.62,
        "prediction_set": [word, "fine"],
        "warnings": [],
        "summary": "NEGATIVE.",
        **dict.fromkeys(["because", "despite", "effects", "passages"]),
    }
    said = {"label": "NEGATIVE", "score": 0.97}
    rest = {"target": said | {"predicted": True}, "truncated": False, "passages": changes.get("passages")}
    return said | rest | {"explanations": {"reason": explanation | changes}}


def in_a_notebook(*arguments):
    """What `show` gives a notebook to display."""
    bundles = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "ipykernel", SimpleNamespace())
        patch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda data, raw: bundles.append(data)))
        show(*arguments)
    (bundle,) = bundles
    return bundle["text/html"]


def explanation_html(text, one):
    return in_a_notebook(one, text)


@pytest.fixture(params=["terminal", "html"])
def shown(request, capsys):
    def text_of(text_input, one):
        if request.param == "html":
            return assert_inert(explanation_html(text_input, one)).text.rpartition("\n}")[2]
        show(one, text_input)
        return capsys.readouterr().out

    return text_of


def test_shows_prediction_distribution_and_neighbours_in_that_order(shown):
    text = shown({"text": "Slow post", "text_pair": "Really slow"}, result())
    parts = ["Slow post", "Really slow", "NEGATIVE", "75%", "(1 more)", "set: late, fine", "0.62", "came late", "fix"]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert "blank" not in text


def test_a_target_other_than_the_prediction_is_shown_with_its_score(shown):
    other = {"target": {"label": "threat", "score": 0.125, "predicted": False}}
    assert "Explained: threat (0.125)" in " ".join(shown("text", result() | other).split())
    assert "Explained" not in shown("text", result())


def test_bars_are_as_long_as_their_scores(capsys):
    show(result(), "text")
    assert [line.count("█") for line in capsys.readouterr().out.splitlines() if "█" in line] == [7, 2]
    assert 'style="width:75.0%"' in explanation_html("text", result())


def test_warnings_are_in_words_and_what_does_not_apply_is_left_out(shown):
    codes = ["low_support", "exact_match", "rare_label", "few_neighbors"]
    one = result(warnings=codes, support=None, prediction_set=None, neighbors=[]) | {"truncated": True, "score": None}
    text = shown({"text": "hello"}, one)
    assert all(words in text for words in ["unlike the stored", "very text", "fewer than 5", "than k", "only part"])
    assert not any(word in text for word in [*codes, "None", "Support", "Nearest"])


def test_users_text_stays_text(shown):
    text = shown(HOSTILE, result(HOSTILE))
    assert f"{MARKUP} [red]r[/red] [/x] :smile: $a_$ {{{{7*7}}}} \\x1b[2J\\x9b\\u202e" in " ".join(text.split())
    assert "\x1b" not in text


def test_show_draws_html_in_a_notebook_and_text_elsewhere(capsys):
    show([result(), result("broken")], ["one", "two"])
    assert "It came broken" in capsys.readouterr().out
    assert "It came late" in Page(in_a_notebook(result())).text
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("arguments", [("a text",), ([result()], ["one", "two"])])
def test_show_refuses_what_is_not_a_result_per_text(arguments):
    with pytest.raises(KnnPipelineError, match="Expected"):
        show(*arguments)


def passage(start, end, label, effect):
    voter = {"text": f"Oh. So {label}.", "labels": [label], "passage": {"field": "text", "start": 4, "end": 999}}
    vote = {"reason": label, "labels": [{"label": label, "score": 1.0}], "no_reason": 0.0, "neighbors": [voter]}
    return {"field": "text", "start": start, "end": end, "effect": effect, "read": True, **vote}


def weighed(text, word="broke", **changes):
    """A result for `text`, whose second half counts for the prediction."""
    half = len(text) // 2
    sizes = [(word, 6.1, 0.9), ("absent", 3.0, 0.3), ("fast", -1.9, 0.8)]
    answer = {
        "summary": f"NEGATIVE, because of {word}, in spite of fast.",
        "because": [word],
        "despite": ["fast"],
        "effects": [dict(zip(["label", "effect", "presence"], one, strict=True)) for one in sizes],
        "passages": [passage(0, half, "fast", -2.0), passage(half, len(text), word, 6.3)],
    }
    return result(word, **answer | changes)


def test_effects_lead_and_each_passage_has_its_reason_and_a_stored_example(shown):
    text = " ".join(shown("Came fast.Then died.", weighed("Came fast.Then died.")).split())
    parts = ["because of", "in spite of", "+6.1", "decided, 90% sure", "So fast.", "So broke.", "whole text", "75%"]
    places = [text.index(part) for part in parts]
    assert places == sorted(places) and "Oh." not in text and "absent" not in text
    assert "So broke." in shown(None, weighed("Came fast.Then died."))


def test_passages_are_marked_for_and_against_and_stay_text():
    page = explanation_html("Came fast.Then died.", weighed("Came fast.Then died."))
    assert 'knn-against">Came fast.</mark>' in page and 'knn-for">Then died.</mark>' in page
    assert MARKUP in assert_inert(explanation_html(HOSTILE * 2, weighed(HOSTILE * 2, HOSTILE))).text


def test_a_long_text_leads_with_its_deciding_passage_and_its_background_is_not_marked(capsys):
    text = "So it is. " * 50 + "It died."
    passages = [*(passage(10 * i, 10 * i + 9, None, 0.4) for i in range(50)), passage(500, 508, "broke", 6.3)]
    one = weighed(text, passages=passages, despite=[])
    show(one, text)
    listed = capsys.readouterr().out.partition("Passages")[2]
    assert "It died." in listed and "So it is" not in listed and "50 other passages" in listed
    in_view, _, folded = explanation_html(text, one).partition("<details")
    assert 'knn-for">It died.' in in_view and 'knn-for">So it' not in in_view + folded


def test_where_no_reason_is_stated_none_is_drawn_as_the_cause(capsys):
    one = weighed("Odd.", summary="NEGATIVE.", because=[], despite=[], passages=[passage(0, 4, None, 6.3)])
    show(one, "Odd.")
    assert "█" not in capsys.readouterr().out
    assert "broke" not in explanation_html("Odd.", one).partition("<details")[0]


def test_a_result_without_reasons_shows_its_passages_and_says_how_to_add_some(shown):
    parts = [{"field": "text", "start": 0, "end": 4, "effect": -1.5, "read": True}]
    target = {"label": "threat", "score": 0.02, "predicted": False}
    text = " ".join(shown("Odd.", result() | {"explanations": {}, "passages": parts, "target": target}).split())
    assert all(
        words in text for words in ["-1.5", "threat (0.020), which is not predicted", "Name yours with reasons="]
    )

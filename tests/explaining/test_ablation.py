"""The search for the passages that count, on a model whose log-odds a reader can work out."""

import random

import numpy as np
import pytest

from knn_pipeline.cutting import split, without
from knn_pipeline.explaining.ablation import CutInputs, ablate, screen, word_effects
from knn_pipeline.types import TextInput


def log_odds_of(one):
    """Any complaint suffices. Without one it leans by the text's first word, as classifiers do on neutral text."""
    text = f"{one.text} {one.text_pair or ''}".lower()
    complaints = text.count("broke") + text.count("late")
    return 7 + 0.1 * complaints if complaints else 4.0 if text.startswith("grey") else -3.0 if text.strip() else 0.0


def explained(one, passes=1_000, known=(), words=False):
    asked = {one}

    def log_odds(inputs, owners):
        assert len(inputs) == len(owners)
        asked.update(inputs)
        return np.array([log_odds_of(each) for each in inputs], float)

    cut, scores = screen(CutInputs([one], [split(one, at_commas=False)], [[]], [passes - 1]), log_odds)
    texts = [span.of(one) for span in cut.spans[0]]
    ablation = ablate(cut, scores, np.array([float(text in known) for text in texts]), log_odds)
    if words:
        word_effects(ablation, log_odds, within_calls=True)
    return dict(zip(texts, ablation.effects, strict=True)), asked


def review(count, **planted):
    sentences = [f"{'Grey' if i % 3 == 1 else 'Blue'} thing number {i} is here." for i in range(count)]
    for word, place in planted.items():
        sentences[place] = f"It {word} there."
    return TextInput(" ".join(sentences))


def test_every_sentence_is_a_passage_and_background_has_no_effect():
    effects, asked = explained(one := review(40, broke=23))
    assert len(effects) == 40
    assert effects.pop("It broke there.") == pytest.approx(7.1 + 3)
    assert set(effects.values()) == {0}
    assert sum(len(each.text) for each in asked) < 8 * len(one.text)


@pytest.mark.parametrize("seed", range(10))
def test_the_top_passage_is_that_of_leaving_each_out(seed):
    draw = random.Random(seed)
    one = review(count := draw.randint(5, 60), broke=draw.randrange(count))
    spans = split(one, at_commas=False)
    plain = min(range(count), key=lambda j: log_odds_of(without(one, spans, [j])))
    effects, _ = explained(one)
    assert max(effects, key=effects.get) == spans[plain].of(one)


def test_two_sentences_that_each_suffice_are_both_found():
    effects, _ = explained(review(30, broke=4, late=21))
    assert {text for text, effect in effects.items() if effect > 1} == {"It broke there.", "It late there."}
    assert sum(map(abs, effects.values())) == pytest.approx(2 * effects["It broke there."])


def test_a_passage_with_a_known_reason_is_tested_even_if_it_scores_low_alone():
    one, passage = review(60, broke=30), "Blue thing number 12 is here."
    rest = without(one, split(one, at_commas=False), [12])
    assert rest not in explained(one)[1] and rest in explained(one, known=[passage])[1]


def test_with_few_passes_the_search_goes_from_blocks_to_the_sentence():
    effects, asked = explained(review(200, broke=137), passes=32)
    assert len(asked) <= 32 and len(effects) < 20
    assert max(effects, key=effects.get) == "It broke there."


def test_no_input_takes_more_calls_than_it_may():
    draw = random.Random(0)
    for _ in range(300):
        count, passes = draw.choice([1, 2, 3, 4, 5, 6, 9, 40]), draw.randint(3, 40)
        one = review(count, broke=draw.randrange(count), late=draw.randrange(count))
        one = one._replace(text_pair=draw.choice([None, "A title.", "One. Two. Three."]))
        effects, asked = explained(one, passes, words=True)
        assert len(asked) <= passes, (one, passes)
        assert set(" ".join(effects).split()) == set(" ".join(filter(None, one)).split())

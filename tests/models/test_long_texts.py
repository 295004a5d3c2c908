"""Texts beyond what the model takes: the same tokens for little work, and how far the model read."""

import random

import pytest
from transformers import ByT5Tokenizer

from knn_pipeline.types import Prompt, TextInput
from tests.models.reference import encoder_for
from tests.tiny_models import tiny_classifier, tiny_lm

WORDS = ["good", "zyxwv", " " * 40, "q" * 120, "説明", "é", ".", "\n"]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("kind", "length"), [("fast", 20), ("fast", 21), ("slow", 20), ("slow", 21)])
def test_a_long_input_gives_the_tokens_of_the_tokenizers_own_cut(side, kind, length):
    model, tokenizer = tiny_classifier("bert" if kind == "fast" else "t5")
    tokenizer, draw = tokenizer if kind == "fast" else ByT5Tokenizer(), random.Random(0)
    tokenizer.truncation_side = side
    texts = [" ".join(draw.choices(WORDS, k=draw.choice([3, 30, 300 if kind == "fast" else 9]))) for _ in range(20)]
    inputs = [*map(TextInput, texts[:4]), *map(TextInput, texts[4:12], texts[12:]), TextInput("a " * 30, "a " * 30)]
    batch = encoder_for(model, tokenizer, max_length=length).tokenize(inputs)
    for i, item in enumerate(inputs):
        for name, column in tokenizer(*item, truncation=True, max_length=length).items():
            assert batch[name][i, batch["attention_mask"][i] == 1].tolist() == column


@pytest.mark.parametrize("make", [tiny_classifier, tiny_lm])
def test_of_a_huge_text_little_is_tokenized(make, monkeypatch):
    encoder, seen = encoder_for(*make("gpt2")), []
    call = type(encoder.tokenizer).__call__

    def spy(self, text, *arguments, **options):
        seen.extend([text] if isinstance(text, str) else text)
        return call(self, text, *arguments, **options)

    monkeypatch.setattr(type(encoder.tokenizer), "__call__", spy)
    huge = [TextInput("good dog " * 111_000)]
    assert encoder.encode(huge, [], predict=False).truncated.tolist() == [True]
    assert encoder.characters_read(huge).tolist() == [[len("good dog ") * encoder.max_length // 2 - 1, 0]]
    assert sum(map(len, seen)) < 50_000


def test_how_far_a_classifier_reads():
    encoder = encoder_for(*tiny_classifier(), max_length=8)
    cases = {
        TextInput("good dog  "): [10, 0],
        TextInput(""): [0, 0],
        TextInput("", "bad"): [0, 3],
        TextInput("bad", ""): [3, 0],
        TextInput("😀 e\u0301 " + "good " * 9): [len("😀 e\u0301 good good good good"), 0],
        TextInput("dog ", "bad " * 9): [4, len("bad bad bad bad")],
        TextInput("dog " * 7, "dog " * 2): [len("dog dog dog"), 8],
        TextInput("dog " * 7, "bad " * 900): [len("dog dog"), len("bad bad bad")],
    }
    assert encoder.characters_read(list(cases)).tolist() == list(cases.values())
    assert encoder.characters_read([]).shape == (0, 2)


def test_how_far_a_tokenizer_without_offsets_reads():
    encoder = encoder_for(tiny_classifier("t5")[0], ByT5Tokenizer(), max_length=8)
    assert encoder.characters_read([TextInput("aéb cdefghi"), TextInput("ab")]).tolist() == [[6, 0], [2, 0]]


def test_how_far_a_prompt_reads():
    prompt = Prompt(template="review: {text} question: {text_pair} answer:", candidate_labels=("yes", "no"))
    encoder = encoder_for(*tiny_lm(), prompt=prompt, max_length=11)
    inputs = [TextInput("good ", ""), TextInput("", "bad " * 9), TextInput("good " * 900, "bad ")]
    assert encoder.characters_read(inputs).tolist() == [[5, 0], [0, len("bad " * 5) - 1], [len("good " * 4) - 1, 4]]
    assert encoder.encode(inputs, []).truncated.tolist() == [False, True, True]


def test_a_text_that_a_prompt_repeats_is_cut_alike_in_both_places():
    encoder = encoder_for(*tiny_lm(), prompt=Prompt(template="{text} : {text} :"), max_length=8)
    (ids,) = encoder.tokenize([TextInput("the good dog was very late")])["input_ids"]
    assert encoder.tokenizer.convert_ids_to_tokens(ids) == ["the", "good", "dog", ":"] * 2

"""Texts beyond what the model takes: the same tokens for little work, and how far the model read."""

import random

import pytest
from transformers import ByT5Tokenizer

from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.models.transformer.tokens import TextTokenizer
from knn_pipeline.types import Prompt, TextInput
from tests.tiny_models import tiny_classifier, tiny_lm, tiny_tokenizer

WORDS = ["good", "zyxwv", " " * 40, "q" * 120, "説明", "é", ".", "\n"]


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_input_gives_the_tokens_of_the_tokenizers_own_cut(side):
    tokenizer, draw = tiny_tokenizer(), random.Random(0)
    tokenizer.truncation_side = side
    texts = [" ".join(draw.choices(WORDS, k=draw.choice([3, 30, 300, 900]))) for _ in range(20)]
    inputs = [*map(TextInput, texts[:4]), *map(TextInput, texts[4:12], texts[12:])]
    expected = [tokenizer(*item, truncation=True, max_length=20)["input_ids"] for item in inputs]
    assert [row.ids for row in TextTokenizer(tokenizer, 20)(inputs)] == expected


@pytest.mark.parametrize("make", [tiny_classifier, tiny_lm])
def test_of_a_huge_text_little_is_tokenized(make, monkeypatch):
    encoder, seen = TransformersModel(*make("gpt2")), []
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
    encoder = TransformersModel(*tiny_classifier(), max_length=8)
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
    assert TextTokenizer(ByT5Tokenizer(), 8).characters_read([TextInput("aéb cdefghi"), TextInput("ab")]) == [
        (6, 0),
        (2, 0),
    ]


def test_how_far_a_prompt_reads():
    prompt = Prompt(template="review: {text} question: {text_pair} answer:", candidate_labels=("yes", "no"))
    encoder = TransformersModel(*tiny_lm(), prompt=prompt, max_length=11)
    inputs = [TextInput("good ", ""), TextInput("", "bad " * 9), TextInput("good " * 900, "bad ")]
    assert encoder.characters_read(inputs).tolist() == [[5, 0], [0, len("bad " * 5) - 1], [len("good " * 4) - 1, 4]]
    assert encoder.encode(inputs, []).truncated.tolist() == [False, True, True]

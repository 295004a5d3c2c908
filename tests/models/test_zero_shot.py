"""NLI models with candidate labels, against `zero-shot-classification`."""

import numpy as np
import pytest
import torch
from transformers import pipeline

from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.types import Prompt, TextInput
from tests.models.reference import (
    assert_vectors_close,
    classify_plainly,
    encoder_for,
    every_representation,
)
from tests.tiny_models import SENTENCES, tiny_classifier, tiny_nli

ALL = every_representation()
LABELS = ("food", "very late delivery", "price")
TEXTS = [TextInput(text) for text in (*SENTENCES[:4], "good dog " * 40, " ")]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {}),
        ("bart", {"multi_label": True, "hypothesis_template": "it was about {} {{sic}}"}),
        ("mpnet", {"candidate_labels": ("food",)}),
    ],
)
def test_the_scores_are_those_of_zero_shot_classification(family, options):
    model, tokenizer = tiny_nli(family)
    tokenizer.model_max_length = 40
    options = {"candidate_labels": LABELS} | options
    stock = pipeline("zero-shot-classification", model=model, tokenizer=tokenizer, device="cpu")
    expected = stock([item.text for item in TEXTS], **options)
    encoder = encoder_for(model, tokenizer, prompt=Prompt(**options))
    encoded = encoder.encode(TEXTS, ALL)
    assert encoded.labels == [result["labels"][0] for result in expected]
    for scores, result in zip(encoder.head.scores(encoded.logits), expected, strict=True):
        by_label = dict(zip(result["labels"], result["scores"], strict=True))
        assert dict(zip(encoder.head.names, scores, strict=True)) == pytest.approx(by_label, abs=1e-5)
    assert encoded.truncated.tolist() == [False] * 4 + [True, False]
    read = encoder.characters_read(TEXTS)
    assert (read[:, 0] < [len(item.text) for item in TEXTS]).tolist() == encoded.truncated.tolist()
    assert encoder.encode([TextInput("", "")], ALL).logits.shape == (1, len(options["candidate_labels"]))
    assert encoder.encode([], ALL).logits.shape == (0, len(options["candidate_labels"]))

    batch, seen = encoder.tokenize(TEXTS), []
    with model.get_input_embeddings().register_forward_hook(lambda _, __, output: seen.append(output)):
        logits, vectors = encoder.forward(batch, ALL)
    np.testing.assert_allclose(logits.detach(), encoded.logits, atol=1e-4)
    assert_vectors_close({wanted: table.detach().numpy() for wanted, table in vectors.items()}, encoded.vectors)
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), *seen)
    assert (gradient.norm(dim=2)[batch["special_tokens_mask"] == 0] > 0).all()


def test_a_key_is_the_mean_over_the_hypotheses(bfloat16_cpu):
    model, tokenizer = tiny_nli()
    pairs = [TextInput(TEXTS[0].text, f"This example is {label}.") for label in LABELS]
    expected = {
        r: table.mean(0, keepdims=True) for r, table in classify_plainly(model, tokenizer, pairs, ALL)[1].items()
    }
    encoder = encoder_for(model, tokenizer, prompt=Prompt(candidate_labels=LABELS))
    assert_vectors_close(encoder.encode(TEXTS[:1], ALL, predict=False).vectors, expected)
    assert_vectors_close(encoder.encode(TEXTS[:1], ALL, precision="fast").vectors, expected, tolerance=0.05)
    with pytest.raises(DataError, match="single texts"):
        encoder.encode(pairs, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hypothesis_template": "no place"}, "Expected {} for the label"),
        ({"hypothesis_template": "{} {0:>999999999}"}, "no other braces"),
        ({"hypothesis_template": "good " * 600 + "{}"}, "no room"),
        ({"candidate_labels": ("a", "a")}, "distinct"),
        ({"candidate_labels": (), "multi_label": True}, "takes candidate_labels"),
        ({"template": "review: {text}"}, "is for language models"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ModelError, match=message):
        encoder_for(*tiny_nli(), prompt=Prompt(**{"candidate_labels": LABELS} | options))


def test_a_classifier_that_is_no_nli_model_is_refused():
    with pytest.raises(ModelError, match=r"LABEL_0.*entailment"):
        encoder_for(*tiny_classifier(), prompt=Prompt(candidate_labels=LABELS))

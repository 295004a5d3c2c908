"""Language models: the key at the end of the prompt, and the likeliest answer."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

from knn_pipeline.errors import DataError, ModelError
from knn_pipeline.types import Prompt, TextInput
from tests.models.reference import (
    assert_vectors_close,
    encoder_for,
    every_representation,
    plain_pass,
    pooled,
)
from tests.tiny_models import LM_FAMILIES, SENTENCES, tiny_lm

ALL = every_representation()
TEXTS = [TextInput(sentence) for sentence in SENTENCES[:4]]
TEMPLATE = "Review: {text} Good {or} bad? Answer:"


def prompt_ids(tokenizer, item):
    return tokenizer(TEMPLATE.replace("{text}", item.text), return_tensors="pt")["input_ids"]


@torch.no_grad()
def answer_plainly(model, tokenizer, item, labels):
    """The log-probability of each label by the model's own loss, and the states before anything is generated."""
    ids, scores = prompt_ids(tokenizer, item), []
    for label in labels:
        answer = tokenizer(label, return_tensors="pt")["input_ids"]
        if model.config.is_encoder_decoder:
            loss = model(ids, labels=answer).loss
        else:
            loss = model(torch.cat([ids, answer], 1), labels=torch.cat([torch.full_like(ids, -100), answer], 1)).loss
        scores.append(-loss * answer.shape[1])
    start = {}
    if model.config.is_encoder_decoder:
        start = {"decoder_input_ids": torch.tensor([[model.config.decoder_start_token_id]])}
    return torch.stack(scores), plain_pass(model, input_ids=ids, **start)[1]


@pytest.mark.parametrize("family", LM_FAMILIES)
@pytest.mark.parametrize("labels", [("yes", "no"), ("yes", "very bad", "very good", "not bad at all")])
def test_candidates_and_keys_match_the_plain_way(family, labels, bfloat16_cpu):
    model, tokenizer = tiny_lm(family)
    scores, states = zip(*(answer_plainly(model, tokenizer, item, labels) for item in TEXTS), strict=True)
    scores, vectors = torch.stack(scores), {r: np.stack([pooled(s, r) for s in states]) for r in ALL}
    encoder = encoder_for(model, tokenizer, prompt=Prompt(template=TEMPLATE, candidate_labels=labels))
    assert (encoder.is_language_model, encoder.default_pooling, encoder.head.names) == (True, "last", labels)
    for wanted in (ALL, ALL[-1:]):
        encoded = encoder.encode(TEXTS, wanted)
        assert_vectors_close(encoded.vectors, vectors)
        np.testing.assert_allclose(softmax(encoded.logits, axis=1), scores.softmax(1), atol=1e-4)
        assert encoded.labels == [labels[i] for i in scores.argmax(1)]
    assert_vectors_close(encoder.encode(TEXTS, ALL[:6], predict=False).vectors, vectors)
    fast = encoder.encode(TEXTS, ALL, precision="fast")
    assert_vectors_close(fast.vectors, vectors, tolerance=0.05)
    assert fast.labels == encoded.labels

    batch, seen = encoder.tokenize(TEXTS), []
    with model.get_input_embeddings().register_forward_hook(lambda _, __, output: seen.append(output)):
        logits, _ = encoder.forward(batch, [])
    torch.testing.assert_close(logits, scores, atol=1e-3, rtol=1e-5)
    (gradient,) = torch.autograd.grad(logits[:, -1].sum(), seen)
    assert (gradient.norm(dim=2) > 0).tolist() == batch["attention_mask"].bool().tolist()


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
def test_without_candidates_the_prediction_is_the_generated_text(family):
    model, tokenizer = tiny_lm(family)
    greedy = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    model.generation_config.eos_token_id = int(
        model.generate(prompt_ids(tokenizer, TEXTS[0]), **greedy).sequences[0, -3]
    )
    encoder = encoder_for(model, tokenizer, prompt=Prompt(template=TEMPLATE, max_new_tokens=4))
    encoded = encoder.encode(TEXTS, ALL[-1:])
    assert encoder.head.kind == "generation"
    assert encoded.logits is None
    for item, label, score in zip(TEXTS, encoded.labels, encoded.scores, strict=True):
        output = model.generate(prompt_ids(tokenizer, item), **greedy)
        new = output.sequences[0, -len(output.logits) :]
        assert label == tokenizer.decode(new, skip_special_tokens=True).strip()
        steps = torch.cat(output.logits).log_softmax(1)[range(len(new)), new]
        assert np.log(score) == pytest.approx(steps.sum().item(), abs=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("labels", [(), ("yes", "very bad")])
def test_cuda_answers_as_the_cpu_does(family, labels):
    (model, tokenizer), prompt = tiny_lm(family), Prompt(template=TEMPLATE, candidate_labels=labels, max_new_tokens=3)
    expected = encoder_for(model, tokenizer, prompt=prompt).encode(TEXTS, ALL)
    encoded = encoder_for(model.cuda(), tokenizer, prompt=prompt).encode(TEXTS, ALL, precision="fast")
    assert encoded.labels == expected.labels
    assert_vectors_close(encoded.vectors, expected.vectors, tolerance=0.05)


def shown(encoder, item):
    """The whole prompt, and the part of it that counts as the user's text."""
    batch = encoder.tokenize([item])
    ids = batch["input_ids"][0]
    return [
        " ".join(encoder.tokenizer.convert_ids_to_tokens(x)) for x in (ids, ids[batch["special_tokens_mask"][0] == 0])
    ]


def test_the_longest_text_is_cut_and_never_the_template():
    encoder = encoder_for(*tiny_lm("t5"), max_length=11, prompt=Prompt(template="a: {text} b: {text_pair} answer:"))
    item = TextInput("good " * 500, "bad")
    assert shown(encoder, item) == ["a : good good good b : bad answer : [SEP]", "good good good bad"]
    assert encoder.encode([item, TextInput("good", "bad")], [], predict=False).truncated.tolist() == [True, False]


def test_room_is_left_for_the_answer():
    model, tokenizer = tiny_lm(max_position_embeddings=32)
    for prompt, limit in ((Prompt(max_new_tokens=8), 24), (Prompt(candidate_labels=("yes", "very very bad")), 29)):
        encoder = encoder_for(model, tokenizer, prompt=prompt)
        assert encoder.max_length == encoder_for(model, tokenizer, prompt=prompt, max_length=limit).max_length == limit
        assert encoder.encode([TextInput("good " * 99)], []).truncated.all()


def test_a_chat_prompt_goes_through_the_chat_template_and_text_stays_text():
    encoder = encoder_for(*tiny_lm("llama"), prompt=Prompt(template="good? {text}", chat=True))
    assert shown(encoder, TextInput("{text} {{a}}")) == [
        "[CLS] user : good ? { text } { { a } } [SEP] [CLS] assistant :",
        "{ text } { { a } }",
    ]


def test_a_chat_template_does_not_see_todays_date():
    model, tokenizer = tiny_lm("llama")
    tokenizer.chat_template = "{{ strftime_now('%y') }} {{ messages[0].content }}"
    assert shown(encoder_for(model, tokenizer, prompt=Prompt(chat=True)), TextInput("good"))[0] == "2 ##5 good"


def test_a_language_model_without_a_prompt_gets_the_bare_text():
    encoder = encoder_for(*tiny_lm())
    assert encoder.prompt == Prompt()
    assert encoder.encode([], ALL).labels == []
    with pytest.raises(DataError, match="prompt has no"):
        encoder.encode([TextInput("a", "b")], [])
    with pytest.raises(DataError, match="single text"):
        encoder_for(encoder.model, encoder.tokenizer, prompt=Prompt(template="{text} {text_pair}")).encode(TEXTS, [])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"template": "{sentence}"}, "Expected {text}"),
        ({"template": "good " * 600 + "{text}"}, "no room"),
        ({"candidate_labels": ("yes",)}, "two or more"),
        ({"candidate_labels": ("yes", " ")}, "blank"),
        ({"candidate_labels": ("yes", "YES")}, "could never"),
        ({"candidate_labels": ("yes and no", "yes")}, "could never"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"chat": True}, "no chat template"),
    ],
)
def test_bad_prompts_are_refused_at_once(fields, message):
    model, tokenizer = tiny_lm()
    tokenizer.chat_template = None
    with pytest.raises(ModelError, match=message):
        encoder_for(model, tokenizer, prompt=Prompt(**fields))

"""What `encode` promises, whatever the architecture."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from scipy.special import softmax
from transformers import ByT5Tokenizer, pipeline

from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.types import Prompt, Representation, TextInput
from tests.models.reference import (
    INPUTS,
    assert_vectors_close,
    batch_shapes,
    classify_plainly,
    encoder_for,
    every_representation,
)
from tests.tiny_models import SENTENCES, tiny_classifier

ALL = every_representation()
TEXTS = [TextInput(sentence) for sentence in SENTENCES]


@pytest.fixture(scope="module")
def encoder():
    return encoder_for(*tiny_classifier())


@pytest.mark.parametrize(
    ("config", "has_classes"),
    [
        ({"id2label": {0: "bad", 1: "so-so", 2: "good"}}, True),
        ({"num_labels": 4, "problem_type": "multi_label_classification"}, True),
        ({"num_labels": 1}, True),
        ({"num_labels": 1, "problem_type": "regression"}, False),
        ({"num_labels": 3, "problem_type": "regression"}, False),
    ],
)
def test_labels_and_scores_are_those_of_text_classification(config, has_classes):
    model, tokenizer = tiny_classifier(**config)
    classify = pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
    expected = classify([item._asdict() for item in INPUTS])
    encoder = encoder_for(model, tokenizer)
    encoded = encoder.encode(INPUTS, [])
    assert encoded.labels == [result["label"] for result in expected]
    assert encoded.scores == pytest.approx([result["score"] for result in expected], abs=1e-5)
    assert (encoder.head.kind != "regression") == has_classes


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_short_and_long_texts_alone_and_together(family, side):
    model, tokenizer = tiny_classifier(family)
    tokenizer.padding_side = side
    encoder, inputs = (
        encoder_for(model, tokenizer),
        [TextInput("it is good"), TextInput("the box was late " * 15)],
    )
    together, alone = encoder.encode(inputs, ALL), encoder.encode(inputs, ALL, batch_size=1)
    assert_vectors_close(together.vectors, alone.vectors)
    assert together.scores == pytest.approx(alone.scores, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "stated", "limit"),
    [("bert", 512, 512), ("roberta", 1e30, 512), ("gpt2", 1e30, 512), ("t5", 1e30, 512), ("bert", 64, 64)],
)
def test_long_texts_are_cut_to_what_the_model_takes(family, stated, limit):
    model, tokenizer = tiny_classifier(family, **({"pad_token_id": 1} if family == "roberta" else {}))
    tokenizer.model_max_length = int(stated)
    encoder = encoder_for(model, tokenizer)
    fits = "good " * (limit - tokenizer.num_special_tokens_to_add())
    encoded = encoder.encode([TextInput("good " * 2000), TextInput(fits), TextInput("good", "bad " * 2000)], ALL[-2:-1])
    assert encoder.max_length == limit
    assert encoded.truncated.tolist() == [True, False, True]
    np.testing.assert_allclose(*encoded.vectors[ALL[-2]][:2], atol=1e-5)


@pytest.mark.parametrize("max_length", [0, 2, 513])
def test_impossible_lengths_are_refused(max_length):
    with pytest.raises(ModelError, match="--max-length"):
        encoder_for(*tiny_classifier("roberta", pad_token_id=1), max_length=max_length)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_bfloat16_model_gives_float32_results(family):
    model, tokenizer = tiny_classifier(family)
    _, vectors = classify_plainly(model.to(torch.bfloat16), tokenizer, INPUTS, ALL)
    encoded = encoder_for(model, tokenizer).encode(INPUTS, ALL, precision="fast")
    assert_vectors_close(encoded.vectors, vectors, tolerance=0.05)
    assert encoded.logits.dtype == np.float32


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_dropout_is_off_and_nothing_of_the_users_changes(family, bfloat16_cpu):
    model, tokenizer = tiny_classifier(family)
    _, vectors = classify_plainly(model, tokenizer, INPUTS, ALL)
    model.train()

    def state():
        modules = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), set(vars(m))) for m in model.modules()
        ]
        return (
            modules,
            model.config.to_dict(),
            [w.dtype for w in model.parameters()],
            tokenizer.backend_tokenizer.to_str(),
        )

    before = state()
    encoder = encoder_for(model, tokenizer)
    assert_vectors_close(encoder.encode(INPUTS, ALL).vectors, vectors)
    encoder.encode([TextInput("good " * 600)], ALL, precision="fast")
    assert encoder.identity.id is None
    assert state() == before


def test_the_encoder_follows_the_models_weights():
    model, tokenizer = tiny_classifier()
    encoder = encoder_for(model, tokenizer)
    model.load_state_dict(tiny_classifier(seed=1)[0].state_dict())
    assert_vectors_close(encoder.encode(INPUTS, ALL).vectors, classify_plainly(model, tokenizer, INPUTS, ALL)[1])


@pytest.mark.parametrize("family", ["bert", "albert"])
def test_threads_get_the_serial_results(family):
    encoder = encoder_for(*tiny_classifier(family), max_length=16)
    jobs = [(TEXTS[i % 16 :] + INPUTS, [ALL[i % 12]]) for i in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda job: encoder.encode(*job), jobs))
    for job, result in zip(jobs, results, strict=True):
        serial = encoder.encode(*job)
        assert_vectors_close(result.vectors, serial.vectors)
        assert (result.labels, result.truncated.tolist()) == (serial.labels, serial.truncated.tolist())


def test_identical_texts_are_encoded_once(encoder):
    assert [rows for rows, _ in batch_shapes(encoder, TEXTS * 3, batch_size=5)[0]] == [5, 5, 5, 1]
    vectors = encoder.embed(TEXTS * 3, ALL[-1:])[ALL[-1]]
    np.testing.assert_array_equal(vectors[:16], vectors[32:])


def test_rows_of_like_length_share_a_batch_within_a_budget_of_tokens(encoder):
    inputs = [TextInput("good " * words) for words in (400, 3, 500, 300, 5)]
    assert batch_shapes(encoder, inputs)[0] == [(3, 302), (2, 502)]


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_no_inputs(encoder, mode, bfloat16_cpu):
    encoded = encoder.encode([], ALL[:1], precision=mode)
    assert (encoded.labels, encoded.scores) == ([], [])
    assert (encoded.vectors[ALL[0]].shape, encoded.logits.shape, encoded.truncated.shape) == (
        (0, 32),
        (0, 2),
        (0,),
    )


def test_an_empty_text_is_the_start_token_where_the_tokenizer_adds_none():
    encoded = encoder_for(*tiny_classifier("gpt2")).encode([TextInput(""), TextInput("[CLS]")], [])
    assert encoded.scores[0] == pytest.approx(encoded.scores[1])


def test_a_tokenizer_written_in_python():
    model, _ = tiny_classifier("t5")
    model.config.eos_token_id = ByT5Tokenizer().eos_token_id
    logits, _ = classify_plainly(model, ByT5Tokenizer(), TEXTS[:3], [])
    encoded = encoder_for(model, ByT5Tokenizer()).encode(TEXTS[:3], [])
    np.testing.assert_allclose(softmax(encoded.logits, axis=1), logits.softmax(1), atol=1e-5)


def test_tokenize_marks_what_is_not_text(encoder):
    batch = encoder.tokenize([TextInput("good"), TextInput("good", "bad food")])
    assert batch["special_tokens_mask"].tolist() == [[1, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0, 0, 0], [1] * 6]


@pytest.mark.parametrize(
    "item", ["text", TextInput(None), TextInput("a", 3), TextInput("\ud800"), TextInput("a" * 1_000_001)]
)
def test_bad_inputs_are_named(encoder, item):
    with pytest.raises(DataError, match=r"nput 1"):
        encoder.encode([TEXTS[0], item], [])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((0, "ffn_input", "first"), "from 1 to 2"),
        ((3, "ffn_input", "first"), "from 1 to 2"),
        ((1, "ffn", "first"), "ffn_input, ffn_output"),
        ((1, "ffn_input", "cls"), "first, mean, last"),
    ],
)
def test_bad_representations_are_refused(encoder, fields, message):
    with pytest.raises(ModelError, match=message):
        encoder.encode(TEXTS, [Representation(*fields)])


def test_bad_options_are_refused(encoder):
    with pytest.raises(KnnPipelineError, match="exact or fast"):
        encoder.encode(TEXTS, [], precision="half")
    with pytest.raises(KnnPipelineError, match="--batch-size"):
        encoder.encode(TEXTS, [], batch_size=0)
    with pytest.raises(ModelError, match="is a classifier"):
        encoder_for(encoder.model, encoder.tokenizer, prompt=Prompt())
    with pytest.raises(ModelError, match="got a BertModel"):
        encoder_for(encoder.model.bert, encoder.tokenizer)


def test_a_model_that_computes_nan_is_reported(encoder):
    model = copy.deepcopy(encoder.model)
    model.classifier.bias.data[0] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        encoder_for(model, encoder.tokenizer).encode(TEXTS, [])


def test_fast_redoes_near_ties_exactly(bfloat16_cpu):
    model, tokenizer = tiny_classifier()
    logits, _ = classify_plainly(model, tokenizer, TEXTS, [])
    model.classifier.bias.data[0] -= logits[0, 0] - logits[0, 1] - 1e-3
    encoder = encoder_for(model, tokenizer)
    exact, fast = encoder.encode(TEXTS, ALL), encoder.encode(TEXTS, ALL, precision="fast")
    assert fast.labels == exact.labels
    shifts = np.abs(fast.vectors[ALL[-1]] - exact.vectors[ALL[-1]]).max(1)
    assert shifts[0] < 1e-4 < np.median(shifts)


def test_fast_redoes_overflows_exactly(override):
    override(fast_dtype=lambda model: torch.float16)
    model, tokenizer = tiny_classifier()
    model.bert.encoder.layer[0].intermediate.dense.weight.data *= 1e5
    encoder = encoder_for(model, tokenizer)
    assert_vectors_close(encoder.encode(TEXTS, ALL, precision="fast").vectors, encoder.encode(TEXTS, ALL).vectors)


def test_fast_is_exact_where_the_device_has_no_fast_arithmetic(encoder, override):
    override(has_bfloat16=lambda device: False)
    assert encoder.resolve_precision("fast", TEXTS, ALL) == "exact"
    assert encoder.encode(TEXTS, [], precision="fast").scores == encoder.encode(TEXTS, []).scores


def test_fast_is_kept_only_if_the_probes_neighbours_hold(encoder, bfloat16_cpu, caplog):
    assert encoder.resolve_precision("fast", TEXTS, ALL[:6]) == "fast"
    assert encoder.resolve_precision("exact", TEXTS, ALL[:6]) == "exact"
    model = copy.deepcopy(encoder.model)
    model.bert.embeddings.LayerNorm.weight.data *= 1e-3  # texts now differ by less than bfloat16 resolves
    model.bert.embeddings.LayerNorm.bias.data = torch.linspace(-1, 1, 32)
    assert encoder_for(model, encoder.tokenizer).resolve_precision("fast", TEXTS, ALL[:1]) == "exact"
    assert "changes the neighbours" in caplog.text


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_model_placed_by_a_device_map(family):
    model, tokenizer = tiny_classifier(family)
    _, vectors = classify_plainly(model, tokenizer, INPUTS, ALL)
    encoder = encoder_for(dispatch_model(model, {"": "cpu"}, force_hooks=True), tokenizer)
    assert_vectors_close(encoder.encode(INPUTS, ALL).vectors, vectors)


@pytest.mark.parametrize("outputs", [1, 3])
def test_fast_redoes_a_sigmoid_score_near_one_half_exactly(bfloat16_cpu, outputs):
    model, tokenizer = tiny_classifier(num_labels=outputs, problem_type="multi_label_classification")
    logits, _ = classify_plainly(model, tokenizer, TEXTS, [])
    model.classifier.bias.data += torch.tensor([1e-4, 5, -5][:outputs]) - logits[0]
    encoder = encoder_for(model, tokenizer)
    exact, fast = encoder.encode(TEXTS, []), encoder.encode(TEXTS, [], precision="fast")
    np.testing.assert_allclose(fast.logits[0], exact.logits[0], atol=1e-5)
    assert np.abs(fast.logits - exact.logits).max() > 1e-4


def test_fast_leaves_the_values_of_a_regression_exact(bfloat16_cpu):
    encoder = encoder_for(*tiny_classifier(num_labels=1, problem_type="regression"))
    assert encoder.encode(TEXTS, [], precision="fast").scores == encoder.encode(TEXTS, []).scores

"""Every architecture, on every path through the encoder, against the plain reference."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.special import softmax

from knn_pipeline import Architecture, KnnPipelineError, register_architecture
from knn_pipeline.types import Representation
from tests import internals
from tests.models.reference import (
    INPUTS,
    assert_vectors_close,
    batching,
    classify_plainly,
    encoder_for,
    every_representation,
    modules_called,
)
from tests.tiny_models import CLASSIFIER_FAMILIES, tiny_classifier

ALL = every_representation()
PACKED = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra", "mpnet"]


@cache
def prepared(family):
    model, tokenizer = tiny_classifier(family, num_labels=3)
    return encoder_for(model, tokenizer), *classify_plainly(model, tokenizer, INPUTS, ALL)


def assert_matches_reference(model, tokenizer, layers=2):
    representations = every_representation(layers)
    logits, vectors = classify_plainly(model, tokenizer, INPUTS, representations)
    encoder = encoder_for(model, tokenizer)
    encoded = encoder.encode(INPUTS, representations)
    assert encoder.num_layers == layers
    assert_vectors_close(encoded.vectors, vectors)
    np.testing.assert_allclose(softmax(encoded.logits, axis=1), logits.softmax(1), atol=1e-5)


def test_every_row_of_the_table_is_tested():
    assert set(internals.current("architectures")) == set(CLASSIFIER_FAMILIES)


@pytest.mark.parametrize("family", CLASSIFIER_FAMILIES)
def test_a_batch_gives_what_single_inputs_give(family):
    encoder, logits, vectors = prepared(family)
    assert batching(encoder) == ("packed" if family in PACKED else "padded")
    # With one pooling or none in the last block, that block is computed for one token only.
    for wanted in (ALL, [Representation(2, "ffn_output", encoder.default_pooling)], ALL[:1]):
        encoded = encoder.encode(INPUTS, wanted)
        assert_vectors_close(encoded.vectors, vectors)
        np.testing.assert_allclose(softmax(encoded.logits, axis=1), logits.softmax(1), atol=1e-5)


@pytest.mark.parametrize("family", CLASSIFIER_FAMILIES)
def test_stopping_early_changes_no_vector(family):
    encoder, _, vectors = prepared(family)
    for representation in ALL[:6]:
        encoded = encoder.encode(INPUTS, [representation], predict=False)
        assert_vectors_close(encoded.vectors, vectors)
        assert (encoded.labels, encoded.scores, encoded.logits) == (None, None, None)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_layers_above_the_last_one_read_are_not_run(family):
    encoder = encoder_for(*tiny_classifier(family))
    encoder.encode(INPUTS, [])

    def norms(**options):
        with modules_called() as calls:
            encoder.encode(INPUTS, ALL[:6], **options)
        return sum(isinstance(module, torch.nn.LayerNorm) for module, _ in calls)

    assert norms(predict=False) <= norms() - 2  # Each block has two.


@pytest.mark.parametrize("family", CLASSIFIER_FAMILIES)
def test_fast_precision_stays_near_exact(family, bfloat16_cpu):
    encoder, logits, vectors = prepared(family)
    encoded = encoder.encode(INPUTS, ALL, precision="fast")
    assert_vectors_close(encoded.vectors, vectors, tolerance=0.05)
    assert np.abs(encoded.vectors[ALL[-1]] - vectors[ALL[-1]]).max() > 1e-4
    assert encoded.logits.argmax(1).tolist() == logits.argmax(1).tolist()
    assert {weight.dtype for weight in encoder.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("family", CLASSIFIER_FAMILIES)
def test_forward_is_differentiable_through_the_input_embeddings(family):
    encoder, logits, vectors = prepared(family)
    batch, seen = encoder.tokenize(INPUTS), []
    with encoder.model.get_input_embeddings().register_forward_hook(lambda _, __, output: seen.append(output)):
        actual_logits, actual = encoder.forward(batch, ALL)
    torch.testing.assert_close(actual_logits, logits, atol=1e-4, rtol=0)
    assert_vectors_close({r: table.detach().numpy() for r, table in actual.items()}, vectors)
    (embeddings,) = seen
    (gradient,) = torch.autograd.grad(actual_logits[:, 0].sum(), embeddings)
    assert (gradient.norm(dim=2) > 0).tolist() == batch["attention_mask"].bool().tolist()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("family", PACKED)
def test_products_by_onednn_give_the_same(family, override):
    override(prefers_onednn=lambda: True, onednn_from_weights=0)
    assert_matches_reference(*tiny_classifier(family, num_labels=3))


@pytest.mark.cuda
@pytest.mark.parametrize("family", CLASSIFIER_FAMILIES)
def test_cuda_gives_what_the_cpu_gives(family):
    _, logits, vectors = prepared(family)
    model, tokenizer = tiny_classifier(family, num_labels=3)
    encoder = encoder_for(model, tokenizer, device="cuda")
    for precision, tolerance in (("exact", 2e-4), ("fast", 0.05)):
        encoded = encoder.encode(INPUTS, ALL, precision=precision)
        assert_vectors_close(encoded.vectors, vectors, tolerance)
        assert encoded.logits.argmax(1).tolist() == logits.argmax(1).tolist()
    torch.testing.assert_close(encoder.forward(encoder.tokenize(INPUTS), [])[0].cpu(), logits, atol=1e-3, rtol=0)


def test_the_block_output_of_bert_is_its_hidden_state():
    encoder, _, vectors = prepared("bert")
    with torch.no_grad():
        states = encoder.model(**encoder.tokenizer(INPUTS[0].text, return_tensors="pt"), output_hidden_states=True)
    np.testing.assert_allclose(vectors[Representation(1, "ffn_output", "first")][0], states.hidden_states[1][0, 0])


@pytest.mark.parametrize("family", ["bert", "albert"])
def test_chunked_feed_forward_networks(family):
    _, _, vectors = prepared(family)
    encoder = encoder_for(*tiny_classifier(family, num_labels=3, chunk_size_feed_forward=1))
    assert_vectors_close(encoder.encode(INPUTS, ALL).vectors, vectors)
    with torch.no_grad():
        assert_vectors_close(
            {r: v.numpy() for r, v in encoder.forward(encoder.tokenize(INPUTS), ALL)[1].items()}, vectors
        )


def test_albert_with_several_groups_of_shared_layers():
    assert_matches_reference(*tiny_classifier("albert", num_hidden_layers=4, num_hidden_groups=2), layers=4)


def test_modernbert_whose_head_reads_the_mean():
    model, tokenizer = tiny_classifier("modernbert", classifier_pooling="mean")
    encoder = encoder_for(model, tokenizer)
    assert encoder.default_pooling == "mean"
    logits, _ = classify_plainly(model, tokenizer, INPUTS, [])
    np.testing.assert_allclose(softmax(encoder.encode(INPUTS, ALL[:1]).logits, axis=1), logits.softmax(1), atol=1e-5)


def test_a_decoder_whose_padding_token_is_its_end_token():
    model, tokenizer = tiny_classifier("gpt2", pad_token_id=3)
    logits, _ = classify_plainly(model, tokenizer, INPUTS, [])
    np.testing.assert_allclose(
        softmax(encoder_for(model, tokenizer).encode(INPUTS, []).logits, axis=1), logits.softmax(1), atol=1e-5
    )


def test_a_registered_architecture_is_padded_and_an_unknown_one_is_traced(override):
    override(architectures=dict(internals.current("architectures")))
    model, tokenizer = tiny_classifier("ernie")
    assert_matches_reference(model, tokenizer)
    traced = encoder_for(model, tokenizer)
    register_architecture("ernie", Architecture(blocks="encoder.layer.*", ffn="mlp"))
    with pytest.raises(KnnPipelineError, match=r"do not fit.*mlp"):
        encoder_for(model, tokenizer)
    register_architecture("ernie", Architecture(blocks="encoder.layer.*", ffn="intermediate"))
    assert_matches_reference(model, tokenizer)
    registered = encoder_for(model, tokenizer)
    assert (batching(traced), batching(registered)) == ("apart", "padded")
    assert traced.site_paths == registered.site_paths


def test_a_registered_shortcut_that_is_wrong_is_not_taken(override):
    override(architectures=dict(internals.current("architectures")))
    row = Architecture(blocks="layers.*", ffn="mlp", position_wise=True)  # but this head reads every token
    register_architecture("modernbert", row)
    assert_matches_reference(*tiny_classifier("modernbert", classifier_pooling="mean"))

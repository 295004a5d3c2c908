"""Every type that `AutoModelForSequenceClassification` loads, against the stock pipeline and plain hooks."""

import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, pipeline

from knn_pipeline.errors import ModelError
from knn_pipeline.types import Prompt, Representation, TextInput
from tests.every_model import LAYERS, MODEL_TYPES, tiny_of_type
from tests.models.reference import encoder_for

INPUTS = [
    TextInput("the parcel came late and the box was broken , so i was not happy at all"),
    TextInput("it is good food"),
    TextInput("it is bad food"),
    TextInput("a man", "the dog was late"),
]
# Models that flatten, transpose, merge or pad their tokens, have experts or a bottleneck, or hide their blocks.
ODD_TYPES = ["opt", "xlnet", "funnel", "longformer", "mixtral", "mobilebert", "xlm", "mbart"]
# Written from the models' source, and not from the code under test.
FIRST_LINEAR = re.compile(
    r"(?<!encoder)\.(layers?|h|blocks?|self_attends)(\.\d+)+\.(intermediate\.dense|fc1|ffn\.(0|lin1|linear_1|up_proj)"
    r"|(mlp|(shared_transf(ormer)?\.)?feed_forward)(\.(gate_proj|gate_up_proj|up_proj|c_fc|fc1|fc_in|dense1?|Wi))"
    r"|mlp\.(dense_h_to_4h|gate|router)|feed_forward\.router|layer\.2\.DenseReluDense\.wi(_0)?|ff\.layer_1)$"
    r"|\.encoder\.(layers?|blocks|self_attends)(\.\d+)+\.(intermediate\.dense|ffn\.linear_1|mlp\.dense1|feed_forward\.dense)$"
    r"|albert_layers\.0\.ffn$"
)


@torch.no_grad()
def plain_states(model, tokenizer, item, block_names):
    """Each layer's (positions, width) states, from one unpadded pass with ordinary hooks."""
    inputs, seen = tokenizer(*item, return_tensors="pt"), {}
    outputs = []

    def keep(output):
        while not isinstance(output, torch.Tensor):
            output = getattr(output, "hidden_states", output[0])
        outputs.append(output.clone())

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name in block_names:
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: keep(output)))
            is_encoders = model.config.is_encoder_decoder and "decoder" not in name
            if FIRST_LINEAR.search(name) and not is_encoders and "char_encoder" not in name:
                block = re.match(r".*?(\.\d+)+", name)[0]

                def first_of_block(_, args, block=block):
                    seen.setdefault((block, len(outputs)), args[0].clone())

                hooks.enter_context(module.register_forward_pre_hook(first_of_block))
        result = model(**inputs, output_hidden_states=True)
    hidden = list(result.get("decoder_hidden_states") or result.get("hidden_states") or ())[1:]
    states = {"ffn_input": list(seen.values()), "ffn_output": outputs or hidden}
    if outputs and hidden and hidden[0].shape == outputs[0].shape and model.config.model_type != "canine":
        torch.testing.assert_close(outputs[0], hidden[0])  # the blocks are those whose outputs transformers records
    tokens = None if model.config.model_type == "perceiver" else inputs["input_ids"].shape[1]
    return {site: [s.reshape(-1, s.shape[-1])[:tokens] for s in layers] for site, layers in states.items()}


def check(model_type):
    model, tokenizer = tiny_of_type(model_type)
    model.config.use_cache = False
    stock = pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
    expected = stock([item._asdict() for item in INPUTS])
    encoder = encoder_for(model, tokenizer)
    wanted = [Representation(layer, site, "mean") for layer in (1, LAYERS) for site in encoder.sites]
    encoded = encoder.encode(INPUTS, wanted)
    assert encoder.num_layers == LAYERS
    assert encoded.labels == [result["label"] for result in expected]
    assert encoded.scores == pytest.approx([result["score"] for result in expected], abs=1e-5)
    for row in (0, 2):
        states = plain_states(model, tokenizer, INPUTS[row], encoder.layers.blocks)
        for one in wanted:
            assert len(states[one.site]) == LAYERS, one
            key = states[one.site][one.layer - 1].mean(0).numpy()
            np.testing.assert_allclose(encoded.vectors[one][row], key, atol=1e-4 * np.abs(key).max(), err_msg=str(one))
    short = encoder.encode([TextInput(""), TextInput("", "a")], wanted)
    assert np.isfinite(short.logits).all()
    return encoder, encoded


@pytest.mark.parametrize("model_type", ODD_TYPES)
def test_a_traced_model_gives_the_stock_score_and_the_keys_of_plain_hooks(model_type):
    encoder, encoded = check(model_type)
    batch, seen = encoder.tokenize(INPUTS), []
    with encoder.model.get_input_embeddings().register_forward_hook(lambda _, __, output: seen.append(output)):
        logits, vectors = encoder.forward(batch, list(encoded.vectors))
    np.testing.assert_allclose(logits.detach(), encoded.logits, atol=1e-4)
    for wanted, table in vectors.items():
        np.testing.assert_allclose(table.detach(), encoded.vectors[wanted], atol=1e-4)
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), *seen)
    assert (gradient.norm(dim=2) > 0).tolist() == batch["attention_mask"].bool().tolist()


@pytest.mark.slow
def test_every_type_that_can_be_built():
    failures, unbuilt = {}, []
    for model_type in MODEL_TYPES:
        try:
            check(model_type)
        except ImportError:
            unbuilt.append(model_type)
        except Exception as error:
            failures[model_type] = f"{error!r:.200}"
    assert not failures, "\n".join(f"{name}: {cause}" for name, cause in failures.items())
    assert set(unbuilt) <= {"layoutlmv2"}  # it needs detectron2, and a picture of the page
    assert len(MODEL_TYPES) >= 129


@pytest.mark.parametrize(("model_type", "auto"), [("gemma", AutoModelForCausalLM), ("umt5", AutoModelForSeq2SeqLM)])
def test_a_traced_language_model(model_type, auto):
    classifier, tokenizer = tiny_of_type(model_type)
    torch.manual_seed(0)
    model, texts = auto.from_config(classifier.config).eval(), INPUTS[:3]
    encoder = encoder_for(model, tokenizer, prompt=Prompt(candidate_labels=("yes", "very bad")))
    for item, logits in zip(texts, encoder.encode(texts, []).logits, strict=True):
        ids = tokenizer(item.text)["input_ids"]
        for label, logit in zip(encoder.head.names, logits, strict=True):
            answer = tokenizer(label, add_special_tokens=model_type != "gemma")["input_ids"]
            inputs, labels = (ids + answer, [-100] * len(ids) + answer) if model_type == "gemma" else (ids, answer)
            loss = model(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss
            assert logit == pytest.approx(-loss.item() * len(answer), rel=1e-4)
    assert len(encoder_for(model, tokenizer, prompt=Prompt(max_new_tokens=2)).encode(texts, []).labels) == 3


def test_a_model_that_cannot_run_on_text_is_refused_with_its_own_cause():
    model, tokenizer = tiny_of_type("xmod")
    model.config.default_language = None
    with pytest.raises(ModelError, match=r"itself fails on a plain text.*set_default_language"):
        encoder_for(model, tokenizer)


def test_a_site_that_a_model_lacks_is_refused():
    with pytest.raises(ModelError, match=r"--site\) ffn_output"):
        encoder_for(*tiny_of_type("mobilebert")).encode(INPUTS, [Representation(1, "ffn_input", "mean")])

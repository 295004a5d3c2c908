"""Models that are wrapped, patched, quantised or mismatched: their own results, or a message with the true cause."""

import copy
import json
import random
import threading
import types

import numpy as np
import pytest
import sentencepiece
import torch
from accelerate.utils import convert_outputs_to_fp32
from peft import LoraConfig, get_peft_model
from torch.nn.utils import prune
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BertForSequenceClassification,
    LlamaForSequenceClassification,
    pipeline,
)

from knn_pipeline.errors import ModelError
from knn_pipeline.types import TextInput
from tests.models.reference import (
    INPUTS,
    assert_vectors_close,
    batching,
    classify_plainly,
    encoder_for,
    every_representation,
    same_model,
)
from tests.tiny_models import SENTENCES, save_tiny, tiny_classifier, tiny_tokenizer

ALL = every_representation()


def assert_own_results(model, tokenizer, plain=None):
    """The results of `plain`, which by default is the model itself, one input at a time."""
    logits, vectors = classify_plainly(plain or model, tokenizer, INPUTS, ALL)
    encoder = encoder_for(model, tokenizer)
    for wanted in (ALL, ALL[:1]):
        encoded = encoder.encode(INPUTS, wanted)
        assert_vectors_close(encoded.vectors, vectors)
        np.testing.assert_allclose(encoded.logits, logits, atol=1e-4)
    return encoder


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compile_whole(model):
    return torch.compile(model, backend="eager")


def after_mixed_precision(model):
    """What accelerate leaves on a model that `Trainer(bf16=True)` has trained."""
    model._original_forward = model.forward
    forward = convert_outputs_to_fp32(torch.autocast("cpu", dtype=torch.bfloat16)(model.forward.__func__))
    model.forward = types.MethodType(forward, model)
    return model


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("wrap", [compile_forward, compile_whole, after_mixed_precision, torch.nn.DataParallel])
def test_wrappers_for_speed_change_nothing(family, wrap):
    model, tokenizer = tiny_classifier(family)
    encoder = assert_own_results(wrap(copy.deepcopy(model)), tokenizer, plain=model)
    assert batching(encoder) in ("packed", "padded")


def test_a_compiled_part_runs_uncompiled():
    model, tokenizer = tiny_classifier()
    compiled = copy.deepcopy(model)
    compile_a_part(compiled)
    assert_own_results(compiled, tokenizer, plain=model)


def test_exact_is_exact_under_the_callers_autocast():
    model, tokenizer = tiny_classifier()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        encoded = encoder_for(model, tokenizer).encode(INPUTS, ALL)
    assert_vectors_close(encoded.vectors, classify_plainly(model, tokenizer, INPUTS, ALL)[1])


def make_causal(model):
    model.config.is_causal = True


def replace_forward(model):
    forward = model.forward

    def doubled(*arguments, **options):
        output = forward(*arguments, **options)
        output.logits = 2 * output.logits
        return output

    model.forward = doubled


def steer(model):
    model.bert.encoder.layer[0].output.register_forward_hook(lambda _, __, output: output + 1)


def prune_a_layer(model):
    prune.l1_unstructured(model.bert.encoder.layer[1].output.dense, "weight", 0.5)


def compile_a_part(model):
    model.bert.encoder = compile_whole(model.bert.encoder)


def hold_a_lock(model):
    model.lock = threading.Lock()


@pytest.mark.parametrize("change", [make_causal, replace_forward, steer, prune_a_layer, hold_a_lock])
def test_a_changed_model_gives_its_own_results_and_stays_as_it_is(change, bfloat16_cpu):
    model, tokenizer = tiny_classifier()
    change(model)
    encoder = assert_own_results(model, tokenizer)
    model.train()
    before = [(len(m._forward_hooks), len(m._forward_pre_hooks), m.training) for m in model.modules()]
    encoded = encoder.encode(INPUTS, ALL)
    assert encoder.encode(INPUTS, ALL, precision="fast").labels == encoded.labels
    batch, seen = encoder.tokenize(INPUTS), []
    with model.get_input_embeddings().register_forward_hook(lambda _, __, output: seen.append(output)):
        logits = encoder.forward(batch, [])[0]
    np.testing.assert_allclose(logits.detach(), encoded.logits, atol=1e-4)
    assert torch.autograd.grad(logits[:, 0].sum(), seen[0])[0].any()
    assert [(len(m._forward_hooks), len(m._forward_pre_hooks), m.training) for m in model.modules()] == before


@pytest.mark.parametrize(
    ("family", "stock"), [("bert", BertForSequenceClassification), ("llama", LlamaForSequenceClassification)]
)
def test_a_subclass_whose_head_ignores_the_mask(family, stock):
    class Mine(stock):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits + self.base_model(**inputs)[0].mean(1)[:, :2]
            return output

    model, tokenizer = tiny_classifier(family)
    model.__class__ = Mine
    expected = torch.cat([model(**tokenizer(*item, return_tensors="pt")).logits for item in INPUTS]).detach()
    np.testing.assert_allclose(encoder_for(model, tokenizer).encode(INPUTS, ALL[:1]).logits, expected, atol=1e-4)


def test_a_class_that_was_patched_is_caught_by_the_probe(monkeypatch):
    model, tokenizer = tiny_classifier()
    attention = type(model.bert.encoder.layer[0].attention.output)
    monkeypatch.setattr(attention, "forward", lambda self, mixed, residual: self.LayerNorm(self.dense(mixed)))
    assert batching(assert_own_results(model, tokenizer)) == "padded"


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_gives_one_result_and_shows_its_weights(bfloat16_cpu):
    model, tokenizer = tiny_classifier()
    other = copy.deepcopy(model)
    other.classifier.weight.data = other.classifier.weight.data.flip(0)
    first, again, second = (torch.ao.quantization.quantize_dynamic(m, {torch.nn.Linear}) for m in (model, model, other))
    encoder, texts = encoder_for(first, tokenizer), [TextInput(text) for text in SENTENCES]
    stock = pipeline("text-classification", model=first, tokenizer=tokenizer, device="cpu")(SENTENCES)
    for precision in ("exact", "fast"):
        assert encoder.encode(texts, ALL, precision=precision).scores == pytest.approx([r["score"] for r in stock])
    assert same_model(encoder, encoder_for(again, tokenizer))
    assert encoder.difference(encoder_for(second, tokenizer).identity) == "weights"


def test_weights_that_cannot_be_seen_do_not_pass():
    class Opaque(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.in_features, self.apply_layer = layer.in_features, lambda hidden: layer(hidden)

        def forward(self, hidden):
            return self.apply_layer(hidden)

    model, tokenizer = tiny_classifier()
    model.classifier = Opaque(model.classifier)
    with pytest.raises(ModelError, match="Opaque cannot be read"):
        _ = encoder_for(model, tokenizer).identity


def test_added_and_special_tokens_are_part_of_the_model():
    model, tokenizer = tiny_classifier()
    model.resize_token_embeddings(len(tokenizer) + 2, mean_resizing=False)
    added, other, padded = (copy.deepcopy(tokenizer) for _ in range(3))
    added.add_tokens(["parcelshop"])
    other.add_tokens(["lockerbox"])
    padded.add_special_tokens({"pad_token": "<pad>"})
    encoders = [encoder_for(model, one) for one in (tokenizer, added, other, tiny_tokenizer("t5"))]
    assert [[same_model(a, b) for a in encoders] for b in encoders] == np.eye(4, dtype=bool).tolist()
    assert "added" in encoders[0].difference(encoders[1].identity)
    assert same_model(encoders[0], encoder_for(model, padded))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "with_config"), [("llama", False), ("llama", True), ("bert", False)])
def test_an_adapter_that_was_trained_with_an_added_padding_token(tmp_path, family, with_config):
    tokenizer = tiny_tokenizer(family)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    base = AutoModelForSequenceClassification.from_pretrained(save_tiny(tmp_path / "base", family))
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    base.config.pad_token_id = tokenizer.pad_token_id
    tuned = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)).eval()
    for part in (tuned, tokenizer, *([base.config] if with_config else [])):
        part.save_pretrained(tmp_path / "adapter")
    loaded = encoder_for(tmp_path / "adapter", device="cpu")
    np.testing.assert_allclose(
        loaded.encode(INPUTS, []).logits, classify_plainly(base, tokenizer, INPUTS, [])[0], atol=1e-4
    )
    assert same_model(loaded, encoder_for(tuned, tokenizer))


def test_a_checkpoint_with_only_a_sentencepiece_model(tmp_path):
    tiny_classifier("deberta-v2")[0].save_pretrained(tmp_path)
    with (tmp_path / "spm.model").open("wb") as file:
        pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
        ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "vocab_size": 80, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(SENTENCES), model_writer=file, **pieces, **ids)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False, "vocab_type": "spm"}))
    expected = pipeline("text-classification", model=str(tmp_path), device="cpu")(SENTENCES[:3])
    encoded = encoder_for(tmp_path, device="cpu").encode([TextInput(text) for text in SENTENCES[:3]], [])
    assert encoded.scores == pytest.approx([result["score"] for result in expected], abs=1e-5)


def test_mismatches_are_named(tmp_path):
    model, tokenizer = tiny_classifier()
    tokenizer.add_tokens(["parcelshop"])
    encoder = encoder_for(model, tokenizer)
    assert encoder.encode([TextInput("good")], []).labels
    with pytest.raises(ModelError, match=r"'parcelshop'.*resize_token_embeddings"):
        encoder.encode([TextInput("a parcelshop")], [])
    model.config.id2label = {1: "bad", 2: "good"}
    with pytest.raises(ModelError, match=r"id2label to number its outputs from 0 to 1.*\[1, 2\]"):
        encoder_for(model, tokenizer)
    model.config.id2label = {0: "bad", 1: "good", 2: "other"}
    with pytest.raises(ModelError, match="names 3 labels"):
        encoder_for(model, tokenizer).encode([TextInput("good")], [])
    with pytest.raises(ModelError, match="itself fails on an input"):
        encoder_for(*tiny_classifier(type_vocab_size=1)).encode([TextInput("good", "bad")], [])
    tagger = AutoModelForTokenClassification.from_config(model.config)
    tagger.save_pretrained(tmp_path)
    for given in (tagger, tmp_path):
        with pytest.raises(ModelError, match="labels each token"):
            encoder_for(given, tokenizer=tokenizer)


@pytest.mark.parametrize("seed", range(6))
def test_the_score_is_that_of_text_classification_for_any_text_head_and_batch(seed):
    draw = random.Random(seed)
    family = ["bert", "roberta", "gpt2", "bart", "mpnet", "modernbert"][seed]
    head = draw.choice([{"num_labels": 1}, {"num_labels": 4}, {"num_labels": 3, "problem_type": "regression"}])
    model, tokenizer = tiny_classifier(family, seed=seed, **head)
    tokenizer.backend_tokenizer.normalizer = None  # so that the form of an accent counts
    words = [
        *" ".join(SENTENCES).lower().split(),
        "\u09df",
        "\u1112\u1161\u11ab",
        "e\u0301",
        "😀",
        "\n",
        "[PAD]",
        "\u00a0",
    ]

    def text():
        return "a " + " ".join(draw.choices(words, k=draw.choice([0, 1, 2, 2, 9, 60])))

    inputs = [TextInput(text(), draw.choice([None, None, " ", text()])) for _ in range(24)]
    stock = pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
    expected = stock([item._asdict() for item in inputs], truncation=True, max_length=33)
    encoded = encoder_for(model, tokenizer, max_length=33).encode(
        inputs, ALL[-1:], batch_size=draw.choice([None, 1, 5])
    )
    assert encoded.labels == [result["label"] for result in expected]
    assert encoded.scores == pytest.approx([result["score"] for result in expected], abs=1e-4)

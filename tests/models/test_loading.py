"""Loading checkpoints and adapters, and telling models apart."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from scipy.special import softmax
from transformers import AutoConfig, AutoModelForSequenceClassification, BertForMaskedLM

from knn_pipeline.errors import ModelError
from knn_pipeline.models.transformer.identity import difference, fingerprint
from knn_pipeline.models.transformer.loading import load_model
from knn_pipeline.types import ModelIdentity
from tests.models.reference import (
    INPUTS,
    assert_vectors_close,
    classify_plainly,
    encoder_for,
    every_representation,
    same_model,
)
from tests.tiny_models import save_tiny, tiny_classifier, tiny_lm, tiny_tokenizer

ALL = every_representation()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def headless(tmp_path_factory):
    """A pretrained model as the Hub has them: a pooler, a masked-language head and no classifier."""
    model, tokenizer = tiny_classifier()
    pretrained = BertForMaskedLM(model.config)
    pretrained.bert = model.bert
    path = tmp_path_factory.mktemp("pretrained")
    pretrained.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def with_lora(model, *, seed=0, task_type="SEQ_CLS", **options):
    torch.manual_seed(seed)
    adapted = get_peft_model(model, LoraConfig(task_type=task_type, r=2, init_lora_weights=False, **options))
    return adapted.eval()


@pytest.mark.parametrize(
    ("family", "lm", "name"),
    [
        ("gpt2", False, "GPT2ForSequenceClassification"),
        ("gpt2", True, "GPT2LMHeadModel"),
        ("bart", False, "BartForSequenceClassification"),
        ("t5", True, "T5ForConditionalGeneration"),
    ],
)
def test_the_checkpoint_decides_the_class(tmp_path, family, lm, name):
    encoder = encoder_for(save_tiny(tmp_path, family, lm=lm), device="cpu")
    assert type(encoder.model).__name__ == name
    assert (encoder.identity.id, encoder.identity.commit) == (str(tmp_path.resolve()), None)
    assert same_model(encoder, encoder_for(*(tiny_lm if lm else tiny_classifier)(family)))


def test_the_keywords_of_pipeline_are_accepted(folder):
    hub = {"revision": None, "token": None, "trust_remote_code": None, "local_files_only": False, "code_revision": None}
    config = AutoConfig.from_pretrained(folder)
    assert load_model(folder, config=config, dtype=torch.bfloat16, _from_pipeline="task", **hub).dtype == torch.bfloat16


@pytest.mark.parametrize("architectures", [["BertForMaskedLM"], ["BertForSequenceClassification"], None])
def test_a_checkpoint_without_a_trained_head_is_refused(headless, tmp_path, architectures):
    shutil.copytree(headless, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text()) | {"architectures": architectures}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"no trained head.*knn-explain train"):
        load_model(tmp_path)


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    with pytest.raises(ModelError, match="custom code"):
        load_model(tmp_path, trust_remote_code=None)


@pytest.mark.parametrize("damaged", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("content", [None, b"{ cut"])
def test_damaged_folders_give_one_short_error(folder, tmp_path, damaged, content):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / damaged).write_bytes(content) if content else (tmp_path / damaged).unlink()
    with pytest.raises(ModelError) as caught:
        encoder_for(tmp_path)
    assert "\n" not in str(caught.value)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny_classifier()[0].save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="tokenizer"):
        encoder_for(tmp_path)


def test_missing_models_give_one_short_error(tmp_path):
    with pytest.raises(ModelError, match="there is no folder"):
        load_model(tmp_path / "absent")
    with pytest.raises(ModelError, match="taken for a Hub id"):
        load_model("owner/absent", local_files_only=True, cache_dir=tmp_path)


def test_a_cached_hub_model_knows_its_commit_offline(folder, tmp_path):
    repo, commit = tmp_path / "models--owner--name", "c0ffee" + "0" * 34
    shutil.copytree(folder, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    identity = encoder_for(
        load_model("owner/name", local_files_only=True, cache_dir=tmp_path), tiny_tokenizer()
    ).identity
    assert (identity.id, identity.commit) == ("owner/name", commit)


def test_model_objects_devices_and_dtypes(folder):
    assert encoder_for(AutoModelForSequenceClassification.from_pretrained(folder)).identity.id == str(folder.resolve())
    assert encoder_for(folder, device=-1, dtype="float16").model.dtype == torch.float16
    with pytest.raises(ModelError, match="tokenizer="):
        encoder_for(tiny_classifier()[0])
    for options in ({"device": "gpu"}, {"device": "cuda:99"}, {"dtype": "int8"}):
        with pytest.raises(ModelError, match=f"--{next(iter(options))}"):
            encoder_for(folder, **options)


def test_an_adapter_as_an_object_and_as_a_folder(headless, tmp_path, bfloat16_cpu):
    adapted = with_lora(AutoModelForSequenceClassification.from_pretrained(headless, num_labels=3))
    adapted.classifier.modules_to_save["default"].weight.data += 0.1
    logits, vectors = classify_plainly(adapted.get_base_model(), tiny_tokenizer(), INPUTS, ALL)
    adapted.save_pretrained(tmp_path)
    in_memory, loaded = encoder_for(adapted), encoder_for(tmp_path, device="cpu")
    for encoder in (in_memory, loaded):
        encoded = encoder.encode(INPUTS, ALL)
        assert_vectors_close(encoded.vectors, vectors)
        assert_vectors_close(encoder.encode(INPUTS, ALL, precision="fast").vectors, vectors, tolerance=0.05)
        np.testing.assert_allclose(softmax(encoded.logits, axis=1), logits.softmax(1), atol=1e-5)
    assert (in_memory.identity.id, loaded.identity.id) == (None, str(tmp_path.resolve()))
    assert same_model(in_memory, loaded)


def test_an_adapter_of_a_language_model(tmp_path):
    base = load_model(save_tiny(tmp_path / "base", "llama", lm=True))
    with_lora(base, task_type="CAUSAL_LM").save_pretrained(tmp_path / "adapter")
    adapted, plain = encoder_for(tmp_path / "adapter"), encoder_for(tmp_path / "base")
    assert adapted.is_language_model
    assert adapted.encode(INPUTS[:1], []).labels != plain.encode(INPUTS[:1], []).labels
    assert not same_model(adapted, plain)


def test_adapters_that_cannot_work_are_refused(headless, tmp_path):
    with_lora(AutoModelForSequenceClassification.from_pretrained(headless), task_type=None).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text()) | {"task_type": "SEQ_CLS"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"neither the adapter nor .* classifier"):
        load_model(tmp_path)
    model, tokenizer = tiny_classifier()
    with pytest.raises(ModelError, match="virtual tokens"):
        encoder_for(get_peft_model(model, PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)), tokenizer)


def test_the_fingerprint_survives_any_dtype(folder):
    model, tokenizer = tiny_classifier()
    model.classifier.bias.data = torch.tensor([1e-6, 3e-9])  # float16 all but loses these
    copies = [
        encoder_for(copy.deepcopy(model).to(dtype), tokenizer)
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    ]
    assert all(same_model(a, b) for a in copies for b in copies)


def test_the_fingerprint_tells_models_apart():
    model, tokenizer = tiny_classifier()
    tuned, other_head = copy.deepcopy(model), copy.deepcopy(model)
    tuned(**tokenizer("good", return_tensors="pt"), labels=torch.tensor([0])).loss.backward()
    torch.optim.AdamW(tuned.parameters(), lr=2e-5).step()
    other_head.classifier.weight.data = other_head.classifier.weight.data.flip(0)
    adapters = [with_lora(copy.deepcopy(model), **options) for options in ({}, {"seed": 1}, {"lora_alpha": 16})]
    cased = copy.deepcopy(tokenizer)
    cased.backend_tokenizer.normalizer.lowercase = False
    encoders = [encoder_for(m, tokenizer) for m in (model, tuned, other_head, *adapters)]
    encoders.append(encoder_for(model, cased))
    assert [[same_model(a, b) for a in encoders] for b in encoders] == np.eye(7, dtype=bool).tolist()


def test_the_fingerprint_is_a_stored_format():
    weights = [torch.arange(100.0), torch.tensor([0.5])]
    text = fingerprint(torch.nn.ParameterList(weights), tiny_tokenizer())
    assert text == fingerprint(torch.nn.ParameterDict({"z": weights[1], "a": weights[0]}), tiny_tokenizer())
    weights = (
        "AQAAAAAAAAAAPwA/AD8APwA/AD8APwA/AD8APwA/AD8APwA/AD8AP2QAAAAAAAAAdEK4QapCPEIQQYxCAEK8QmBCkEGeQiRCQECCQthBsEI="
    )
    assert text == f"v2:ea89690459d03c73:{weights}:48e584f58c429ac1"
    new, released = (
        ModelIdentity(id=None, commit=None, fingerprint=f) for f in (text, f"v1:ea89690459d03c73:{weights}")
    )
    assert difference(new, released) is None


@pytest.mark.parametrize("text", ["", "v2:a:AAAA", "v3:a::b", "v1:a:not base64", "v1:a:AAAA"])
def test_an_unreadable_fingerprint_is_an_error(text):
    encoder = encoder_for(*tiny_classifier())
    with pytest.raises(ModelError, match="fingerprint of version v1"):
        encoder.difference(replace(encoder.identity, fingerprint=text))


@pytest.mark.parametrize("saved", ["bfloat16", "float16"])
@pytest.mark.parametrize(("native", "dtype"), [(False, None), (False, "auto"), (True, None)])
def test_16_bits_are_widened_only_where_they_would_be_emulated(tmp_path, override, caplog, saved, native, dtype):
    model, tokenizer = tiny_classifier()
    expected = getattr(torch, saved if native or dtype else "float32")
    for part in (model.to(getattr(torch, saved)), tokenizer):
        part.save_pretrained(tmp_path)
    override(**{f"has_{saved}": lambda device: native})
    assert encoder_for(tmp_path, device="cpu", dtype=dtype).model.dtype == expected
    assert ("widened to float32" in caplog.text) == (expected == torch.float32)

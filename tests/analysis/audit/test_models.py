"""The audit on heads other than softmax, byte-level tokenizers, and models made under `inference_mode`."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

import knn_pipeline
from knn_pipeline.analysis.audit.association import heat_maps
from knn_pipeline.analysis.audit.perturbing import ModelReader, PaddedTokens, changed
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.scoring.heads import Head
from knn_pipeline.types import Representation, TextInput
from tests.analysis.audit import classifier, lines
from tests.analysis.audit.world import word_tokenizer
from tests.tiny_models import SENTENCES, tiny_classifier

QUICK = {"controls": False, "noise_levels": [0.5, 1.0], "ratios": [0.1, 0.2], "device": "cpu"}


def loaded(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_what_counts_as_a_changed_prediction():
    clean, other = np.array([[3.0, 1], [3, 1], [-1, -3]]), np.array([[3.0, -1], [1, 1.2], [-1.2, -3]])
    assert changed(Head("softmax", ("a", "b")), clean, other).tolist() == [0, 1, 0]
    assert changed(Head("sigmoid", ("a", "b")), clean, other).tolist() == [1, 0, 0]
    assert changed(Head("regression", ("a",)), clean[:, :1], other[:, :1]).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("problem", "outputs"), [("multi_label_classification", 3), (None, 1), ("regression", 1)], ids=str
)
def test_other_heads_tell_the_two_label_sets_apart(model_folder, problem, outputs):
    """The colour logits lie near 0 and 1, so less 0.5 they serve as independent decisions."""
    trained, tokenizer = loaded(model_folder)
    config = copy.deepcopy(trained.config)
    config.num_labels, config.problem_type = outputs, problem
    model, weights = type(trained)(config).eval(), trained.state_dict()
    head = {"classifier.weight": weights["classifier.weight"], "classifier.bias": weights["classifier.bias"] - 0.5}
    model.load_state_dict(weights | {name: value[:outputs] for name, value in head.items()})
    store = classifier.datastore(model, 0, tokenizer=tokenizer)
    found = knn_pipeline.audit(classifier.rows(200, 2), datastore=store, effects=False, **QUICK)
    assert found["colour"].robustness.verdict.outcome == found["colour"].importance.verdict.outcome == "associated"
    assert "associated" not in (found["animal"].robustness.verdict.outcome, found["animal"].importance.verdict.outcome)
    if problem == "regression":
        assert found["colour"].agreement is None
    else:
        assert found["colour"].agreement.low > found["colour"].commonest_answer.high

    store, table = lines.build(lines.rows(200, 0), model, "reason", tokenizer=tokenizer), lines.rows(120, 1)
    found = knn_pipeline.audit(table, datastore=store, edits=lines.edits(table), **QUICK | {"ratios": [0.2]})["reason"]
    assert found.effects.verdict.outcome == found.edits.verdict.outcome == "associated"


def test_inference_mode_changes_nothing(model_folder, store):
    rows = classifier.rows(10, 2)
    expected = knn_pipeline.audit(rows, datastore=store, **QUICK)
    with torch.inference_mode():
        trained, tokenizer = loaded(model_folder)
        model = copy.deepcopy(trained)
        assert all(weight.is_inference() for weight in model.parameters())
        made_inside = classifier.datastore(model, 0, tokenizer=tokenizer)
        for one in (store, made_inside):
            assert knn_pipeline.audit(rows, datastore=one, **QUICK) == expected


def test_heat_maps_show_whole_characters():
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    ids = tokenizer("a😀é好😀", return_tensors="pt")["input_ids"][:, :-1]  # cut in the middle of the last character
    scores = np.array([[1, 0, 4, 0, 0, 2, 0, 0, 0, 3, 9, 9, 9]], np.float32)
    tokens = PaddedTokens({"input_ids": ids}, np.ones(ids.shape, bool), np.ones(1, bool))
    [found] = heat_maps([scores, scores], tokens, tokenizer, [("", "")])
    assert (found.tokens, found.prediction_scores) == (("a", "😀", "é", "好"), (0.25, 1, 0.5, 0.75))


@pytest.mark.parametrize(("ratio", "hidden"), [(0.5, [[2, 3], [2], []]), (0.01, [[2], [2], []])])
def test_hidden_tokens_are_content_and_at_least_one(ratio, hidden):
    scores = np.array([[9.0, 1, 4, 3, 2, 9], [9, 1, 2, 9, 9, 9], [9, 9, 9, 9, 9, 9]])
    content = np.array([[0, 1, 1, 1, 1, 0], [0, 1, 1, 0, 0, 0], [0] * 6], bool)
    tokens = PaddedTokens({"input_ids": torch.zeros(3, 6)}, content, np.zeros(3, bool))
    found = tokens.occluded(word_tokenizer("$A"), scores, ratio).columns["input_ids"]
    assert [np.flatnonzero(row).tolist() for row in found] == hidden


def test_remembered_and_shortened_passes_equal_the_models_own():
    model, tokenizer = tiny_classifier()
    encoder, wanted = TransformersModel(model.eval(), tokenizer), Representation(1, "ffn_output", "mean")
    tokens = PaddedTokens.of(encoder, [TextInput(text) for text in SENTENCES])
    hidden = tokens.occluded(tokenizer, tokens.random_scores(0), 0.5)
    hidden.columns["input_ids"][1::2] = tokens.columns["input_ids"][1::2]
    reader, control = ModelReader(encoder, [wanted], None), ModelReader(encoder, [wanted], 4, predicts=False)
    for asked in (tokens, hidden):
        ids, mask = asked.columns["input_ids"], asked.columns["attention_mask"]
        with torch.no_grad():
            plain = model(input_ids=ids, attention_mask=mask, output_hidden_states=True)
        means = (plain.hidden_states[1] * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        assert reader.outputs(asked) == pytest.approx(plain.logits.numpy(), abs=1e-4)
        for one in (reader, control):
            assert one.vectors(asked)[wanted] == pytest.approx(means.numpy(), abs=1e-4)


def test_no_copy_to_a_device_is_asynchronous():
    """MPS may read a temporary after it is freed, and no test on a CPU would show that."""
    sources = list(Path(knn_pipeline.__file__).parent.rglob("*.py"))
    assert sources and not [path for path in sources if "non_blocking" in path.read_text(encoding="utf-8")]

"""Tiny seeded models of every supported family, built offline: 2 layers of width 32, with random weights.

Different texts get clearly different vectors, texts that share words lie near each other, and every class occurs.
"""

import copy
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

ENCODERS = [
    "bert",
    "roberta",
    "xlm-roberta",
    "camembert",
    "distilbert",
    "electra",
    "albert",
    "deberta-v2",
    "mpnet",
    "modernbert",
]
DECODERS = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3"]
ENCODER_DECODERS = ["bart", "t5", "mt5"]
CLASSIFIER_FAMILIES = ENCODERS + DECODERS + ENCODER_DECODERS
LM_FAMILIES = DECODERS + ENCODER_DECODERS

SENTENCES = [
    "The parcel came late and the box was broken.",
    "Great value for the price!",
    "I love it.",
    "The mothers of Cheryl does bake.",
    "Support never answered my question, so I sent it back.",
    "A man is playing a guitar in the street.",
    "Terrible quality, it broke after 2 days",
    "Who would have thought that this could work so well?",
    "good",
    "The dog runs and the cat sleeps.",
    "Fast delivery and helpful people",
    "Not what I wanted at all.",
    "She has been reading these books since the morning.",
    "bad food, slow service",
    "Two children are eating outside.",
    "This is example number 17 about the weather",
]

_WORDS = """
the and that have for not with you this but his from they say her she will one all would there their what out
about who get which when make can like time just him know take people into year your good some could them see other than
then now look only come its over think also back after use two how our work first well way even new want because any
these give day most are was were has had been does did yes very bad great love hate late broke broken fast slow price
cheap value quality delivery parcel box support helpful service product food movie film terrible awful happy sad dog cat
man woman text example number sentence answer question review positive negative true false user assistant"""
_BUILT = {}
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}[CLS] {{ message.role }}: {{ message.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}[CLS] assistant: {% endif %}"
)


def tiny_tokenizer(family="bert"):
    """Lower-cased word pieces: common words, then pairs of letters, then single characters."""
    pieces = [*string.ascii_lowercase, *string.digits]
    pieces += [a + b for a in string.ascii_lowercase for b in string.ascii_lowercase]
    tokens = dict.fromkeys([*_SPECIAL, *string.punctuation, *pieces, *(f"##{p}" for p in pieces), *_WORDS.split()])
    backend = Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    options = {"unk_token": "[UNK]", "eos_token": "[SEP]", "model_input_names": ["input_ids", "attention_mask"]}
    if family in DECODERS:  # like GPT-2's: no padding token, and nothing added around the text
        options |= {"bos_token": "[CLS]", "chat_template": _CHAT_TEMPLATE}
    else:
        options |= {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
        start = "" if family in ("t5", "mt5") else "[CLS] "
        backend.post_processor = processors.TemplateProcessing(
            single=f"{start}$A [SEP]",
            pair=f"{start}$A [SEP] $B:1 [SEP]:1",
            special_tokens=[("[CLS]", 2), ("[SEP]", 3)],
        )
    if family in ("bert", "electra", "albert"):
        options["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=512, **options)


def tiny_classifier(family="bert", *, seed=0, num_labels=2, **config):
    """A sequence classifier in eval mode, and its tokenizer. `config` overrides fields of the model's config."""
    if "id2label" not in config:
        config["num_labels"] = num_labels
        if family == "bart":  # the default names of two classes are not saved, and BART then loads with three
            config["id2label"] = {i: f"CLASS_{i}" for i in range(num_labels)}
    return _build(AutoModelForSequenceClassification, family, seed, config)


def tiny_nli(family="bert", *, seed=0):
    """A classifier with the labels of natural language inference, and its tokenizer."""
    names = ["contradiction", "neutral", "entailment"]
    ids = {name: number for number, name in enumerate(names)}
    return tiny_classifier(family, seed=seed, id2label=dict(enumerate(names)), label2id=ids)


def tiny_lm(family="gpt2", *, seed=0, **config):
    """A causal or sequence-to-sequence language model, and its tokenizer. The causal ones have a chat template."""
    if family in ENCODER_DECODERS:
        return _build(AutoModelForSeq2SeqLM, family, seed, config)
    return _build(AutoModelForCausalLM, family, seed, {"tie_word_embeddings": False} | config)


def save_tiny_embedder(folder, family="bert"):
    """Save a tiny transformer with no head, which `SentenceTransformer(folder)` loads with mean pooling."""
    model, tokenizer = tiny_classifier(family)
    for part in (model.base_model, tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def save_tiny(folder, family="bert", seed=0, *, lm=False, **config):
    """Save a tiny classifier, or with `lm=True` a language model, as an ordinary model folder."""
    for part in (tiny_lm if lm else tiny_classifier)(family, seed=seed, **config):
        part.save_pretrained(folder)
    return Path(folder)


def _config(family, vocab_size, overrides):
    layers, width = overrides.pop("num_hidden_layers", 2), overrides.pop("hidden_size", 32)
    fields = {"vocab_size": vocab_size, "bos_token_id": 2, "eos_token_id": 3}
    fields["pad_token_id"] = None if family in DECODERS else 0
    if family in ("t5", "mt5"):
        fields |= {"d_model": width, "d_kv": 16, "d_ff": 64, "num_heads": 2, "decoder_start_token_id": 0}
        fields |= {"num_layers": layers, "num_decoder_layers": layers}
    elif family == "bart":
        fields |= {"d_model": width, "init_std": 0.2, "decoder_start_token_id": 3, "max_position_embeddings": 512}
        for side in ("encoder", "decoder"):
            fields |= {f"{side}_layers": layers, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    else:
        fields |= {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 2}
        fields |= {"initializer_range": 0.2, "max_position_embeddings": 514 if "berta" in family else 512}
        fields[{"distilbert": "hidden_dim", "gpt2": "n_inner"}.get(family, "intermediate_size")] = 64
    if family in DECODERS and family != "gpt2":
        fields |= {"num_key_value_heads": 1, "head_dim": width // 2}
    fields |= {
        "albert": {"embedding_size": 16},
        "electra": {"embedding_size": 16},
        "camembert": {"max_position_embeddings": 514},
        "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 512},
        "modernbert": {"cls_token_id": 2, "sep_token_id": 3, "local_attention": 8},
    }.get(family, {})
    return AutoConfig.for_model(family, **fields | overrides)


def _build(auto_class, family, seed, overrides):
    """Each model is built once. Every caller gets a copy, and may change it."""
    key = (auto_class, family, seed, repr(overrides))
    if key not in _BUILT:
        _BUILT[key] = _new_model(auto_class, family, seed, copy.deepcopy(overrides))
    return copy.deepcopy(_BUILT[key]), tiny_tokenizer(family)


def _new_model(auto_class, family, seed, overrides):
    tokenizer = tiny_tokenizer(family)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = auto_class.from_config(_config(family, len(tokenizer), overrides)).eval()
    model.config.architectures = [type(model).__name__]
    if not (model.can_generate() and model.config.is_encoder_decoder):  # these heads are tied to the embeddings
        _balance_head(model, tokenizer)
    return model


@torch.no_grad()
def _balance_head(model, tokenizer):
    """Centre and scale the last linear layer on ordinary sentences, so that no class always wins."""
    top = getattr(model, "classifier", model)
    head = [module for module in top.modules() if isinstance(module, torch.nn.Linear)][-1]
    seen = []
    with head.register_forward_pre_hook(lambda _, args: seen.append(args[0].flatten(end_dim=-2)[-1])):
        for sentence in SENTENCES:
            model(tokenizer(sentence, return_tensors="pt")["input_ids"])
    features = torch.stack(seen)
    mean = torch.nn.functional.normalize(features.mean(0), dim=0)
    head.weight -= torch.outer(head.weight @ mean, mean)
    head.weight *= 1.5 / (features @ head.weight.T).std(0)[:, None]

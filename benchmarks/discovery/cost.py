"""The time and memory of `discover`, beside one pass of the model."""

import resource
import time

import numpy as np
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig

from benchmarks.discovery import planted
from benchmarks.discovery.finetuning import BASE
from knn_pipeline import discover
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.types import TextInput

TIMED_ROWS = 2_500


def beside_a_pass(files, seeds):
    """CPU seconds. The pass is the package's own, which sorts the texts by length and keeps no vectors."""
    table = files.banking("train").sample(TIMED_ROWS, random_state=0)
    for model, gold in (("sentiment", None), ("intents", "label")):
        encoder = planted.encoder_of(files, model)
        discover(table[:200], model=encoder, gold_column=gold)  # imports, and loading the sentence encoder
        for _ in seeds:
            one_pass = _seconds(encoder.encode, [TextInput(text) for text in table["text"]], [])
            whole = _seconds(discover, table, model=encoder, gold_column=gold)
            yield {"of": f"{model} model", "one pass": one_pass, "discover": whole, "ratio": whole / one_pass}


def growth(files, seeds):
    """An untrained BERT of two thin layers, on queries that a number makes distinct, with one intent planted."""
    config = BertConfig(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128)
    model, rows = AutoModelForSequenceClassification.from_config(config), files.banking("train")
    model.classifier.bias.data[0] = 100
    encoder = TransformersModel(model, AutoTokenizer.from_pretrained(BASE))
    for count in (1_000, 10_000, 100_000):
        draw = np.random.default_rng(seeds[0])
        table = rows.iloc[draw.integers(len(rows), size=count)].reset_index(drop=True)
        wrong = draw.random(count) < np.where(table["label"] == "exchange_rate", 0.7, 0.08)
        table = table.assign(
            text=table["text"] + " No. " + table.index.astype(str), gold=np.where(wrong, "LABEL_1", "LABEL_0")
        )
        started = time.process_time()
        found = discover(table, model=encoder, gold_column="gold")
        seconds = time.process_time() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        yield {"of": f"{count:,} rows", "CPU seconds": seconds, "groups": len(found.groups), "peak GB": peak}


def _seconds(call, *arguments, **options):
    started = time.process_time()
    call(*arguments, **options)
    return time.process_time() - started

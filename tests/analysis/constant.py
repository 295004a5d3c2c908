"""A model whose answer is known beforehand, so that a report on it shows how the gold labels were read."""

import torch

from knn_pipeline import Datastore
from tests.reviews import FIXED, reviews
from tests.tiny_models import tiny_classifier


def constant(logits, folder=None, **config):
    """A datastore whose model gives every text these logits. With `folder`, both are saved there."""
    model, tokenizer = tiny_classifier(**config)
    with torch.no_grad():
        model.classifier.weight.zero_()
        model.classifier.bias.copy_(torch.tensor(logits))
    options = {"model": model, "tokenizer": tokenizer}
    if folder:
        for part in options.values():
            part.save_pretrained(folder / "model")
        options = {"model": folder / "model", "out": folder / "store"}
    return Datastore.build(reviews(6), label_columns="reason", device="cpu", **FIXED | options)

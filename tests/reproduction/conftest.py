import random

import pytest

from tests.helpers import save_rows
from tests.tiny_models import save_tiny

NOUNS = ["dog", "cat", "book", "man", "car", "film", "house", "tree", "girl", "road", "bird", "song"]
PARADIGMS = {
    "agreement_1": ("agreement", "VERB:SVA", "The {} by the {} is old.", "The {} by the {} are old."),
    "agreement_2": ("agreement", "DET", "This {} has a {}.", "These {} has a {}."),
    "order": ("s-selection", "WO", "Who saw a {} with a {}?", "Saw who a {} with a {}?"),
}


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """A tiny classifier, and made-up data in the layouts of CoLA and BLiMP."""
    folder, draw = tmp_path_factory.mktemp("sources"), random.Random(0)
    nouns = [(a, b) for a in NOUNS for b in NOUNS]
    for paradigm, (phenomenon, error_type, good, bad) in PARADIGMS.items():
        shared = {"UID": paradigm, "linguistics_term": phenomenon, "error_type": error_type}
        pairs = [
            {"sentence_good": good.format(*words), "sentence_bad": bad.format(*words), "pairID": str(i), **shared}
            for i, words in enumerate(draw.sample(nouns, 80))
        ]
        if paradigm == "agreement_1":
            pairs[1]["sentence_bad"] = "The mothers of Cheryl does bake."
        save_rows(pairs, folder / "blimp" / f"{paradigm}.jsonl")
    (folder / "cola").mkdir()
    for name in ("in_domain_train", "in_domain_dev", "out_of_domain_dev"):
        lines = [f"src\t{i % 2}\t\tWe {'like' if i % 2 else 'likes'} {noun}s!\n" for i, noun in enumerate(NOUNS)]
        (folder / "cola" / f"{name}.tsv").write_text("".join(lines), encoding="utf-8")
    save_tiny(folder / "model", num_hidden_layers=4)
    return {name: folder / name for name in ("blimp", "cola", "model")}

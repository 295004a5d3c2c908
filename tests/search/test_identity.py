"""Which texts are near-copies, and the shortcuts for many copies."""

import itertools

import numpy as np
import pytest
import torch

from knn_pipeline import Datastore, check_datastore
from knn_pipeline.datastore.search.exact import ExactSearch
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.types import TextInput
from tests.reviews import FIXED, brute_force


def near_copies(texts, model):
    rows = [*({"text": text, "reason": "a"} for text in texts), {"text": "Another text", "reason": "b"}]
    store = Datastore.build(rows, model=model, label_columns="reason", **FIXED)
    return [copies.ids for copies in check_datastore(store).label_sets["reason"].near_copies]


def test_spaces_case_punctuation_accents_and_markup_make_no_other_text(bert_folder):
    texts = [
        "The café's late",
        "The café's late ",
        "THE CAFÉ'S LATE",
        "The cafe\u0301\u2019s late",
        "the cafes late!!",
        "The\u00a0café's\u200b  late\n",
        "The caf&eacute;&#39;s<br />late",
        "\uff34he café's late",
    ]
    assert near_copies(texts, bert_folder) == [list(range(8))]


def test_numbers_emoji_vowel_signs_and_bare_punctuation_do(bert_folder):
    texts = ["1.5 stars", "15 stars", "5 stars", "ok 👍", "ok 👎", "ok", "?", "!", "कल", "काल", "かき", "かぎ"]
    assert near_copies([*texts, "OK"], bert_folder) == [[5, 12]]


def test_a_chain_of_near_copies_and_groups_is_one_unit():
    inputs = [TextInput("a"), TextInput("b"), TextInput("B!"), TextInput("c"), TextInput("a", "b"), TextInput("ab")]
    identity = RowIdentity.of(inputs, ["ann", "ann", "bo", "bo", None, None])
    assert [int((identity.units == unit).sum()) for unit in identity.units] == [4, 4, 4, 4, 1, 1]
    assert identity.count_matches(identity).tolist() == np.bincount(identity.matches(identity)[0]).tolist()


@pytest.mark.parametrize(("grouped", "k"), list(itertools.product([False, True], [1, 7])))
def test_half_of_the_rows_being_one_text_changes_no_neighbour(grouped, k):
    random = np.random.default_rng(0)
    forms = np.where(random.random(300) < 0.5, 0, np.arange(300))
    groups = 1_000 + random.integers(3, size=300) if grouped else forms
    keys = random.normal(size=(300, 6)).astype(np.float32)
    keys[0] = 0
    keys, identity = keys[forms], RowIdentity(forms, groups, forms)
    found = ExactSearch(Keys([keys]), identity, torch.device("cpu")).search(keys, k, identity)
    allowed = (forms[:, None] != forms) & (groups[:, None] != groups)
    np.testing.assert_array_equal(found.rows, brute_force(keys, keys, k, allowed)[0])

"""An option is checked before any work, has its default, and shows in the function's signature and docstring."""

import inspect
import math
import re

import numpy as np
import pytest

import knn_pipeline
from knn_pipeline import Datastore, KnnPipelineError
from tests.released.interface import verbs
from tests.reviews import FIXED, reviews, texts

MISSING = "./missing"
CALLS = {
    "explain": lambda **options: knn_pipeline.explain_table(MISSING, "out.csv", datastore=MISSING, **options),
    "report": lambda **options: knn_pipeline.report(MISSING, datastore=MISSING, **options),
    "build": lambda **options: Datastore.build(MISSING, model=MISSING, **options),
    "audit": lambda **options: knn_pipeline.audit(MISSING, datastore=MISSING, **options),
}
K = "k= (--k) to be a whole number from 1 to 4096, and got"
RATIO = "ratios= (--ratio) to be a finite number above 0 and below 1, and got"


def test_none_stands_for_the_default_and_numpys_numbers_for_pythons(reviews_folder):
    def report(**options):
        return knn_pipeline.report(texts(60), datastore=reviews_folder, check_rows=0, **options)

    found = report(seed=np.int64(3), review_rows=None)
    assert found.tables()["reasons"].equals(report(seed=3).tables()["reasons"])
    assert len(found.likely_errors) == 50


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'sed'"):
        CALLS["report"](sed=3)


def test_the_signature_and_the_docstring_list_the_options():
    defaults = {name: one.default for name, one in inspect.signature(knn_pipeline.report).parameters.items()}
    assert (defaults["check_rows"], defaults["review_rows"], defaults["precision"]) == (5_000, 50, "fast")
    assert "\n    review_rows: How many likely errors" in knn_pipeline.report.__doc__


@pytest.mark.parametrize(
    ("verb", "given", "message"),
    [
        ("explain", {"k": 0}, f"{K} 0"),
        *(("explain", {"k": value}, K) for value in (4097, 10**400, 2.0, 2.5, True, "2", math.nan, {"reason": 3})),
        ("explain", {"k": [3]}, "got [3]"),
        ("explain", {"coverage": math.nan}, "a finite number above 0 and below 1"),
        ("explain", {"evidence": "all"}, "one of ['passages', 'words', 'none']"),
        ("report", {"evidence": "words"}, "one of ['passages', 'none']"),
        ("build", {"k": {"reason": 3, "mood": -1}}, "got -1"),
        ("build", {"site": {"reason": "top"}}, "one of ['ffn_input', 'ffn_output', 'auto']"),
        *(("audit", {"ratios": [0.5, value]}, f"{RATIO} {value}") for value in (5, 0, 1, math.nan, math.inf)),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_a_bad_value_is_refused_by_its_keyword_and_flag(verb, given, message):
    with pytest.raises(KnnPipelineError, match=re.escape(message)):
        CALLS[verb](**given)


@pytest.mark.parametrize("k", [1, 4096, np.int32(2)])
def test_a_bound_is_itself_allowed(reviews_folder, k):
    result = knn_pipeline.load(reviews_folder)("good", k=k, max_neighbors=999, evidence="none")
    assert len(result["explanations"]["reason"]["neighbors"]) == min(k, 150)


def test_a_setting_may_differ_by_label_set_and_a_list_may_be_any_iterable(bert_folder):
    given = {"k": {"reason": "auto", "mood": 3}, "layer": "auto", "temperature": 2}
    store = Datastore.build(reviews(12), model=bert_folder, label_columns=["reason", "mood"], **FIXED | given)
    reason, mood = (store.label_sets[name]["settings"] for name in ("reason", "mood"))
    assert (reason["k"] != 3, mood["k"], reason["temperature"], mood["temperature"]) == (True, 3, 2, 2)
    quick = {"label_sets": ["mood"], "controls": False, "effects": False, "noise_levels": [1]}
    found = knn_pipeline.audit(texts(4), datastore=store, ratios=iter([np.float32(0.5)]), **quick)
    assert {point.ratio for point in found["mood"].importance.curve} == {0.5}


@pytest.mark.parametrize(
    ("verb", "function"),
    [("explain", "explain_table"), ("evaluate", "evaluate"), ("report", "report"), ("compare", "compare_models")],
)
def test_an_option_of_explaining_is_a_keyword_and_a_flag_of_each_verb_that_explains(verb, function):
    shared = {"target", "threshold", "answer", "batch_size", "precision", "max_length", "long_text", "max_passes"}
    assert shared | {"label_sets"} <= inspect.signature(getattr(knn_pipeline, function)).parameters.keys()
    assert {f"--{name.replace('_', '-')}" for name in shared | {"label_set"}} <= verbs()[verb].keys()

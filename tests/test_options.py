"""A declared option is checked, has its default, and shows in the function's signature and docstring."""

import inspect
import re
from typing import Unpack

import numpy as np
import pytest

import knn_pipeline
from knn_pipeline import KnnPipelineError
from knn_pipeline.options import (
    AuditOptions,
    BuildOptions,
    Explaining,
    ExplainOptions,
    ReportOptions,
    keywords,
    options_of,
    with_options,
)
from tests.released.interface import verbs


@with_options
def verb(data, *, datastore=None, **options: Unpack[ReportOptions]):
    """Return the options."""
    return options


def test_a_function_gets_every_option_and_none_stands_for_the_default():
    options = verb("rows", datastore="store", seed=np.int64(3), review_rows=None)
    assert (options["seed"], options["review_rows"], options["precision"]) == (3, 50, "fast")
    assert options.keys() == ReportOptions.__annotations__.keys()


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'sed'"):
        verb("rows", sed=3)


def test_the_signature_and_the_docstring_list_the_options():
    assert inspect.signature(verb).parameters["check_rows"].default == 5_000
    assert "\n    review_rows: How many likely errors" in verb.__doc__


def test_a_group_takes_its_own_options_from_a_larger_one():
    options = options_of(ExplainOptions, verb("rows", label_sets=["reason"]))
    assert (options["label_sets"], options["precision"], options["coverage"]) == (["reason"], "fast", 0.9)
    assert "gold_column" not in options


@pytest.mark.parametrize(
    ("group", "given", "message"),
    [
        (ExplainOptions, {"k": 0}, "k= (--k) to be a whole number from 1 to 4096, and got 0"),
        (ExplainOptions, {"k": 2.5}, "a whole number"),
        (ExplainOptions, {"k": True}, "a whole number"),
        (ExplainOptions, {"k": [3]}, "got [3]"),
        (ExplainOptions, {"k": {"reason": 3}}, "a whole number"),
        (ExplainOptions, {"coverage": float("nan")}, "a finite number above 0 and below 1"),
        (ExplainOptions, {"evidence": "all"}, "one of ['passages', 'words', 'none']"),
        (ReportOptions, {"evidence": "words"}, "one of ['passages', 'none']"),
        (BuildOptions, {"k": {"reason": 3, "mood": -1}}, "got -1"),
        (BuildOptions, {"site": {"reason": "top"}}, "one of ['ffn_input', 'ffn_output', 'auto']"),
        (AuditOptions, {"ratios": [0.5, 5]}, "ratios= (--ratio) to be a finite number above 0 and below 1, and got 5"),
    ],
)
def test_a_bad_value_is_refused_by_its_keyword_and_flag(group, given, message):
    with pytest.raises(KnnPipelineError, match=re.escape(message)):
        options_of(group, given)


def test_settings_by_label_set_and_lists_pass():
    given = {"k": {"reason": "auto", "mood": 3}, "layer": "auto", "temperature": 2}
    assert given.items() <= options_of(BuildOptions, given).items()
    assert options_of(AuditOptions, {"ratios": iter([0.5])})["ratios"] == (0.5,)


@pytest.mark.parametrize(
    ("verb", "function"),
    [("explain", "explain_table"), ("evaluate", "evaluate"), ("report", "report"), ("compare", "compare_models")],
)
def test_an_option_of_explaining_is_a_keyword_and_a_flag_of_each_verb_that_explains(verb, function):
    declared = keywords(Explaining)
    assert "precision" in declared
    assert declared.keys() <= inspect.signature(getattr(knn_pipeline, function)).parameters.keys()
    assert {one.flag for one in declared.values() if one.flag} <= verbs()[verb].keys()

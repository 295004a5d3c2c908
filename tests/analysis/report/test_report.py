import random
import string
import tracemalloc

import pandas as pd
import pytest
from scipy.stats import binomtest

import knn_pipeline
from knn_pipeline import KnnPipelineError
from tests.analysis.report.reviews import FAULT, reviews
from tests.helpers import save_rows, saved_columns
from tests.tiny_models import save_tiny


def gibberish(count, letters=string.digits):
    draw = random.Random(0)
    return [{"text": " ".join(draw.choices(letters, k=7))} for _ in range(count)]


def quick(data, store, **options):
    return knn_pipeline.report(data, datastore=store, **{"check_rows": 0, "precision": "exact"} | options)


@pytest.fixture(scope="module")
def plain(store, inputs):
    """A row per input and label, from the pipeline."""
    results = knn_pipeline.load(store)([row["text"] for row in inputs])
    return pd.DataFrame(
        {
            **row,
            **entry,
            "score": entry["presence"],
            "first": i == 0,
            "decides": result["explanations"]["reason"]["because"][:1] == [entry["label"]],
            "prediction": result["label"],
            "doubt": 1 - result["score"],
        }
        for row, result in zip(inputs, results, strict=True)
        for i, entry in enumerate(result["explanations"]["reason"]["effects"])
    )


def test_a_planted_fault_ranks_first(found):
    first, *others = found.label_sets["reason"].reasons
    assert (first.label, first.trend) == (FAULT, "higher")
    assert first.error_rate.low > max(reason.error_rate.high for reason in others)
    assert [(example.prediction, example.gold) for example in first.typical_errors] == [("good", "bad")] * 3
    assert first.typical[0].neighbors[0].labels == [FAULT]


def test_figures_equal_plain_sums_of_the_pipelines_results(found, plain):
    part, wrong = found.label_sets["reason"], plain.prediction != plain.gold
    assert found.errors == (wrong & plain["first"]).sum()
    for reason in part.reasons:
        own = plain[plain.label == reason.label]
        assert reason.rows == pytest.approx(own.score.sum(), abs=1e-3)
        assert reason.effect == pytest.approx(own.effect.sum() / own.score.sum(), abs=1e-3)
        assert reason.decides.value * found.rows == pytest.approx(own.decides.sum())
        assert reason.decided_errors == (own.decides & wrong).sum()
        assert reason.error_rate.value == pytest.approx(own.score[wrong].sum() / own.score.sum(), abs=1e-4)
        assert reason.uncertainty.value == pytest.approx((own.score * own.doubt).sum() / own.score.sum(), abs=1e-4)
        assert [example.score for example in reason.typical] == pytest.approx(own.score.nlargest(3).tolist(), abs=1e-4)
    groups = [(group, plain.prediction == group.prediction) for group in part.predictions]
    groups += [(group, (plain.prediction == group.prediction) & (plain.gold == group.gold)) for group in part.cells]
    groups += [(group, plain.shop == group.value) for group in part.slices]
    assert sum(group.rows for group, _ in groups) == 3 * found.rows
    for group, members in groups:
        expected = plain[members].groupby("label").score.sum() / group.rows
        assert {name: share.value for name, share in group.reasons.items()} == pytest.approx(dict(expected), abs=1e-4)


def test_the_size_of_a_batch_does_not_matter(found, store, inputs, override):
    override(batch_rows=25)
    again = quick(inputs, store, gold_column="gold", slice_columns="shop").tables()
    for name in ("reasons", "cells", "slices", "examples"):
        pair = [one[name].drop(columns=["neighbors", "passages"], errors="ignore") for one in (again, found.tables())]
        pd.testing.assert_frame_equal(*pair, atol=1e-3)


def test_intervals_are_wilsons_and_newcombes(store, inputs):
    def with_errors(errors, rows):
        """These rows, of which the model gets none wrong, with the other class as gold in the first ones."""
        other = {"good": "bad", "bad": "good"}
        table = [row | {"gold": other[row["gold"]]} for row in rows[:errors]] + rows[errors:]
        return quick(table, store, gold_column="gold", evidence="none", review_rows=0)

    sound = [row for row in inputs if row["reason"] != FAULT]
    before, after = with_errors(48, sound[:80]), with_errors(56, sound[80:])
    expected = binomtest(48, 80).proportion_ci(method="wilson")
    assert (before.error_rate.low, before.error_rate.high) == pytest.approx(tuple(expected))
    difference = knn_pipeline.compare_reports(before, after).error_rate.difference
    assert (difference.low, difference.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)  # Newcombe (1998), II (a)


def test_without_gold_reasons_are_ranked_by_uncertainty(store, inputs):
    result = quick([row["text"] for row in inputs], store)
    assert (result.ranked_by, result.errors, result.label_sets["reason"].cells) == ("uncertainty", None, [])
    lows = [reason.uncertainty.low for reason in result.label_sets["reason"].reasons]
    assert lows == sorted(lows, reverse=True)


def test_partial_gold_is_mapped_and_the_rest_counts_for_prevalence_only(store, inputs):
    frame = pd.DataFrame(inputs[:60]).assign(gold=lambda rows: rows.gold.map({"bad": 0, "good": 1}).astype(float))
    frame.loc[30:49, "gold"], frame.loc[50:, "gold"] = None, -1
    result = quick(frame, store, gold_column="gold", label_map={0: "bad", 1: "GOOD", -1: None})
    same = quick(inputs[:30], store, gold_column="gold")
    assert (result.rows, result.gold_rows, result.error_rate) == (60, 30, same.error_rate)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"text": "a", "gold": "neg"}], {"gold_column": "gold"}, r"row 1.*'neg'.*'bad', 'good'.*--label-map"),
        ([{"text": "a", "gold": "neg"}], {"gold_column": "gold", "label_map": {"bad": "neg"}}, "goes to 'neg'"),
        ([{"text": "a"}], {"label_map": {"neg": "bad"}}, "--gold-column"),
        ([{"text": "a"}], {"slice_columns": ["shop"]}, "no column 'shop'"),
        ([{"text": " "}], {}, "rows with a text"),
        ([{"text": "a"}], {"to_label_rows": 0}, "--to-label-rows"),
    ],
)
def test_mistakes_are_named(store, rows, options, message):
    with pytest.raises(KnnPipelineError, match=message):
        quick(rows, store, **options)


def test_own_rows_do_not_vote_and_blank_rows_are_counted(store):
    rows = [{"text": None}, *reviews(12, seed=1)]
    result = quick(rows, store)
    assert (result.rows, result.own_rows, result.rows_without_text) == (12, 12, 1)
    examples = [example for reason in result.label_sets["reason"].reasons for example in reason.typical]
    assert examples
    for example in examples:
        assert example.neighbors
        assert rows[example.row - 1]["text"] == example.text
        assert example.text not in [neighbor.text for neighbor in example.neighbors]


def test_uncovered_inputs_are_grouped_and_can_be_labelled_and_added(build, found, inputs, tmp_path):
    assert found.label_sets["reason"].coverage.trend is None
    store = build([{"review": row["text"], **row} for row in reviews(480, seed=1)], text_column="review")
    strange = gibberish(40) + gibberish(20, "!?;")
    options = {"to_label": tmp_path / "todo.csv", "to_label_rows": 10}
    result = quick([{"text": row["text"]} for row in inputs] + strange, store, **options)
    coverage = result.label_sets["reason"].coverage
    assert coverage.trend == "higher"
    assert sum(group.rows for group in coverage.groups) == coverage.rows >= 55
    assert all(len({example.text[0].isdigit() for example in group.examples}) == 1 for group in coverage.groups)

    todo = saved_columns(tmp_path / "todo.csv")
    texts = todo["review"]
    assert list(todo) == ["review", "reason", "selected_for"]
    assert (todo["reason"], result.to_label_rows) == ([None] * 10, 10)
    assert any(text[0].isdigit() for text in texts) and any(text[0] in "!?;" for text in texts)
    save_rows([{"review": text, "reason": "noise"} for text in texts[:8]], tmp_path / "done.csv")
    store.add(tmp_path / "done.csv")
    assert store.label_sets["reason"]["labels"]["noise"] == 8
    with pytest.raises(KnnPipelineError, match="--overwrite"):
        quick(strange, store, **options)


def test_a_datastore_too_small_for_support_says_so(build, inputs):
    part = quick(inputs[:6], build(reviews(12, seed=1))).label_sets["reason"]
    assert (part.coverage, part.reasons[0].low_support) == (None, None)


def test_a_language_models_generated_answers_are_judged_as_text(build, inputs, tmp_path):
    store = build(reviews(12, seed=1), model=save_tiny(tmp_path, "gpt2", lm=True), prompt="{text}", max_new_tokens=1)
    answer = knn_pipeline.load(store)(inputs[0]["text"])["label"]
    rows = [{**inputs[0], "gold": answer.upper()}, {**inputs[0], "gold": "something else"}]
    assert quick(rows, store, gold_column="gold").error_rate.value == 0.5


def test_memory_does_not_grow_with_the_table(store, override):
    override(batch_rows=100, most_slices=20, report_sample_rows=100, uncovered_sample_rows=20)

    def peak(count):
        tracemalloc.start()
        result = quick(({"text": f"{i} 7 7", "id": i} for i in range(count)), store, slice_columns="id")
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sum(group.rows for group in result.label_sets["reason"].slices) == count
        return used

    quick(gibberish(30), store)  # so that imports are not counted
    small, large = peak(300), peak(1_200)
    assert large < 1.25 * small

import base64
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

import knn_pipeline
from knn_pipeline import KnnPipelineError
from tests.analysis.report.reviews import FAULT, reviews
from tests.helpers import command, refusal, save_rows
from tests.views.hostile import Page, page_of, text_of

RELEASED = Path(__file__).parents[2] / "fixtures" / "reports"


def test_a_comparison_finds_what_grew_from_objects_pages_and_json(found, store, tmp_path):
    mix = ("late", "late", "late", "late", "broken", "rude", "cheap", "tasty")
    later = knn_pipeline.report(reviews(240, seed=3, reasons=mix), datastore=store, check_rows=0)
    reasons = knn_pipeline.compare_reports(found, later).label_sets["reason"].reasons
    assert [(r.label, r.share.trend) for r in reasons if r.share.trend] == [("late", "higher"), ("fun", "lower")]
    assert reasons[0].share.difference.value == pytest.approx(1 / 2 - 1 / 6, abs=0.05)
    assert reasons[0].error_rate.difference is None

    knn_pipeline.save_report(found, tmp_path / "before.html")
    knn_pipeline.save_report(later, tmp_path / "after.json")
    table = knn_pipeline.compare_reports(tmp_path / "before.html", tmp_path / "after.json").tables()["reasons"]
    (tmp_path / "wide.json").write_text((tmp_path / "after.json").read_text(encoding="utf-8"), encoding="utf-16")
    assert knn_pipeline.compare_reports(found, tmp_path / "wide.json").after.rows == 240
    assert table.share_difference.tolist() == pytest.approx([r.share.difference.value for r in reasons], abs=1e-6)


def test_a_label_of_one_report_only_has_no_difference(found):
    part = found.label_sets["reason"]
    fewer = found.model_copy(update={"label_sets": {"reason": part.model_copy(update={"reasons": part.reasons[1:]})}})
    last = knn_pipeline.compare_reports(fewer, found).label_sets["reason"].reasons[-1]
    assert (last.label, last.share.before, last.share.difference) == (part.reasons[0].label, None, None)


def test_what_cannot_be_compared_is_refused(found, tmp_path):
    (tmp_path / "other.html").write_text("<p>hello</p>")
    renamed = found.model_copy(update={"label_sets": {"topic": found.label_sets["reason"]}})
    for other, message in [
        (tmp_path / "other.html", "no report"),
        (tmp_path / "gone", "Cannot read"),
        (renamed, "common"),
    ]:
        with pytest.raises(KnnPipelineError, match=message):
            knn_pipeline.compare_reports(found, other)


def test_two_models_are_compared_by_reason_and_the_datastore_stays(faulty_model, sound_model, build, inputs, tmp_path):
    store = build(reviews(120, seed=1), out=tmp_path / "store")
    result = knn_pipeline.compare_models(faulty_model, sound_model, data=inputs, datastore=store, gold_column="gold")
    assert (result.paired.rows, result.paired.mended, result.paired.broke) == (180, 30, 0)
    assert (result.trend, result.worse, result.after.model) == ("lower", False, sound_model)
    assert {inputs[one.row - 1]["reason"] for one in result.mended} == {FAULT}
    assert f"Better on “{FAULT}”." in text_of(result)
    assert store.manifest == knn_pipeline.Datastore.from_pretrained(tmp_path / "store").manifest


def test_a_second_round_picks_new_rows_and_keeps_the_first_rounds_file(found):
    first, second = found.next_command, knn_pipeline.compare_reports(found, found).next_command
    assert f"--reason {FAULT} " in second and "--exclude TRAINING_TABLE" in second
    assert first.partition("--out")[2] != second.partition("--out")[2]


def test_the_gate_needs_no_datastore(faulty_model, sound_model, inputs, tmp_path):
    save_rows(inputs, tmp_path / "rows.csv")
    gate = ["--data", tmp_path / "rows.csv", "--gold-column", "gold", "--fail-if-worse"]
    worse = command("compare", sound_model, faulty_model, *gate, "--out", tmp_path / "page.html", status=1)
    assert worse.out.split()[0] == "Worse:"
    assert "0 were mended and 30 broke" in Page((tmp_path / "page.html").read_text(encoding="utf-8")).text
    assert "knn-explain discover" in worse.out
    both = ["compare", faulty_model, sound_model]
    assert json.loads(command(*both, *gate, "--json").out)["paired"]["mended"] == 30
    assert "--gold-column" in refusal(*both, *gate[:2])
    assert "none of the model's labels" in refusal(*both, *gate[:2], "--gold-column", "shop")
    assert "--data" in refusal(*both)
    assert "--data" in refusal("compare a.html b.html --gold-column gold")


@pytest.mark.parametrize("name", ["34616fe.html", "34616fe.json"])
def test_a_report_of_the_first_release_still_compares(found, name, tmp_path, caplog):
    (tmp_path / name).write_bytes(gzip.decompress((RELEASED / f"{name}.gz").read_bytes()))
    result = knn_pipeline.compare_reports(tmp_path / name, found)
    assert (result.error_rate.before, result.paired, result.verdict_from) == (0.5, None, "error_rate")
    assert (result.trend, result.worse) == ("lower", False)
    assert "earlier release" in caplog.text and "--evidence" in caplog.text
    assert "independent samples" in text_of(result)
    assert [bool(reason.share.difference) for reason in result.label_sets["reason"].reasons] == [True] * 6


@pytest.fixture(scope="module")
def with_errors(found):
    """The report as if these rows had been wrong."""

    def with_errors(wrong, **changes):
        bits = base64.b64encode(np.packbits(np.isin(np.arange(180), wrong))).decode()
        return found.model_copy(update={"outcomes": found.outcomes.model_copy(update={"wrong": bits, **changes})})

    return with_errors


def test_the_paired_test_is_mcnemars_and_sees_what_unrelated_samples_hide(with_errors):
    result = knn_pipeline.compare_reports(with_errors(range(60)), with_errors(range(1, 71)))
    assert (result.paired.mended, result.paired.broke, result.worse) == (1, 11, True)
    assert result.paired.p_value == pytest.approx(binomtest(1, 12).pvalue)
    assert result.error_rate.trend is None
    close = knn_pipeline.compare_reports(with_errors(range(60)), with_errors(range(2, 66)))
    assert close.worse is False and "<h1>No clear change" in page_of(close)
    assert "which chance could explain" in text_of(close)


@pytest.mark.parametrize(("mended", "overall"), [(15, "No clear change"), (75, "Better")])
def test_a_reason_that_got_worse_fails_the_gate_whatever_the_whole_did(with_errors, mended, overall, tmp_path):
    late, others = np.arange(0, 90, 6), np.flatnonzero(np.arange(90) % 6)
    for name, wrong in (("before", others[:mended]), ("after", late)):
        knn_pipeline.save_report(with_errors(wrong), tmp_path / f"{name}.json")
    gate = ["compare", tmp_path / "before.json", tmp_path / "after.json", "--fail-if-worse"]
    printed = command(*gate, status=1).out
    assert printed.splitlines()[0] == f"{overall} overall, but worse on “late”"
    assert "--reason late" in printed
    command(*gate, "--overall-only", status=0)


def test_a_reason_that_got_worse_fails_the_gate_on_other_rows_too(found, store):
    flipped = {"late": "good", FAULT: "good"}
    rows = [row | {"gold": flipped.get(row["reason"], row["gold"])} for row in reviews(180, seed=9)]
    later = knn_pipeline.report(rows, datastore=store, gold_column="gold", check_rows=0, review_rows=0)
    result = knn_pipeline.compare_reports(found, later)
    assert (result.verdict_from, result.trend, result.worse, result.worse_on) == ("error_rate", None, True, ["late"])


def test_where_all_rows_got_worse_only_a_reason_that_stands_out_is_named(with_errors):
    draws = np.random.default_rng(0).random((40, 180)) < 0.5
    results = [knn_pipeline.compare_reports(with_errors([]), with_errors(np.flatnonzero(wrong))) for wrong in draws]
    assert all(one.worse for one in results) and sum(bool(one.worse_on) for one in results) <= 2
    late_and_some = [*range(0, 180, 6), *range(1, 180, 5)]
    assert knn_pipeline.compare_reports(with_errors([]), with_errors(late_and_some)).worse_on == ["late"]


def test_the_gate_fails_by_chance_in_at_most_5_of_100_runs(with_errors):
    draws = np.random.default_rng(0).random((100, 2, 180)) < 0.3
    pairs = ([with_errors(np.flatnonzero(wrong)) for wrong in both] for both in draws)
    assert sum(knn_pipeline.compare_reports(*pair).worse for pair in pairs) <= 5


def test_rows_are_paired_by_their_text_in_any_order(found, store, inputs):
    some = [{**row, "gold": "good"} for row in inputs[:60]][::-1]
    later = knn_pipeline.report(some, datastore=store, gold_column="gold", check_rows=0, review_rows=0)
    result = knn_pipeline.compare_reports(found, later)
    assert (result.paired.rows, result.paired.mended, result.paired.broke) == (60, 10, 20)
    assert {some[one.row - 1]["reason"] for one in result.broke} == {"late", "broken"}


def test_damaged_outcomes_are_refused(found, with_errors):
    with pytest.raises(KnnPipelineError, match="damaged"):
        knn_pipeline.compare_reports(found, with_errors([], units="AAAA"))

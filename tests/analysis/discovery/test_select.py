import json
from collections import Counter

import pytest

from knn_pipeline import Datastore, KnnPipelineError, select
from knn_pipeline.analysis.exclusion import TextSet, repeats
from knn_pipeline.types import TextInput
from tests.helpers import saved_columns
from tests.reviews import FIXED, reviews

UNCERTAIN = "(the model is unsure)"
POOL = reviews(240, seed=7)


def topics(selection, pool=POOL):
    return Counter(pool[row]["reason"] for row in selection.rows)


@pytest.fixture
def by_reason(reviews_folder):
    return lambda pool=POOL, **options: select(pool, **{"datastore": reviews_folder, "precision": "exact"} | options)


def test_rows_cover_the_reason_and_keep_their_columns(by_reason, tmp_path):
    selection = by_reason(reason="Price", rows=20, out=tmp_path / "rows.jsonl")
    assert topics(selection) == {"price": 20}
    written = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text(encoding="utf-8").splitlines()]
    assert written == [POOL[row] | {"selected_for": "price"} for row in selection.rows]


def test_reasons_share_the_rows_and_the_null_label_gets_none(by_reason):
    assert topics(by_reason(label_set="reason", rows=30)) == {"price": 10, "delivery": 10, "quality": 10}


def test_a_scarce_reason_leaves_its_share_to_the_others_before_any_row_stands_in(by_reason):
    price, delivery, other = ([r for r in POOL if r["reason"] == name] for name in ("price", "delivery", "quality"))
    pool = [*price[:3], *delivery[:20], *other]
    assert topics(by_reason(pool, reason=["price", "delivery"], rows=16), pool) == {"price": 3, "delivery": 13}
    (target,) = by_reason(pool, reason="price", rows=8).targets
    assert (len(target.rows), target.matching, set(target.rows[:3])) == (8, 3, {0, 1, 2})


def test_a_combination_is_rows_with_both_reasons(encoder):
    def joined(rows):
        pairs = zip(rows[::2], rows[1::2], strict=True)
        return [{"text": f"{a['text']} {b['text']}", "reason": sorted({a["reason"], b["reason"]})} for a, b in pairs]

    store, pool = Datastore.build(joined(reviews(400)), model=encoder, label_columns="reason", **FIXED), joined(POOL)
    selection = select(pool, datastore=store, reason="price + delivery", rows=4, precision="exact")
    assert selection.targets[0].name == "price + delivery"
    assert [pool[row]["reason"] for row in selection.rows] == [["delivery", "price"]] * 4


def test_rows_cover_a_discovered_group_in_an_unlabelled_pool(found):
    selection = select([row["text"] for row in POOL], discovery=found, group=1, rows=15, precision="exact")
    assert topics(selection) == {"price": 15}


def test_what_all_the_groups_cannot_fill_goes_to_uncertain_rows(found, encoder):
    pool = [row for row in POOL if row["reason"] == "price"][:4] + [row for row in POOL if row["reason"] != "price"]
    texts = [row["text"] for row in pool]
    *groups, rest = select(texts, discovery=found, rows=20, precision="exact").targets
    assert all(len(group.rows) == group.matching for group in groups)
    assert (rest.name, len(rest.rows)) == (UNCERTAIN, 20 - sum(group.matching for group in groups))
    doubt = encoder.predictions(encoder.encode([TextInput(text) for text in texts], [])).uncertainty
    assert set(rest.rows) <= set((-doubt).argsort()[:60].tolist())

    (named,) = select(texts, discovery=found, group=1, rows=20, precision="exact").targets
    assert named.matching < len(named.rows) == 20
    assert UNCERTAIN not in [one.name for one in select(POOL, discovery=found, rows=10, precision="exact").targets]


def test_no_near_copy_of_an_evaluation_row_or_of_another_pick(by_reason, caplog):
    price = [row["text"] for row in POOL if row["reason"] == "price" and len(row["text"]) > 36]
    test, fresh = price[:4], price[4:7]
    pool = [*test, *(text.title() + "!" for text in test), *(text + " ok" for text in test), *fresh, *fresh]
    selection = by_reason(pool, reason="price", rows=10, exclude=test)
    assert sorted(pool[row] for row in selection.rows) == sorted(fresh)
    assert selection.near_copies == 12 and "only 3 distinct usable row(s)" in caplog.text


def test_what_counts_as_the_same_wording():
    test = TextSet([TextInput("How do I activate my new credit card?"), TextInput("?")])
    texts = ["how do i activate my new credit cardd", "?", "How do I cancel my new credit card?", "!"]
    assert test.copied_by([TextInput(text) for text in texts]).tolist() == [True, True, False, False]
    premise = "A man in a blue shirt is standing on a ladder and cleaning a window of a tall house."
    pairs = [TextInput(premise, pair) for pair in ("He works.", "He sleeps.", "he works")]
    assert repeats(pairs).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reason": "prize", "label_set": "reason"}, "one of .*'price'.* got 'prize'. Did you mean 'price'"),
        ({"reason": "prize"}, "'prize'"),
        ({}, "label sets .*--label-set"),
        ({"reason": "price", "rows": 0}, "rows="),
        ({"reason": "price", "exclude": POOL}, "Every row .* is a near-copy"),
        ({"reason": "price", "exclude": ["no such file.csv"]}, "no file"),
        ({"reason": "price", "datastore": None}, "one of two ways"),
        ({"group": 1}, "one of two ways"),
        ({"datastore": None, "discovery": __file__}, "holds no discovered groups"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(by_reason, tmp_path, options, message):
    with pytest.raises(KnnPipelineError, match=message):
        by_reason(out=tmp_path / "rows.csv", **options)
    assert not list(tmp_path.iterdir())


def test_an_unknown_group_or_none_at_all(found):
    with pytest.raises(KnnPipelineError, match="number from 1 to 1, but got '2'"):
        select(POOL, discovery=found, group=2)
    with pytest.raises(KnnPipelineError, match="found none"):
        select(POOL, discovery=found.model_copy(update={"groups": []}))


@pytest.fixture(scope="module")
def from_sheet(found, sheet, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasons") / "store"
    Datastore.build(sheet, model=encoder, out=folder, **FIXED)
    return folder


def picked(pool, **options):
    return {pool[row]["text"].lower() for row in select(pool, rows=150, precision="exact", **options).rows}


def test_no_stored_row_is_picked(reviews_folder):
    stored = [{"text": row["text"].upper()} for row in Datastore.from_pretrained(reviews_folder).to_dataset()]
    chosen = picked(stored + POOL, datastore=reviews_folder, label_set="reason")
    assert len(chosen) == 150 and not chosen & {row["text"].lower() for row in stored}


def test_no_row_of_the_table_that_the_groups_came_from_is_picked(found, from_sheet, rows, encoder):
    rebuilt = Datastore.build(Datastore.from_pretrained(from_sheet), model=encoder, **FIXED)
    for route in ({"discovery": found}, {"datastore": from_sheet}, {"datastore": rebuilt}):
        chosen = picked(rows + POOL, **route)
        assert len(chosen) == 150 and not chosen & {row["text"].lower() for row in rows}


def test_without_a_record_of_that_table_it_must_be_named(
    found, from_sheet, sheet, rows, encoder, monkeypatch, tmp_path
):
    monkeypatch.setenv("KNN_PIPELINE_CACHE", str(tmp_path))
    unmarked = Datastore.build(
        {name: cells for name, cells in saved_columns(sheet).items() if name != "source_table"}, model=encoder, **FIXED
    )
    earlier = found.model_copy(update={"text_hashes": None})
    for route in ({"discovery": earlier}, {"datastore": from_sheet}, {"datastore": unmarked}):
        for other in (None, ["some other table"]):
            with pytest.raises(KnnPipelineError, match=r"holds rows of .*--exclude"):
                picked(rows + POOL, exclude=other, **route)
        assert not picked(rows + POOL, exclude=rows, **route) & {row["text"].lower() for row in rows}


def test_a_pool_that_is_all_excluded_is_refused_before_the_model_is_loaded(by_reason):
    with pytest.raises(KnnPipelineError, match="Every row"):
        by_reason(reason="price", exclude=POOL, model="./no such model")


def test_the_selection_keeps_the_pools_delimiter(by_reason, tmp_path):
    (tmp_path / "pool.csv").write_text("\n".join(["text;number", *(f"{row['text']};1" for row in POOL)]))
    by_reason(tmp_path / "pool.csv", reason="price", rows=3, out=tmp_path / "rows.csv")
    assert (tmp_path / "rows.csv").read_text("utf-8-sig").startswith("text;number;selected_for")

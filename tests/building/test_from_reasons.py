import json

import numpy as np
import pandas
import pytest
import torch
from scipy.special import expit
from transformers import pipeline

from knn_pipeline import Datastore, KnnPipelineError, check_datastore, load
from knn_pipeline.datastore.building.stock import stock_sentences, stock_vectors
from knn_pipeline.datastore.storage.prototypes import GENERAL_REMARKS
from knn_pipeline.example import REVIEWS
from knn_pipeline.models.sentence_encoder import DEFAULT_EMBEDDER, load_embedder
from knn_pipeline.registration import EXAMPLE_MODEL
from tests.helpers import command
from tests.models.reference import modules_called
from tests.reviews import FIXED, reviews
from tests.tiny_models import save_tiny, save_tiny_embedder

NAMES = ["late delivery", "broke quickly", "good value"]
TEXTS = [{"text": row["text"]} for row in reviews(60)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_tiny_embedder(tmp_path_factory.mktemp("embedder") / "tiny")


@pytest.fixture
def start(bert_folder, embedder):
    return lambda reasons=NAMES, **options: Datastore.from_reasons(
        reasons, **{"model": bert_folder, "embedder": embedder} | options
    )


def why(result):
    return result["explanations"]["reason"]


def test_names_descriptions_and_examples_mix_and_only_examples_count_as_labels(start):
    store = start({"late_delivery": None, "broke": "It broke.", "value": ["So cheap.", "A bargain."], "VALUE ": []})
    assert [tuple(row.values()) for row in store.to_dataset()] == [
        ("late delivery", "late_delivery", True, True),
        ("broke", "broke", True, True),
        ("It broke.", "broke", True, True),
        ("value", "value", True, True),
        ("So cheap.", "value", False, False),
        ("A bargain.", "value", False, False),
    ]


def test_guesses_measure_nothing_and_the_card_says_what_they_are(start, tmp_path):
    store = start(data=TEXTS, out=tmp_path / "store")
    for one in (store, Datastore.from_pretrained(tmp_path / "store")):
        one.tune()
        summary = one.label_sets["reason"]
        assert (summary["quality"], summary["statements"], summary["model_labelled"]) == (None, None, len(store))
        assert why(load(one)(TEXTS[0]["text"]))["prediction_set"] is None
    assert "model-labelled" in (tmp_path / "store" / "README.md").read_text()


def test_names_alone_are_not_warned_of_as_too_few_rows(start):
    assert not {"rare_label", "few_neighbors"} & set(why(load(start())("It came late."))["warnings"])


def test_a_saved_datastore_answers_alike(start, tmp_path):
    texts, store = [row["text"] for row in TEXTS[:5]], start(data=TEXTS, out=tmp_path / "store")
    assert load(tmp_path / "store")(texts) == load(store)(texts)


def test_corrections_hold_and_measure_and_move_to_another_model(start, tmp_path, encoded_texts):
    store = start(data=TEXTS)
    offered = store.to_confirm(15)
    labels = {row["id"]: [*NAMES, "another", "no reason"][i % 5] for i, row in enumerate(offered)}
    store.relabel(labels)
    assert not labels.keys() & {row["id"] for row in store.to_confirm(1_000)}
    summary = store.label_sets["reason"]
    assert summary["statements"]["rows"] == summary["quality"]["rows"] == 15
    assert why(load(store)(offered[3]["text"]))["passages"][0]["labels"][0]["label"] == "another"

    moved = Datastore.build(store, model=save_tiny(tmp_path / "other", seed=1))
    moved.add([{"text": "Hello. It came late.", "reason": "late delivery"}])
    moved.remove(moved.to_confirm(1)[0]["id"])
    rows = {row["row_id"]: row for row in moved.to_dataset()}
    assert {i: rows[i]["reason"] for i in labels} == labels
    assert moved.label_sets["reason"]["model_labelled"] == len(moved) - 16


def test_a_new_name_changes_no_answer(start):
    store = start(data=TEXTS)

    def presences():
        return {one["label"]: one["presence"] for one in why(load(store)(TEXTS[0]["text"]))["effects"]}

    before = presences()
    store.rename_labels(changes := {name: name[::-1] for name in NAMES})
    assert presences() == pytest.approx({changes[name]: presence for name, presence in before.items()})


def test_once_people_have_labelled_enough_rows_those_vote_and_guesses_do_not(start, tmp_path):
    rows = [{"text": row["text"], "reason": row["reason"]} for row in reviews(200, seed=5)]
    store = start(sorted({row["reason"] for row in rows[:150]} - {"no reason"}), data=TEXTS)
    guessed = {row["id"] for row in store.to_confirm(1000)}

    def shown(store):
        results = load(store)([row["text"] for row in TEXTS[:20]])
        return {one["id"] for result in results for part in why(result)["passages"] for one in part["neighbors"]}

    assert shown(store) & guessed
    store.add(rows[:150])
    store.save_pretrained(tmp_path)
    assert shown(store) == shown(tmp_path) and not shown(store) & guessed and store.to_confirm(1)
    first = [why(result)["effects"][0]["label"] for result in load(store)([row["text"] for row in rows[150:]])]
    assert sum(one == row["reason"] for one, row in zip(first, rows[150:], strict=True)) > 40


def test_tune_and_another_model_embed_no_stored_passage_again(bert_folder, embedder, tmp_path, monkeypatch):
    from knn_pipeline.models.sentence_encoder import SentenceEncoder

    store = Datastore.build(reviews(30), model=bert_folder, label_columns="reason", embedder=embedder)
    before = load(store)(TEXTS[0]["text"])
    with monkeypatch.context() as patch:
        patch.setattr(SentenceEncoder, "encode", lambda *_, **__: pytest.fail("embedded again"))
        store.tune()
        Datastore.build(store, model=save_tiny(tmp_path / "other", seed=1))
    assert why(load(store)(TEXTS[0]["text"]))["summary"] == why(before)["summary"]


@pytest.mark.parametrize(
    ("reasons", "message"),
    [
        ([], "got none"),
        ("late delivery", "list of names"),
        (["late"], "add a second reason"),
        ({"": "It came late."}, "needs a name, and got none for 'It came late.'"),
        ({None: "It came late."}, "needs a name"),
        ([1, 2], "and got 1"),
        (["late", "No Reason"], "Leave it out"),
    ],
)
def test_bad_reasons_get_a_message(start, reasons, message):
    with pytest.raises(KnnPipelineError, match=message):
        start(reasons)


def test_names_need_a_sentence_encoder(start):
    with pytest.raises(KnnPipelineError, match="need a sentence encoder"):
        start(embedder="model")


def test_the_pipeline_and_load_take_names_for_any_model(bert_folder, embedder):
    def function(texts):
        return [{"long": min(len(text), 99) / 100, "short": 1 - min(len(text), 99) / 100} for text in texts]

    named = {"reasons": {"late": "It came late."}, "embedder": embedder}
    for explain in (pipeline("knn-explanation", model=str(bert_folder), **named), load(model=function, **named)):
        assert why(explain("It came late."))["effects"][0]["label"] == "late"
    with pytest.raises(KnnPipelineError, match="not both"):
        load(explain.datastore, model=function, **named)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("reasons.txt", "\ufefflate = It came late.\r\n\r\nbroke\r\n"),
        ("reasons.json", '{"late": "It came late.", "broke": null}'),
        ("reasons.csv", "Name,Description\nlate,It came late.\nbroke,\n"),
    ],
)
def test_the_command_takes_reasons_from_flags_and_files(bert_folder, embedder, tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    flags = ["--model", bert_folder, "--embedder", embedder, "--reasons", tmp_path / name, "--reason", "value=Cheap."]

    def run(*arguments):
        return json.loads(command(*arguments, *flags, "--json").out)

    assert run("build", "--out", tmp_path / "s")["label_sets"]["reason"]["labels"] == {
        "broke": 1,
        "late": 2,
        "value": 2,
    }
    assert why(run("explain", "It came late."))["effects"][0]["label"] == "late"


def test_the_sheet_of_check_offers_guesses_and_edit_confirms_them(start, tmp_path):
    store, sheet = start(data=TEXTS, out=tmp_path / "store"), tmp_path / "sheet.csv"

    def run(*arguments):
        return command(*arguments, "--datastore", tmp_path / "store").out

    run("check", "--sheet", sheet)
    lines = pandas.read_csv(sheet)
    assert list(lines.id) == [row["id"] for row in store.to_confirm(50)]
    assert check_datastore(store).label_sets["reason"].accuracy is None
    lines.assign(new_label=lines.label).head(12).to_csv(sheet, index=False)
    assert f"{len(store) - 12} rows are model-labelled" in run("edit", "--from", sheet)
    assert check_datastore(tmp_path / "store").label_sets["reason"].checked == 12


@pytest.fixture
def real(monkeypatch):
    monkeypatch.delenv("KNN_PIPELINE_EMBEDDER")
    return lambda reasons, **options: Datastore.from_reasons(reasons, model=EXAMPLE_MODEL, **options)


CLEAR = ["The parcel arrived three weeks late.", "It fell apart after two days.", "Great price for what you get."]
OTHER = ["It smells odd.", "These shoes are so comfortable.", "The council met on Tuesday.", "The delivery was fast."]


@pytest.mark.slow
@pytest.mark.parametrize("with_data", [False, True])
def test_names_state_clear_reasons_and_invent_none(real, with_data, caplog):
    data = [{"text": text} for text in ("My order took a month to come.", "It snapped at once.", *OTHER)]
    explain = load(real(NAMES, data=data if with_data else None))
    assert [why(result)["because"] for result in explain(CLEAR + OTHER)] == [*([name] for name in NAMES), *[[]] * 4]
    if with_data:  # A few labels that contradict the names do not undo them.
        store = explain.datastore
        store.relabel(
            {row["id"]: NAMES[i % 3] for i, row in enumerate(store.to_confirm(99)) if row["text"] in OTHER[:3]}
        )
        assert [why(result)["because"] for result in explain(CLEAR)] == [[name] for name in NAMES]
    assert ("Reword or describe them: 'good value'." in caplog.text) == with_data


@pytest.mark.slow
def test_praise_is_not_offered_as_the_possible_reason_of_a_complaint(real):
    explain = load(real(["dirty room", "rude staff", "great location", "good breakfast"]))
    found = why(explain("Breakfast was cold and the coffee undrinkable."))
    assert found["effects"][0]["label"] == "good breakfast" and "good breakfast" not in found["summary"]


@pytest.mark.slow
def test_neither_a_denial_nor_a_general_remark_is_given_a_reason(real):
    explain = load(real(["dirty room", "noisy at night", "overpriced", "great location"]))
    texts = ["Not overpriced at all.", "No noise at all from the street.", "A wonderful hotel.", "It was overpriced."]
    assert [why(result)["because"] for result in explain(texts)] == [[], [], [], ["overpriced"]]
    assert why(load(real(["a wonderful hotel", "dirty room"]))(texts[2]))["because"] == ["a wonderful hotel"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "denial"),
    [("crashes", "It crashes constantly.", "No crashes so far."), ("leaks", "It leaks.", "It does not leak.")],
)
def test_a_name_that_is_a_verb_is_stated_and_its_denial_is_not(real, name, text, denial):
    explain = load(real([name, "too many ads"]))
    assert [why(result)["because"] for result in explain([text, denial])] == [[name], []]


@pytest.mark.slow
def test_praise_is_not_stated_where_the_model_leans_the_other_way(real):
    result = load(real(["dirty room", "great location"]))("Two minutes from the station and the old town.")
    assert (result["label"], why(result)["because"]) == ("NEGATIVE", []) and result["score"] < 0.7


@pytest.mark.slow
def test_a_description_outweighs_a_name_that_the_model_misreads(real, caplog):
    """The model takes the bare name "unpleasant ambiance" for POSITIVE."""
    said = "The decor and the atmosphere were {}."
    store = real({"pleasant ambiance": said.format("lovely"), "unpleasant ambiance": said.format("dreary")})
    for result in load(store)(["Loved the decor though!", "The ambiance is good though."]):
        assert "unpleasant ambiance" not in why(result)["because"]
    assert "told apart" not in caplog.text


@pytest.mark.slow
def test_an_unknown_cause_makes_no_candidate_of_a_reason_that_the_text_lacks(real):
    found = why(load(real(["fast delivery", "broke quickly"]))("The delivery was fast. But it is an ugly colour."))
    [only] = found["effects"]
    assert (only["label"], found["because"]) == ("fast delivery", []) and only["effect"] < 0


@pytest.mark.slow
def test_the_shipped_vectors_of_the_stock_sentences_are_the_default_encoders():
    embedder, sentences = load_embedder(DEFAULT_EMBEDDER, torch.device("cpu")), stock_sentences()
    assert sentences[-GENERAL_REMARKS] == "I absolutely adore it."
    with modules_called() as calls:
        shipped = stock_vectors.__wrapped__(embedder)
    assert not calls
    np.testing.assert_allclose(shipped, embedder.sentences(sentences), atol=2e-4, err_msg="run `make example`")


@pytest.mark.slow
def test_meaningless_alike_and_foreign_names(real, caplog):
    assert not any(why(result)["because"] for result in load(real(["c1", "c2", "c7"]))(CLEAR + OTHER))
    explain = load(real(["late delivery", "delayed delivery", "fast delivery", "overpriced"]))
    explain(CLEAR + OTHER)
    assert "multilingual" not in caplog.text
    explain("Das Paket kam erst nach drei Wochen an.")
    assert "multilingual" in caplog.text
    assert "give each examples: 'delayed delivery' and 'late delivery'." in caplog.text
    with pytest.raises(KnnPipelineError, match="multilingual"):
        real(["verspätete Lieferung", "schnell kaputt", "guter Preis"])


@pytest.mark.slow
def test_names_help_a_small_table_and_codes_and_random_labels_do_no_harm(monkeypatch):
    monkeypatch.delenv("KNN_PIPELINE_EMBEDDER")
    table = pandas.read_csv(REVIEWS, sep="\t", quoting=3).sample(frac=1, random_state=0)
    table = table[table.reason.isin([*NAMES, "poor support", "hard to use"])].groupby("reason").head(9)
    stored = table.groupby("reason").head(3)
    asked, codes = table.drop(stored.index), {name: f"c{i}" for i, name in enumerate(stored.reason.unique())}

    def answers(labels):
        rows = stored.assign(reason=labels)
        store = Datastore.build(rows, model=EXAMPLE_MODEL, label_columns="reason", **FIXED)
        return [why(result) for result in load(store)(list(asked.text))]

    for names in ({name: name for name in codes}, codes):
        found = list(zip(answers(stored.reason.map(names)), asked.reason.map(names), strict=True))
        assert sum(one["effects"][0]["label"] == reason for one, reason in found) >= 24
        assert sum(bool(set(one["because"]) - {reason}) for one, reason in found) <= 2
    assert not any(one["because"] for one in answers(stored.reason.sample(frac=1, random_state=1).to_numpy()))


@pytest.mark.slow
def test_praise_that_only_sharpens_a_complaint_is_not_its_cause(monkeypatch):
    def model(texts):
        odds = [
            -6 * ("good" in text) + ("nothing else" in text.lower()) * (16 if "good" in text else 2) for text in texts
        ]
        return [{"bad": expit(one), "fine": expit(-one)} for one in odds]

    monkeypatch.delenv("KNN_PIPELINE_EMBEDDER")
    result = load(model=model, reasons=NAMES)("It was very good value but nothing else was.")
    praise = why(result)["passages"][0]
    assert (result["label"], praise["reason"], why(result)["because"]) == ("bad", "good value", []) and praise[
        "effect"
    ] > 5

import json

import pytest

from knn_pipeline import KnnPipelineError, TableSource
from knn_pipeline.corpora import rationales as corpora
from knn_pipeline.options import RationaleTrainOptions, options_of
from knn_pipeline.rationales import examples
from knn_pipeline.rationales.examples import ROLES, prompt, read_examples, target_text
from knn_pipeline.tables.reader import read_table
from tests.helpers import save_rows

PAIR = {"premise": "A cat naps.", "hypothesis": "It rests."}
COSE = examples.Task(dataset="cose", input_columns=("question",), choices_column="choices")
QUESTION = {"id": "q1", "question": "What purrs?", "choices": ["dog", "cat"], "answer": "cat"}


def read_task(data, **options):
    return examples.read_task(data, options_of(RationaleTrainOptions, options))


@pytest.mark.parametrize(
    "row",
    [
        {**PAIR, "label": 1, "explanation_1": "It  may\nnot.", "explanation_2": ""},
        {**PAIR, "label": "neutral", "rationale": "It may not."},
        {
            "pairID": "7",
            "gold_label": "neutral",
            "Sentence1": "A cat naps.",
            "Sentence2": "It rests.",
            "Explanation_1": "It may not.",
        },
    ],
)
def test_every_form_of_esnli(row):
    _, (example,) = read_task([row])
    assert (example.inputs, example.label, example.rationale) == (PAIR, "neutral", "It may not.")


def test_the_authors_esnli_folder(tmp_path, caplog):
    for name, hypothesis in (("train_1", "a"), ("train_2", "b"), ("test", "c")):
        head = "pairID,gold_label,Sentence1,Sentence2,Explanation_1\n"
        (tmp_path / f"esnli_{name}.csv").write_text(f"{head}1,neutral,p,{hypothesis},r\n2,neutral,p,,r\n")
    task, train = read_task(tmp_path)
    test = read_examples(tmp_path, task, "test")
    assert [example.inputs["hypothesis"] for example in train + test] == ["a", "b", "c"]
    assert "left out 2 of 4 rows" in caplog.text


def test_the_authors_cose_files(tmp_path):
    file = tmp_path / "cose_train_v1.11_processed.jsonl"
    file.write_text(json.dumps({"id": "q1", "explanation": {"open-ended": "Cats purr.", "selected": ""}}))
    with pytest.raises(KnnPipelineError, match=r"train_rand_split\.jsonl"):
        read_task(tmp_path)
    question = {"stem": "What purrs?", "choices": [{"label": "A", "text": "dog"}, {"label": "B", "text": "cat"}]}
    rows = [{"id": id_, "answerKey": key, "question": question} for id_, key in (("q0", "A"), ("q1", "B"))]
    save_rows(rows, tmp_path / "train_rand_split.jsonl")
    assert read_task(tmp_path)[0].dataset == "cose-v1.11"
    assert (
        read_task(tmp_path)[1]
        == read_task(file)[1]
        == read_task([{**QUESTION, "abstractive_explanation": "Cats purr."}])[1]
    )


def test_names_ask_the_hub_for_the_right_split(monkeypatch):
    asked = []

    def hub(source):
        asked.append((source.source, source.config, source.split))
        return read_table([(QUESTION if source.config else {**PAIR, "label": 0}) | {"rationale": "r"}])

    monkeypatch.setattr(corpora, "read_table", hub)
    read_task("esnli")
    read_task(TableSource("Salesforce/cos_e", config="v1.11"))
    read_examples("cose", COSE, "test")
    assert asked == [
        ("esnli/esnli", None, "train"),
        ("Salesforce/cos_e", "v1.11", "train"),
        ("Salesforce/cos_e", "v1.0", "validation"),
    ]


@pytest.mark.parametrize("choices", [["NA", "1.0"], '["NA", 1.0]', "NA | 1.0"])
def test_the_prompts_of_a_plain_table(choices):
    row = {"q": "Why?", "a": "1.0", "why": "Just so.", "options": choices}
    _, (example,) = read_task(
        [row], input_columns=["q"], label_column="a", rationale_column="why", choices_column="options"
    )
    assert {role: (prompt(role, example)[0], target_text(role, example)) for role in ROLES} == {
        "i-o": ("q: Why? choice: NA choice: 1.0", "1.0"),
        "i-r": ("q: Why? choice: NA choice: 1.0", "Just so."),
        "i-or": ("q: Why? choice: NA choice: 1.0", "1.0 explanation: Just so."),
        "r-o": ("choice: NA choice: 1.0 explanation: Just so.", "1.0"),
        "ir-o": ("q: Why? choice: NA choice: 1.0 explanation: Just so.", "1.0"),
    }
    text, spans = prompt("i-o", example)
    assert [text[a:b] for a, b in spans] == ["Why?", "NA", "1.0"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "label": "b", "rationale": "c"}, "--input-column"),
        ({"input": "a", "label": "b", "rationale": " "}, "no 'rationale', the first being row 1"),
        ({"input": "a", "label": "B", "rationale": "c", "choices": "x|y"}, "not its letter"),
    ],
)
def test_bad_tables(row, message):
    with pytest.raises(KnnPipelineError, match=message):
        read_task([row])


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("folder", "config", "sizes"),
    [("esnli", None, (19_720, 9_824)), ("cose", None, (7_610, 950)), ("cose", "v1.11", (9_741, 1_221))],
)
def test_the_public_sets(real_data, folder, config, sizes):
    task, train = read_task(TableSource(real_data / folder, config=config))
    assert (
        len(train),
        len(read_examples(real_data / folder, task, "test")),
    ) == sizes


@pytest.mark.real_data
def test_the_published_forms(real_data):
    task, rows = read_task(real_data / "esnli/original/hf_columns_train.jsonl")
    assert (len(rows), set(task.labels), rows[0].label) == (
        384,
        {"entailment", "neutral", "contradiction"},
        "entailment",
    )
    authors, joined = (
        {e.id: (e.inputs, e.choices, e.label) for e in read_examples(real_data / f, COSE, "test")}
        for f in ("cose/original", "cose")
    )
    assert len(authors) == 300 and authors.items() <= joined.items()

import datetime
import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from knn_pipeline import TableSource
from knn_pipeline.errors import DataError
from knn_pipeline.tables.reader import iter_table, read_table
from knn_pipeline.text import clean_text

COLUMNS = {"text": ["a", "b", None], "label": ["NA", None, "007"]}


@pytest.fixture
def classes():
    label = datasets.ClassLabel(names=["neg", "pos"])
    features = datasets.Features({"text": datasets.Value("string"), "label": label, "tags": datasets.List(label)})
    return datasets.Dataset.from_dict({"text": list("abc"), "label": [1, 0, -1], "tags": [[0, 1], [], [1]]}, features)


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        pa.table,
        pd.DataFrame,
        read_table,
        datasets.Dataset.from_dict,
        lambda columns: pd.DataFrame(columns).astype("category").set_index("text"),
        lambda columns: pa.table(columns).to_pylist(),
        lambda columns: iter(pa.table(columns).to_pylist()),
        lambda columns: datasets.Dataset.from_dict(columns).to_iterable_dataset(),
        lambda columns: datasets.Dataset.from_dict(columns).select([2, 1, 0]).select([2, 1, 0]).with_format("numpy"),
    ],
)
def test_every_kind_of_object_gives_the_same_batches(convert):
    batches = list(iter_table(convert(COLUMNS), columns=["Text", "2"], batch_rows=2))
    assert [batch.texts("text") for batch in batches] == [["a", "b"], [None]]
    assert [batch.labels("label") for batch in batches] == [[("NA",), ()], [("007",)]]
    assert batches[1].row_number(0) == 3


@pytest.mark.parametrize("form", ["dataset", "stream", "parquet", "folder", "splits"])
def test_class_label_ids_become_names(classes, tmp_path, form):
    data = {"dataset": classes, "stream": classes.to_iterable_dataset()}.get(form, tmp_path / form)
    if form == "parquet":
        classes.to_parquet(data)
    elif form == "folder":
        classes.save_to_disk(data)
    elif form == "splits":
        datasets.DatasetDict({"dev": classes.select([0]), "test": classes}).save_to_disk(data)
        with pytest.raises(DataError, match=r"--split.*'dev', 'test'"):
            read_table(data)
        data = TableSource(data, split="test")
    table = read_table(data)
    assert table.labels("label") == [("pos",), ("neg",), ()]
    assert table.labels("tags") == [("neg", "pos"), (), ("pos",)]


def test_a_dataset_of_csv_files_stays_as_typed(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "repo").mkdir()
    saved("text,label\nNA,007\nnull,1.0\n", "repo/train.csv")
    saved("text,label\nx,1\n", "repo/test.csv")
    assert read_table(tmp_path / "repo").arrow.to_pydict() == {"text": ["NA", "null"], "label": ["007", "1.0"]}
    assert read_table(TableSource(tmp_path / "repo", split="test")).texts("text") == ["x"]


def test_numbers_as_labels():
    assert read_table({"label": [1, 1.5, "x", np.int64(2)]}).labels("label") == [("1",), ("1.5",), ("x",), ("2",)]
    assert read_table(pd.DataFrame({"label": [0, None, 1]})).labels("label") == [("0",), (), ("1",)]


def test_labels_are_split_only_on_request():
    table = read_table({"label": ["DET,PRON", " a , b ,", np.array(["x", "y", "x"]), " "]})
    assert table.labels("label") == [("DET,PRON",), (" a , b ,",), ("x", "y"), ()]
    assert table.labels("label", separator=",") == [("DET", "PRON"), ("a", "b"), ("x", "y"), ()]


def test_values_are_strict_json():
    cells = [float("nan"), datetime.date(2024, 9, 2), {"a": np.float32(0.5)}, pd.NaT, b"\xff", "\ud83d"]
    values = read_table({"cell": cells}).values("cell")
    assert json.loads(json.dumps(values, allow_nan=False)) == [None, "2024-09-02", {"a": 0.5}, None, "/w==", "\ufffd"]


def test_lists_of_strings_and_empty_lists():
    assert read_table(["a", None], columns=["text"]).texts("text") == ["a", None]
    assert read_table([], columns=["text"]).texts("text") == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (3, "type int"),
        ({"text": "one"}, "put it in a list"),
        ({"text": ["a"], "label": []}, "'text' has 1, 'label' has 0"),
        ([("a", "b")], "row 1: expected a text or a record"),
        ({"texts": ["a"]}, "Did you mean 'texts'"),
    ],
)
def test_wrong_objects(data, message):
    with pytest.raises(DataError, match=message):
        read_table(data, columns=["text"])


def test_a_transform_is_applied(classes):
    masked = classes.with_transform(lambda rows: {"text": [text.replace("b", "[MASK]") for text in rows["text"]]})
    batches = list(iter_table(masked, batch_rows=2))
    assert [batch.texts("text") for batch in batches] == [["a", "[MASK]"], ["c"]]
    assert batches[0].labels("label") == [("pos",), ("neg",)]
    assert read_table(classes.with_transform(dict)).labels("tags") == [("neg", "pos"), (), ("pos",)]
    with pytest.raises(DataError, match="gave 1 values of 'text' for 3 rows"):
        read_table(classes.with_transform(lambda rows: {"text": ["a"]}))


def test_categories_as_polars_holds_them():
    column = pa.DictionaryArray.from_arrays(pa.array([0, None, 1], pa.uint32()), pa.array(["a", "b"], pa.string_view()))
    assert read_table(pa.table({"label": column})).labels("label") == [("a",), (), ("b",)]


def test_clean_text():
    assert clean_text(" cafe\u0301 ㎡ \ud83d") == " cafe\u0301 ㎡ \ufffd"
    assert len(clean_text("\ud83d\ude00 a")) == 4

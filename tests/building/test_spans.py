import json
from tempfile import TemporaryDirectory

import pytest

from knn_pipeline import Datastore
from tests.helpers import stored_tensors
from tests.reviews import FIXED

# Both sentences of every row are alike, so nothing but the spans can say which one holds the label.
ROWS = [(f"The cat saw {i} dogs. The dog saw {i} cats.", ["late", "broken"][i % 2], i % 3 == 0) for i in range(12)]


def record(tool, text, label, first):
    start = text.index("cat" if first else "cats")
    span = {"start": start, "end": start + 3}
    value = span | {"text": "cat", "labels": [label]}
    return {
        "toxic_spans": {"text": text, "reason": [label], "spans": [span | {"type": label}]},
        "doccano": {"text": text, "reason": [[start, start + 3, label]]},
        "doccano's entities": {
            "text": text,
            "reason": [{"label": label, "start_offset": start, "end_offset": start + 3}],
        },
        "Label Studio": {
            "data": {"text": text},
            "annotations": [{"result": [{"from_name": "reason", "value": value}]}],
        },
        "Label Studio in short": {"text": text, "reason": [value | {"start": start + 1, "end": start + 4}]},
    }[tool]


def held(store):
    """For each row's id, the reasons of its passages."""
    with TemporaryDirectory() as folder:
        store.save_pretrained(folder)
        passages = stored_tensors(folder, "keys/passages-*")
    rows, found = store.to_dataset().to_list(), {}
    reasons = {row.get("row_id", position): row["reason"] for position, row in enumerate(rows)}
    for row_id, (share,) in zip(passages["id"], passages["shares"], strict=True):
        found.setdefault(row_id, []).append({0: None, 1: reasons[row_id]}.get(share.round(6), "?"))
    return found


EXPECTED = {i: [label, None] if first else [None, label] for i, (_, label, first) in enumerate(ROWS)}


@pytest.mark.parametrize(
    "tool", ["toxic_spans", "doccano", "doccano's entities", "Label Studio", "Label Studio in short"]
)
def test_spans_label_passages(bert_folder, tmp_path, tool):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(record(tool, *row)) + "\n" for row in ROWS))
    assert (
        held(Datastore.build(tmp_path / "rows.jsonl", model=bert_folder, label_columns="reason", **FIXED)) == EXPECTED
    )


def test_spans_survive_every_change(bert_folder, tmp_path, caplog):
    records = [record("doccano", *row) for row in ROWS]
    Datastore.build(records[:8], model=bert_folder, label_columns="reason", out=tmp_path / "store", **FIXED)
    with Datastore.edit(tmp_path / "store") as store:
        store.add(records[8:])
        store.add([{"text": "No span is here.", "reason": "late"}])
        store.add([{"text": "Too short.", "reason": [[30, 40, "late"]]}])
        store.rename_labels({"late": "broken", "broken": "late"})
        store.remove(0)
    assert "lie outside their texts on the row(s) [1]" in caplog.text
    swapped = {"late": "broken", "broken": "late"}
    expected = {i: [swapped.get(one) for one in own] for i, own in EXPECTED.items() if i} | {
        12: ["broken"],
        13: ["broken"],
    }
    store = Datastore.from_pretrained(tmp_path / "store")
    assert held(store) == expected
    store.tune()
    assert held(store) == held(Datastore.build(store, model=bert_folder)) == expected

"""What a user does around the package: run its command, save a table, and open the files that it wrote."""

import csv
import io
import json
import logging
import os
import runpy
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas
import pytest
import safetensors.numpy


class Printed(NamedTuple):
    out: str
    err: str
    status: int


def command(*words, status=0, encoding="utf-8"):
    """Run `knn-explain` in this process, and check its exit status unless that is None. One string is a whole line."""
    words = shlex.split(words[0]) if len(words) == 1 else [str(word) for word in words]
    streams = [io.TextIOWrapper(io.BytesIO(), encoding, newline="", write_through=True) for _ in range(2)]
    logger = logging.getLogger("knn_pipeline")
    with (
        mock.patch("sys.argv", ["knn-explain", *words]),
        mock.patch.dict(os.environ),  # The command changes these two, as if it had the process to itself.
        mock.patch.object(logger, "level", logger.level),
        redirect_stdout(streams[0]),
        redirect_stderr(streams[1]),
        pytest.raises(SystemExit) as stop,
    ):
        runpy.run_module("knn_pipeline", run_name="__main__")
    logger.setLevel(logger.level)  # This clears the loggers' memory of the command's level.
    out, err = (stream.buffer.getvalue().decode(encoding) for stream in streams)
    assert status in (None, stop.value.code), err or out
    return Printed(out, err, stop.value.code)


def refusal(*words):
    """The message with which the command turns down a mistake."""
    return command(*words, status=2).err


def save_rows(rows, path):
    """Write a list of dicts as .csv, .xlsx, .parquet or .jsonl, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    else:
        frame = pandas.DataFrame(rows, dtype=object)
        {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}[path.suffix](path, index=False)
    return path


def saved_columns(path):
    """A table as a dict of lists. The cells of a .csv, .tsv or .xlsx file are text, and a blank one is None."""
    as_text = {"dtype": str, "keep_default_na": False, "na_values": [""]}
    frame = {
        ".csv": lambda: pandas.read_csv(path, **as_text),
        ".tsv": lambda: pandas.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, **as_text),
        ".xlsx": lambda: pandas.read_excel(path, **as_text),
        ".parquet": lambda: pandas.read_parquet(path),
        ".jsonl": lambda: pandas.read_json(path, lines=True, dtype=False),
    }[Path(path).suffix]()
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def stored_tensors(folder, pattern):
    """The tensors in the one file of a saved datastore that matches. docs/format.md lists them."""
    (path,) = Path(folder).glob(pattern)
    return safetensors.numpy.load_file(path)


def calibration_rows(store, label_set="reason"):
    """The positions of the rows that calibrate a label set."""
    with TemporaryDirectory() as folder:
        store.save_pretrained(folder)
        return stored_tensors(folder, store.manifest["label_sets"][label_set]["calibration"])["rows"]


def indexed_points(folder):
    """The vectors among which a saved datastore with one kind of key searches, worked out as docs/format.md says."""
    manifest = json.loads(Path(folder, "manifest.json").read_text(encoding="utf-8"))
    layers = [[stored_tensors(folder, name)["keys"] for name in shards] for shards in manifest["keys"].values()]
    return projected(folder, np.hstack([np.vstack(shards) for shards in layers]))


def projected(folder, keys):
    """These keys as a saved datastore's one index would hold them."""
    (index,) = json.loads(Path(folder, "manifest.json").read_text(encoding="utf-8"))["indexes"]
    transform = stored_tensors(folder, index["transform"])
    points = keys.astype(np.float64) - transform["centre"]
    points = points @ transform["matrix"] if "matrix" in transform else points
    return points / np.linalg.norm(points, axis=1, keepdims=True) if index["unit_length"] else points

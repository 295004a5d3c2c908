import io
import json
from contextlib import redirect_stdout

import numpy as np
import pytest

from knn_pipeline.views.blocks import Meter, Paragraph, Section, Table
from knn_pipeline.views.terminal import plain, print_blocks, print_json, write_any_text
from knn_pipeline.views.text import percent
from tests.views.hostile import HOSTILE


def test_a_table_keeps_text_and_formats_figures(capsys):
    table = Table(["[b]name", "n", "share"], [["[/x]\x1b[1m\nnext", 12345, 0.5], ["007", None, 1.0]])
    print_blocks([Section("[i]", [table])])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [["[i]"], ["[b]name", "n", "share"]]
    assert lines[3:5] == [["[/x]\\x1b[1m", "next", "12,345", "0.500"], ["007", "–", "1.000"]]


def test_plain_leaves_ordinary_writing_alone():
    text = "説明 می\u200cخواهم 👩\u200d💻 C:\\new"
    assert plain(text).plain == text


def test_json_is_strict_lossless_and_free_of_controls(capsys):
    text = HOSTILE + "\u2028説明\ud800"
    print_json({"text": text, "values": np.array([1.5, np.nan]), "n": np.int64(3)}, indent=None)
    (line,) = capsys.readouterr().out.splitlines()
    assert json.loads(line) == {"text": text, "values": [1.5, None], "n": 3}
    assert "説明" in line
    assert not set("\x1b\x9b\u202e") & set(line)


def test_a_stream_that_cannot_encode_bars_or_text_still_gets_them():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii", newline="")
    with redirect_stdout(stream):
        print_blocks([Paragraph([Meter(0.2), "説"])])
        print_json("説")
    assert stream.buffer.getvalue().split() == [b"##", b"\\u8aac", b'"\\u8aac"']


@pytest.mark.parametrize(("share", "text"), [(0, "0%"), (0.004, "<1%"), (0.5, "50%"), (0.996, ">99%"), (1, "100%")])
def test_percent_never_rounds_to_certainty(share, text):
    assert percent(share) == text


def test_a_legacy_encoding_takes_every_character(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr("sys.stdout", stream)
    monkeypatch.setattr("sys.stderr", stream)
    write_any_text()
    print("café σ → 語", end="", flush=True)
    assert stream.buffer.getvalue().decode("cp1252") == "café \\u03c3 \\u2192 \\u8a9e"

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import knn_pipeline
from tests.helpers import command
from tests.released.interface import verbs

STORE = Path(__file__).parents[1] / "fixtures" / "format-1" / "exact"


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("A title\n\ntext,reason\nIt came late,delivery\n")
    Path("long.csv").write_text("text\n" + "x" * 1_000_001)
    Path("other.csv").write_text("body,reason\nIt came late,delivery\n")


@pytest.mark.parametrize(
    "line",
    [
        "rows.csv --datastore STORE --gold-column reason",
        "other.csv --datastore owner/store --model owner/model --label-set any",
        *(f"{unseen} --datastore STORE --gold-column any" for unseen in ("owner/rows", "-", ".")),
    ],
)
def test_what_is_right_or_cannot_be_seen_passes_in_silence(rows, monkeypatch, line):
    monkeypatch.setitem(vars(knn_pipeline), "report", lambda *data, **options: sys.exit(7))
    words = [str(STORE) if word == "STORE" else word for word in line.split()]
    assert command("report", *words, "--to-label", "new/out.csv", status=7).err == ""
    assert not Path("new").exists()


MISTAKES = {
    "explain --input absent.csv": "no file 'absent.csv'",
    "explain good --datastore STORE --k 0": "--k",
    "explain --input long.csv": "may have 1,000,000 characters",
    "explain --input rows.csv --output long.csv": "--overwrite",
    "explain --input rows.csv --output out.doc": "which format",
    "what-if good --datastore STORE --remove absent": "no label 'absent'",
    "discover rows.csv --model a/b --gold-column why": "no column 'why'",
    "discover rows.csv --model a/b --multi-label": "--candidate-label",
    "discover rows.csv --model a/b --out page.doc": ".html or .json",
    "build rows.csv --model a/b --out new": "--label-column",
    "build rows.csv --model a/b --out new --label-column reason --k why=3": "['why']",
    "build rows.csv --model a/b --out new --label-column reason --background absent.csv": "no file 'absent.csv'",
    "build rows.csv --model a/b --out new --label-column reason --prompt hello": "{text}",
    "build rows.csv --model a/b --out new --label-column reason --max-new-tokens 9999": "to 4096",
    "build long.csv --model a/b --out new --label-column text": "may have 1,000,000 characters",
    "build ids.csv --model a/b --out new --label-column reason": "may have 10,000 labels",
    "build ids.csv --model a/b --out new --label-column reason --label-separator ' '": "a row may have 256 labels",
    "build STORE --model a/b --out new --label-column why": "['why']",
    "add other.csv --datastore STORE": "no column 'text'",
    "tune --datastore STORE --k why=3": "['why']",
    "edit --datastore STORE --rename absent=new": "no label 'absent'",
    "edit --datastore STORE --from absent.csv": "no file 'absent.csv'",
    "evaluate rows.csv --datastore ./absent": "no manifest.json",
    "report rows.csv --datastore STORE --slice-column why": "no column 'why'",
    "select rows.csv --out new.csv": "--discovery",
    "select rows.csv --out new.csv --datastore STORE --reason absent": "no label 'absent'",
    "select rows.csv --out new.csv --datastore STORE --exclude absent.csv": "no file 'absent.csv'",
    "select rows.csv --out new.csv --discovery absent.html": "no file 'absent.html'",
    "compare absent.html absent.json": "no file 'absent.html'",
    "check --datastore STORE --label-set why": "['why']",
    "reproduce --cola absent": "no file",
    "train rows.csv --model a/b --out new --label-column reason --eval-data absent.csv": "no file 'absent.csv'",
    "train rows.csv --model a/b --out new --label-column reason --eval-split test": "its own training rows",
    "build rows.csv --model a/b --out new --label-column reason --sweep rows.csv --overwrite": "same file as DATA",
    "rationales generate rows.csv --models a/b --out rows.csv --overwrite": "same file as DATA",
    "audit rows.csv --datastore STORE --ratio 5": "above 0 and below 1",
    "serve --datastore ./absent": "no manifest.json",
    "error-types rows.csv --out new.csv": "no column 'wrong'",
    "rationales train absent.csv --model a/b --out new": "no file 'absent.csv'",
    "rationales generate rows.csv --models ./absent": "no folder",
    "rationales evaluate absent.csv --models a/b": "no file 'absent.csv'",
    "rationales audit rows.csv --models a/b --noise-level 0": "above 0",
    "rationales reproduce esnli --out new --model ./absent": "no folder",
    "push datastore a/b/c --datastore STORE --dry-run": "OWNER/NAME",
    "push model a/b --datastore STORE --model ./absent --dry-run": "no folder",
    "push metric a/b/c --dry-run": "OWNER/NAME",
    "push space a/b --datastore ./absent --dry-run": "no manifest.json",
}


def test_every_verb_tells_a_mistake_before_it_imports_torch(rows):
    Path("ids.csv").write_text(
        "text,reason\n" + "".join(f"a,{i}\n" for i in range(10_001)) + "a," + " ".join(map(str, range(257)))
    )
    assert [verb for verb in verbs() if not any(line.startswith(f"{verb} ") for line in MISTAKES)] == []
    lines = [line.replace("STORE", shlex.quote(str(STORE))) for line in MISTAKES]
    words = [sys.executable, "-P", Path(__file__).with_name("without_torch.py"), json.dumps(lines)]
    done = subprocess.run(words, capture_output=True, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    endings = zip(MISTAKES.items(), json.loads(done.stdout).values(), strict=True)
    assert {line: (status, told) for (line, cause), (status, told) in endings if status != 2 or cause not in told} == {}
    assert sorted(path.name for path in Path().iterdir()) == ["ids.csv", "long.csv", "other.csv", "rows.csv"]

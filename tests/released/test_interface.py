"""A program that follows a release's user docs keeps working. `tests/app/test_server.py` holds the released route."""

import inspect
import json
import runpy
from importlib import import_module
from pathlib import Path
from typing import TypedDict, Unpack

import pytest

import knn_pipeline
from tests.released import interface

RECORDS = sorted((Path(__file__).parents[1] / "fixtures" / "interface").glob("*.json"))


@pytest.fixture(params=RECORDS, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def breaks(old, new):
    """What a call that suits the `old` parameters could trip over in the `new` ones."""
    found = [f"{name} is gone" for name in old["keywords"] if name not in new["keywords"]]
    for position, name in enumerate(old["positional"]):
        if position >= len(new["positional"]) or (name in old["keywords"] and new["positional"][position] != name):
            found.append(f"{name} has moved")
    given = {*old["required"], *new["positional"][: len(set(old["positional"]) & set(old["required"]))]}
    return found + [f"{name} is now required" for name in new["required"] if name not in given]


class Options(TypedDict, total=False):
    c: int


def with_options(a, b=1, **options: Unpack[Options]): ...


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (lambda a, b=1, *, c=2, d=3: None, []),
        (lambda a, b=2, *, c=3: None, []),
        (with_options, []),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, b=1, **anything: None, ["c is gone"]),
        (lambda a, b=1, *, c: None, ["c is now required"]),
        (lambda a, b=1, *, c=2, d: None, ["d is now required"]),
    ],
)
def test_breaks_are_noticed(new, expected):
    assert breaks(interface.parameters(lambda a, b=1, *, c=2: None), interface.parameters(new)) == expected


def test_every_documented_name_takes_its_documented_arguments(released):
    now = interface.exports()
    assert [name for name in released["exports"] if name not in now] == []
    broken = {name: breaks(old, now[name]) for name, old in released["exports"].items() if old}
    assert {name: found for name, found in broken.items() if found} == {}


def test_every_verb_takes_the_flags_that_it_took(released):
    now = interface.verbs()
    for verb, flags in released["verbs"].items():
        assert [flag for flag in flags if flag not in now[verb]] == [], verb
        for flag, kind in now[verb].items():
            assert kind != "required" or flags.get(flag) == "required", (verb, flag)
            assert flag not in flags or (kind == "switch") == (flags[flag] == "switch"), (verb, flag)


@pytest.mark.parametrize("module", ["pipeline", "datastore", "errors", "limits", "rationales", "rationales.pipeline"])
def test_modules_that_users_name_still_import(module):
    assert import_module(f"knn_pipeline.{module}").__name__ == f"knn_pipeline.{module}"


def test_the_published_shim_still_imports():
    shim = runpy.run_path(str(RECORDS[0].with_name("34616fe-shim.txt")))
    assert shim["KnnExplanationPipeline"] is knn_pipeline.KnnExplanationPipeline


def test_the_published_space_still_starts_the_app(monkeypatch):
    calls, accepted = [], inspect.signature(knn_pipeline.serve)
    monkeypatch.setattr(knn_pipeline, "serve", lambda *a, **k: calls.append(accepted.bind(*a, **k)), raising=False)
    monkeypatch.setenv("KNN_DATASTORE", "org/reasons")
    runpy.run_path(str(RECORDS[0].with_name("34616fe-space.txt")), run_name="__main__")
    assert [call.args for call in calls] == [("org/reasons",)]

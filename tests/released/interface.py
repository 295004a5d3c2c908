"""The names, keywords and flags that a release's user docs show, as plain data.

At a release, `python -m tests.released.interface > tests/fixtures/interface/COMMIT.json` records them. Defaults are not
recorded, so that an unsafe one can be changed.
"""

import functools
import inspect
import json
import re
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin

import typer.main

import knn_pipeline
from knn_pipeline.cli.app import app

SPECIAL_METHODS = ("__call__", "__len__")


def parameters(function):
    """The names that a call may give by position, those that it may give by keyword, and those that it must give."""
    found = {"positional": [], "keywords": [], "required": []}
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.VAR_KEYWORD and get_origin(one.annotation) is Unpack:
            (options,) = get_args(one.annotation)
            found["keywords"] += options.__annotations__
            found["required"] += sorted(options.__required_keys__)
        elif one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL) and one.name != "self":
            found["positional"] += [one.name] * (one.kind is not one.KEYWORD_ONLY)
            found["keywords"] += [one.name] * (one.kind is not one.POSITIONAL_ONLY)
            found["required"] += [one.name] * (one.default is one.empty)
    return found


def exports():
    """Each exported name and each public member of an exported class, with its parameters if it can be called."""
    found = {}
    for prefix in ("", "rationales."):
        module = import_module(f"knn_pipeline.{prefix}".rstrip("."))
        for name in module.__all__:
            thing = getattr(module, name)
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            found[prefix + name] = None if is_error else parameters(thing)
            for owner in getattr(thing, "__mro__", ()):
                for member in vars(owner) if owner.__module__.startswith("knn_pipeline") else ():
                    if not member.startswith("_") or member in SPECIAL_METHODS:
                        value = getattr(thing, member)
                        found[f"{prefix}{name}:{member}"] = parameters(value) if callable(value) else None
    return found


@functools.cache
def program():
    """The command as click sees it, which can parse a line without running it."""
    return typer.main.get_command(app)


def verbs(command=None, path=()):
    """For each verb, its arguments by position and its flags by every spelling, with the kind of each."""
    command = command or program()
    if hasattr(command, "commands"):
        return {
            verb: flags for name, one in command.commands.items() for verb, flags in verbs(one, (*path, name)).items()
        }
    flags, position = {}, 0
    for one in command.params:
        kind = "required" if one.required else "switch" if getattr(one, "is_flag", False) else "optional"
        if one.param_type_name == "argument":
            flags[f"argument {position}"], position = kind, position + 1
        else:
            flags |= dict.fromkeys([*one.opts, *one.secondary_opts], kind)
    return {" ".join(path): flags}


def documented():
    """The manual's reference lists every export and every flag. Members and keywords count where a page shows them."""
    root = Path(knn_pipeline.__file__).parents[1]
    pages = [root / "README.md", *(page for page in root.glob("docs/*.md") if page.name != "architecture.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))
    # The page on the command says that a function's keywords are its verb's flags, with underscores.
    flags = {flag.lstrip("-").replace("-", "_") for flags in verbs().values() for flag in flags}
    keywords = {*re.findall(r"\w+", code), *flags, *(f"{flag}s" for flag in flags)}
    members = {*re.findall(r"[.`](\w+)", code), *SPECIAL_METHODS} - {"forward"}  # The docs mean the model's.
    shown = {}
    for name, found in exports().items():
        if ":" in name and name.partition(":")[2] not in members:
            continue
        if found is None or name in ("Datastore", "KnnExplanationPipeline"):  # No page calls these constructors.
            shown[name] = None
        else:
            shown[name] = found | {"keywords": [keyword for keyword in found["keywords"] if keyword in keywords]}
    return {"exports": shown, "verbs": verbs()}


if __name__ == "__main__":
    print(json.dumps(documented()))

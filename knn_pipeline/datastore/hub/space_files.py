"""The files of this package's two Spaces: the app, and the expected calibration error as an `evaluate` module.

For the app, the package travels as source beside `app.py`. A wheel would not do: a Space installs its requirements
before it has the repository's other files, so `requirements.txt` cannot name one of them.
"""

import ast
import hashlib
import importlib.metadata
import json
import tempfile
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

from knn_pipeline.cards import between_marks, join_card, merged, render, split_card
from knn_pipeline.datastore.hub.upload import Commit, Pushed, Session, push
from knn_pipeline.datastore.storage.manifest import CARD
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.paths import asset_folder, cache_folder
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.options import PushOptions, with_options

PACKAGE = "knn_pipeline"
_PACKAGE_FOLDER = Path(__file__).parents[2]
# Only these kinds go up, so that nothing else that lies in a checkout is published by accident.
_SUFFIXES = {".py", ".typed", ".html", ".css", ".js", ".svg", ".md", ".txt", ".tsv", ".csv"}
# By name, since a stray file of these kinds may hold credentials or a user's vectors.
_ENCODED = {"example/encoded/manifest.json", "example/encoded/files.npz", "datastore/building/other_subjects.npz"}
_CORE = "ece_core"
_PAGES = ("README.md", "index.html")


def space_files(
    repo_id: str, variables: Mapping[str, str], *, model_id: str, existing_card: str | None
) -> dict[str, Blob]:
    """By path. `variables` are written into `app.py`, so that they change in the same commit as the code."""
    source = asset_folder("space")
    card = _card(repo_id, variables.get("KNN_DATASTORE"), model_id, existing_card)
    texts = {
        "app.py": _with_defaults((source / "app.py").read_text(encoding="utf-8"), variables),
        "requirements.txt": "\n".join([*_dependencies(), (source / "requirements.txt").read_text(encoding="utf-8")]),
        CARD: card,
    }
    files = {name: Blob(text.encode()) for name, text in texts.items()} | _tree(_PACKAGE_FOLDER, PACKAGE)
    for assets in ("hub_cards", "space"):
        files |= _tree(asset_folder(assets), f"{PACKAGE}/_assets/{assets}")
    return files


def space_metadata() -> dict[str, object]:
    return split_card((asset_folder("space") / CARD).read_text(encoding="utf-8"))[0]


def _tree(folder: Path, prefix: str) -> dict[str, Blob]:
    paths = {path.relative_to(folder): path for path in sorted(folder.rglob("*"))}
    return {
        f"{prefix}/{name.as_posix()}": Blob(path.read_bytes())
        for name, path in paths.items()
        if path.suffix in _SUFFIXES or name.as_posix() in _ENCODED
        if path.is_file() and not any(part.startswith(".") for part in name.parts)
    }


def _dependencies() -> list[str]:
    """What the package needs, without its extras: from a checkout's own file, or from the installed wheel's."""
    pyproject = _PACKAGE_FOLDER.parent / "pyproject.toml"
    project = tomllib.loads(pyproject.read_text(encoding="utf-8")).get("project", {}) if pyproject.is_file() else {}
    if project.get("name") == PACKAGE:
        return list(project["dependencies"])
    try:
        return [line for line in importlib.metadata.requires(PACKAGE) or () if "extra ==" not in line]
    except importlib.metadata.PackageNotFoundError:
        raise KnnPipelineError(
            f"Cannot tell what {PACKAGE} depends on, as this copy is neither installed nor a checkout. Install it."
        ) from None


def _with_defaults(app: str, variables: Mapping[str, str]) -> str:
    if not variables:
        return app
    # As a group, so that a datastore named in the settings does not get the revision of this one.
    block = [
        "",
        "# What `knn-explain push space` deployed. KNN_DATASTORE in the Space's settings replaces all of it.",
        'if not os.environ.get("KNN_DATASTORE"):',
        *(
            f"    os.environ[{json.dumps(name)}] = os.environ.get({json.dumps(name)}) or {json.dumps(value)}"
            for name, value in variables.items()
        ),
    ]
    last = max(node.end_lineno or 0 for node in ast.parse(app).body if isinstance(node, ast.Import | ast.ImportFrom))
    lines = app.splitlines()
    return "\n".join([*lines[:last], *block, *lines[last:], ""])


def _card(repo_id: str, datastore_id: str | None, model_id: str, existing: str | None) -> str:
    metadata, text = split_card((asset_folder("space") / CARD).read_text(encoding="utf-8"))
    metadata |= {"models": [model_id], "datasets": [datastore_id] if datastore_id else []}
    fresh = render(
        "space.md", metadata, about=text.replace("OWNER/NAME", repo_id), model_id=model_id, datastore_id=datastore_id
    )
    return merged(existing, fresh, replacing=("sdk", "sdk_version", "python_version", "app_file", "models", "datasets"))


def ece_metric_path() -> str:
    """A path for `evaluate.load`, which needs no network.

    The loader wants the script and the implementation side by side, so both are copied into the cache.
    """
    files = {name: content for name, content in metric_files("ece").items() if name in ("ece.py", f"{_CORE}.py")}
    folder = cache_folder() / "metric" / hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
    try:
        _write(files, folder)
    except OSError:  # a read-only home, as in many containers
        folder = Path(tempfile.mkdtemp(prefix="knn-pipeline-metric-"))
        _write(files, folder)
    return str(folder.absolute() / "ece.py")


def metric_files(name: str) -> dict[str, bytes]:
    """The files of a Space that `evaluate.load` can load without this package.

    Args:
        name: The Space's id, `owner/name`, or its name alone. `evaluate` looks for a script named after the Space.
    """
    script = name.rpartition("/")[2]
    if not is_hub_id(name) or "." in name or script.lower() in ("app", _CORE):
        raise KnnPipelineError(
            f"Expected a Space id such as 'owner/ece', but got {name!r}. `evaluate` imports the metric by that name, "
            f"so use only letters, digits, '-' and '_', and a name other than 'app' or '{_CORE}'."
        )
    source = asset_folder("hub_cards") / "metric"
    return {
        f"{script}.py": (source / "ece.py").read_bytes(),
        f"{_CORE}.py": (_PACKAGE_FOLDER / "scoring" / "ece.py").read_bytes(),
    } | {page: (source / page).read_bytes().replace(b"OWNER/NAME", name.encode()) for page in _PAGES}


def _write(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        target = folder / name
        if not target.is_file() or target.read_bytes() != content:
            # Renamed into place, since the processes of a distributed evaluation all come here at once.
            Blob(content).write(target)


@with_options
def push_metric(repo_id: str, **options: Unpack[PushOptions]) -> Pushed:
    """Publish expected calibration error, so that `evaluate.load(repo_id)` loads it without this package."""
    destination = Session(options).destination(repo_id, "space", our_file=r"ece_core\.py")
    contents = metric_files(destination.id)
    if destination.sdk == "gradio" and "app.py" in destination.files:  # Programs may call that app, so it stays.
        contents = {name: content for name, content in contents.items() if name.endswith(".py")}
    else:
        metadata, text = split_card(contents[CARD].decode())
        fresh = join_card(metadata, between_marks(text))
        contents[CARD] = merged(destination.card(), fresh, replacing=("sdk", "app_file")).encode()
    files = {name: Blob(content) for name, content in contents.items()}
    message = "Upload the expected calibration error metric"
    return push(Commit(destination=destination, files=lambda _: files, message=message, sdk="static"))

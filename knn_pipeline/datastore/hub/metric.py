"""The expected calibration error as an `evaluate` module: to load from here, or to publish as a static Space."""

import hashlib
import tempfile
from pathlib import Path
from typing import Unpack

from knn_pipeline.cards import between_marks, join_card, merged, split_card
from knn_pipeline.datastore.hub.upload import Commit, Pushed, Session, push
from knn_pipeline.datastore.storage.manifest import CARD
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.paths import asset_folder, cache_folder
from knn_pipeline.hub_access import is_hub_id
from knn_pipeline.options import PushOptions, with_options

_CORE = "ece_core"
_PAGES = ("README.md", "index.html")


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
        f"{_CORE}.py": (Path(__file__).parents[2] / "scoring" / "ece.py").read_bytes(),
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
    destination = Session(**options).destination(repo_id, "space", our_file=r"ece_core\.py")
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

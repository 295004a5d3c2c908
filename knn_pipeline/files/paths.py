"""Where the package finds its templates and keeps its cache, and what can be a model's folder or a page's file."""

import os
from pathlib import Path
from typing import Literal

from knn_pipeline.errors import KnnPipelineError, ModelError
from knn_pipeline.files.drafts import check_writable


def asset_folder(name: Literal["hub_cards", "space"]) -> Path:
    """A top-level folder of the repository, which the wheel carries under `_assets`."""
    package = Path(__file__).parents[1]
    packed = package / "_assets" / name
    return packed if packed.is_dir() else package.parent / name


def cache_folder() -> Path:
    """`KNN_PIPELINE_CACHE`, or else a folder beside the Hugging Face cache. All of it can be deleted safely."""
    if chosen := os.environ.get("KNN_PIPELINE_CACHE"):
        return Path(chosen)
    from huggingface_hub.constants import HF_HOME

    return Path(HF_HOME) / "knn_pipeline"


def check_model_location(name: str) -> None:
    """Refuse what is no folder and cannot be a Hub id either."""
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if not path.is_dir() and (path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ModelError(f"Expected a model folder or a Hub id (model= or --model), but there is no folder {name!r}.")


def check_target(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Refuse the path of a page, or of its JSON, before the work for it is done."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in (".html", ".htm", ".json") or target.is_dir():
        raise KnnPipelineError(f"Expected a file name that ends in .html or .json (--out), but got {target}.")
    if target.exists() and not overwrite:
        raise KnnPipelineError(f"{target} exists. Choose another name, or set overwrite=True (--overwrite).")
    check_writable(target.parent, "--out")
    return target

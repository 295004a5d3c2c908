"""The dataset card."""

import yaml

from knn_pipeline.storage.blob import Blob
from knn_pipeline.storage.contents import Contents
from knn_pipeline.storage.manifest import CARD, Manifest

CARD_MARK = "knn-pipeline-datastore"


def card_files(contents: Contents, manifest: Manifest, *, location: str) -> dict[str, Blob]:
    """The card and its pictures, by path. `location` is the folder or Hub id that its examples load."""
    files = [{"split": "train", "path": list(manifest.data)}]
    header = yaml.safe_dump({"tags": [CARD_MARK], "configs": [{"config_name": "default", "data_files": files}]})
    return {CARD: Blob(f"---\n{header}---\n".encode())}

"""The metric as a static Space, which every account may have."""

from knn_pipeline.cards import between_marks, join_card, merged, split_card
from knn_pipeline.files.blob import Blob
from knn_pipeline.hub.commits import Commit, push
from knn_pipeline.hub.upload import Pushed, Session
from knn_pipeline.metric import metric_files
from knn_pipeline.storage.manifest import CARD


def push_metric(
    repo_id: str, *, private: bool = True, token: str | bool | None = None, dry_run: bool = False
) -> Pushed:
    """Publish expected calibration error, so that `evaluate.load(repo_id)` loads it without this package.

    Args:
        private: A new Space is private, and a public one is refused. False asks for a public push.
        dry_run: Make the checks and say what would be sent, but change nothing.
    """
    session = Session(token=token, private=private, dry_run=dry_run)
    destination = session.destination(repo_id, "space", ours=r"ece_core\.py")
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

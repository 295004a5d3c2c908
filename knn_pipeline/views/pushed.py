"""What a push did, in the terminal. The last line is the URL."""

from knn_pipeline.datastore.hub.upload import Pushed, visibility
from knn_pipeline.views.terminal import console, plain

_MOST_FILES = 30


def print_pushed(pushed: Pushed) -> None:
    for one in (*pushed.along, pushed):
        verb, removed = ("Pushed", "removed") if one.commit else ("Would push", "to remove")
        size = f"{len(one.files):,} files, {sum(one.files.values()) / 1e6:,.1f} MB"
        stale = f"; {len(one.deleted):,} old files {removed}" if one.deleted else ""
        lines = [f"{verb} the {visibility(one)} {one.repo_type} {one.repo_id} ({size}{stale})"]
        if one.commit is None:
            lines += _listed(list(one.files))
        if one.commit is None or one.repo_type == "model":  # Someone else may have put a model's old files there.
            lines += _listed([f"{removed}: {name}" for name in one.deleted])
        if one.columns:
            lines.append(f"Columns that its readers can see: {', '.join(one.columns)}")
        if one.secret:
            lines.append(f"Secret to set: {one.secret}")
        for line in (*lines, one.url):
            console.print(plain(line), soft_wrap=True)


def _listed(names: list[str]) -> list[str]:
    more = [f"and {len(names) - _MOST_FILES:,} more"] if len(names) > _MOST_FILES else []
    return [f"  {name}" for name in (*names[:_MOST_FILES], *more)]

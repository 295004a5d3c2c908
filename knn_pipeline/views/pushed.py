"""What a push did, in the terminal. The last line is the URL."""

from knn_pipeline.hub.upload import Pushed
from knn_pipeline.views.terminal import console, plain

_MOST_FILES = 30


def print_pushed(pushed: Pushed) -> None:
    for one in (*pushed.along, pushed):
        verb, removed = ("Pushed", "removed") if one.commit else ("Would push", "to remove")
        size = f"{len(one.files):,} files, {sum(one.files.values()) / 1e6:,.1f} MB"
        stale = f"; {len(one.deleted):,} old files {removed}" if one.deleted else ""
        lines = [f"{verb} the {'private' if one.private else 'public'} {one.repo_type} {one.repo_id} ({size}{stale})"]
        if one.commit is None:
            lines += [f"  {name}" for name in list(one.files)[:_MOST_FILES]]
            lines += [f"  and {len(one.files) - _MOST_FILES:,} more"] * (len(one.files) > _MOST_FILES)
        if one.columns:
            lines.append(f"Readable columns: {', '.join(one.columns)}")
        if one.secret:
            lines.append(f"Secret to set: {one.secret}")
        for line in (*lines, one.url):
            console.print(plain(line), soft_wrap=True)

"""A push: check every commit, then create every repository, and only then upload, one commit to each."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, RepoCard
from huggingface_hub.errors import HfHubHTTPError

from knn_pipeline.cards import join_card, split_card
from knn_pipeline.errors import HubError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.drafts import draft_in, write_errors
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.hub.upload import Destination, Pushed, Sdk
from knn_pipeline.hub_access import hub_errors
from knn_pipeline.storage.manifest import CARD

logger = logging.getLogger(__name__)

Files = Mapping[str, Blob | Path]
Made = Mapping[Destination, str]

# The Hub's hard limits.
MAX_FILE_BYTES, MAX_FILES_IN_FOLDER, MAX_FILES_IN_COMMIT = 500 * 10**9, 10_000, 25_000
_NEEDS_PLAN = (
    "A Gradio Space needs a paid plan: PRO for a person, Team or Enterprise for an organisation. A static Space is "
    "free: static=True (--static) publishes the report and example explanations as one"
)


class PlanError(HubError):
    """The account's plan does not allow a Gradio Space."""


@dataclass(frozen=True, kw_only=True)
class Commit:
    """What one repository is to get.

    Attributes:
        files: Given the commits that this push has made so far, which the files may name. The checks call it with
            none, so it should only put together what was computed before.
        stale: A pattern for the repository's files that go, unless they are among the new ones.
        sdk: Of a Space.
    """

    destination: Destination
    files: Callable[[Made], Files]
    message: str
    stale: str | None = None
    columns: tuple[str, ...] = ()
    sdk: Sdk | None = None

    def deleted(self, files: Files) -> tuple[str, ...]:
        old = self.destination.files - set(files)
        return tuple(sorted(name for name in old if self.stale and re.fullmatch(self.stale, name)))


def push(*commits: Commit) -> Pushed:
    """Make the commits in order. The result is the last one's, with the others `along`."""
    dry_run = commits[0].destination.session.dry_run
    created: list[Destination] = []
    made: dict[Destination, str] = {}
    results = []
    with _saying_what_stays(created, made, "Nothing was uploaded."):
        for commit in commits:
            _check(commit)
        # Only creating a repository shows whether the plan and the token allow it. A Space is the likeliest refusal.
        for commit in (commit for commit in reversed(commits) if commit.destination.head is None):
            if dry_run:
                _foresee(commit)
            else:
                _create(commit)
                created.append(commit.destination)
    with _saying_what_stays(created, made, "A repository takes all of a commit or none of it."):
        for commit in commits:
            files = commit.files(made)
            if not dry_run:
                made[commit.destination] = _send(commit, files)
            results.append(_result(commit, files, made.get(commit.destination)))
    return replace(results[-1], along=tuple(results[:-1]))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the cache, since the system's temporary folder may be too small for a model."""
    parent = cache_folder() / "scratch"
    with write_errors(parent, "KNN_PIPELINE_CACHE"), draft_in(parent) as folder:
        folder.mkdir()
        yield folder


@contextmanager
def _saying_what_stays(created: list[Destination], made: Made, outcome: str) -> Iterator[None]:
    try:
        yield
    except HubError as error:
        states = {"Pushed already": list(made), "Created, and empty": [one for one in created if one not in made]}
        lists = [f"{state}: {', '.join(map(str, ones))}." for state, ones in states.items() if ones]
        raise type(error)(" ".join([str(error), outcome, *lists])) from error


def _check(commit: Commit) -> None:
    destination, files = commit.destination, commit.files({})
    names = (destination.files | set(files)) - set(commit.deleted(files))
    folder, entries = Counter(PurePosixPath(name).parent for name in names).most_common(1)[0]
    largest = max(files, key=lambda name: _size(files[name]))
    for found, most, what in (
        (_size(files[largest]), MAX_FILE_BYTES, f"bytes in a file ({largest})"),
        (entries, MAX_FILES_IN_FOLDER, f"files in a folder ({folder})"),
        (len(files), MAX_FILES_IN_COMMIT, "files in a commit"),
    ):
        if found > most:
            raise HubError(
                f"The Hub takes {most:,} {what}, and {destination} would have {found:,}. Push fewer or smaller files."
            )
    card = files.get(CARD)
    if isinstance(card, Blob) and destination.session.user:
        _check_metadata(bytes(card.data).decode(), destination)


def _check_metadata(card: str, destination: Destination) -> None:
    """Ask the Hub, which alone knows its rules. The card's text quotes rows, so it is not sent."""
    metadata = RepoCard(join_card(split_card(card)[0], ""))
    with hub_errors("the Hub's check of cards"):
        try:
            metadata.validate(destination.type)
        except ValueError as error:
            raise HubError(
                f"The Hub refuses the metadata of the card for {destination}: {' '.join(str(error).split())} "
                "Mend the lines between the '---' of the README.md in that repository, or in the model's folder."
            ) from error


def _foresee(commit: Commit) -> None:
    """Warnings only: an account as the Hub shows it to a token may lack an organisation, or a grant."""
    account, owner = commit.destination.session.account, commit.destination.id.split("/")[0].lower()
    if not account:
        return
    if owner != account["name"].lower():
        roles = {org["name"].lower(): org.get("roleInOrg") for org in account.get("orgs", ())}
        if roles.get(owner, "read") == "read":
            logger.warning("A real push would be refused: %s may not create %s.", account["name"], commit.destination)
    elif commit.sdk == "gradio" and account.get("isPro") is False:
        logger.warning("A real push would be refused. %s.", _NEEDS_PLAN)


def _create(commit: Commit) -> None:
    destination = commit.destination
    with hub_errors(str(destination)):
        try:
            destination.session.api.create_repo(
                destination.id, repo_type=destination.type, private=destination.private, space_sdk=commit.sdk
            )
        except HfHubHTTPError as error:
            if commit.sdk == "gradio" and error.response.status_code == 402:
                raise PlanError(f"The Hub refused to create {destination} (402). {_NEEDS_PLAN}.") from error
            raise


def _send(commit: Commit, files: Files) -> str:
    destination = commit.destination
    api, kind = destination.session.api, destination.type
    logger.info("Uploading %d files to %s", len(files), destination)
    with scratch_folder() as scratch:
        added = [CommitOperationAdd(name, _source(file, scratch / name)) for name, file in files.items()]
        operations: list[CommitOperation] = [*added, *map(CommitOperationDelete, commit.deleted(files))]
        try:
            with hub_errors(str(destination)):
                if ".gitignore" in destination.files:  # The client would leave out what that names, without a word.
                    api.preupload_lfs_files(
                        destination.id, added, repo_type=kind, gitignore_content="# nothing", free_memory=False
                    )
                # The parent makes the Hub refuse the commit if someone else has pushed since the checks.
                return api.create_commit(
                    destination.id,
                    operations,
                    repo_type=kind,
                    commit_message=commit.message,
                    parent_commit=destination.head,
                ).oid
        except (ValueError, RuntimeError) as error:  # The client wraps a failed upload in these.
            raise HubError(str(error)) from error


def _result(commit: Commit, files: Files, made: str | None) -> Pushed:
    destination = commit.destination
    prefix = "" if destination.type == "model" else f"{destination.type}s/"
    return Pushed(
        repo_id=destination.id,
        repo_type=destination.type,
        url=f"{destination.session.api.endpoint}/{prefix}{destination.id}",
        private=destination.private,
        protected=destination.protected,
        commit=made,
        files={name: _size(file) for name, file in files.items()},
        deleted=commit.deleted(files),
        columns=commit.columns,
    )


def _size(file: Blob | Path) -> int:
    return len(file) if isinstance(file, Blob) else file.stat().st_size


def _source(file: Blob | Path, spare: Path) -> bytes | Path:
    """Large files go by path, which the client streams."""
    if isinstance(file, Path):
        return file
    if len(file) < 2**22:
        return bytes(file.data)
    file.write(spare)
    return spare

"""A push: the login, the repositories as the Hub shows them beforehand, and one commit to each.

Every commit is checked and every repository created before anything is uploaded.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    DatasetInfo,
    HfApi,
    ModelInfo,
    RepoCard,
    SpaceInfo,
    whoami,
)
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

from knn_pipeline.cards import join_card, split_card
from knn_pipeline.datastore.storage.manifest import CARD
from knn_pipeline.errors import HubError
from knn_pipeline.files.blob import Blob
from knn_pipeline.files.drafts import draft_in, write_errors
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.hub_access import hub_errors, is_hub_id
from knn_pipeline.options import CommitOptions, PushOptions, options_of

logger = logging.getLogger(__name__)

RepoType = Literal["dataset", "model", "space"]
Sdk = Literal["gradio", "static"]

_IN_A_NEW_REPO = {".gitattributes", ".gitignore", CARD, "LICENSE"}
# The Hub puts a page that greets its owner into every new static Space.
_STARTER_PAGE, _STARTER_STYLE, _GREETING = "index.html", "style.css", "Welcome to your static Space!"

Files = Mapping[str, Blob | Path]
# The ids of the commits that a push has made so far.
Commits = Mapping["Destination", str]

# The Hub's hard limits.
MAX_FILE_BYTES, MAX_FILES_IN_FOLDER, MAX_FILES_IN_COMMIT = 500 * 10**9, 10_000, 25_000
_NEEDS_PLAN = (
    "A Gradio Space needs a paid plan: PRO for a person, Team or Enterprise for an organisation. A static Space is "
    "free: static=True (--static) publishes the report and example explanations as one"
)


class Published(NamedTuple):
    """Where on the Hub one version of a datastore or model lies."""

    repo_id: str
    commit: str | None


@dataclass(frozen=True, kw_only=True)
class Pushed:
    """What a push did, or in a dry run would do. As a string it is the repository's URL.

    Attributes:
        commit: None in a dry run.
        files: The size in bytes of each file that was sent.
        deleted: The files of an earlier push that were removed.
        columns: The columns of users' rows that the repository's readers can see.
        along: The repositories that were pushed first, because this one needs them.
        secret: The name of the secret that a Space needs before it can start.
        protected: Whether it is a Space whose files are private, but whose page anyone can open.
    """

    repo_id: str
    repo_type: RepoType
    url: str
    private: bool
    commit: str | None
    files: dict[str, int] = field(repr=False)
    deleted: tuple[str, ...] = field(default=(), repr=False)
    columns: tuple[str, ...] = ()
    along: tuple["Pushed", ...] = ()
    secret: str | None = None
    protected: bool = False

    def __str__(self) -> str:
        return self.url


def check_repo_id(repo_id: str) -> None:
    if not is_hub_id(repo_id):
        raise HubError(
            "Expected a repository's id as OWNER/NAME, each of up to 96 letters, digits, '-', '_' and '.', "
            f"and got {repo_id!r}."
        )


def log_in(token: str | bool | None) -> dict[str, Any]:
    """The Hub's account of the user, whose token must be able to write."""
    advice = "Log in with a write token: `hf auth login`, HF_TOKEN or token=."
    if token is False:
        raise HubError(f"A push needs a login, and token=False turns that off. {advice}")
    with hub_errors("your account on the Hub"):
        account = whoami(token, cache=True)  # The Hub strictly limits how often it is asked.
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise HubError(f"The token of {account['name']} can only read. {advice}")
    return account


class Session:
    """A checked login and what the user allows. A dry run needs no login, and then takes every repository for new."""

    def __init__(self, options: PushOptions) -> None:
        given = options_of(CommitOptions, options)
        self.api = HfApi(token=given["token"], library_name="knn_pipeline")
        self.private, self.dry_run = given["private"] is not False, given["dry_run"]
        self.overwrite, self.message = given["overwrite"], given["commit_message"]
        self.account: dict[str, Any] = {}
        try:
            self.account = log_in(given["token"])
        except HubError as error:
            if not self.dry_run:
                raise
            logger.warning("A real push would stop here. %s", error)

    @property
    def user(self) -> str | None:
        return self.account.get("name")

    def info(
        self, repo_id: str, repo_type: RepoType, revision: str | None = None
    ) -> DatasetInfo | ModelInfo | SpaceInfo | None:
        """What the Hub says of a repository, or None if this login sees no such repository or revision."""
        if self.user is None:
            return None
        with hub_errors(f"the {repo_type} {repo_id!r}"):
            try:
                if repo_type == "space":
                    return self.api.space_info(repo_id, expand=["private", "visibility", "sdk", "sha", "siblings"])
                ask = self.api.model_info if repo_type == "model" else self.api.dataset_info
                return ask(repo_id, revision=revision)
            except GatedRepoError:
                raise
            except (RepositoryNotFoundError, RevisionNotFoundError):
                return None

    def is_restricted(self, repo_id: str, repo_type: RepoType) -> bool:
        """Whether reading the repository takes a token."""
        info = self.info(repo_id, repo_type)
        return self.user is not None and (info is None or bool(info.private or info.gated))

    def destination(
        self, repo_id: str, repo_type: RepoType, *, our_file: str = "", our_card: str = "", asks_consent: bool = False
    ) -> "Destination":
        """Look at where a push would go, and refuse a repository that this login cannot or should not write to.

        Args:
            repo_id: `OWNER/NAME`, or a name in the user's own namespace.
            our_file: Matches a file that only an earlier push of this kind leaves. Any other work is refused.
            our_card: Words that the card of such an earlier push holds.
            asks_consent: Whether the caller will ask before a private push goes to a repository that is not private.
        """
        check_repo_id(repo_id)
        repo_id = repo_id if "/" in repo_id else f"{self.user or 'OWNER'}/{repo_id}"
        info = self.info(repo_id, repo_type)
        if info is None:
            return Destination(session=self, id=repo_id, type=repo_type, private=self.private)
        if info.id.lower() != repo_id.lower():  # The Hub redirects an old name, and ignores case.
            raise HubError(f"The {repo_type} {repo_id} has moved to {info.id}. Push to that name, or choose another.")
        with hub_errors(f"the {repo_type} {info.id!r}"):
            self.api.auth_check(info.id, repo_type=repo_type, write=True)
        destination = Destination(
            session=self,
            id=info.id,
            type=repo_type,
            private=bool(info.private),
            protected=isinstance(info, SpaceInfo) and info.visibility == "protected",
            gated=bool(info.gated),
            sdk=info.sdk if isinstance(info, SpaceInfo) else None,
            head=info.sha,
            files=frozenset(sibling.rfilename for sibling in info.siblings or ()),
        )
        _refuse_other_work(destination, our_file, our_card)
        state = visibility(destination)
        if self.private and state == "public" and not asks_consent:
            raise HubError(
                f"The {repo_type} {info.id} is public, and this push was to be private. Nothing was pushed. To publish "
                "there, pass private=False (--public). Otherwise choose another name, or make that repository private."
            )
        if not self.private and state != "public":
            logger.warning("The %s %s exists and stays %s. Its settings page changes that.", repo_type, info.id, state)
        return destination


@dataclass(frozen=True, kw_only=True)
class Destination:
    """A repository as it was seen before the push. `head` is None for one that does not exist yet."""

    session: Session
    id: str
    type: RepoType
    private: bool
    protected: bool = False
    gated: bool = False
    sdk: str | None = None
    head: str | None = None
    files: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"the {self.type} {self.id!r}"

    @property
    def is_restricted(self) -> bool:
        """Whether reading its files takes a token."""
        return self.private or self.gated

    def card(self) -> str | None:
        path = self.fetch(CARD)
        return None if path is None else read_card(path)

    def fetch(self, name: str) -> Path | None:
        if name not in self.files:
            return None
        with hub_errors(f"{name} of {self}"):
            return Path(self.session.api.hf_hub_download(self.id, name, repo_type=self.type, revision=self.head))


def visibility(repository: Destination | Pushed) -> str:
    return "protected" if repository.protected else "private" if repository.private else "public"


def read_card(path: Path) -> str | None:
    try:
        return path.read_bytes().decode() if path.is_file() else None
    except UnicodeDecodeError as error:
        raise HubError(f"Expected the card {path} to be UTF-8 text, and it is not. Save it as UTF-8.") from error


def _refuse_other_work(destination: Destination, our_file: str, our_card: str) -> None:
    others = destination.files - _IN_A_NEW_REPO
    if not others or (
        any(re.match(our_file, name) for name in others) and (not our_card or our_card in (destination.card() or ""))
    ):
        return
    page = destination.fetch(_STARTER_PAGE) if others <= {_STARTER_PAGE, _STARTER_STYLE} else None
    if page is None or _GREETING.encode() not in page.read_bytes():
        raise HubError(
            f"The {destination.type} {destination.id} holds other work (such as {min(others)!r}), which this push "
            "would replace or hide. Choose another name, or empty that repository first."
        )


class PlanError(HubError):
    """The account's plan does not allow a Gradio Space."""


@dataclass(frozen=True, kw_only=True)
class Commit:
    """What one repository is to get.

    Attributes:
        files: Gives the files, which may name earlier commits of this push. It is called for the checks and again for
            the upload, so it should be quick.
        message: Used unless the user gave one.
        stale: A pattern for the repository's files that go, unless they are among the new ones.
        sdk: Of a Space.
    """

    destination: Destination
    files: Callable[[Commits], Files]
    message: str
    stale: str | None = None
    columns: tuple[str, ...] = ()
    sdk: Sdk | None = None

    def deleted(self, files: Files) -> tuple[str, ...]:
        old = self.destination.files - set(files)
        return tuple(sorted(name for name in old if self.stale and re.fullmatch(self.stale, name)))


def push(*commits: Commit) -> Pushed:
    """Make the commits in order. The result is the last one's, with the others `along`."""
    dry_run, outcome = commits[0].destination.session.dry_run, "Nothing was uploaded."
    created, made, results = list[Destination](), dict[Destination, str](), list[Pushed]()
    try:
        for commit in commits:
            _check(commit)
        # Only creating a repository shows whether the plan and the token allow it. A Space is the likeliest refusal.
        for commit in (commit for commit in reversed(commits) if commit.destination.head is None):
            if dry_run:
                _warn_if_not_allowed(commit)
            else:
                _create(commit)
                created.append(commit.destination)
        outcome = "A repository takes all of a commit or none of it."
        for commit in commits:
            results.append(_send(commit, commit.files(made)))
            if results[-1].commit:
                made[commit.destination] = results[-1].commit
    except HubError as error:
        states = {"Pushed already": list(made), "Created, and empty": [one for one in created if one not in made]}
        lists = [f"{state}: {', '.join(map(str, ones))}." for state, ones in states.items() if ones]
        raise type(error)(" ".join([str(error), outcome, *lists])) from error
    return replace(results[-1], along=tuple(results[:-1]))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """In the cache, since the system's temporary folder may be too small for a model."""
    parent = cache_folder() / "scratch"
    with write_errors(parent, "KNN_PIPELINE_CACHE"), draft_in(parent) as folder:
        folder.mkdir()
        yield folder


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
    if not isinstance(card := files.get(CARD), Blob) or not destination.session.user:
        return
    # The Hub alone knows its rules for cards. A card's text quotes rows, so only its metadata is sent.
    metadata = RepoCard(join_card(split_card(bytes(card.data).decode())[0], ""))
    with hub_errors("the Hub's check of cards"):
        try:
            metadata.validate(destination.type)
        except ValueError as error:
            raise HubError(
                f"The Hub refuses the metadata of the card for {destination}: {' '.join(str(error).split())} "
                "Mend the lines between the '---' of the README.md in that repository, or in the model's folder."
            ) from error


def _warn_if_not_allowed(commit: Commit) -> None:
    """For a dry run. It only warns, since the Hub may not show a token all of its user's organisations and grants."""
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


def _send(commit: Commit, files: Files) -> Pushed:
    destination, deleted = commit.destination, commit.deleted(files)
    api, name, kind = destination.session.api, destination.id, destination.type
    result = Pushed(
        repo_id=name,
        repo_type=kind,
        url=f"{api.endpoint}/{'' if kind == 'model' else f'{kind}s/'}{name}",
        private=destination.private,
        protected=destination.protected,
        commit=None,
        files={path: _size(file) for path, file in files.items()},
        deleted=deleted,
        columns=commit.columns,
    )
    if destination.session.dry_run:
        return result
    logger.info("Uploading %d files to %s", len(files), destination)
    with scratch_folder() as scratch:
        added = [CommitOperationAdd(path, _source(file, scratch / path)) for path, file in files.items()]
        operations: list[CommitOperation] = [*added, *map(CommitOperationDelete, deleted)]
        try:
            with hub_errors(str(destination)):
                if ".gitignore" in destination.files:  # The client would leave out what that names, without a word.
                    api.preupload_lfs_files(name, added, repo_type=kind, gitignore_content="# none", free_memory=False)
                # The parent makes the Hub refuse the commit if someone else has pushed since the checks.
                message, parent = destination.session.message or commit.message, destination.head
                made = api.create_commit(name, operations, repo_type=kind, commit_message=message, parent_commit=parent)
        except (ValueError, RuntimeError) as error:  # The client wraps a failed upload in these.
            raise HubError(str(error)) from error
    return replace(result, commit=made.oid)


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

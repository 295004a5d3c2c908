"""Where a push goes: the login, the repositories as the Hub shows them beforehand, and the result."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import DatasetInfo, HfApi, ModelInfo, SpaceInfo, whoami
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from knn_pipeline.errors import HubError
from knn_pipeline.hub_access import hub_errors, is_hub_id
from knn_pipeline.storage.manifest import CARD

logger = logging.getLogger(__name__)

RepoType = Literal["dataset", "model", "space"]
Sdk = Literal["gradio", "static"]

_IN_A_NEW_REPO = {".gitattributes", ".gitignore", CARD, "LICENSE"}
# The Hub puts a page that greets its owner into every new static Space.
_STARTER_PAGE, _STARTER_STYLE, _GREETING = "index.html", "style.css", "Welcome to your static Space!"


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

    def __init__(
        self, *, token: str | bool | None, private: bool | None, dry_run: bool, overwrite: bool = False
    ) -> None:
        self.api = HfApi(token=token, library_name="knn_pipeline")
        self.private, self.dry_run, self.overwrite = private is not False, dry_run, overwrite
        self.account: dict[str, Any] = {}
        try:
            self.account = log_in(token)
        except HubError as error:
            if not dry_run:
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
        self, repo_id: str, repo_type: RepoType, *, ours: str = "", our_card: str = "", asks_consent: bool = False
    ) -> "Destination":
        """Look at where a push would go, and refuse a repository that this login cannot or should not write to.

        Args:
            repo_id: `OWNER/NAME`, or a name in the user's own namespace.
            ours: A pattern for a file that shows an earlier push of this kind. A repository with other work is refused.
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
        _refuse_other_work(destination, ours, our_card)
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


def _refuse_other_work(destination: Destination, ours: str, our_card: str) -> None:
    others = destination.files - _IN_A_NEW_REPO
    if not others or (
        any(re.match(ours, name) for name in others) and (not our_card or our_card in (destination.card() or ""))
    ):
        return
    page = destination.fetch(_STARTER_PAGE) if others <= {_STARTER_PAGE, _STARTER_STYLE} else None
    if page is None or _GREETING.encode() not in page.read_bytes():
        raise HubError(
            f"The {destination.type} {destination.id} holds other work (such as {min(others)!r}), which this push "
            "would replace or hide. Choose another name, or empty that repository first."
        )

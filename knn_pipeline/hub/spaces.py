"""The app as a Gradio Space, after whichever of its datastore and model are not on the Hub yet; or as static pages."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from knn_pipeline.cards import merged, render
from knn_pipeline.encoder import Encoder
from knn_pipeline.errors import HubError
from knn_pipeline.files.blob import Blob
from knn_pipeline.hub.checkpoints import find_checkpoint
from knn_pipeline.hub.commits import Commit, Made, push, scratch_folder
from knn_pipeline.hub.datastores import datastore_commit, datastore_destination
from knn_pipeline.hub.download import Published
from knn_pipeline.hub.models import model_commit
from knn_pipeline.hub.space_files import PACKAGE, space_files, space_metadata
from knn_pipeline.hub.upload import Destination, Pushed, Session, visibility
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.storage.contents import DatastoreContents
from knn_pipeline.storage.manifest import CARD
from knn_pipeline.types import ModelIdentity

logger = logging.getLogger(__name__)

Consent = bool | Callable[[str], bool]

_SECRET = "HF_TOKEN"
_STATIC_TAG = "knn-explanation"


@dataclass(frozen=True, kw_only=True)
class Served:
    """A datastore for a Space. `model` is where its model is said to be, and `load` loads that."""

    contents: DatastoreContents
    published: Published | None
    model: ModelIdentity
    load: Callable[[], Encoder]


def app_destination(session: Session, repo_id: str) -> Destination:
    space = session.destination(repo_id, "space", ours=f"{PACKAGE}/", asks_consent=True)
    if space.sdk == "static":
        raise HubError(
            f"The Space {space.id} is static. Choose another name for the app, or pass static=True (--static)."
        )
    return space


def pages_destination(session: Session, repo_id: str) -> Destination:
    return session.destination(repo_id, "space", ours=r"report\.html", our_card=_STATIC_TAG, asks_consent=True)


def push_app(space: Destination, served: Served | None, *, expose: Consent) -> Pushed:
    """Deploy the app over a datastore, or over the built-in example."""
    if served is None:
        check_private_push(space, "all that it shows", expose)
        return push(_app_commit(space, EXAMPLE_MODEL, lambda _: {}))
    session, contents = space.session, served.contents
    columns = tuple(contents.rows.table.column_names)
    home = served.published or datastore_destination(session, f"{space.id}-datastore")
    store_id = home.id if isinstance(home, Destination) else home.repo_id
    hidden = {
        store_id: home.is_restricted if isinstance(home, Destination) else session.is_restricted(store_id, "dataset")
    }
    if hidden[store_id]:
        check_consent(
            space, f"The datastore {store_id} is private", f"its rows ({', '.join(map(repr, columns))})", expose
        )
    else:
        check_private_push(space, "the stored rows and the model's answers", expose)

    model = _checkpoint(session, served) or session.destination(f"{space.id}-model", "model", our_card=store_id)
    model_id = model.id if isinstance(model, Destination) else model.repo_id
    if model.is_restricted if isinstance(model, Destination) else session.is_restricted(model_id, "model"):
        hidden[model_id] = True
    moved = isinstance(home, Published) and not _is_recorded(model, contents)

    def variables(made: Made) -> dict[str, str]:
        commit = made.get(home) if isinstance(home, Destination) else home.commit
        return {"KNN_DATASTORE": store_id, "KNN_DATASTORE_REVISION": commit or "main"} | (
            {"KNN_MODEL": model_id} if moved else {}
        )

    with scratch_folder() as scratch:
        first = []
        if isinstance(model, Destination):
            first.append(model_commit(served.load(), contents, model, scratch, datastore_id=store_id))
        if isinstance(home, Destination):
            first.append(datastore_commit(contents, home, model=model))
        pushed = push(*first, _app_commit(space, model_id, variables))
    restricted = [name for name, needs_token in hidden.items() if needs_token]
    if restricted:
        logger.warning(
            "The Space cannot start until it has the secret %s, a token that can read %s. Add it at %s/settings.",
            _SECRET,
            " and ".join(restricted),
            pushed.url,
        )
    return replace(pushed, columns=columns, secret=_SECRET if restricted else None)


def push_pages(space: Destination, pages: Mapping[str, str], *, columns: tuple[str, ...]) -> Pushed:
    """Publish finished pages, by path. Neither the datastore nor the model goes up."""
    metadata = {key: value for key, value in space_metadata().items() if key not in ("sdk_version", "python_version")}
    fresh = render("static_space.md", metadata | {"sdk": "static", "app_file": "index.html"})
    texts = {**pages, CARD: merged(space.card(), fresh, replacing=("sdk", "app_file"))}
    files = {name: Blob(text.encode()) for name, text in texts.items()}
    message = "Publish the report and example explanations"
    return push(Commit(destination=space, files=lambda _: files, message=message, columns=columns, sdk="static"))


def check_consent(space: Destination, privacy: str, what: str, expose: Consent) -> None:
    """Ask before a Space that anyone can open, as a protected one is too, shows `what` is private."""
    if visibility(space) == "private":
        return
    risk = f"{privacy}, but through the {visibility(space)} Space {space.id} everyone could read {what}."
    if space.session.dry_run:
        if expose is not True:
            logger.warning("%s A real push needs expose_datastore=True (--expose-datastore).", risk)
    elif not (expose(f"{risk} Go on?") if callable(expose) else expose):
        raise HubError(
            f"{risk} Nothing was pushed. Keep the Space private, or pass expose_datastore=True (--expose-datastore)."
        )


def check_private_push(space: Destination, what: str, expose: Consent) -> None:
    """Ask before a push that the user did not call public goes to a Space that anyone can open."""
    if space.session.private:
        check_consent(space, "This push was to be private, without private=False (--public)", what, expose)


def _checkpoint(session: Session, served: Served) -> Published | None:
    """The model on the Hub, if the Space can be led to it: by the manifest, or else by its name alone."""
    found = find_checkpoint(session, served.model, served.contents.info.prompt)
    if found is None or served.published is None:
        return found
    head = getattr(session.info(found.repo_id, "model"), "sha", found.commit)
    recorded = served.contents.info.model
    return found if found.commit == head or found == (recorded.id, recorded.commit) else None


def _is_recorded(model: Published | Destination, contents: DatastoreContents) -> bool:
    recorded = contents.info.model
    return isinstance(model, Published) and model == (recorded.id, recorded.commit or model.commit)


def _app_commit(space: Destination, model_id: str, variables: Callable[[Made], dict[str, str]]) -> Commit:
    card = space.card()
    return Commit(
        destination=space,
        files=lambda made: space_files(space.id, variables(made), model_id=model_id, existing_card=card),
        stale=f"{PACKAGE}/.*",
        message="Deploy the app",
        sdk="gradio",
    )

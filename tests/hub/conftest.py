import sys

import pytest

from tests.hub.loopback import Hub
from tests.hub.user import TEXTS, User
from tests.reviews import reviews


@pytest.fixture(scope="session")
def _hub_and_user(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("forks a process that has imported torch")
    with Hub() as hub:
        user = User(hub, tmp_path_factory.mktemp("user"))
        yield hub, user
        user.close()
        hub.shutdown()


@pytest.fixture
def hub(_hub_and_user):
    _hub_and_user[0].reset()
    return _hub_and_user[0]


@pytest.fixture
def user(_hub_and_user, hub, tmp_path, bert_folder, reviews_folder, grown_folder):
    """In their code and commands, MODEL, STORE and GROWN stand for the shared folders."""
    user = _hub_and_user[1]
    user.folder, user.variables = tmp_path, {"MODEL": bert_folder, "STORE": reviews_folder, "GROWN": grown_folder}
    return user


@pytest.fixture(scope="session")
def grown_folder(reviews_folder, tmp_path_factory):
    """A later version of the shared datastore, with 170 rows."""
    from knn_pipeline import Datastore

    store, folder = Datastore.from_pretrained(reviews_folder), tmp_path_factory.mktemp("stores") / "grown"
    store.add(reviews(20, seed=9))
    store.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def expected(reviews_folder):
    """What the shared datastore says of TEXTS, from its folder."""
    import knn_pipeline

    return knn_pipeline.load(reviews_folder)(TEXTS)

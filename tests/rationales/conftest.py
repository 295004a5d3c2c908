import pytest

from tests.rationales import world


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return world.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def models(base, tmp_path_factory):
    """The five models, trained where label and rationale share their evidence."""
    return world.train_shared(tmp_path_factory.mktemp("shared"), base)


@pytest.fixture(scope="session")
def separate(base, tmp_path_factory):
    """An I→OR model whose rationale rests on another word than its label."""
    return world.train_separate(tmp_path_factory.mktemp("separate"), base)

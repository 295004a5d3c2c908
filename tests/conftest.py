import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests import internals

pytest.register_assert_rewrite("tests.helpers")

_CACHE = os.environ["KNN_PIPELINE_CACHE"] = tempfile.mkdtemp(prefix="knn-pipeline-tests-")
os.environ["XDG_DATA_HOME"] = str(Path(_CACHE, "data"))
os.environ["KNN_PIPELINE_EMBEDDER"] = "model"  # A test that wants a sentence encoder names one.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("KNN_PIPELINE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("KNN_PIPELINE_TEST_DATA does not name a folder with the public data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    from tests.tiny_models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "bert")


@pytest.fixture(scope="session")
def faulty_model(tmp_path_factory):
    """The folder of a classifier that is wrong on the reviews of one reason."""
    from tests.analysis.report.reviews import FAULT, trained

    return trained(tmp_path_factory.mktemp("faulty"), FAULT)


@pytest.fixture(scope="session")
def reviews_folder(bert_folder, tmp_path_factory):
    """A saved datastore of `reviews(150)`, with two label sets and a kept column. Tests must not change it."""
    from knn_pipeline import Datastore
    from tests.reviews import FIXED, reviews

    folder = tmp_path_factory.mktemp("stores") / "reviews"
    Datastore.build(
        reviews(150),
        model=bert_folder,
        label_columns=["reason", "mood"],
        keep_columns=["number"],
        null_label={"reason": "nothing"},
        out=folder,
        **FIXED,
    )
    return folder


@pytest.fixture
def reviews_copy(reviews_folder, tmp_path):
    """A copy of that datastore for a test to change."""
    return Path(shutil.copytree(reviews_folder, tmp_path / "store"))


@pytest.fixture
def override(monkeypatch):
    """Gives other values, for this test, to the internal names that tests/internals.py lists."""
    return lambda **values: internals.replace(monkeypatch, **values)


@pytest.fixture
def before_encoding(override):
    """Takes a function, which from now on is called with the texts whenever a transformers model is to read some."""

    def watch(function):
        encode = internals.current("encode")

        def spy(self, inputs, *arguments, **options):
            function([one.text for one in inputs])
            return encode(self, inputs, *arguments, **options)

        override(encode=spy)

    return watch


@pytest.fixture
def encoded_texts(before_encoding):
    """Every text that a transformers model is given from now on."""
    before_encoding((seen := []).extend)
    return seen

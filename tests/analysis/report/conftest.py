import pytest

import knn_pipeline
from tests.analysis.report.reviews import reviews, trained


@pytest.fixture(scope="package")
def sound_model(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("sound"), None)


@pytest.fixture(scope="package")
def build(faulty_model):
    def build(rows, **options):
        defaults = {"model": faulty_model, "label_columns": ["reason"], "device": "cpu"}
        settings = {"layer": 1, "site": "ffn_input", "pooling": "mean", "k": 12, "temperature": 5.0}
        return knn_pipeline.Datastore.build(rows, **defaults | settings | options)

    return build


@pytest.fixture(scope="package")
def store(build):
    return build(reviews(480, seed=1))


@pytest.fixture(scope="package")
def by_shop(build):
    """A datastore whose labels have nothing to do with its texts."""
    return build(reviews(90, seed=1), label_columns="shop")


@pytest.fixture(scope="package")
def inputs():
    return reviews(180, seed=2)


@pytest.fixture(scope="package")
def found(store, inputs):
    return knn_pipeline.report(inputs, datastore=store, gold_column="gold", slice_columns="shop", precision="exact")

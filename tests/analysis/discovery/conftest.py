import pytest

from knn_pipeline import discover
from knn_pipeline.models.transformer.model import TransformersModel
from tests.analysis.discovery.planting import planted


@pytest.fixture(scope="package")
def encoder(bert_folder):
    return TransformersModel.load(bert_folder)


@pytest.fixture(scope="package")
def rows(encoder):
    return planted(encoder, 400, wrong={"price": 0.75})


@pytest.fixture(scope="package")
def sheet(tmp_path_factory):
    return tmp_path_factory.mktemp("sheets") / "sheet.csv"


@pytest.fixture(scope="package")
def found(encoder, rows, sheet):
    return discover(rows, model=encoder, gold_column="gold", to_label=sheet, to_label_rows=60, precision="exact")

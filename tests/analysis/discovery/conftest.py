import pytest

from knn_pipeline import discover
from tests.analysis.discovery.planting import planted
from tests.models.reference import encoder_for


@pytest.fixture(scope="package")
def encoder(bert_folder):
    return encoder_for(bert_folder)


@pytest.fixture(scope="package")
def rows(encoder):
    return planted(encoder, 400, wrong={"price": 0.75})


@pytest.fixture(scope="package")
def sheet(tmp_path_factory):
    return tmp_path_factory.mktemp("sheets") / "sheet.csv"


@pytest.fixture(scope="package")
def found(encoder, rows, sheet):
    return discover(rows, model=encoder, gold_column="gold", to_label=sheet, to_label_rows=60, precision="exact")

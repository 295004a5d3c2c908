import os
import tempfile
from pathlib import Path

import pytest

os.environ["KNN_PIPELINE_CACHE"] = tempfile.mkdtemp(prefix="knn-pipeline-tests-")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"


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

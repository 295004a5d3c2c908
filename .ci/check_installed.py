"""Runs the main job and the metric from an installed package, away from the checkout."""

import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import pipeline

import knn_pipeline

assert Path(knn_pipeline.__file__).is_relative_to(sys.prefix), knn_pipeline.__file__

result = pipeline("knn-explanation")("I waited a month for the parcel, far longer than promised.")
assert result["explanations"]["reason"]["because"] == ["late delivery"], result

METRIC = """
import evaluate, knn_pipeline
metric = evaluate.load(knn_pipeline.ece_metric_path())
print(metric.compute(predictions=[[0.95, 0.05], [1, 0]], references=[0, 1])["ece"])
"""
with tempfile.TemporaryDirectory() as empty_cache:
    offline = os.environ | {"HF_HOME": empty_cache, "HF_HUB_OFFLINE": "1", "KNN_PIPELINE_CACHE": empty_cache}
    ece = float(subprocess.check_output([sys.executable, "-c", METRIC], env=offline))
assert math.isclose(ece, 0.475), ece
print("The installed package explains, and its metric loads offline.")

"""Encodes the stock sentences and the example's reviews, and replaces the copies that ship."""

import torch

from knn_pipeline.datastore.building.stock import ship_stock_vectors
from knn_pipeline.example import ENCODED, build_example
from knn_pipeline.example.compact import write_compact
from knn_pipeline.models.sentence_encoder import DEFAULT_EMBEDDER, load_embedder

ship_stock_vectors(load_embedder(DEFAULT_EMBEDDER, torch.device("cpu")))
write_compact(build_example().contents, ENCODED)

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from knn_pipeline.analysis.audit.perturbing import ModelReader, Noise, PaddedTokens, embedding_rms
from knn_pipeline.analysis.audit.voting import Voter
from knn_pipeline.datastore.search.exact import ExactSearch
from knn_pipeline.datastore.search.identity import RowIdentity
from knn_pipeline.datastore.search.index import LinearMap
from knn_pipeline.datastore.search.keys import Keys
from knn_pipeline.models.transformer.model import TransformersModel
from knn_pipeline.scoring.labels import Labels
from knn_pipeline.types import Representation, TextInput
from tests.analysis.audit.differences import finite_difference_norms
from tests.tiny_models import SENTENCES, tiny_classifier

WANTED = Representation(1, "ffn_output", "mean")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def reader():
    return ModelReader(TransformersModel(*tiny_classifier()), [WANTED], batch_size=2)


@pytest.fixture(scope="module")
def tokens(reader):
    return PaddedTokens.of(
        reader.encoder, [TextInput(text) for text in ("good", "I love it.", "bad food, slow service")]
    )


def voter_for(keys, labels, inputs, *, k, projection=None):
    identity = RowIdentity.of([TextInput(str(row)) for row in range(len(keys) + inputs)])
    return Voter(
        search=ExactSearch(Keys([keys if projection is None else projection(keys)]), identity[: len(keys)]),
        projection=projection,
        labels=Labels(tuple("abc"), labels),
        rows=np.arange(len(keys)),
        leave_out=identity[len(keys) :],
        k=k,
        temperature=7.0,
    )


def plain_log_odds(keys, labels, clean, k):
    """The log-odds of the top label at `clean` as a function of nearby vectors, by loops over sorted rows."""
    order = np.argsort(((keys - clean) ** 2).sum(axis=1))
    shares = np.array([[(label in row) / (row >= 0).sum() for label in range(labels.max() + 1)] for row in labels])
    top = (np.exp(-((keys[order[:k]] - clean) ** 2).sum(axis=1) / 7.0) @ shares[order[:k]]).argmax()
    voters = list(order[:k])
    if all(shares[row, top] == 1 for row in voters):
        voters.append(next(row for row in order if shares[row, top] == 0))

    def log_odds(vectors):
        logits = -((np.asarray(vectors, float)[:, None] - keys[voters]) ** 2).sum(axis=2) / 7.0
        return logsumexp(logits, b=shares[voters, top], axis=1) - logsumexp(logits, b=1 - shares[voters, top], axis=1)

    return log_odds


@pytest.mark.parametrize("projected", [None, "linear", "unit length"])
@pytest.mark.parametrize("labelling", ["true", "shuffled"])
def test_the_log_odds_gradient_matches_finite_differences(projected, labelling):
    generator = np.random.default_rng(0)
    keys, vectors = np.split(generator.normal(size=(212, 5)).astype(np.float32), [200])
    matrix = generator.normal(size=(5, 3)).astype(np.float32)
    projection = LinearMap(keys.mean(axis=0), matrix, projected == "unit length") if projected else None

    def project(x):
        points = (x - projection.centre) @ matrix if projected else x
        return points / np.linalg.norm(points, axis=-1, keepdims=True) if projected == "unit length" else points

    first, second = project(keys).T[:2]
    labels = np.column_stack([first > np.median(first), np.where(second > np.quantile(second, 0.9), 2, -1)])
    voter = voter_for(keys, labels, 12, k=4, projection=projection)
    if labelling == "shuffled":
        voter = replace(voter, shuffle=np.arange(200)[::-1], shifts=np.arange(12))
    found = voter.find(vectors)
    assert labelling == "shuffled" or 0 < (voter.vote(found).max(axis=1) == 1).sum() < 12
    for row, gradient in enumerate(voter.gradient(vectors, found)):
        seen = labels if labelling == "true" else np.roll(labels[::-1], -row, axis=0)
        log_odds, nudges = plain_log_odds(project(keys), seen, project(vectors[row]), 4), 1e-5 * np.eye(5)
        slopes = (log_odds(project(vectors[row] + nudges)) - log_odds(project(vectors[row] - nudges))) / 2e-5
        assert gradient == pytest.approx(slopes, abs=1e-4)


def test_token_attributions_match_finite_differences(reader, tokens):
    encoder, vectors = reader.encoder, reader.vectors(tokens)[WANTED]
    keys = encoder.encode([TextInput(text) for text in SENTENCES[9:13]], [WANTED]).vectors[WANTED]
    labels = np.array([[0], [1], [0], [2]])
    voter = voter_for(keys, labels, 3, k=3)
    gradient = voter.gradient(vectors, voter.find(vectors))
    predicted, explained = reader.prediction_scores(tokens), reader.vector_scores(tokens, [WANTED], [gradient])[0]
    for row in (0, 1):
        batch, log_odds = tokens.take(np.array([row]), CPU), plain_log_odds(keys, labels, vectors[row], 3)
        for scores, score in (
            (predicted, lambda copies: encoder.forward(copies, [WANTED])[0].max(dim=1).values),
            (explained, lambda copies, log_odds=log_odds: log_odds(encoder.forward(copies, [WANTED])[1][WANTED])),
        ):
            slow = finite_difference_norms(reader.embeddings, batch, score, step=3e-3)
            assert scores[row, : len(slow)] == pytest.approx(slow, rel=0.01)


def test_noise_has_its_size_and_seed_and_stays_in_its_thread():
    embeddings, ids, elsewhere = torch.nn.Embedding(50, 64).requires_grad_(False), torch.arange(50)[None], []
    clean = embeddings(ids)
    assert embedding_rms(embeddings) == pytest.approx(clean.square().mean().sqrt().item())

    def added(noise, batch_number):
        with noise.added_to(embeddings, 1.0, batch_number):
            thread = threading.Thread(target=lambda: elsewhere.append(embeddings(ids)))
            thread.start()
            thread.join()
            noisy, decoders = embeddings(ids), embeddings(ids)
        assert torch.equal(decoders, clean) and torch.equal(elsewhere[-1], clean)
        return noisy - clean

    first = added(Noise(3.0, (0,)), 0)
    assert first.std().item() == pytest.approx(3.0, rel=0.05)
    assert torch.allclose(added(Noise(6.0, (0,)), 0), 2 * first, atol=1e-5)
    assert not torch.allclose(added(Noise(3.0, (0,)), 1), first)
    assert not embeddings._forward_hooks

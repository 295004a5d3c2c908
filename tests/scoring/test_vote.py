import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knn_pipeline.scoring.labels import Labels
from knn_pipeline.scoring.vote import recalibrate, vote
from tests.reviews import plain_vote

NEIGHBORS = st.lists(
    st.tuples(st.floats(0, 1e4), st.lists(st.integers(0, 4), min_size=1, max_size=3, unique=True)),
    min_size=1,
    max_size=8,
)
TEMPERATURES = st.floats(1e-3, 1e9)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def voted(neighbors, temperature):
    distances = np.array([[distance for distance, _ in neighbors]])
    labels = np.array([[[*labels, -1, -1, -1][:3] for _, labels in neighbors]])
    return vote(distances, labels, 5, temperature)[0]


@quick
@given(NEIGHBORS, TEMPERATURES)
def test_the_vote_is_the_formula(neighbors, temperature):
    expected = plain_vote(neighbors, temperature)
    assert voted(neighbors, temperature) == pytest.approx([expected.get(label, 0) for label in range(5)], abs=1e-12)


@quick
@given(NEIGHBORS, TEMPERATURES)
def test_order_and_missing_neighbours_change_nothing(neighbors, temperature):
    shuffled = [(np.inf, []), *reversed(neighbors)]
    assert voted(shuffled, temperature) == pytest.approx(voted(neighbors, temperature), abs=1e-12)


@quick
@given(NEIGHBORS, st.floats(0.4, 3))
def test_recalibration_keeps_a_distribution_and_its_order(neighbors, power):
    plain = voted(neighbors, 1000.0)
    sharpened = recalibrate(plain[None], power)[0]
    assert sharpened.sum() == pytest.approx(1)
    assert (np.diff(sharpened[np.argsort(plain)]) >= -1e-15).all()
    assert ((sharpened > 0) == (plain > 0)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-3, 5e-324])
def test_a_tiny_temperature_gives_the_nearest_label(temperature):
    assert voted([(100.0, [2]), (101.0, [0]), (102.0, [1])], temperature).tolist() == [0, 0, 1, 0, 0]


@pytest.mark.filterwarnings("error")
def test_a_missing_neighbour_is_not_the_last_row():
    labels = Labels(("a", "b"), np.array([[0], [1]]))
    found = labels.vote(np.array([[0, -1], [-1, -1]]), np.array([[3.0, np.inf], [np.inf, np.inf]]), 1e9)
    assert found.tolist() == [[1, 0], [0, 0]]

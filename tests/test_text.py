import pytest

from knn_pipeline.text import KnownLabels


@pytest.mark.parametrize(
    ("typed", "found"),
    [("late", "late"), ("LATE ", "Late"), ("Didn’t\xa0come", "didn't come"), (1.0, "1"), ("2", "2.0"), ("01", None)],
)
def test_a_label_is_found_as_people_and_programs_write_it(typed, found):
    assert KnownLabels(["Late", "late", "didn't come", "1", "2.0"]).find(typed) == found

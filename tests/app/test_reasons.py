from knn_pipeline.tables import write_table
from tests.app.visitors import Guest


def test_the_separator_of_the_chosen_column_is_detected(start, tmp_path):
    guest = Guest(start())
    cells = {"It came late and broken.": "late;broken", "It came late.": "late", "It came broken.": "broken"}
    write_table([{"text": text, "Tags / notes": cell} for text, cell in cells.items()], tmp_path / "in.csv")
    guest.upload(tmp_path / "in.csv").do("use_reasons", column="Tags / notes", separator=None, null_label="", anew=True)
    assert set(guest.datastore().label_sets["Tags / notes"]["labels"]) == {"late", "broken"}

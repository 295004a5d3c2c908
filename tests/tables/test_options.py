import knn_pipeline
from knn_pipeline import TableSource
from tests.helpers import command


def test_every_reading_flag_reaches_the_source(reviews_folder, monkeypatch):
    received = []
    monkeypatch.setattr(knn_pipeline, "evaluate", lambda data, **_: received.append(data) or {})
    flags = "--format csv --delimiter tab --encoding gbk --header --header-row 2 --quoting none --sheet 1 --config c"
    command("evaluate", "o/a", "--datastore", reviews_folder, *flags.split(), "--split", "s", "--one-hot", "r=a,b")
    command("evaluate", "o/b", "--datastore", reviews_folder)
    dialect = {"format": "csv", "delimiter": "\t", "encoding": "gbk", "header": True, "header_row": 2}
    rest = {"quoting": "none", "sheet": "1", "config": "c", "split": "s", "one_hot": {"r": ["a", "b"]}}
    assert received == [TableSource("o/a", **dialect, **rest), TableSource("o/b")]

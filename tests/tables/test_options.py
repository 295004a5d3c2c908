import dataclasses

import typer
from typer.testing import CliRunner

from knn_pipeline.cli.flags import Table, with_flags
from knn_pipeline.tables.source import TableSource


def test_every_reading_flag_reaches_the_source():
    app, received = typer.Typer(), []

    @app.command()
    @with_flags
    def verb(data: Table, *, split_size: int = 1):
        received.append((data, split_size))

    flags = "--format csv --delimiter tab --encoding gbk --header --header-row 2 --quoting none --sheet 1 --config c"
    assert CliRunner().invoke(app, f"o/a {flags} --split s --one-hot r=a,b --split-size 3").exit_code == 0
    assert CliRunner().invoke(app, "o/b").exit_code == 0
    assert dataclasses.astuple(received[0][0])[:10] == ("o/a", "csv", "\t", "gbk", True, 2, "none", "1", "c", "s")
    assert received[0][0].one_hot == {"r": ["a", "b"]}
    assert (received[0][1], received[1]) == (3, (TableSource("o/b"), 1))

import re

import matplotlib
import pytest

from knn_pipeline.views.charts import Line, line_chart
from tests.views.hostile import HOSTILE, assert_inert

CHART = line_chart(
    HOSTILE, [Line("_<img src=x>$a_$説\x1b", [0, 1, 2], [1, 0.5, 0], ([0] * 3, [1] * 3))], "x", log_x=True
)


@pytest.mark.filterwarnings("error")
def test_labels_stay_text_and_every_colour_follows_the_theme():
    page = assert_inert(svg := CHART.draw())
    assert "_<img src=x>$a_$説\\x1b" in page.text
    assert "style" not in page.tags
    assert "var(--accent" in svg
    assert not re.search(r"(fill|stroke): #", svg)


def test_the_users_matplotlib_settings_neither_matter_nor_change():
    expected = CHART.draw()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 40}):
        assert CHART.draw() == expected
        assert matplotlib.rcParams["font.size"] == 40

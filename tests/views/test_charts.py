import re

import matplotlib
import pytest

from knn_pipeline.views.charts import Bar, Line, bar_chart, line_chart
from tests.views.hostile import HOSTILE, assert_inert

LABEL = "_<img src=x>$a_$説\x1b"
CHARTS = {
    "bars": lambda: bar_chart([Bar(LABEL, 0.4, (0.3, 0.5)), Bar("b", None)], title=HOSTILE, reference=("All", 0.2)),
    "lines": lambda: line_chart([Line(LABEL, [0, 1, 2], [1, None, 0], [0] * 3, [1] * 3)], title=HOSTILE, log_x=True),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", CHARTS)
def test_labels_stay_text_and_every_colour_follows_the_theme(kind):
    svg = CHARTS[kind]()
    page = assert_inert(svg)
    assert "_<img src=x>$a_$説\\x1b" in page.text
    assert "style" not in page.tags
    assert "var(--accent" in svg
    assert not re.search(r"(fill|stroke): #", svg)


def test_bars_are_in_proportion():
    svg = bar_chart([Bar("a", 0.2), Bar("b", 0.6)], title="bars")
    edges = re.findall(r'<path d="M ([\d.]+) [\d.]+ L ([\d.]+) [^>]*fill: var\(--accent', svg)
    short, long = (float(right) - float(left) for left, right in edges)
    assert long / short == pytest.approx(3, rel=1e-3)


def test_the_users_matplotlib_settings_neither_matter_nor_change():
    expected = CHARTS["bars"]()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 40}):
        assert CHARTS["bars"]() == expected
        assert matplotlib.rcParams["font.size"] == 40

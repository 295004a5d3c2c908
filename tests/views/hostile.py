"""Text that must stay text, and a way to see what a browser would make of a page."""

from html.parser import HTMLParser
from pathlib import Path
from tempfile import TemporaryDirectory

import knn_pipeline

MARKUP = '<script>x</script><img src=x onerror="y">'
HOSTILE = MARKUP + " [red]r[/red] [/x] :smile: $a_$ {{7*7}} \x1b[2J\x9b\u202e"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(str(html))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def assert_inert(html):
    page = Page(html)
    assert not {"script", "img", "iframe"} & set(page.tags)
    assert not [name for name, _ in page.attributes if name.startswith("on") or name == "src"]
    assert all(value.startswith(("#", "data:")) for name, value in page.attributes if name.endswith("href"))
    assert not set("\x1b\x9b\u202e") & set(html)
    return page


def page_of(result):
    """The HTML that `save_report` writes."""
    with TemporaryDirectory() as folder:
        knn_pipeline.save_report(result, Path(folder, "page.html"))
        return Path(folder, "page.html").read_text(encoding="utf-8")


def text_of(result):
    """What a reader of that page sees."""
    return Page(page_of(result)).text

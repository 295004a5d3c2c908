"""Progress bars on stderr, shown only on a terminal or in a notebook, and only for work that takes a while."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(description: str, total: int | None = None, *, unit: str = "rows") -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar by a count. `HF_HUB_DISABLE_PROGRESS_BARS=1` hides every bar."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled
    from tqdm.auto import tqdm

    visible = (sys.stderr.isatty() or "ipykernel" in sys.modules) and not are_progress_bars_disabled()
    with tqdm(desc=description, total=total, unit=f" {unit}", disable=not visible, delay=1, leave=False) as bar:
        yield bar.update

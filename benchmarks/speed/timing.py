"""Interleaved timing, so that a machine's drift falls on all contenders alike."""

import os
import platform
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import torch

from knn_pipeline.models.transformer.precision import has_bfloat16


@dataclass(frozen=True)
class Race:
    """The seconds that each contender took for one item in each round, and the `items` it had a round."""

    seconds: dict[str, list[float]]
    items: dict[str, int]

    def milliseconds(self) -> dict[str, float]:
        """Each contender's median for one item."""
        return {name: 1000 * median(times) for name, times in self.seconds.items()}

    def speedup(self, name: str, *, over: str) -> float:
        """The median of the rounds' ratios."""
        return median(theirs / ours for ours, theirs in zip(self.seconds[name], self.seconds[over], strict=True))

    def to_json(self) -> dict[str, Any]:
        ranges = {name: [1000 * f(times) for f in (min, max)] for name, times in self.seconds.items()}
        rounds = len(next(iter(self.seconds.values())))
        return {"items": self.items, "rounds": rounds, "ms_per_item": self.milliseconds(), "ms_range": ranges}


def race(
    contenders: Mapping[str, Callable[[int], object]], *, rounds: int, items: Mapping[str, int] | None = None
) -> Race:
    """Call each contender with the round's number. The order turns by one each round. The caller warms up."""
    names, counts = list(contenders), dict(items or dict.fromkeys(contenders, 1))
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            started = _clock()
            contenders[name](number)
            seconds[name].append((_clock() - started) / counts[name])
    return Race(seconds, counts)


def _clock() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def hardware(device: torch.device) -> dict[str, Any]:
    """What the figures were measured on."""
    cpuinfo = "/proc/cpuinfo"
    lines = Path(cpuinfo).read_text().splitlines() if Path(cpuinfo).exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "cpu": names[0] if names else platform.processor(),
        "cpu_has_bfloat16": has_bfloat16(torch.device("cpu")),
        "threads": torch.get_num_threads(),
        "environment": {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "OPENBLAS_CORETYPE")},
        "python": platform.python_version(),
        **{name: import_module(name).__version__ for name in ("torch", "transformers", "datasets", "faiss")},
    }

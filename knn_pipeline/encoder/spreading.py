"""Sharing a program's forward passes among the processes of a launcher.

The first process runs the program. The others only encode what it sends them, so they need neither its files nor
its control flow, and cannot fall out of step with it.
"""

import io
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from knn_pipeline.encoder.encoder import SPREAD, Encoded, Encoder
from knn_pipeline.encoder.processes import ProcessGroup
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.types import TextInput


@dataclass(frozen=True)
class _Job:
    """`options` are for `Encoder.encode`. `encoder` is the saved encoder, if it is not that of the job before."""

    encoder: bytes | None
    inputs: Sequence[TextInput]
    options: dict[str, Any]


def spread(program: Callable[[], None], processes: ProcessGroup) -> None:
    """Run `program` in the first process, while all of them share its encoding. Every process must call this."""
    if processes.rank > 0:
        _serve(processes)
        return
    token = SPREAD.set(_Leader(processes))
    try:
        program()
    finally:
        SPREAD.reset(token)
        processes.share(None)


class _Leader:
    def __init__(self, processes: ProcessGroup) -> None:
        self._processes = processes
        self._sent: Encoder | None = None

    def __call__(self, encoder: Encoder, inputs: Sequence[TextInput], options: dict[str, Any]) -> Encoded:
        distinct = sorted(dict.fromkeys(inputs), key=lambda one: len(one.text) + len(one.text_pair or ""))
        size = self._processes.size
        if len(distinct) < size:
            return Context().run(encoder.encode, inputs, **options)
        saved = None
        if encoder is not self._sent:
            torch.save(encoder, buffer := io.BytesIO())
            saved, self._sent = buffer.getvalue(), encoder
        job = self._processes.share(_Job(saved, distinct, options))
        parts = []
        for part in self._processes.gather(_encode_share(encoder, job, self._processes)):
            if isinstance(part, Exception):
                raise part
            parts.append(part)
        places = {one: place for place, one in enumerate(one for rank in range(size) for one in distinct[rank::size])}
        return _joined(parts, [places[one] for one in inputs])


def _serve(processes: ProcessGroup) -> None:
    nothing: _Job | None = None
    while job := processes.share(nothing):
        if job.encoder is not None:
            # The bytes come from this launch's own first process.
            encoder = torch.load(io.BytesIO(job.encoder), _onto(processes.device), weights_only=False)
        processes.gather(_encode_share(encoder, job, processes))


def _onto(device: str | None) -> dict[str, str]:
    """What the first process has on a GPU goes to this one's own."""
    return {} if device is None else {f"cuda:{index}": device for index in range(torch.cuda.device_count())}


def _encode_share(encoder: Encoder, job: _Job, processes: ProcessGroup) -> Encoded | Exception:
    """The inputs are sorted by length, so taking them in turn gives each process as many tokens."""
    try:
        return Context().run(encoder.encode, job.inputs[processes.rank :: processes.size], **job.options)
    except KnnPipelineError as error:
        return error
    except Exception as error:  # Raised here, it would leave the other processes waiting. Not every one can be pickled.
        return RuntimeError(f"Process {processes.rank} failed with {type(error).__name__}: {error}")


def _joined(parts: Sequence[Encoded], order: Sequence[int]) -> Encoded:
    def rows(name: str) -> Any:
        columns = [getattr(part, name) for part in parts]
        if columns[0] is None:
            return None
        if isinstance(columns[0], list):
            values = [value for column in columns for value in column]
            return [values[place] for place in order]
        return np.concatenate(columns)[order]

    return Encoded(
        vectors={name: np.concatenate([part.vectors[name] for part in parts])[order] for name in parts[0].vectors},
        **{name: rows(name) for name in ("labels", "scores", "probabilities", "logits", "truncated")},
    )

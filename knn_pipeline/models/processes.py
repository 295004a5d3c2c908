"""Sharing a program's forward passes among the processes of `torchrun` or `accelerate launch`.

The first process runs the program. The others only encode what it sends them, so they need neither its files nor
its control flow, and cannot fall out of step with it.
"""

import atexit
import io
import os
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.models.interface import Encoded, Encoder, setting
from knn_pipeline.models.transformer.model import SPREAD
from knn_pipeline.types import TextInput

T = TypeVar("T")

_PATIENCE = timedelta(hours=12)  # The others wait while the first process tunes or builds a graph.


@dataclass(frozen=True)
class _Share:
    """Inputs for all processes to encode. `encoder` is the saved encoder, or empty if that has not changed."""

    encoder: bytes
    inputs: Sequence[TextInput]
    options: dict[str, Any]


def spread(program: Callable[[], T]) -> T:
    """Run `program` in the first process, while all share its encoding. Each calls this, and gets the result."""
    # Cluster schedulers set WORLD_SIZE for jobs that no launcher started, too.
    if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ or SPREAD.get(None) is not None:
        return program()
    if not torch.distributed.is_initialized():  # Gloo's threads may abort a process that exits without this.
        atexit.register(lambda: PartialState().destroy_process_group())
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=_PATIENCE)
    if not state.is_main_process:
        return cast(T, _serve(state))
    try:
        with setting(SPREAD, cast(Any, partial(_lead, state, []))):
            result = program()
    except BaseException as error:
        _broadcast(KnnPipelineError(f"The first process failed: {error or type(error).__name__}"))
        raise
    _broadcast(result)
    return result


def _lead(
    state: PartialState, sent: list[Encoder], encoder: Encoder, inputs: Sequence[TextInput], options: dict[str, Any]
) -> Encoded:
    """Encode the inputs with all processes. `sent` holds the encoder that the others have."""
    distinct = sorted(dict.fromkeys(inputs), key=lambda one: len(one.text) + len(one.text_pair or ""))
    size, saved = state.num_processes, io.BytesIO()
    if len(distinct) < size:
        return Context().run(encoder.encode, inputs, **options)
    if encoder not in sent:
        torch.save(encoder, saved)
        sent[:] = [encoder]
    parts = _encode(lambda: encoder, _broadcast(_Share(saved.getvalue(), distinct, options)), state)
    for part in parts:
        if isinstance(part, Exception):
            raise part
    places = {one: place for place, one in enumerate(one for rank in range(size) for one in distinct[rank::size])}
    return Encoded.joined(parts).take([places[one] for one in inputs])


def _serve(state: PartialState) -> object:
    """Encode shares until the first process sends its result or its failure."""
    encoders: list[Encoder] = []

    def encoder() -> Encoder:
        if message.encoder:
            # The bytes come from this launch's own first process. What that has on a GPU goes to this one's own.
            onto = {f"cuda:{index}": str(state.device) for index in range(torch.cuda.device_count())}
            encoders[:] = [torch.load(io.BytesIO(message.encoder), onto, weights_only=False)]
        return encoders[0]

    while isinstance(message := _broadcast(None), _Share):
        _encode(encoder, message, state)
    if isinstance(message, KnnPipelineError):
        raise message
    return message


def _broadcast(message: object) -> Any:
    return broadcast_object_list([message])[0]


def _encode(encoder: Callable[[], Encoder], share: _Share, state: PartialState) -> list[Any]:
    """Every process's part, or its error. A process that raised the error itself would leave the others waiting."""
    own = share.inputs[state.process_index :: state.num_processes]  # They are sorted, so each gets as many tokens.
    part: Encoded | Exception
    try:
        part = Context().run(encoder().encode, own, **share.options)
    except KnnPipelineError as error:
        part = error
    except Exception as error:  # Not every exception can be pickled.
        part = RuntimeError(f"Process {state.process_index} failed with {type(error).__name__}: {error}")
    return list(gather_object([part]))

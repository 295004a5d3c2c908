"""The one place where the audit reaches into a model: the output of its token embeddings."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def intercepted(embeddings: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Pass the next output of `embeddings` in this thread through `change`.

    Only the next, because a decoder may share its encoder's module. Only in this thread, because a server may be
    explaining with the same model.
    """
    waiting = {threading.get_ident()}

    def hook(_module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> torch.Tensor:
        if threading.get_ident() not in waiting:
            return output
        waiting.clear()
        return change(output)

    with embeddings.register_forward_hook(hook):
        yield

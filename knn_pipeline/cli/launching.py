"""Verbs whose forward passes spread over the processes of `torchrun` or `accelerate launch`."""

import functools
import os
from collections.abc import Callable


def spreading(verb: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(verb)
    def launched(*arguments: object, **options: object) -> None:
        program = functools.partial(verb, *arguments, **options)
        if os.environ.get("WORLD_SIZE", "1") == "1":  # A lone process checks its arguments before it imports torch.
            program()
            return
        from knn_pipeline.encoder.processes import spread

        spread(program)

    return launched

"""A datastore and its model: loading the one for the other, and refusing a stranger."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from knn_pipeline.encoder import Encoder, same_model
from knn_pipeline.errors import ModelError
from knn_pipeline.settings import Prompt
from knn_pipeline.storage.contents import Contents
from knn_pipeline.storage.manifest import Info


def prompt_of(
    template: str | None, chat: bool, candidate_labels: Sequence[str], max_new_tokens: int | None
) -> Prompt | None:
    if isinstance(candidate_labels, str):
        raise ModelError(f"Expected candidate_labels to be a list of answers, and got the text {candidate_labels!r}.")
    if template is None and not chat and not candidate_labels and max_new_tokens is None:
        return None
    prompt = Prompt(chat=chat, candidate_labels=tuple(candidate_labels))
    prompt = prompt if template is None else replace(prompt, template=template)
    return prompt if max_new_tokens is None else replace(prompt, max_new_tokens=max_new_tokens)


def load_encoder(
    model: Any, *, earlier: Info | None, prompt: Prompt | None = None, max_length: int | None = None, **options: Any
) -> Encoder:
    """Load `model`. The prompt and length of an `earlier` datastore apply where none are given."""
    loaded = Encoder.load(model, prompt=prompt, max_length=max_length, **options)
    return loaded if earlier is None else configured(loaded, earlier, prompt=prompt, max_length=max_length)


def configured(encoder: Encoder, info: Info, *, prompt: Prompt | None = None, max_length: int | None = None) -> Encoder:
    """An encoder of the same model that reads inputs as the datastore's rows were read, as far as the model can."""
    limits = [limit for limit in (info.max_length, encoder.max_length) if limit]
    prompt = prompt or (info.prompt if encoder.is_language_model else None)
    max_length = max_length or min(limits, default=None)
    if (prompt, max_length) == (encoder.prompt, encoder.max_length):
        return encoder
    return Encoder(encoder.model, encoder.tokenizer, prompt=prompt, max_length=max_length)


def check_model(contents: Contents, encoder: Encoder, location: str | None) -> None:
    built_with, given = contents.info.model, encoder.identity
    if not same_model(built_with, given):
        store = location or "STORE"
        old, new = (identity.id or "a model in memory" for identity in (built_with, given))
        raise ModelError(
            f"This datastore was built with {old}, but the model here is {new}, whose weights or tokenizer differ"
            f"{' (the model at that name has changed)' if old == new else ''}. Its vectors would mean nothing here.\n"
            f"To use the datastore with its own model: knn_pipeline.load({store!r})\n"
            f"To rebuild it for this model: knn-explain build {shlex.quote(store)} "
            f"--model {shlex.quote(given.id or 'MODEL')} --out NEW_STORE"
        )
    for label_set in contents.label_sets.values():
        encoder.check(label_set.index.representation)
        if label_set.index.keys.dimension != encoder.hidden_size:
            raise ModelError(
                f"The datastore's keys have {label_set.index.keys.dimension} dimensions, and its model gives "
                f"{encoder.hidden_size}. The datastore is damaged: build it again."
            )

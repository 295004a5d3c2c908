"""A datastore and its model: loading the one for the other, refusing a stranger, and following renamed classes."""

import logging
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from knn_pipeline.datastore.storage.contents import DatastoreContents
from knn_pipeline.datastore.storage.manifest import BuildConfig, Columns
from knn_pipeline.datastore.storage.rows import Answers, Rows
from knn_pipeline.errors import DatastoreError, KnnPipelineError, ModelError
from knn_pipeline.models.interface import BY_ANSWERS, Encoder
from knn_pipeline.models.loading import as_encoder
from knn_pipeline.models.paired import Paired
from knn_pipeline.models.transformer.loading import choose_device
from knn_pipeline.models.windows import reading
from knn_pipeline.options import Asking, NewModel, keywords, prompt_of
from knn_pipeline.scoring.heads import Head
from knn_pipeline.types import DeviceLike, LongText, ModelLike, Prompt

logger = logging.getLogger(__name__)
# With at most this many classes the model is always asked about them, even if no name has changed. That finds two
# classes whose names were swapped.
_FEW_CLASSES = 5
_ROWS_TO_ASK = 3
_ROWS_TO_CHECK = 12
_STEADY = 0.2  # A model with more noise than this, in log-odds, changes its predictions by itself.
OWN_LAYERS = "model"
EMBEDDER_VARIABLE = "KNN_PIPELINE_EMBEDDER"


def load_encoder(
    model: ModelLike,
    *,
    earlier: BuildConfig | None,
    prompt: Prompt | None = None,
    max_length: int | None = None,
    long_text: LongText | None = None,
    embedder: str | None = None,
    **options: Any,
) -> Encoder:
    """Load `model`. What an `earlier` datastore records of how it was run applies where nothing is given."""
    names = (embedder, earlier.row_embedder if earlier else None, os.environ.get(EMBEDDER_VARIABLE))
    chosen = next((name for name in names if name and name != OWN_LAYERS), None)
    loaded = as_encoder(model, prompt=prompt, max_length=max_length, embedder=chosen, **options)
    if earlier is not None:
        loaded = configured(loaded, earlier, prompt=prompt, max_length=max_length, long_text=long_text)
    return reading(loaded, long_text)


def load_new_model(
    model: ModelLike,
    options: NewModel,
    columns: Columns,
    earlier: BuildConfig | None = None,
    embedder: str | None = None,
) -> Encoder:
    """Load a model as a verb's options ask, to read a table with these columns."""
    encoder = load_encoder(
        model,
        earlier=earlier,
        prompt=prompt_of(options),
        max_length=options["max_length"],
        long_text=options["long_text"],
        embedder=embedder,
        trust_pickle=options["trust_pickle"],
        tokenizer=options["tokenizer"],
        revision=options["model_revision"],
        device=options["device"],
    )
    if encoder.is_nli and encoder.prompt is None and columns.text_pair is None:
        logger.warning(
            "This is an NLI model, which judges a hypothesis, but the rows are single texts. To explain it as a "
            "zero-shot classifier, give candidate_labels= (--candidate-label). For pairs, give text_pair_column= "
            "(--text-pair-column)."
        )
    return encoder


def configured(
    encoder: Encoder,
    info: BuildConfig,
    *,
    prompt: Prompt | None = None,
    max_length: int | None = None,
    long_text: LongText | None = None,
) -> Encoder:
    """An encoder of the same model that reads inputs as the datastore's rows were read, as far as the model can."""
    model, long_text = encoder.unwrapped, long_text or info.long_text
    if isinstance(model, Paired):  # An endpoint's own prompt is a part of that model.
        model = replace(model, embedder_name=model.embedder_name or info.row_embedder)
        prompt = prompt or model.prompt
    is_zero_shot = info.prompt is not None and info.prompt.hypothesis_template is not None
    can_be_asked = model.is_nli if is_zero_shot else model.is_language_model
    prompt = prompt or (info.prompt if can_be_asked else None) or model.prompt
    same_units = isinstance(model, Paired) == (info.row_embedder is not None)  # tokens or words
    if max_length is None and (same_units or long_text != "truncate"):
        with suppress(ModelError):  # A new model may take fewer tokens than the old one did.
            return reading(model.configured(prompt, info.max_length), long_text)
    return reading(model.configured(prompt, max_length), long_text)


def check_asking(given: Mapping[str, Any], encoder: Encoder) -> None:
    """A prompt shapes the keys, so once a model is joined to a datastore, options may only repeat that prompt."""
    for name in given.keys() & keywords(Asking).keys():
        value, stored = given[name], getattr(encoder.prompt, "template" if name == "prompt" else name, None)
        if name == "candidate_labels":
            value = tuple(label.strip() for label in value.split(",")) if isinstance(value, str) else tuple(value)
        if value != stored and not (name == "candidate_labels" and stored and sorted(value) == sorted(stored)):
            raise KnnPipelineError(
                f"This datastore was built with {name}={stored!r}, and its vectors depend on that, but the call has "
                f"{value!r}. Build another from it: Datastore.build(STORE, model=MODEL, {name}=...)."
            )


def recorded(encoder: Encoder) -> dict[str, object]:
    """The fields of `BuildConfig` that the model decides."""
    model = encoder.unwrapped
    return {
        "model": encoder.identity,
        "prompt": encoder.prompt,
        "max_length": encoder.max_length,
        "long_text": encoder.long_text,
        "row_embedder": model.embedder.identity if isinstance(model, Paired) else None,
        "sites": dict(encoder.site_paths),
        "classes": encoder.head.names or None,
    }


def own_model(info: BuildConfig, known: Encoder | None, options: dict[str, Any]) -> dict[str, Any]:
    """Arguments for `load_encoder` that give a datastore's own model: the `known` one, if `options` allow it."""
    if known is not None and options.get("dtype") is None and _is_on(known, options.get("device")):
        return {"model": known}  # `configured` notices if it has been trained further in place.
    if info.model.fingerprint.startswith(BY_ANSWERS):
        raise DatastoreError(
            "The datastore was built with a function or an endpoint, which it does not name. Give that again: model=, "
            "--model package.module:name, or --model URL --endpoint-model NAME."
        )
    name = info.model.id
    if name is None or (Path(name).is_absolute() and not Path(name).exists()):
        was = "a model that was never saved or published" if name is None else f"the model at {name}, which is gone"
        raise DatastoreError(f"The datastore was built with {was}. Say where that model is, with model= (--model).")
    return {"model": name, "revision": info.model.commit} | options


def _is_on(encoder: Encoder, device: DeviceLike) -> bool:
    wanted = encoder.device if device is None else choose_device(device)
    return wanted.type == encoder.device.type and wanted.index in (None, encoder.device.index)


def difference_from(contents: DatastoreContents, encoder: Encoder) -> str | None:
    """What tells this model from the datastore's own, if anything does. A function is asked about some rows."""
    if what := encoder.difference(contents.info.model):
        return what
    if not isinstance(model := encoder.unwrapped, Paired):
        return None
    if encoder.prompt != contents.info.prompt:
        return "prompts"
    embedder = contents.info.row_embedder
    if embedder is None or (model.embedder_name != embedder and model.embedder.difference(embedder)):
        return "sentence encoders"
    rows, answers = contents.rows, contents.rows.answers
    if encoder.noise > _STEADY or encoder.head.kind == "regression" or not answers.names:
        return None
    each = -(-_ROWS_TO_CHECK // len(answers.names))
    chosen = [row for n in range(len(answers.names)) for row in np.flatnonzero(answers.ids == n)[:each]]
    asked = np.array(chosen[:_ROWS_TO_CHECK], np.int64)
    asked = asked[model.fits(rows.inputs(asked))]
    now = encoder.predictions(model.predictor.predict_anew(rows.inputs(asked))).names
    # One row may be a near tie, which a server decides either way.
    return "answers" if sum(a != answers.names[b] for a, b in zip(now, answers.ids[asked], strict=True)) > 1 else None


def check_model(contents: DatastoreContents, encoder: Encoder, location: str | None) -> None:
    built_with, given = contents.info.model, encoder.identity
    if what := difference_from(contents, encoder):
        store = location or "STORE"
        if what == "answers":
            raise ModelError(
                "This model answers otherwise than the one that the datastore was built with. Give that one, or "
                f"rebuild the datastore: knn-explain build {shlex.quote(store)} --model MODEL --out NEW_STORE"
            )
        old, new = built_with.id or "a model in memory", given.id or "another in memory"
        changed = " (the model at that name has changed)" if old == new else ""
        own = f"knn_pipeline.load({store!r}{'' if built_with.id else ', model=MODEL'})"
        raise ModelError(
            f"This datastore was built with {old}, but the model here is {new}, whose {what} differ{changed}. "
            f"Its vectors would mean nothing here.\nTo use the datastore with its own model: {own}\n"
            f"To rebuild it for this model: knn-explain build {shlex.quote(store)} "
            f"--model {shlex.quote(given.id or 'MODEL')} --out NEW_STORE"
        )
    if (prompt := contents.info.prompt) and prompt.hypothesis_template and not encoder.is_nli:
        raise ModelError(
            "This datastore is a zero-shot classifier's, but no label in the model's config is entailment."
        )
    for index in {label_set.index for label_set in contents.label_sets.values()}:
        for representation in index.representations:
            encoder.check(representation)
        if index.keys.dimension != (given_width := encoder.hidden_size * len(index.representations)):
            raise ModelError(
                f"The datastore's keys have {index.keys.dimension} dimensions, and its model gives {given_width}. "
                "The datastore is damaged: build it again."
            )


def with_present_answers(contents: DatastoreContents, encoder: Encoder) -> DatastoreContents:
    """Renaming a class in a model's config changes no weight, so the model is still the datastore's own."""
    head, before, rows = encoder.head, contents.info.classes, contents.rows
    if not rows.answers.names or head.kind not in ("softmax", "sigmoid") or before == head.names:
        return contents
    if before is not None and len(before) == len(head.names):
        names = _renamed(rows.answers.names, Head(head.kind, before), head)
    elif head.kind == "sigmoid":  # Format 1 kept the top label alone, which is not such a head's answer.
        names = None
    elif len(rows.answers.names) <= _FEW_CLASSES or not set(rows.answers.names) <= set(head.names):
        names = _asked(rows, encoder)
    else:
        names = list(rows.answers.names)
    answers = rows.unasked().answers
    if names is None:
        logger.warning(
            "The stored predictions do not match the model's outputs. Run `knn-explain tune` to measure agreement "
            "again."
        )
    else:
        known = np.flatnonzero(rows.answers.ids >= 0)
        answers = Answers(tuple(names), answers.ids).updated(known, [names[i] for i in rows.answers.ids[known]])
    info = contents.info.model_copy(update={"classes": head.names})
    return replace(contents, info=info, rows=replace(rows, answers=answers))


def _renamed(answers: tuple[str, ...], old: Head, new: Head) -> list[str] | None:
    present = dict(zip(old.names, new.names, strict=True))
    whole = present | {old.name(()): new.name(())}
    try:
        return [whole.get(answer) or new.name(tuple(present[c] for c in answer.split(" + "))) for answer in answers]
    except KeyError:
        return None


def _asked(rows: Rows, encoder: Encoder) -> list[str]:
    """Format 1 does not say which class had which name, so the model is asked about a few rows of each."""
    names = []
    for answer, stored in enumerate(rows.answers.names):
        inputs = rows.inputs(np.flatnonzero(rows.answers.ids == answer)[:_ROWS_TO_ASK])
        names.append(mode(encoder.predictions(encoder.encode(inputs, [])).names) if inputs else stored)
    return names

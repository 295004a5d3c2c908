"""The `knn-explanation` task."""

import difflib
import json
import logging
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any, cast, get_args, overload

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from knn_pipeline.datastore.building.models import configured
from knn_pipeline.datastore.hub.pipelines import open_saved, push_pipeline, save_pipeline, saved_with
from knn_pipeline.datastore.hub.upload import Pushed, Session
from knn_pipeline.datastore.store import (
    Datastore,
    as_datastore,
    attach_encoder,
    encoder_for,
)
from knn_pipeline.errors import DataError, DatastoreError, KnnPipelineError, ModelError
from knn_pipeline.example import example_datastore
from knn_pipeline.explaining.explainer import WINDOW, Explainer
from knn_pipeline.explaining.inputs import One, is_one, many, text_input
from knn_pipeline.explaining.results import Result, WhatIf
from knn_pipeline.explaining.what_if import what_if
from knn_pipeline.models.interface import Encoder
from knn_pipeline.models.transformer.loading import load_model_and_tokenizer
from knn_pipeline.models.transformer.model import TransformersModel, as_transformers
from knn_pipeline.models.transformer.tokens import Truncation
from knn_pipeline.options import Location, PipelineOptions, keywords, options_of
from knn_pipeline.progress import progress
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.types import TASK, DeviceLike, ModelLike, TextInput, check_number

logger = logging.getLogger(__name__)

_OPTIONS = list(keywords(PipelineOptions))
_TOKENIZER_OPTIONS = ["max_length", "truncation", "padding"]
_ZERO_SHOT_OPTIONS = ["candidate_labels", "hypothesis_template", "multi_label"]
_CONSTRUCTOR_OPTIONS = ["datastore", "datastore_revision", "datastore_token", "cache_dir"]


class KnnExplanationPipeline(transformers.Pipeline):
    """Predicts as `text-classification` does, and says which of the datastore's reasons made the model decide.

    Call it on a text, on `{"text": ..., "text_pair": ...}`, or on many of either. Options given to `pipeline(...)`
    hold for every call, and a call's own override them:

    - `evidence`: "passages" weighs the text's passages, "words" its words too, and "none" runs the model only once.
    - `k`, `temperature`: other values than the stored ones get the plain formula, and no `prediction_set`.
    - `max_neighbors`: how many of the k voters are listed (5).
    - `label_sets`: which label sets to explain by (all).
    - `coverage`: how often `prediction_set` should hold the right label (0.9).
    - `precision`: "exact", or "fast" for 16-bit products where the device has them.
    - `batch_size`: the most inputs in one forward pass. By default batches are filled by their tokens.
    - `top_k`, `function_to_apply`: as in `text-classification`. With `top_k`, the result lists its `scores`.
    - `max_length`, `truncation`, `padding`: as for a tokenizer. By default inputs are cut as the stored rows were.

    Args:
        datastore: A `Datastore`, a folder or a Hub id, fetched by `datastore_revision`, `datastore_token` and
            `cache_dir`. By default the one that was saved with the model, or else the built-in example.
    """

    _load_tokenizer = None  # optional, since a model object may bring its own
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False  # type: ignore[assignment]

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        datastore: Datastore | Location | None = None,
        datastore_revision: str | None = None,
        datastore_token: str | bool | None = None,
        cache_dir: Location | None = None,
        local_files_only: bool = False,
        **options: Any,
    ) -> None:
        model, tokenizer = load_model_and_tokenizer(model, tokenizer, revision=None, device=None, dtype=None)
        super().__init__(model, cast(Any, tokenizer), **options)
        encoder = self._new_encoder()
        hub_options: dict[str, Any] = {"revision": datastore_revision, "token": datastore_token, "cache_dir": cache_dir}
        hub_options["local_files_only"] = local_files_only
        if datastore is None and (saved := saved_with(self.model, token=datastore_token)):
            contents, location, published = open_saved(saved, self.model, **hub_options)
            datastore = Datastore(contents, location=location, published=published)
            self._forward_params: dict[str, Any] = self._sanitize_parameters(**saved.options)[1] | self._forward_params
        store = as_datastore(self._default_datastore() if datastore is None else datastore, **hub_options)
        self._join(store, encoder)
        self._explainer.contents.choose(self._options({})["label_sets"])
        self._explainer_for({})

    @property
    def datastore(self) -> Datastore:
        return self._explainer.store

    @overload  # type: ignore[override]
    def __call__(self, inputs: One, **options: Any) -> Result: ...

    @overload
    def __call__(self, inputs: Iterator[One], **options: Any) -> Iterator[Result]: ...

    @overload
    def __call__(self, inputs: object, **options: Any) -> list[Result]: ...

    def __call__(self, inputs: object, **options: Any) -> Result | list[Result] | Iterator[Result]:
        """One dict for one input, a list for a collection, and an iterator for an iterator. The order is kept."""
        self._options(options)
        if is_one(inputs):
            return self._explain([self.preprocess(inputs)], options)[0]
        rows = many(inputs)
        if not isinstance(rows, Sized):
            return self._stream(self._checked(rows), options, total=None)
        # A bad input is refused before any work is done.
        return list(self._stream(iter(list(self._checked(rows))), options, total=len(rows)))

    def what_if(
        self, text: One, *, remove: str | None = None, add: str | None = None, label_set: str | None = None
    ) -> WhatIf:
        """Edit a reason out of a text or into it, or both, and run the model on the edited texts.

        Args:
            remove: A reason that the text holds. Its passages are taken out.
            add: A reason of which up to five stored passages are put in, one in each edit.
            label_set: Needed only where several label sets have these reasons.
        """
        one, precision = self.preprocess(text), self._options({})["precision"]
        return what_if(explainer_of(self), one, remove=remove, add=add, label_set=label_set, precision=precision)

    def __getstate__(self) -> dict[str, Any]:
        """What the pipeline was made of, and nothing that changes with use, so that `Dataset.map` can cache."""
        made_of = {name: value for name, value in vars(self).items() if name not in ("_explainer", "_other_cuts")}
        return made_of | {"_datastore": self.datastore}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._join(vars(self).pop("_datastore"), self._new_encoder())

    def save_pretrained(self, save_directory: Location, *, remote_code: bool = False, **kwargs: Any) -> None:
        """Save the model with its datastore and options, so that `pipeline("knn-explanation", model=FOLDER)` is enough.

        A datastore that came from the Hub is recorded by its commit. Any other is copied into the folder.

        Args:
            remote_code: Add a shim for `pipeline(model=FOLDER, trust_remote_code=True)`, which needs no import.
            kwargs: For the model's own `save_pretrained`.
        """
        published = self.datastore.published
        save_pipeline(
            Path(save_directory).expanduser(),
            self._explainer.contents,
            explainer_of(self).encoder,
            published=published if published and published.repo_id == self.datastore.location else None,
            options=self._options_to_save(),
            remote_code=remote_code,
            **kwargs,
        )

    def push_to_hub(  # type: ignore[override]
        self,
        repo_id: str,
        *,
        datastore_id: str | None = None,
        remote_code: bool = False,
        private: bool = True,
        token: str | bool | None = None,
        commit_message: str | None = None,
        overwrite: bool = False,
        dry_run: bool = False,
    ) -> Pushed:
        """Publish the model with a record of its datastore's commit and its options. A card's own text is kept.

        Args:
            datastore_id: The dataset to publish the datastore to. By default one that is on the Hub stays where it
                is, and any other goes to `REPO_ID-datastore`.
            overwrite: Whether the model may replace other weights that the repository holds.
            remote_code: As for `save_pretrained`. `private` and `dry_run` are as for `Datastore.push_to_hub`.
        """
        return push_pipeline(
            Session(token=token, private=private, dry_run=dry_run, overwrite=overwrite),
            repo_id,
            self._explainer.contents,
            explainer_of(self).encoder,
            published=self.datastore.published,
            datastore_id=datastore_id,
            options=self._options_to_save(),
            remote_code=remote_code,
            message=commit_message,
        )

    def _options_to_save(self) -> dict[str, Any]:
        """As JSON values. The batch size belongs to a machine, and is left out."""
        options = {name: value for name, value in self._forward_params.items() if name != "batch_size"}
        return dict(json.loads(json.dumps(options, default=lambda v: v.tolist() if hasattr(v, "tolist") else list(v))))

    def preprocess(self, one: object, **_: object) -> TextInput:  # type: ignore[override]
        columns = self._explainer.contents.info.columns
        return text_input(one, columns.text, columns.text_pair)

    def _forward(self, one: TextInput, **options: Any) -> Result:  # type: ignore[override]
        return self._explain([one], options)[0]

    def forward(self, one: TextInput, **options: Any) -> Result:  # type: ignore[override]
        return self._forward(one, **options)  # The encoder moves its own tensors.

    def postprocess(self, result: Result, **_: object) -> Result:  # type: ignore[override]
        return result

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        of_calls = [*_OPTIONS, *_TOKENIZER_OPTIONS]
        for name in options.keys() - {*of_calls, *_ZERO_SHOT_OPTIONS, "num_workers"}:
            hint = difflib.get_close_matches(name, of_calls + _CONSTRUCTOR_OPTIONS, n=1)
            raise KnnPipelineError(
                f"Unknown option {name!r}{f' (did you mean {hint[0]!r}?)' if hint and hint != [name] else ''}. "
                f"A call takes {', '.join(of_calls)}; pipeline(...) also takes {', '.join(_CONSTRUCTOR_OPTIONS)}."
            )
        given = [name for name in (*of_calls, *_ZERO_SHOT_OPTIONS) if name in options]
        # For `top_k` alone, None says something: all of the scores.
        return {}, {name: options[name] for name in given if options[name] is not None or name == "top_k"}, {}

    def _given(self, of_call: Mapping[str, Any]) -> dict[str, Any]:
        return {"batch_size": self._batch_size} | self._forward_params | self._sanitize_parameters(**of_call)[1]

    def _options(self, of_call: Mapping[str, Any]) -> PipelineOptions:
        given, encoder = self._given(of_call), self._explainer.encoder
        _check_zero_shot(given, encoder)
        if given.get("top_k", 1) is None:
            given["top_k"] = len(encoder.head.names) or 1
        if isinstance(function := given.get("function_to_apply"), str):
            name = getattr(function, "value", function).lower()
            given["function_to_apply"] = None if name == "default" else name
        return options_of(PipelineOptions, given)

    def _new_encoder(self) -> TransformersModel:
        return TransformersModel(self.model, cast(PreTrainedTokenizerBase, self.tokenizer))

    def _join(self, store: Datastore, encoder: Encoder) -> None:
        encoder = configured(encoder, store.contents.info)
        attach_encoder(store, encoder)
        self._explainer = Explainer(store, encoder)
        self._other_cuts: dict[tuple[int, Truncation], Explainer] = {}

    def _explainer_for(self, of_call: Mapping[str, Any]) -> Explainer:
        """The explainer of the model as it is now, which cuts inputs as the options ask."""
        if not self._explainer.encoder.is_current(self.model):
            try:
                self._join(self.datastore, self._new_encoder())
            except ModelError as error:
                raise ModelError(f"The model was changed after this pipeline was made. {error}") from error
        given, explainer, cuts = self._given(of_call), self._explainer, self._other_cuts
        check_number("max_length", given.get("max_length"), whole=True, least=1)
        stored = explainer.encoder.max_length
        cut = (given.get("max_length", stored), _truncation(given) or "longest_first")
        if cut == (stored, "longest_first"):
            return explainer
        if cut not in cuts:
            cuts[cut] = Explainer(explainer.store, as_transformers(explainer.encoder, "Another cut").cutting(*cut))
            if cut[0] != stored:
                logger.warning("Inputs are cut at %d tokens, but the stored rows were cut at %d.", cut[0], stored)
        return cuts[cut]

    def _explain(self, inputs: list[TextInput], of_call: Mapping[str, Any]) -> list[Result]:
        explainer = self._explainer_for(of_call)
        results = explainer.explain(inputs, self._options(of_call))
        if _truncation(self._given(of_call)) is None:
            for one in (one for one, result in zip(inputs, results, strict=True) if result["truncated"]):
                raise DataError(
                    f"With truncation=False an input may have {explainer.encoder.max_length} tokens, but the one that "
                    f"begins {one.text[:40]!r} has more. Leave out truncation= to have it cut."
                )
        return results

    def _checked(self, inputs: Iterable[object]) -> Iterator[TextInput]:
        for position, one in enumerate(inputs):
            try:
                yield self.preprocess(one)
            except DataError as error:
                raise DataError(f"Input {position}: {error}") from None

    def _stream(self, inputs: Iterator[TextInput], of_call: Mapping[str, Any], total: int | None) -> Iterator[Result]:
        with progress("Explaining", total) as advance:
            while window := list(islice(inputs, WINDOW)):
                yield from self._explain(window, of_call)
                advance(len(window))

    def _default_datastore(self) -> Datastore | str:
        name = self.model.name_or_path
        if name in (EXAMPLE_MODEL, EXAMPLE_MODEL.split("/")[1]):
            return example_datastore()
        raise DatastoreError(
            f"The model {name or 'given'} needs a datastore of labelled examples to explain by. Build one with\n"
            f"  knn-explain build DATA --model {shlex.quote(name or 'MODEL')} --label-column COLUMN --out STORE\n"
            'and pass datastore="STORE".'
        )


def _truncation(given: Mapping[str, Any]) -> Truncation | None:
    """The tokenizer's strategy that a call asks for, or None if inputs must not be cut."""
    value = getattr(value := given.get("truncation", True), "value", value)
    if value in get_args(Truncation):
        return cast(Truncation, value)
    if value not in (True, False, "do_not_truncate"):
        raise KnnPipelineError(
            f"Expected truncation= to be True, False or one of {list(get_args(Truncation))}, and got {value!r}."
        )
    return None if value in (False, "do_not_truncate") else "longest_first"


def _check_zero_shot(given: Mapping[str, Any], encoder: Encoder) -> None:
    """The options of `zero-shot-classification` shape the keys, so a call may only repeat those of the build."""
    for name in given.keys() & set(_ZERO_SHOT_OPTIONS):
        value, stored = given[name], getattr(encoder.prompt, name, None)
        if name == "candidate_labels":
            value = tuple(label.strip() for label in value.split(",")) if isinstance(value, str) else tuple(value)
        if value != stored and not (name == "candidate_labels" and stored and sorted(value) == sorted(stored)):
            raise KnnPipelineError(
                f"This datastore was built with {name}={stored!r}, and its vectors depend on that, but the call has "
                f"{value!r}. Build another from it: Datastore.build(STORE, model=MODEL, candidate_labels=...)."
            )


def load(
    datastore: Datastore | Location | None = None,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: Location | None = None,
    local_files_only: bool = False,
    model: "ModelLike | None" = None,
    tokenizer: Location | PreTrainedTokenizerBase | None = None,
    device: DeviceLike = None,
    dtype: str | torch.dtype | None = None,
    trust_pickle: bool = False,
    **options: Any,
) -> KnnExplanationPipeline:
    """The pipeline for a datastore, with the model that it names. Without one, the built-in example.

    Args:
        revision: Of a datastore on the Hub. `token`, `cache_dir` and `local_files_only` serve its model too.
        model: Where the datastore's model is now, if it has moved. Another model is refused.
        trust_pickle: Allow a SetFit model's pickled head to be loaded, which can run any code.
        options: Defaults for every call, as `KnnExplanationPipeline` lists them.
    """
    hub_options = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only or None}
    given: dict[str, Any] = {name: value for name, value in hub_options.items() if value is not None}
    store = example_datastore() if datastore is None else as_datastore(datastore, revision=revision, **given)
    given |= {} if dtype is None else {"dtype": dtype}
    encoder = encoder_for(store, model=model, tokenizer=tokenizer, device=device, trust_pickle=trust_pickle, **given)
    parts = as_transformers(encoder, "A pipeline").pipeline_arguments()
    return KnnExplanationPipeline(**parts, datastore=store, task=TASK, **options)


def explainer_of(pipeline: KnnExplanationPipeline) -> Explainer:
    """For the rest of the package; not public."""
    return pipeline._explainer_for({})

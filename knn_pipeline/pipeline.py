"""The `knn-explanation` task, and what a caller may hand it: a text, a pair, a row of a table, or many of those."""

import difflib
import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Unpack, cast, get_args, overload

import torch
import transformers
from torch.utils.data import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from knn_pipeline.datastore.building.models import check_asking, configured, load_encoder
from knn_pipeline.datastore.hub.publishing import open_saved, push_pipeline, save_pipeline, saved_with
from knn_pipeline.datastore.hub.upload import Pushed, Session
from knn_pipeline.datastore.storage.manifest import Columns
from knn_pipeline.datastore.store import Datastore, as_datastore, attach_encoder, encoder_for
from knn_pipeline.errors import DataError, KnnPipelineError, ModelError
from knn_pipeline.example import example_datastore, example_for
from knn_pipeline.explaining.explainer import WINDOW, Explainer
from knn_pipeline.explaining.results import Result, WhatIf
from knn_pipeline.explaining.what_if import what_if
from knn_pipeline.explaining.wording import NO_REASONS
from knn_pipeline.models.interface import Encoder
from knn_pipeline.models.loading import as_encoder, gives_only_scores, parts_of_pipeline
from knn_pipeline.models.transformer.loading import load_model_and_tokenizer
from knn_pipeline.models.transformer.model import TransformersModel, as_transformers
from knn_pipeline.models.transformer.tokens import Truncation
from knn_pipeline.options import (
    Asking,
    CommitOptions,
    Fetching,
    Location,
    LongTexts,
    PipelineOptions,
    WhatIfOptions,
    documented,
    keywords,
    options_of,
    prompt_of,
    with_options,
)
from knn_pipeline.progress import progress
from knn_pipeline.registration import EXAMPLE_MODEL
from knn_pipeline.text import clean_text
from knn_pipeline.types import TASK, DeviceLike, LongText, ModelLike, Reasons, TextInput

logger = logging.getLogger(__name__)

_OPTIONS = list(keywords(PipelineOptions))
_TOKENIZER_OPTIONS = ["truncation", "padding"]
_ASKING_OPTIONS = list(keywords(Asking))
_CONSTRUCTOR_OPTIONS = ["datastore", "reasons", "embedder", "datastore_revision", "datastore_token", "cache_dir"]
One = str | Mapping[str, Any] | TextInput


class KnnExplanationPipeline(transformers.Pipeline):
    """Predicts as `text-classification` does, and says which of the datastore's reasons made the model decide.

    Call it on a text, on `{"text": ..., "text_pair": ...}`, or on many of either. Options given to `pipeline(...)`
    hold for every call, and a call's own override them. They are the keywords below, and a tokenizer's `truncation`
    and `padding`. Another `k` or `temperature` than the stored one gets the plain formula, and no `prediction_set`.

    Args:
        model: A transformers model or pipeline, a function of a list of texts, a scikit-learn estimator or an
            `Endpoint`. Without a datastore, `prompt`, `chat` and `candidate_labels` say how it is asked.
        datastore: A `Datastore`, a folder or a Hub id, fetched by `datastore_revision`, `datastore_token` and
            `cache_dir`. By default the one that was saved with the model, or the built-in example for its model.
            Without any, the passages are weighed and no reason is named.
        reasons: In place of a datastore, the names of your reasons, as `Datastore.from_reasons` takes them.
        embedder: The sentence encoder that reads those names. The default one reads English.
    """

    _load_tokenizer = None  # optional, since a model object may bring its own
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False  # type: ignore[assignment]

    def __init__(
        self,
        model: ModelLike,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        datastore: Datastore | Location | None = None,
        reasons: Reasons | None = None,
        embedder: Location | None = None,
        datastore_revision: str | None = None,
        datastore_token: str | bool | None = None,
        cache_dir: Location | None = None,
        local_files_only: bool = False,
        **options: Any,
    ) -> None:
        if stock := parts_of_pipeline(model):
            model, tokenizer, options = stock.pop("model"), stock.pop("tokenizer"), stock | options
        if has_weights := not gives_only_scores(model):
            model, tokenizer = load_model_and_tokenizer(model, tokenizer, revision=None, device=None, dtype=None)
            super().__init__(model, cast(Any, tokenizer), **options)
        else:  # The base class would move the model to a device, and so needs a torch module.
            super().__init__(cast(Any, SimpleNamespace(device=torch.device("cpu"), to=lambda device: None)), **options)
            self.model = cast(Any, model)
        hub_options: Fetching = {"revision": datastore_revision, "token": datastore_token, "cache_dir": cache_dir}
        hub_options["local_files_only"] = local_files_only
        if reasons is not None and datastore is not None:
            raise KnnPipelineError("Give reasons= or datastore=, and not both. A datastore has its own reasons.")
        if reasons is None and embedder is not None:
            raise KnnPipelineError("embedder= goes with reasons=. For a datastore, use its `tune(embedder=...)`.")
        encoder: Encoder | None = None
        if reasons is not None:
            datastore = Datastore.from_reasons(reasons, model=(encoder := self._new_encoder(None)), embedder=embedder)
        if datastore is None and has_weights and (saved := saved_with(self.model, token=datastore_token)):
            contents, location, published = open_saved(saved, self.model, hub_options)
            datastore = Datastore(contents, location=location, published=published)
            self._forward_params: dict[str, Any] = self._sanitize_parameters(**saved.options)[1] | self._forward_params
        store = None if datastore is None else as_datastore(datastore, **hub_options)
        fetching = {name: value for name, value in hub_options.items() if value and name != "revision"}
        if store is None:
            store = example_for(encoder := self._new_encoder(None))
        if store is not None:
            store.hub_options |= fetching
        self._join(store, encoder or self._new_encoder(store))
        if self.datastore is None:
            logger.warning(NO_REASONS)
        self._explainer.choose(self._options({})["label_sets"])
        self._explainer_for({})

    @property
    def datastore(self) -> Datastore | None:
        return self._explainer.datastore

    def __repr__(self) -> str:
        return f"KnnExplanationPipeline(model={type(self.model).__name__}, datastore={self.datastore!r})"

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
        checked, passages = list(self._checked(rows)), self._options(options)["evidence"] != "none"
        self._explainer_for(options).encoder.expect(checked, passages=passages)
        return list(self._stream(iter(checked), options, total=len(rows)))

    def what_if(
        self,
        text: One,
        *,
        remove: str | None = None,
        add: str | None = None,
        label_set: str | None = None,
        **options: Any,
    ) -> WhatIf:
        """Edit a reason out of a text or into it, or both, and run the model on the edited texts.

        Args:
            remove: A reason that the text holds. Its passages are taken out.
            add: A reason of which up to five stored passages are put in, one in each edit.
            label_set: Needed only where several label sets have these reasons.
            options: As for a call. `target` and `threshold` say which output each edit's `target` reports on.
        """
        given = options_of(
            WhatIfOptions, {**self._options(options), "remove": remove, "add": add, "label_set": label_set}
        )
        return what_if(self._explainer_for(options), self.preprocess(text), **given)

    def __getstate__(self) -> dict[str, Any]:
        """What the pipeline was made of, and nothing that changes with use, so that `Dataset.map` can cache."""
        made_of = {name: value for name, value in vars(self).items() if name not in ("_explainer", "_other_cuts")}
        return made_of | {"_datastore": self.datastore}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        store = vars(self).pop("_datastore")
        self._join(store, self._new_encoder(store))

    def save_pretrained(self, save_directory: Location, *, remote_code: bool = False, **kwargs: Any) -> None:
        """Save the model with its datastore and options, so that `pipeline("knn-explanation", model=FOLDER)` is enough.

        A datastore that came from the Hub is recorded by its commit. Any other is copied into the folder.

        Args:
            remote_code: Add a shim for `pipeline(model=FOLDER, trust_remote_code=True)`, which needs no import.
            kwargs: For the model's own `save_pretrained`.
        """
        published = self._explainer.store.published
        save_pipeline(
            Path(save_directory).expanduser(),
            self._explainer.contents,
            explainer_of(self).encoder,
            published=published if published and published.repo_id == self._explainer.store.location else None,
            options=self._options_to_save(),
            remote_code=remote_code,
            **kwargs,
        )

    @with_options
    def push_to_hub(  # type: ignore[override]
        self,
        repo_id: str,
        *,
        datastore_id: str | None = None,
        remote_code: bool = False,
        **options: Unpack[CommitOptions],
    ) -> Pushed:
        """Publish the model with a record of its datastore's commit and its options. A card's own text is kept.

        Args:
            datastore_id: The dataset to publish the datastore to. By default one that is on the Hub stays where it
                is, and any other goes to `REPO_ID-datastore`.
            remote_code: As for `save_pretrained`.
        """
        return push_pipeline(
            Session(options),
            repo_id,
            self._explainer.contents,
            explainer_of(self).encoder,
            published=self._explainer.store.published,
            datastore_id=datastore_id,
            options=self._options_to_save(),
            remote_code=remote_code,
        )

    def _options_to_save(self) -> dict[str, Any]:
        """As JSON values. The batch size belongs to a machine, and is left out."""
        options = {name: value for name, value in self._forward_params.items() if name != "batch_size"}
        return dict(json.loads(json.dumps(options, default=lambda v: v.tolist() if hasattr(v, "tolist") else list(v))))

    def preprocess(self, one: object, **_: object) -> TextInput:  # type: ignore[override]
        """An input with its texts as typed. A row may have the columns that the datastore was built from."""
        columns = Columns() if self.datastore is None else self.datastore.contents.info.columns
        text, pair = _of_row(one, columns.text, columns.text_pair) if isinstance(one, Mapping) else (one, None)
        if isinstance(one, TextInput):
            text, pair = one
        pair = None if isinstance(pair, float) and math.isnan(pair) else pair  # how pandas gives an empty cell
        if not isinstance(text, str) or not isinstance(pair, str | None):
            raise DataError(f'Expected a text, or {{"text": ..., "text_pair": ...}} with texts, and got {one!r:.100}.')
        return TextInput(clean_text(text), clean_text(pair) if pair else None)

    def _forward(self, one: TextInput, **options: Any) -> Result:  # type: ignore[override]
        return self._explain([one], options)[0]

    def forward(self, one: TextInput, **options: Any) -> Result:  # type: ignore[override]
        return self._forward(one, **options)  # The encoder moves its own tensors.

    def postprocess(self, result: Result, **_: object) -> Result:  # type: ignore[override]
        return result

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        of_calls = [*_OPTIONS, *_TOKENIZER_OPTIONS]
        for name in options.keys() - {*of_calls, *_ASKING_OPTIONS, "num_workers"}:
            hint = difflib.get_close_matches(name, of_calls + _CONSTRUCTOR_OPTIONS, n=1)
            raise KnnPipelineError(
                f"Unknown option {name!r}{f' (did you mean {hint[0]!r}?)' if hint and hint != [name] else ''}. "
                f"A call takes {', '.join(of_calls)}; pipeline(...) also takes {', '.join(_CONSTRUCTOR_OPTIONS)}."
            )
        given = [name for name in (*of_calls, *_ASKING_OPTIONS) if name in options]
        # For `top_k` alone, None says something: all of the scores.
        return {}, {name: options[name] for name in given if options[name] is not None or name == "top_k"}, {}

    def _given(self, of_call: Mapping[str, Any]) -> dict[str, Any]:
        return {"batch_size": self._batch_size} | self._forward_params | self._sanitize_parameters(**of_call)[1]

    def _options(self, of_call: Mapping[str, Any]) -> PipelineOptions:
        given, encoder = self._given(of_call), self._explainer.encoder
        if self.datastore is not None:
            check_asking(given, encoder)
        for name in () if self.datastore else of_call.keys() & set(_ASKING_OPTIONS):
            raise KnnPipelineError(f"Give {name}= when you make the pipeline, rather than in a call.")
        if given.get("top_k", 1) is None:
            given["top_k"] = len(encoder.head.names) or 1
        if isinstance(function := given.get("function_to_apply"), str):
            name = getattr(function, "value", function).lower()
            given["function_to_apply"] = None if name == "default" else name
        return options_of(PipelineOptions, given)

    def _new_encoder(self, store: Datastore | None) -> Encoder:
        # A model that has no weights of its own gets a sentence encoder, which must be told where to run.
        place: dict[str, Any] = {"device": self.device} if gives_only_scores(self.model) else {}
        if store is not None:
            where = {**place, **store.hub_options}
            return load_encoder(self.model, earlier=store.contents.info, tokenizer=self.tokenizer, **where)
        asking = dict(self._forward_params)
        if isinstance(labels := asking.get("candidate_labels"), str):
            asking["candidate_labels"] = [label.strip() for label in labels.split(",")]
        return as_encoder(self.model, tokenizer=self.tokenizer, prompt=prompt_of(asking), **place)

    def _join(self, store: Datastore | None, encoder: Encoder) -> None:
        if store is not None:
            attach_encoder(store, encoder := configured(encoder, store.contents.info))
        self._explainer = Explainer(store, encoder)
        self._other_cuts: dict[tuple[int, Truncation, LongText], Explainer] = {}

    def _explainer_for(self, of_call: Mapping[str, Any]) -> Explainer:
        """The explainer of the model as it is now, which reads long inputs as the options ask."""
        if not self._explainer.encoder.is_current(self.model):
            try:
                self._join(self.datastore, self._new_encoder(self.datastore))
            except ModelError as error:
                raise ModelError(f"The model was changed after this pipeline was made. {error}") from error
        given, encoder, cuts = self._given(of_call), self._explainer.encoder, self._other_cuts
        asked, truncation = options_of(LongTexts, given), _truncation(given) or "longest_first"
        length, long_text = asked["max_length"] or encoder.max_length, asked["long_text"] or encoder.long_text
        if (cut := (length, truncation, long_text)) not in cuts:
            if truncation != "longest_first":
                encoder = as_transformers(encoder, f"truncation={truncation!r}").cutting(length, truncation)
            explainer = self._explainer if encoder is self._explainer.encoder else Explainer(self.datastore, encoder)
            cuts[cut] = explainer.reading(long_text, length)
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


KnnExplanationPipeline.__doc__ = documented(KnnExplanationPipeline, PipelineOptions)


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
    """The pipeline for a datastore, with the model that it names; or for a `model` alone; or else the example.

    Args:
        revision: Of a datastore on the Hub, or without one of the model. `token`, `cache_dir` and
            `local_files_only` serve both.
        model: A Hub id, a folder, or any model that `KnnExplanationPipeline` takes. With a datastore it must be that
            datastore's own, and is needed if it has moved, or is a function or an endpoint.
        trust_pickle: Allow a SetFit model's pickled head to be loaded, which can run any code.
        options: Defaults for every call, as `KnnExplanationPipeline` lists them, or its `reasons` and `embedder`.
    """
    hub_options = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only or None}
    given: dict[str, Any] = {name: value for name, value in hub_options.items() if value is not None}
    if datastore is None:
        store = example_datastore() if model is None and options.get("reasons") is None else None
        model = EXAMPLE_MODEL if model is None and store is None else model
    else:
        store = as_datastore(datastore, revision=revision, **given)
    given |= {"tokenizer": tokenizer, "device": device, "trust_pickle": trust_pickle, "dtype": dtype}
    options |= {"datastore": store, "datastore_token": token, "cache_dir": cache_dir, "task": TASK}
    options["local_files_only"] = local_files_only
    model = model.unwrapped if isinstance(model, Encoder) else model
    if model is not None and (gives_only_scores(model) or parts_of_pipeline(model)):
        return KnnExplanationPipeline(model, device=device, **options)
    if store is None:
        encoder = as_encoder(cast(ModelLike, model), revision=revision, **given)
    else:
        encoder = encoder_for(store, model=model, **given)
    own = encoder.unwrapped
    parts = own.pipeline_arguments() if isinstance(own, TransformersModel) else {"model": own, "device": device}
    return KnnExplanationPipeline(**parts, **options)


def explainer_of(pipeline: KnnExplanationPipeline) -> Explainer:
    """For the rest of the package; not public."""
    return pipeline._explainer_for({})


def is_one(inputs: object) -> bool:
    """Whether this is a single input, or else something that is no collection either."""
    return isinstance(inputs, str | bytes | Mapping | TextInput) or not (
        isinstance(inputs, Iterable | Dataset) or hasattr(inputs, "to_pylist")
    )


def many(inputs: Any) -> Iterable[object]:
    """The rows of a collection. Iterating over a data frame would give its columns."""
    if isinstance(inputs, Dataset) and not isinstance(inputs, IterableDataset):
        return [inputs[position] for position in range(len(cast(Sized, inputs)))]
    if hasattr(inputs, "iterrows"):
        return list(inputs.to_dict("records"))
    for method in ("to_dicts", "to_pylist"):  # polars, Arrow
        if hasattr(inputs, method):
            return list(getattr(inputs, method)())
    return cast(Iterable[object], inputs)


def _of_row(row: Mapping[str, object], text_column: str, pair_column: str | None) -> tuple[object, object]:
    if "text" in row and ("text_pair" in row or pair_column is None):
        return row["text"], row.get("text_pair")
    if pair_column is not None and pair_column in row:
        return row.get(text_column, row.get("text")), row[pair_column]
    if pair_column is not None and "text_pair" not in row and len(row) > 1:
        raise DataError(
            f"This datastore holds pairs of texts. Expected the columns {text_column!r} and {pair_column!r}, or "
            f"'text' and 'text_pair', and got {list(row)!r:.200}."
        )
    return row.get("text", row.get(text_column)), row.get("text_pair")

"""The routes for programs, which answer by the served datastore: those of the plain HTTP service, and Gradio's."""

import asyncio
import hashlib
import secrets
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from html import escape
from typing import Annotated, Any, NamedTuple

import gradio as gr
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security.http import HTTPAuthorizationCredentials, HTTPBase
from gradio.events import api
from pydantic import BaseModel, ConfigDict, Field, create_model
from starlette.routing import Route

from knn_pipeline import limits
from knn_pipeline.app.replies import for_caller, is_visitors_fault
from knn_pipeline.app.site import Website, length_of
from knn_pipeline.errors import Advised, DataError, KnnPipelineError
from knn_pipeline.options import PipelineOptions, keywords, options_of
from knn_pipeline.types import TextInput

_BATCH_INPUTS, _BATCH_CHARACTERS = 256, 10 * limits.MAX_APP_CHARACTERS
_BODY_BYTES = 16 * _BATCH_CHARACTERS  # JSON may take 12 bytes for a character.
# Clients that were answered together ask again together, and the first must not leave the others behind.
_GATHERING_SECONDS = 0.005
# These would have the server keep another copy of the model, or spend its memory as a caller likes.
_OWNERS_OPTIONS = ("precision", "batch_size", "max_length")
_BASIC = HTTPBase(scheme="basic", auto_error=False)  # FastAPI's own `HTTPBasic` takes only ASCII passwords.

_DECLARED: dict[str, Any] = {
    name: (one.hint | None, Field(None, description=one.option.help))
    for name, one in keywords(PipelineOptions).items()
    if name not in _OWNERS_OPTIONS
} | {
    "max_neighbors": (int, Field(0, ge=0, le=50, description="How many stored rows to list.")),
    "max_labels": (int | None, Field(3, ge=1, description="How many labels of each vote to list. With null, all.")),
}
_STRICT = ConfigDict(extra="forbid", str_max_length=limits.MAX_APP_CHARACTERS)
Parameters: Any = create_model("Parameters", __config__=_STRICT, **_DECLARED)


class Pair(BaseModel, extra="forbid"):
    text: str
    text_pair: str | None = None


class Question(BaseModel, extra="forbid"):
    inputs: str | Pair | list[str | Pair]
    parameters: Parameters | None = None


class Answer(BaseModel):
    results: list[dict[str, Any]] = Field(description="What the pipeline returns for each input, to six digits.")
    model: str = Field(description="The model's fingerprint.")
    datastore: str = Field(description="The datastore's fingerprint, which changes with its rows and labels.")


class _Waiting(NamedTuple):
    inputs: list[TextInput]
    options: dict[str, Any]
    outcome: "asyncio.Future[Answer | BaseException]"


class Service:
    """The model takes one batch at a time. Requests that came meanwhile with the same options share the next one."""

    def __init__(self, site: Website) -> None:
        self._site, self._thread = site, ThreadPoolExecutor(1)
        self._waiting: list[_Waiting] = []
        self._worker: asyncio.Task[None] | None = None

    def routes(self, users: Sequence[tuple[str, str]], user_of: Callable[[Request], Awaitable[Any]]) -> list[Route]:
        """A caller gives the name and password of one of the `users`, if there are any, or the page's own login."""
        service = FastAPI(title="knn-explanation", version="1", openapi_url=None, servers=[{"url": "."}])
        service.exception_handler(RequestValidationError)(_malformed)
        accepted = [b64encode(":".join(user).encode()) for user in users]

        async def log_in(
            request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_BASIC)]
        ) -> None:
            is_known = given and any(secrets.compare_digest(given.credentials.encode(), one) for one in accepted)
            if users and not is_known and await user_of(request) is None:
                raise HTTPException(401, "Give a user's name and password.", {"WWW-Authenticate": "Basic"})

        @service.get("/health")
        async def health() -> dict[str, str]:
            return {"status": "ok"}

        refusals: dict[int | str, Any] = {"4XX": {"description": "`detail` gives the cause. With 429, try again."}}

        @service.post("/v1/explain", responses=refusals, dependencies=[Depends(log_in)])
        async def explain(question: Question) -> Answer:
            """The model's prediction for each text or pair, with the reasons that decided it."""
            try:
                outcome = await self._queued(question)
            except KnnPipelineError as error:
                outcome = error
            if isinstance(outcome, BaseException):
                raise HTTPException(422 if is_visitors_fault(outcome) else 500, for_caller(outcome))
            return outcome

        service.get("/openapi.json", dependencies=[Depends(log_in)], include_in_schema=False)(lambda: service.openapi())
        return [Route(path, service, max_body_size=_BODY_BYTES) for path in ("/health", "/v1/explain", "/openapi.json")]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _queued(self, question: Question) -> "asyncio.Future[Answer | BaseException]":
        given = question.inputs if isinstance(question.inputs, list) else [question.inputs]
        inputs = _batch(
            self._site, [(one, None) if isinstance(one, str) else (one.text, one.text_pair) for one in given]
        )
        options = (question.parameters or Parameters()).model_dump(exclude_none=True)
        evidence = options_of(PipelineOptions, options)["evidence"]
        if evidence == "words" and length_of(*inputs) > limits.MAX_APP_CHARACTERS:
            raise DataError(f"To weigh words, a batch may have {limits.MAX_APP_CHARACTERS:,} characters. Split it.")
        queued = [one for waiting in self._waiting for one in waiting.inputs]
        if len(self._waiting) >= limits.MAX_APP_QUEUE or not _fits(queued, batches=4):
            raise HTTPException(429, "Too many requests are waiting. Try again.", {"Retry-After": "1"})
        self._waiting.append(_Waiting(inputs, options, asyncio.Future()))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return asyncio.shield(self._waiting[-1].outcome)

    async def _work(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHERING_SECONDS)
            batch, inputs, rest = list[_Waiting](), list[TextInput](), []
            for one in self._waiting:
                if not batch or (one.options == batch[0].options and _fits(inputs + one.inputs)):
                    batch.append(one)
                    inputs += one.inputs
                else:
                    rest.append(one)
            self._waiting = rest
            outcomes = await asyncio.wrap_future(self._thread.submit(self._explain, batch))
            for one, outcome in zip(batch, outcomes, strict=True):
                one.outcome.set_result(outcome)

    def _explain(self, batch: list[_Waiting]) -> list[Answer | BaseException]:
        """If a shared batch fails, each request runs alone, so that only the one at fault fails."""
        try:
            # The model's own fingerprint holds samples of its weights, and is longer than a result.
            model = hashlib.sha256(self._site.served.contents.info.model.fingerprint.encode()).hexdigest()[:16]
            made_by = {"model": model, "datastore": self._site.version}
            inputs, options = [text for one in batch for text in one.inputs], dict(batch[0].options)
            max_labels = options.pop("max_labels", None)
            results = (_brief(result, max_labels) for result in self._site.pipeline(inputs, **options))
            return [Answer(results=[next(results) for _ in one.inputs], **made_by) for one in batch]
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            return [outcome for one in batch for outcome in self._explain([one])] if len(batch) > 1 else [error]


def _brief(value: Any, max_labels: int | None, key: str = "") -> Any:
    """A result with its figures rounded and its votes cut. A stored row's own labels and fields stay whole."""
    if isinstance(value, dict) and key != "fields":
        return {name: _brief(item, max_labels, name) for name, item in value.items()}
    if isinstance(value, list):
        is_vote = key in ("labels", "reasons") and all(isinstance(item, dict) for item in value)
        return [_brief(item, max_labels) for item in value[: max_labels if is_vote else None]]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _malformed(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own reply would repeat the body, once for each type that a field may have."""
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"][: 3 if "parameters" in first["loc"] else 2]))
    expected = 'Expected application/json such as {"inputs": a text, a pair or a list of them, "parameters": {options}}'
    return JSONResponse({"detail": f"{expected}. At {place!a:.80}: {first['msg']}."}, 422)


def add_routes(site: Website) -> None:
    def explain(text: str, text_pair: str | None = None) -> dict[str, Any]:
        """The model's prediction for a text or a pair, with its reasons and nearest examples."""
        with _raised_to_caller(), site.jobs.giving_way():
            return dict(site.pipeline(site.checked(text, text_pair)))

    def explain_batch(texts: list[str], text_pairs: list[str | None] | None = None) -> list[dict[str, Any]]:
        """What /explain returns, for each of several texts or pairs."""
        with _raised_to_caller():
            if not isinstance(texts, list):
                raise DataError(f"Expected a list of texts, and got {texts!r:.100}. For one text, call /explain.")
            pairs = [None] * len(texts) if text_pairs is None else text_pairs
            if not isinstance(pairs, list) or len(pairs) != len(texts):
                raise DataError(f"Expected text_pairs to be a list of {len(texts)}, as texts is, not {pairs!r:.100}.")
            return [dict(result) for result in site.pipeline(_batch(site, [*zip(texts, pairs, strict=True)]))]

    def what_if(
        text: str,
        remove: str | None = None,
        add: str | None = None,
        label_set: str | None = None,
        text_pair: str | None = None,
    ) -> dict[str, Any]:
        """The model's scores before and after a reason is removed from a text or added to it, with the edited texts."""
        with _raised_to_caller(), site.jobs.giving_way():
            one = site.checked(text, text_pair)
            return dict(site.pipeline.what_if(one, remove=remove or None, add=add or None, label_set=label_set or None))

    api(explain, api_name="explain", concurrency_id="quick", concurrency_limit=4)
    api(what_if, api_name="what_if", concurrency_id="quick", concurrency_limit=4)
    api(explain_batch, api_name="explain_batch", concurrency_limit=1)


def _batch(site: Website, given: list[tuple[str, str | None]]) -> list[TextInput]:
    if len(given) > _BATCH_INPUTS:
        raise DataError(f"A batch may have {_BATCH_INPUTS} texts, and this one has {len(given):,}. Split it.")
    inputs = []
    for position, (text, pair) in enumerate(given):
        try:
            inputs.append(site.checked(text, pair))
        except DataError as error:
            raise DataError(Advised.of(error, f"Input {position}: ")) from None
    if (total := length_of(*inputs)) > _BATCH_CHARACTERS:
        raise DataError(f"A batch may have {_BATCH_CHARACTERS:,} characters, and this one has {total:,}. Split it.")
    return inputs


def _fits(inputs: list[TextInput], batches: int = 1) -> bool:
    return len(inputs) <= batches * _BATCH_INPUTS and length_of(*inputs) <= batches * _BATCH_CHARACTERS


@contextmanager
def _raised_to_caller() -> Iterator[None]:
    """Gradio would otherwise say only "Error". It takes the message for HTML."""
    try:
        yield
    except BaseException as error:  # Gradio's queue never answers a call that ends in a Rust library's panic.
        raise gr.Error(escape(for_caller(error), quote=False), print_exception=False) from None

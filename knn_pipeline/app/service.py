"""The plain HTTP service, on the page's server: `GET /health`, `POST /v1/explain` and their OpenAPI description."""

import asyncio
import hashlib
import secrets
from base64 import b64encode
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security.http import HTTPAuthorizationCredentials, HTTPBase
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from starlette.routing import Route

from knn_pipeline import limits
from knn_pipeline.app.replies import explain_failure, for_caller, is_visitors_fault
from knn_pipeline.app.routes import MAX_BATCH_CHARACTERS, MAX_BATCH_INPUTS, characters, checked_batch
from knn_pipeline.app.site import Website
from knn_pipeline.errors import DataError, KnnPipelineError
from knn_pipeline.options import PipelineOptions, keywords, options_of
from knn_pipeline.types import TextInput

_MAX_BODY_BYTES = 16 * MAX_BATCH_CHARACTERS  # JSON may take 12 bytes for a character.
_MOST_NEIGHBORS = 50
# Clients that were answered together ask again together, and the first must not leave the others behind.
_GATHERING_SECONDS = 0.005
# These would have the server keep another copy of the model, or spend its memory as a caller likes.
_OWNERS_OPTIONS = ("precision", "batch_size", "max_length")
_BASIC = HTTPBase(scheme="basic", auto_error=False)  # FastAPI's own `HTTPBasic` takes only ASCII passwords.

_DECLARED: dict[str, Any] = {
    name: (one.hint | None, Field(None, description=one.option.help))
    for name, one in keywords(PipelineOptions).items()
    if name not in _OWNERS_OPTIONS
} | {"max_neighbors": (int, Field(0, ge=0, le=_MOST_NEIGHBORS, description="How many stored rows to list."))}
Parameters: Any = create_model("Parameters", __config__=ConfigDict(extra="forbid"), **_DECLARED)


class Pair(BaseModel, extra="forbid"):
    text: str
    text_pair: str | None = None


class Question(BaseModel, extra="forbid"):
    inputs: str | Pair | list[str | Pair]
    parameters: Parameters | None = None


class Answer(BaseModel):
    results: list[dict[str, Any]] = Field(description="What the pipeline returns, for each input.")
    model: str = Field(description="The model's fingerprint.")
    datastore: str = Field(description="The datastore's fingerprint, which changes with its rows and labels.")


class _Waiting(NamedTuple):
    inputs: list[TextInput]
    options: dict[str, Any]
    answer: "asyncio.Future[bytes]"


class Service:
    """The model takes one batch at a time. Requests that came meanwhile with the same options share the next one."""

    def __init__(self, site: Website) -> None:
        self._site, self._thread = site, ThreadPoolExecutor(1)
        self._waiting: list[_Waiting] = []
        self._worker: asyncio.Task[None] | None = None

    def routes(self, users: Sequence[tuple[str, str]], user_of: Callable[[Request], Awaitable[Any]]) -> list[Route]:
        """A caller gives the name and password of one of the `users`, if there are any, or the page's own login."""
        api = FastAPI(title="knn-explanation", version="1", openapi_url=None)
        accepted = [b64encode(":".join(user).encode()) for user in users]

        async def log_in(
            request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_BASIC)]
        ) -> None:
            is_known = given and any(secrets.compare_digest(given.credentials.encode(), one) for one in accepted)
            if users and not is_known and await user_of(request) is None:
                raise HTTPException(401, "Give a user's name and password.", {"WWW-Authenticate": "Basic"})

        @api.get("/health")
        async def health() -> dict[str, str]:
            return {"status": "ok"}

        # The body is read by hand, so that its size is bounded and the login comes first.
        schema = Question.model_json_schema(ref_template="#/components/schemas/{model}")
        parts, body = schema.pop("$defs"), {"required": True, "content": {"application/json": {"schema": schema}}}
        refusals: dict[int | str, Any] = {"4XX": {"description": "`detail` gives the cause. With 429, try again."}}

        @api.post("/v1/explain", response_model=Answer, responses=refusals, dependencies=[Depends(log_in)])
        async def explain(request: Request) -> Response:
            """The model's prediction for each text or pair, with the reasons that decided it."""
            try:
                return Response(await self._answer(await _question(request)), media_type="application/json")
            except KnnPipelineError as error:
                raise HTTPException(422, for_caller(error).encode(errors="replace").decode()) from None

        description = api.openapi()
        description["paths"]["/v1/explain"]["post"]["requestBody"] = body
        description["components"]["schemas"] |= parts
        paths = ["/health", "/v1/explain", "/openapi.json"]
        api.get(paths[-1], dependencies=[Depends(log_in)])(lambda: description)
        return [Route(path, api) for path in paths]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _answer(self, question: Question) -> bytes:
        given = question.inputs if isinstance(question.inputs, list) else [question.inputs]
        pairs = [Pair(text=one) if isinstance(one, str) else one for one in given]
        inputs = checked_batch(self._site, [one.text for one in pairs], [one.text_pair for one in pairs])
        options = (question.parameters or Parameters()).model_dump(exclude_none=True)
        if (
            options_of(PipelineOptions, options)["evidence"] == "words"
            and characters(inputs) > limits.MAX_APP_CHARACTERS
        ):
            raise DataError(f"To weigh words, a batch may have {limits.MAX_APP_CHARACTERS:,} characters. Split it.")
        queued = [one for waiting in self._waiting for one in waiting.inputs]
        if len(self._waiting) >= limits.MAX_APP_QUEUE or not _fits(queued, batches=4):
            raise HTTPException(429, "Too many requests are waiting. Try again.", {"Retry-After": "1"})
        answer = asyncio.Future[bytes]()
        self._waiting.append(_Waiting(inputs, options, answer))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await answer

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
                if not one.answer.cancelled():
                    one.answer.set_result(outcome) if isinstance(outcome, bytes) else one.answer.set_exception(outcome)

    def _explain(self, batch: list[_Waiting]) -> list[bytes | BaseException]:
        """If a shared batch fails, each request runs alone, so that only the one at fault fails."""
        try:
            # The model's own fingerprint holds samples of its weights, and is longer than a result.
            model = hashlib.sha256(self._site.served.contents.info.model.fingerprint.encode()).hexdigest()[:16]
            made_by = {"model": model, "datastore": self._site.version}
            results = iter(self._site.pipeline([text for one in batch for text in one.inputs], **batch[0].options))
            answers = (Answer(results=[dict(next(results)) for _ in one.inputs], **made_by) for one in batch)
            return [answer.model_dump_json().encode() for answer in answers]
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            if len(batch) > 1:
                return [outcome for one in batch for outcome in self._explain([one])]
            return [error if is_visitors_fault(error) else HTTPException(500, explain_failure(error))]


def _fits(inputs: list[TextInput], batches: int = 1) -> bool:
    return len(inputs) <= batches * MAX_BATCH_INPUTS and characters(inputs) <= batches * MAX_BATCH_CHARACTERS


async def _question(request: Request) -> Question:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"A request may have {_MAX_BODY_BYTES:,} bytes. Split it.")
    try:
        return Question.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][: 1 if first["loc"][:1] == ("inputs",) else 2])) or "the body"
        raise DataError(
            f'Expected JSON such as {{"inputs": a text, a pair or a list of them, "parameters": {{options}}}}. '
            f"At {place:.80}: {first['msg']}."
        ) from None

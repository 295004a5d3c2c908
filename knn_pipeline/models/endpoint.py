"""A model behind a server: an OpenAI-compatible chat model, or a Hugging Face text-classification endpoint."""

import hashlib
import json
import logging
import math
import os
import re
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from typing import Any, Self
from urllib.parse import urlsplit

import numpy as np
import requests
from numpy.typing import NDArray
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from knn_pipeline.cutting import split
from knn_pipeline.errors import DataError, EndpointError, ModelError
from knn_pipeline.files.paths import cache_folder
from knn_pipeline.limits import MAX_LABELS
from knn_pipeline.models.function import Function, NoAnswer, Replies, Reply, read_reply
from knn_pipeline.models.interface import Encoded
from knn_pipeline.options import prompt_of
from knn_pipeline.types import Prompt, TextInput, check_number

logger = logging.getLogger(__name__)

KEY_VARIABLE = "KNN_PIPELINE_API_KEY"
_LONG_JOB = 100  # calls
_MARKS = " \t\r\n*_`\"'“”.!"  # what a chat model puts around a one-word answer
_FIELD = re.compile(r"\{(text|text_pair)\}")


class _Retry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Also fractions of a second, which some servers send."""
        seconds = (
            float(retry_after) if re.fullmatch(r"\d+\.\d+", retry_after) else super().parse_retry_after(retry_after)
        )
        if seconds > 10:
            logger.warning("The endpoint is limiting its rate, and asks for a pause of %.0f seconds.", seconds)
        return seconds


class Endpoint(Function):
    """A model behind a server, for `model=`. Its answers are kept on disk, so a job that was stopped resumes.

    Args:
        url: The base address of an OpenAI-compatible server, such as "http://127.0.0.1:8000/v1". Without `model`
            and `prompt`, the address of a Hugging Face text-classification endpoint.
        model: The chat model's name on that server.
        prompt: The user's message, with `{text}` and perhaps `{text_pair}`. By default the datastore's, or the text.
        candidate_labels: The answers to choose from. Without any, the reply is the prediction.
        max_new_tokens: The longest reply. By default 16.
        api_key: By default the variable KNN_PIPELINE_API_KEY. No other key or login is ever sent.
        concurrency: The most requests at a time.
        timeout: The seconds to wait for each reply.
        retries: How often a request is repeated after a time-out, a rate limit or an error of the server.
        parameters: Further fields of each request. A None removes one of the usual ones.
    """

    _renewed = False  # whether the cache has been compared with the answers to the trial texts

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        prompt: str | None = None,
        candidate_labels: Sequence[str] = (),
        max_new_tokens: int | None = None,
        api_key: str | None = None,
        concurrency: int = 4,
        timeout: float = 60,
        retries: int = 4,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model)
        if not isinstance(url, str) or not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
            raise ModelError(  # It does not quote the address, which may hold a key.
                "Expected an endpoint's address such as http://127.0.0.1:8000/v1, with no password and no query. Give "
                f"a key as api_key= or in {KEY_VARIABLE}."
            )
        key = (api_key or os.environ.get(KEY_VARIABLE) or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ModelError(f"Expected api_key= or {KEY_VARIABLE} to be one line of ASCII characters.")
        check_number("concurrency", concurrency, whole=True, least=1)
        check_number("timeout", timeout, above=0)
        check_number("retries", retries, whole=True, least=0)
        asking = {"prompt": prompt, "candidate_labels": candidate_labels, "max_new_tokens": max_new_tokens}
        self.url, self.prompt = url, prompt_of(asking)
        self.is_language_model = model is not None or self.prompt is not None
        self._key, self._parameters, self._has_scores = key, dict(parameters or {}), True
        self._limits: dict[str, Any] = {"concurrency": concurrency, "timeout": timeout, "retries": retries}

    def __repr__(self) -> str:
        return f"Endpoint({self.url!r}, model={self.model!r})"

    def configured(self, prompt: Prompt | None, max_length: int | None) -> Self:
        if prompt is None or prompt == self.prompt:
            return self
        if prompt.hypothesis_template is not None or prompt.multi_label:
            raise ModelError("hypothesis_template= and multi_label= are for NLI models. Ask an endpoint with prompt=.")
        other = type(self)(self.url, model=self.model, api_key=self._key, parameters=self._parameters, **self._limits)
        other.prompt, other.is_language_model = prompt, True
        return other

    def expect(self, inputs: Iterable[TextInput], *, passages: bool) -> None:
        counts = (len(split(one, at_commas=False)) if passages else 1 for one in inputs)
        # The whole text, each passage alone, and up to about a dozen removals.
        calls = sum(1 if n < 2 else 3 if n == 2 else 1 + n + min(n, 12) for n in counts)
        if calls >= _LONG_JOB:
            logger.warning("This takes about %s calls to the endpoint, less those that are cached.", f"{calls:,}")

    def refuses(self, inputs: Sequence[TextInput]) -> NDArray[np.bool_]:
        replies = self._replies(inputs, None, {})
        if refusals := [reply for reply in replies if isinstance(reply, NoAnswer)]:
            message = "The model gave no answer for %d of %d rows, which count as rows without text. %s"
            logger.warning(message, len(refusals), len(replies), refusals[0])
        return np.array([isinstance(reply, NoAnswer) for reply in replies], bool)

    def predict_anew(self, inputs: Sequence[TextInput]) -> Encoded:
        self._renew(inputs, replies := self._ask(inputs))
        return self._encoded(replies)

    def _ask(self, inputs: Sequence[TextInput]) -> Replies:
        with ThreadPoolExecutor(self._limits["concurrency"]) as pool:
            return list(pool.map(self._request, inputs))

    def _recall(self, inputs: Sequence[TextInput]) -> Replies:
        if not self._renewed:
            replies, self._renewed = self._probed, True
            self._renew(self._probes, replies)
        with ThreadPoolExecutor(self._limits["concurrency"]) as pool:
            return list(pool.map(lambda one: self._cached(one) or self._keep(one, self._request(one)), inputs))

    def _renew(self, inputs: Sequence[TextInput], replies: Replies) -> None:
        """Empty the cache if these new replies show that another model is at the address by now."""
        if self._beyond_noise(self._gaps(list(map(self._cached, inputs)), replies)):
            logger.warning("The endpoint answers otherwise than it did, so its cached answers are dropped.")
            self._sql("DELETE FROM replies")
        for one, reply in zip(inputs, replies, strict=True):
            self._keep(one, reply)

    def _cached(self, one: TextInput) -> Reply | None:
        row = self._sql("SELECT reply FROM replies WHERE input = ?", _digest(one))
        return Reply(*json.loads(row[0])) if row else None

    def _keep(self, one: TextInput, reply: Reply | NoAnswer) -> Reply | NoAnswer:
        if isinstance(reply, Reply):
            self._sql("INSERT OR IGNORE INTO replies VALUES (?, ?)", _digest(one), json.dumps(reply))
        return reply

    def _sql(self, statement: str, *values: str) -> Any:
        path = cache_folder() / "endpoints" / f"{_digest([self.url, self.model, self.prompt, self._parameters])}.sqlite"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(path, timeout=60)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS replies (input TEXT PRIMARY KEY, reply TEXT)")
                return database.execute(statement, values).fetchone()
        except (sqlite3.Error, OSError) as error:
            raise EndpointError(
                f"Cannot use the cache {path}: {error}. Delete it, or set KNN_PIPELINE_CACHE."
            ) from None

    def _request(self, one: TextInput) -> Reply | NoAnswer:
        try:
            reply = self._chat(one) if self.is_language_model else self._classify(one)
        except (LookupError, TypeError, AttributeError, json.JSONDecodeError):
            protocol = (
                "an OpenAI-compatible chat server" if self.is_language_model else "a text-classification endpoint"
            )
            raise EndpointError(
                f"{self.url} does not answer as {protocol} does. A chat server needs model= (--endpoint-model), and "
                "its address usually ends in /v1."
            ) from None
        if isinstance(reply, NoAnswer):
            return NoAnswer(self._without_key(f"The text begins {one.text[:60]!r}. {reply}"))
        return reply

    def _classify(self, one: TextInput) -> Reply | NoAnswer:
        inputs = one.text if one.text_pair is None else one._asdict()
        body = self._post(self.url, {"inputs": inputs, "parameters": self._with_parameters({"top_k": MAX_LABELS})})
        if not body or isinstance(body, NoAnswer):
            return body or NoAnswer("The reply was empty.")
        # The Hub's own service nests the list of scores once more, and a custom handler may give one score bare.
        return read_reply((body[0] if isinstance(body, list) and isinstance(body[0], list) else body) or None)

    def _with_parameters(self, usual: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in (usual | self._parameters).items() if value is not None}

    def _chat(self, one: TextInput) -> Reply | NoAnswer:
        prompt = self.prompt or Prompt()
        if ("{text_pair}" in prompt.template) != (one.text_pair is not None) and one != TextInput(""):
            raise DataError("Expected pairs of texts where the prompt has {text_pair}, and otherwise single texts.")
        labels, scored = prompt.candidate_labels, self._has_scores
        message = {"role": "user", "content": _FIELD.sub(lambda field: getattr(one, field[1]) or "", prompt.template)}
        request = {"model": self.model, "messages": [message], "temperature": 0, "max_tokens": prompt.max_new_tokens}
        request = self._with_parameters(request | ({"logprobs": True, "top_logprobs": 20} if labels else {}))
        request = {name: value for name, value in request.items() if scored or "logprobs" not in name}
        body = self._post(self.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions", request)
        if isinstance(body, NoAnswer) and scored and labels and re.search("logprobs|top_n_tokens", str(body)):
            self._lacks_scores(f"The endpoint refuses to give log-probabilities. {body}")
            return self._chat(one)
        if isinstance(body, NoAnswer):
            return body
        choice = body["choices"][0]
        text = (choice["message"].get("content") or "").strip()
        if not text or choice["message"].get("refusal") or choice.get("finish_reason") == "content_filter":
            return NoAnswer(
                "The model refused, or its reply was empty. One that reasons first needs more max_new_tokens=."
            )
        if not labels:
            return Reply({text: 1.0}, complete=False)
        chosen = [label for label in labels if _bare(label) in (_bare(text), _bare(re.split(r"[.!]\s|\n", text)[0]))]
        if not chosen:
            return NoAnswer(f"It replied {text[:80]!r}, which is none of {list(labels)}. Ask for the label alone.")
        if steps := (choice.get("logprobs") or {}).get("content"):
            return _shares(steps, labels, chosen[0])
        if "head" in vars(self) and any(isinstance(r, Reply) and max(r.scores.values()) < 1 for r in self._probed):
            return NoAnswer("This reply lacks the log-probabilities that others had.")
        self._lacks_scores("The endpoint gives no log-probabilities.")
        return Reply({label: float(label == chosen[0]) for label in labels})

    def _lacks_scores(self, cause: str) -> None:
        if self._has_scores:
            self._has_scores = False
            logger.warning(
                "%s Its reply counts as certain, so a passage has an effect only if it changes the reply.", cause
            )

    @cached_property
    def _session(self) -> requests.Session:
        # Not the Hub's InferenceClient, which sends the user's Hub token to any address, and follows redirects.
        session, statuses = requests.Session(), (408, 429, 500, 502, 503, 504)
        retry = _Retry(
            self._limits["retries"],
            allowed_methods=None,
            status_forcelist=statuses,
            backoff_factor=1,
            raise_on_status=False,
        )
        adapter = HTTPAdapter(max_retries=retry, pool_maxsize=self._limits["concurrency"], pool_block=True)
        session.mount(f"{urlsplit(self.url).scheme}://", adapter)
        session.trust_env = urlsplit(self.url).hostname not in ("localhost", "127.0.0.1", "::1")  # no proxy for these
        return session

    def _authorised(self, request: Any) -> Any:
        """As `auth`, this also keeps requests from looking for a password in ~/.netrc."""
        request.headers.update({"Authorization": f"Bearer {self._key}"} if self._key else {})
        return request

    def _post(self, url: str, request: Mapping[str, Any]) -> Any:
        """The reply's JSON, or a `NoAnswer` if the server rejects this one request."""
        resume = "Answers so far are cached, so the same job resumes"
        try:
            response = self._session.post(
                url, json=request, auth=self._authorised, timeout=self._limits["timeout"], allow_redirects=False
            )
        except requests.RequestException as error:
            cause = (
                f"gave no reply within {self._limits['timeout']} s"
                if "timed out" in str(error)
                else "cannot be reached"
            )
            raise EndpointError(f"{url} {cause} ({type(error).__name__}). Check the server. {resume}.") from None
        text = response.content.decode(errors="replace")
        if (status := response.status_code) == 200:
            return json.loads(self._without_key(text) if len(self._key) >= 12 else text)
        said = f"answered {status}: {self._without_key(text)[:200]!r}."
        if status in (400, 413, 422):
            return NoAnswer(f"The endpoint {said}")
        if status in (401, 403):  # The reply is left out, since servers quote parts of the key in it.
            raise EndpointError(f"{url} refused the key ({status}). Give it as api_key= or in {KEY_VARIABLE}.")
        advice = "Texts go only to the address that you give, so a redirect is not followed" if status < 400 else resume
        raise EndpointError(
            f"{url} {said} {'Check the address and the name of the model' if status == 404 else advice}."
        )

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _shares(steps: Sequence[Any], labels: Sequence[str], chosen: str) -> Reply:
    """The labels' probabilities, from the likeliest tokens at each step of the reply, until it can be only `chosen`."""

    def begun(text: str) -> list[str]:
        return [label for label in labels if _bare(text) and _bare(label).startswith(_bare(text))]

    mass, written, path, unlisted = dict.fromkeys(labels, 0.0), "", 1.0, 0.0
    for step in steps:
        listed = {step["token"]: step["logprob"]} | {
            top["token"]: top["logprob"] for top in step.get("top_logprobs") or ()
        }
        chances = {token: math.exp(min(value, 0)) for token, value in listed.items()}
        for token in chances.keys() - {step["token"]}:
            for label in (matching := begun(written + token)):
                mass[label] += path * chances[token] / len(matching)
        unlisted = path * min(*chances.values(), max(0.0, 1 - sum(chances.values())))
        written, path = written + step["token"], path * chances[step["token"]]
        if begun(written) == [chosen] or _bare(written) == _bare(chosen):
            break
    mass[chosen] += path
    # A label that is not listed has at most the chance of the last token that is.
    mass = {label: share or unlisted for label, share in mass.items()}
    return Reply({label: share / sum(mass.values()) for label, share in mass.items()})


def _bare(text: str) -> str:
    return text.strip(_MARKS).casefold()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=vars, sort_keys=True).encode()).hexdigest()[:32]

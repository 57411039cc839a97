"""The client of an OpenAI-compatible server: retries, concurrency and a cache of its replies."""

import logging
import os
import re
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Event, Lock, local
from typing import Any, TypeVar

import openai
from openai.types.chat import ChatCompletion

from reelqa.inference.prediction_cache import append_json_lines, read_json_lines
from reelqa.runs.zero_shot_options import ServerOptions
from reelqa.util.errors import AbortedError, ReelqaError
from reelqa.util.files import hash_json

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
Message = Mapping[str, Any]
"""A `role` and its `content`, as the Chat Completions API defines them."""

KEY_VARIABLE = "OPENAI_API_KEY"
_MAX_RETRY_COUNT = 40
"""With the library's backoff, about four minutes."""
_FIRST_RETRY_COUNT = 3
"""Until the server has replied once, so that a mistyped URL fails within seconds."""
_TIMEOUT_SECONDS = 600
"""For one attempt. No retry starts later than this after the first attempt."""
_TOP_LOGPROB_COUNT = 20
_REJECTION_STATUSES = (400, 413, 415, 422)
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _-]model[ _-]len|prompt is too long", re.I
)


class RequestRejectedError(ReelqaError):
    """The server refused one request, and may accept others."""


class ContextOverflowError(RequestRejectedError):
    """The prompt has more tokens than the served model reads."""


@dataclass(frozen=True)
class ChatReply:
    text: str
    is_truncated: bool = False
    """Whether the reply reached the token limit."""
    has_reasoning: bool = False
    """Whether the server separated reasoning from `text`."""
    token_usage: dict[str, int] = field(default_factory=dict)
    """`prompt_tokens`, `completion_tokens` and `cached_tokens`, if the server counts them."""
    top_logprobs: dict[str, float] = field(default_factory=dict)
    """The most probable first tokens, if they were requested and the server gives them."""


class ChatClient:
    """Thread-safe. With `cache_path`, a reply is stored on arrival and never requested again."""

    def __init__(self, model: str, server: ServerOptions, cache_path: Path | None = None) -> None:
        if not server.base_url:  # the library would default to a hosted service
            raise ReelqaError(f"{model} is a served model; give ask or zero-shot its --base-url")
        self.model = model
        self._description = f"the server at {server.base_url}"
        self._concurrency = server.concurrency
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ReelqaError(f"{KEY_VARIABLE} contains a character that is not printable ASCII")
        self._cache_path = cache_path
        self._cache_lock = Lock()
        self._replies: dict[str, ChatReply] = {}
        for stored in read_json_lines(cache_path) if cache_path else ():
            with suppress(TypeError, KeyError):
                self._replies[stored["key"]] = ChatReply(**stored["reply"])
        self._has_replied = False
        self._is_cancelled = Event()
        self._request_state = local()
        self._uses_reasoning_parameters = False
        # A redirect would send the frames to a URL that the user did not give.
        http_client = openai.DefaultHttpxClient(
            follow_redirects=False, event_hooks={"request": [self._require_attempt_allowed]}
        )
        self._client = openai.OpenAI(
            base_url=server.base_url,
            api_key=self._key or "none",
            timeout=openai.Timeout(_TIMEOUT_SECONDS, connect=10),
            http_client=http_client,
        )

    def close(self) -> None:
        self._client.close()

    def request_reply(
        self,
        messages: Sequence[Message],
        max_tokens: int,
        *,
        logprobs: bool = False,
        uses_cache: bool = True,
        messages_key: str | None = None,
    ) -> ChatReply:
        """Decode greedily. RequestRejectedError concerns this request, and other errors all.

        `messages_key` identifies `messages` in the cache, so that their images are not hashed.
        """
        request_key = hash_json([self.model, messages_key or messages, max_tokens, logprobs])
        if request_key in self._replies:
            return self._replies[request_key]
        try:
            reply = self._send(messages, max_tokens, logprobs)
        except openai.APIError as error:
            raise self._convert_error(error) from None
        if self._cache_path and uses_cache:
            with self._cache_lock:
                append_json_lines(self._cache_path, [{"key": request_key, "reply": asdict(reply)}])
                self._replies[request_key] = reply
        return reply

    def discard_replies(self) -> None:
        """Keep the replies of a misconfigured server from being used with a corrected one."""
        self._replies = {}
        if self._cache_path:
            self._cache_path.unlink(missing_ok=True)

    def map_concurrently(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result, None, None]:
        """Yield results in order of completion. `function` calls `request_reply`.

        The first item runs alone, so that a wrong key or model costs one request. After an error,
        requests in flight finish and are cached, and none is retried.
        """
        executor = ThreadPoolExecutor(self._concurrency)
        futures: set[Future[Result]] = set()
        try:
            for item in items:
                futures.add(executor.submit(function, item))
                if len(futures) >= (self._concurrency if self._has_replied else 1):
                    finished, futures = wait(futures, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in finished)
            yield from (future.result() for future in as_completed(futures))
        finally:
            self._is_cancelled.set()
            executor.shutdown(cancel_futures=True)
            self._is_cancelled.clear()

    def _require_attempt_allowed(self, _request: object) -> None:
        if self._is_cancelled.is_set():
            raise AbortedError("the request was cancelled")
        if time.monotonic() > self._request_state.deadline:
            raise self._create_outage_error(f"no reply within {_TIMEOUT_SECONDS} s")

    def _send(self, messages: Sequence[Message], max_tokens: int, logprobs: bool) -> ChatReply:
        is_reasoning_request = self._uses_reasoning_parameters
        arguments: dict[str, Any] = {"max_tokens": max_tokens, "temperature": 0}
        if is_reasoning_request:
            arguments = {"max_completion_tokens": max_tokens}
        if logprobs:
            arguments |= {"logprobs": True, "top_logprobs": _TOP_LOGPROB_COUNT}
        retry_count = _MAX_RETRY_COUNT if self._has_replied else _FIRST_RETRY_COUNT
        try:
            completion = self._create_completion(retry_count, messages=messages, **arguments)
        except openai.BadRequestError as error:
            if is_reasoning_request or error.param not in ("max_tokens", "temperature"):
                raise
            if error.code not in ("unsupported_parameter", "unsupported_value"):
                raise
            logger.warning("%s refuses %s, so it samples its replies", self.model, error.param)
            self._uses_reasoning_parameters = True
            return self._send(messages, max_tokens, logprobs)
        if not (isinstance(completion, ChatCompletion) and completion.choices):
            cause = self._redact_key(str(completion))
            raise self._create_outage_error(f"the response is no chat completion: {cause}")
        if not self._has_replied and self.model.lower() not in str(completion.model).lower():
            logger.warning("%s answers as %s", self.model, completion.model)
        self._has_replied = True
        return _parse_completion(completion)

    def _create_completion(self, retry_count: int, **arguments: Any) -> object:
        self._request_state.deadline = time.monotonic() + _TIMEOUT_SECONDS
        client = self._client.with_options(max_retries=retry_count)
        try:
            return client.chat.completions.create(model=self.model, **arguments)
        except ValueError as error:  # the body is not JSON
            return str(error)

    def _convert_error(self, error: openai.APIError) -> ReelqaError:
        if not isinstance(error, openai.APIStatusError):
            return self._create_outage_error(self._redact_key(str(error.__cause__ or error)))
        status = error.status_code
        cause = f"HTTP {status}: {self._redact_key(error.response.text)}"
        if status in (401, 403):
            problem = "refused the key in" if self._key else "requires a key in"
            return ReelqaError(f"{self._description} {problem} {KEY_VARIABLE} ({cause})")
        if status == 404:
            return ReelqaError(
                f"{self._description} has no model {self.model!r}, or the URL lacks a path such "
                f"as /v1 ({cause})"
            )
        if error.response.is_redirect:
            target = self._redact_key(error.response.headers.get("location", ""))
            return ReelqaError(f"{self._description} redirects to {target}; give the final URL")
        description = f"{self._description} refused a request to {self.model!r} ({cause})"
        if status != 429 and _CONTEXT_OVERFLOW.search(error.response.text):
            return ContextOverflowError(description)
        if status in _REJECTION_STATUSES or (status == 500 and self._is_responsive()):
            return RequestRejectedError(description)
        if delay := error.response.headers.get("retry-after"):
            cause += f"; Retry-After: {delay}"
        return self._create_outage_error(cause)

    def _is_responsive(self) -> bool:
        """Distinguish an outage from one request that the server always fails on."""
        try:
            self._create_completion(0, messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
        except openai.APIError:
            return False
        return True

    def _create_outage_error(self, cause: str) -> ReelqaError:
        message = f"{self._description} does not answer for {self.model!r} ({cause})"
        if not self._has_replied:
            return ReelqaError(message)
        return AbortedError(f"{message}. Replies so far are kept; run the command again to resume")

    def _redact_key(self, text: str) -> str:
        """One short line without the key, which some servers repeat in their errors."""
        if self._key:
            text = text.replace(self._key, "***")
        return " ".join(text.split())[:300]


def _parse_completion(completion: ChatCompletion) -> ChatReply:
    """The library does not validate responses, so any field may be None."""
    choice = completion.choices[0]
    message = choice.message.to_dict() if choice.message else {}
    has_reasoning = bool(message.get("reasoning_content") or message.get("reasoning"))
    token_usage = {}
    if usage := completion.usage:
        prompt_details = usage.prompt_tokens_details
        token_usage = {
            "prompt_tokens": usage.prompt_tokens or 0,
            "completion_tokens": usage.completion_tokens or 0,
            "cached_tokens": (prompt_details and prompt_details.cached_tokens) or 0,
        }
        completion_details = usage.completion_tokens_details
        has_reasoning |= bool(completion_details and completion_details.reasoning_tokens)
    top_logprobs: dict[str, float] = {}
    if choice.logprobs and choice.logprobs.content:
        for candidate in choice.logprobs.content[0].top_logprobs or ():
            top_logprobs.setdefault(candidate.token, candidate.logprob)
    text = str(message.get("content") or message.get("refusal") or "")
    return ChatReply(
        text, choice.finish_reason == "length", has_reasoning, token_usage, top_logprobs
    )

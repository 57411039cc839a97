"""A judge on an OpenAI-compatible server."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from reelqa.datasets.reply_parser import strip_reasoning
from reelqa.inference.chat_client import ChatClient
from reelqa.runs.zero_shot_options import ServerOptions
from reelqa.util.errors import ReelqaError

_MAX_VERDICT_TOKENS = 16
_MAX_REASONING_TOKENS = 4096
_VERDICT = re.compile(r"\W*(yes|no)\b", re.IGNORECASE)
_MAX_INITIAL_FAILURE_COUNT = 20


class ServedJudge:
    def __init__(self, model: str, server: ServerOptions, cache_path: Path) -> None:
        """The client keeps each reply in `cache_path` on arrival, so none is paid for twice."""
        self.name = model
        self._client = ChatClient(model, server, cache_path)

    def iter_verdicts(self, prompts: Sequence[str]) -> Iterator[tuple[str, bool | None]]:
        has_verdict = False
        replies = self._client.map_concurrently(self._request_reply, prompts)
        for reply_count, (prompt, reply) in enumerate(replies, 1):
            match = _VERDICT.match(reply)
            has_verdict |= bool(match)
            if not has_verdict and reply_count == _MAX_INITIAL_FAILURE_COUNT:
                raise ReelqaError(
                    f"none of the first {reply_count} replies of {self.name} starts with yes or "
                    f"no, as in {reply!r:.80}; choose another --judge"
                )
            yield prompt, match[1].lower() == "yes" if match else None

    def _request_reply(self, prompt: str) -> tuple[str, str]:
        """Only a model that is cut off while reasoning gets the larger token limit."""
        messages = [{"role": "user", "content": prompt}]
        reply = self._client.request_reply(messages, _MAX_VERDICT_TOKENS)
        if reply.is_truncated and not strip_reasoning(reply.text):
            reply = self._client.request_reply(messages, _MAX_REASONING_TOKENS)
        return prompt, strip_reasoning(reply.text)

    def close(self) -> None:
        self._client.close()

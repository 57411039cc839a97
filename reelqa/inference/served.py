"""A generative model behind an OpenAI-compatible server."""

import base64
import io
import math
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from threading import Event

import numpy as np
from PIL import Image

from reelqa.datasets import Question
from reelqa.datasets.reply_parser import strip_reasoning
from reelqa.decode.sampling_rules import OutsideClipError
from reelqa.features.segments import FrameBatch, VideoSegment
from reelqa.features.weights import UNKNOWN_LICENCE, Weights
from reelqa.inference import prompts
from reelqa.inference.base import FeatureSource, Prediction
from reelqa.inference.chat_client import (
    ChatClient,
    ChatReply,
    ContextOverflowError,
    Message,
    RequestRejectedError,
)
from reelqa.inference.choices import (
    Reply,
    combine_replies,
    format_prompt,
    get_max_new_tokens,
    list_rotations,
)
from reelqa.inference.segment_sources import read_segment_frames
from reelqa.inference.speech import iter_thinned_segments
from reelqa.inference.zero_shot import (
    SERVED,
    PredictorSpec,
    SegmentBatch,
    Workload,
    ZeroShotPredictor,
    reject_options,
)
from reelqa.runs.zero_shot_options import AnswerOptions
from reelqa.util.errors import ClipError, Failure, ReelqaError
from reelqa.util.files import hash_json
from reelqa.util.prefetch import map_with_prefetch
from reelqa.util.process_resources import get_core_count
from reelqa.util.progress import show_progress

RESPONSES_FILE = "responses.jsonl"
_MAX_LOSSLESS_PIXELS = 4_000_000
"""Of all of a request's frames. As PNG they take about 8 MB, and hosts limit a request's size."""
_MAX_DECODER_COUNT = 8
_MAX_TEMPLATE_TOKEN_COUNT = 200
"""What a chat template and a server's system prompt may add to a prompt."""
_PROBE_TEXT = "Reply with yes."
_PROBE_FRAME_SHAPE = (64, 64, 3)

ContentPart = dict[str, object]
Outcome = tuple[SegmentBatch, list[Prediction] | Failure]


@dataclass
class _EncodedSegment:
    """A segment with the start of every request about it."""

    segment: VideoSegment
    parts: list[ContentPart] = field(default_factory=list)
    frame_count: int = 0
    frame_times: tuple[float, ...] = ()
    parts_hash: str = ""
    is_span_outside: bool = False
    error: ClipError | None = None
    first_request_finished: Event = field(default_factory=Event)

    @classmethod
    def from_frames(cls, segment: VideoSegment, batch: FrameBatch) -> "_EncodedSegment":
        pixel_count = sum(frame.shape[0] * frame.shape[1] for frame in batch.frames)
        parts = []
        for text, frame in zip_longest(batch.texts, batch.frames):
            if text:
                parts.append(_create_text_part(text))
            if frame is not None:
                parts.append(_create_image_part(frame, pixel_count <= _MAX_LOSSLESS_PIXELS))
        return cls(segment, parts, len(batch.frames), batch.times, parts_hash=hash_json(parts))


@dataclass(frozen=True)
class _Request:
    encoded: _EncodedSegment
    question: Question
    is_first: bool
    """The other questions wait for a segment's first, which fills the server's prefix cache."""


class ServedPredictor(ZeroShotPredictor):
    reads_speech = True
    follows_protocol = True
    default_scoring = "reply"

    def __init__(self, spec: PredictorSpec) -> None:
        super().__init__(spec)
        self._cache_path: Path | None = None
        self._is_server_verified = False
        self._last_encoded: _EncodedSegment | None = None

    @classmethod
    def fetch_checkpoint(
        cls, source: str, revision: str, options: AnswerOptions, local_copy_count: int
    ) -> tuple[Weights, tuple[str, ...]]:
        local_names = ["captions", "precision", "processor_options"]
        reject_options(options, local_names, f"{source} is a served model")
        return Weights(source, "", hash_json([SERVED, source]), UNKNOWN_LICENCE), (SERVED,)

    @cached_property
    def _client(self) -> ChatClient:
        return ChatClient(self.spec.weights.source, self.spec.server, self._cache_path)

    def get_prompt(self, task_name: str) -> str:
        return prompts.GENERATIVE.resolve(self.options.prompt, task_name)

    def describe_scoring(self, task_name: str) -> str:
        return f"served, {self.options.scoring if task_name == 'choice' else 'reply'}"

    def check_question(self, question: Question) -> None:
        format_prompt(self.options, question.text, question.choices, "free")

    def close(self) -> None:
        if client := vars(self).pop("_client", None):
            client.close()

    def predict(self, questions: Sequence[Question], source: FeatureSource) -> list[Prediction]:
        requests = (self._create_request(question, source) for question in questions)

        def predict_indexed(item: tuple[int, _Request]) -> tuple[int, Prediction]:
            return item[0], self._predict_request(item[1], source.task_name)

        predictions = dict(self._client.map_concurrently(predict_indexed, enumerate(requests)))
        return [predictions[index] for index in range(len(questions))]

    def _create_request(self, question: Question, source: FeatureSource) -> _Request:
        segment = source.get_segment(question)
        if self._last_encoded and self._last_encoded.segment == segment:
            return _Request(self._last_encoded, question, is_first=False)
        self._last_encoded = _EncodedSegment.from_frames(segment, source.read_frames(question))
        return _Request(self._last_encoded, question, is_first=True)

    def map_batches(
        self, workload: Workload, run_directory: Path
    ) -> Generator[Outcome, None, None]:
        """Yield each question's outcome as it arrives. The next clips are decoded meanwhile."""
        self._cache_path = run_directory / RESPONSES_FILE
        questions_by_segment: dict[VideoSegment, list[Question]] = defaultdict(list)
        for segment, questions in workload.pending:
            questions_by_segment[segment] += questions
        total = sum(map(len, questions_by_segment.values()))
        decoder_count = min(get_core_count(), _MAX_DECODER_COUNT)
        encoded = map_with_prefetch(self._encode_segment, questions_by_segment, decoder_count)
        requests = _schedule_requests(
            zip(encoded, questions_by_segment.values(), strict=True), self.spec.server.concurrency
        )
        outcomes = self._client.map_concurrently(partial(self._try_request, workload), requests)
        with (
            closing(self),
            closing(encoded),
            closing(outcomes),
            show_progress("Answering", "questions") as update,
        ):
            for count, outcome in enumerate(outcomes, 1):
                update(count / total, count, f"{count:,} of {total:,}")
                yield outcome

    def _encode_segment(self, segment: VideoSegment) -> _EncodedSegment:
        try:
            return _EncodedSegment.from_frames(segment, read_segment_frames(segment, self.options))
        except OutsideClipError:
            return replace(self._encode_segment(replace(segment, span=None)), is_span_outside=True)
        except ClipError as error:
            return _EncodedSegment(segment, error=error)

    def _try_request(self, workload: Workload, request: _Request) -> Outcome:
        encoded = request.encoded
        batch = SegmentBatch(encoded.segment, [request.question])
        if encoded.error:
            return batch, Failure.from_exception(encoded.error)
        try:
            return batch, [self._predict_request(request, workload.source.task_name)]
        except RequestRejectedError as error:
            is_first_request = workload.is_new_run and not self._is_server_verified
            if is_first_request and isinstance(error, ContextOverflowError):
                raise ReelqaError(f"{error}; lower --frame-count or --frame-size") from None
            return batch, Failure.from_exception(error)

    def _predict_request(self, request: _Request, task_name: str) -> Prediction:
        if not request.is_first:
            request.encoded.first_request_finished.wait()
        try:
            return self._predict_one(request.encoded, request.question, task_name)
        finally:
            request.encoded.first_request_finished.set()

    def _predict_one(
        self, encoded: _EncodedSegment, question: Question, task_name: str
    ) -> Prediction:
        """A server's context length is unknown, so speech is thinned once it refuses a prompt."""
        segments = list(iter_thinned_segments(encoded.segment, encoded.frame_times))
        for segment in segments:
            try:
                chat_replies = self._request_rotations(encoded, segment, question, task_name)
                break
            except ContextOverflowError:
                if segment is segments[-1]:
                    raise
        replies = [self._convert_reply(reply, len(question.choices)) for reply in chat_replies]
        token_usage: Counter[str] = Counter()
        for reply in chat_replies:
            token_usage.update(reply.token_usage)
        return replace(
            combine_replies(segment.to_question(question.text, question.choices), replies),
            frame_times=encoded.frame_times,
            is_span_outside=encoded.is_span_outside,
            is_speech_thinned=segment is not encoded.segment,
            token_usage=dict(token_usage),
        )

    def _request_rotations(
        self, encoded: _EncodedSegment, segment: VideoSegment, question: Question, task_name: str
    ) -> list[ChatReply]:
        max_tokens = get_max_new_tokens(question, task_name, self.options)
        needs_logprobs = bool(question.choices) and self.options.scoring == "letters"
        replies = []
        for choices in list_rotations(question.choices, self.options):
            prompt = format_prompt(self.options, question.text, choices, task_name)
            text = segment.speech_prefix + prompt
            messages = _create_messages(encoded.parts, text)
            messages_key = hash_json([encoded.parts_hash, text])
            try:
                reply = self._client.request_reply(
                    messages, max_tokens, logprobs=needs_logprobs, messages_key=messages_key
                )
            except RequestRejectedError as error:
                if not (self._is_server_verified or isinstance(error, ContextOverflowError)):
                    self._diagnose_rejection(encoded.frame_count, needs_logprobs)
                raise
            if not self._is_server_verified:
                self._verify_first_reply(reply, encoded, text, needs_logprobs)
            replies.append(reply)
        return replies

    def _diagnose_rejection(self, frame_count: int, needs_logprobs: bool) -> None:
        """Raise if the server also refuses a minimal request of the same form."""
        image = _create_image_part(np.zeros(_PROBE_FRAME_SHAPE, np.uint8), is_lossless=True)
        probes = [(0, False, "check the model's name")]
        if needs_logprobs:
            probes.append((0, True, "it gives no log-probabilities, so use --scoring reply"))
        if frame_count:
            probes.append((1, False, "it takes only text, so serve a vision model or use --blind"))
        if frame_count > 1:
            probes.append((frame_count, False, "it takes fewer images, so lower --frame-count"))
        for image_count, logprobs, remedy in probes:
            messages = _create_messages([image] * image_count, _PROBE_TEXT)
            try:
                self._client.request_reply(messages, 1, logprobs=logprobs, uses_cache=False)
            except RequestRejectedError as error:
                raise ReelqaError(f"{error}; {remedy}") from None

    def _verify_first_reply(
        self, reply: ChatReply, encoded: _EncodedSegment, text: str, needs_logprobs: bool
    ) -> None:
        """Some servers silently ignore what they do not support."""
        problem = None
        if needs_logprobs and not reply.top_logprobs:
            problem = "gives no log-probabilities; use --scoring reply"
        elif encoded.frame_count and self._are_frames_ignored(reply, encoded, text):
            problem = "takes only text, and ignored the frames; serve a vision model or use --blind"
        if problem:
            self._client.discard_replies()
            raise ReelqaError(f"{self._client.model} at {self.spec.server.base_url} {problem}")
        self._is_server_verified = True

    def _are_frames_ignored(self, reply: ChatReply, encoded: _EncodedSegment, text: str) -> bool:
        """They are if they took fewer tokens than a few more words do."""
        text_parts = [part for part in encoded.parts if part["type"] == "text"]
        text_bytes = len(f"{text_parts}{text}".encode(errors="replace"))  # a token has one or more
        token_count = reply.token_usage.get("prompt_tokens", 0)
        if not 0 < token_count <= text_bytes + _MAX_TEMPLATE_TOKEN_COUNT:
            return False
        messages = _create_messages(text_parts, f"{text} {_PROBE_TEXT}")
        probe = self._client.request_reply(messages, 1, uses_cache=False)
        return probe.token_usage.get("prompt_tokens", 0) > token_count

    def _convert_reply(self, reply: ChatReply, choice_count: int) -> Reply:
        text = strip_reasoning(reply.text)
        letter_probabilities = []
        if self.options.scoring == "letters":
            totals: dict[str, float] = defaultdict(float)
            for token, log_probability in reply.top_logprobs.items():
                totals[token.strip()] += math.exp(log_probability)
            letter_probabilities = [totals[letter] for letter in prompts.LETTERS[:choice_count]]
        is_only_reasoning = not text and (reply.has_reasoning or bool(reply.text.strip()))
        return Reply(text, letter_probabilities, is_only_reasoning, reply.is_truncated)


def _schedule_requests(
    segments: Iterable[tuple[_EncodedSegment, Sequence[Question]]], concurrency: int
) -> Iterator[_Request]:
    """Send each segment's first question well before its others, so that few of them wait."""
    deferred: deque[_Request] = deque()
    for encoded, (first_question, *other_questions) in segments:
        yield _Request(encoded, first_question, is_first=True)
        # Without other questions, the queue still advances, so that it holds few clips.
        while len(deferred) > (concurrency if other_questions else 0):
            yield deferred.popleft()
        deferred += (_Request(encoded, question, is_first=False) for question in other_questions)
    yield from deferred


def _create_messages(parts: Sequence[ContentPart], text: str) -> list[Message]:
    return [{"role": "user", "content": [*parts, _create_text_part(text)] if parts else text}]


def _create_text_part(text: str) -> ContentPart:
    return {"type": "text", "text": text}


def _create_image_part(frame: np.ndarray, is_lossless: bool) -> ContentPart:
    buffer = io.BytesIO()
    if is_lossless:
        Image.fromarray(frame).save(buffer, "png", compress_level=1)
    else:
        Image.fromarray(frame).save(buffer, "jpeg", quality=95)
    media_type = "image/png" if is_lossless else "image/jpeg"
    url = f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}

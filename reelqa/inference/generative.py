"""An image-text-to-text model answers by the fastest cache strategy that matches a plain call."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from reelqa import accel
from reelqa.cluster import Pool, make_inaccessible_path_error
from reelqa.datasets import Question
from reelqa.features import model_memory
from reelqa.features.chat_format import ChatFormat, list_input_conventions
from reelqa.features.chat_model import ChatModel, Generation
from reelqa.features.hub import Repository
from reelqa.features.segments import VideoSegment
from reelqa.features.visual_tokens import VisualTokenExtractor, VisualTokenStore
from reelqa.features.weights import Checkpoint, Weights, fetch_weights
from reelqa.inference import prompts
from reelqa.inference.base import FeatureSource, Prediction
from reelqa.inference.cache_strategy import (
    CacheStrategy,
    StrategyCheck,
    generate_plain_reply,
    load_prefix,
    select_slowest_strategy,
)
from reelqa.inference.chat_requests import Request, RequestBuilder
from reelqa.inference.choices import combine_replies, format_prompt
from reelqa.inference.packed_decoding import generate_replies
from reelqa.inference.prefix_cache import PrefixCache, Prompt
from reelqa.inference.prefix_loader import PrefixLoader
from reelqa.inference.segment_sources import ClipSource, read_segment_frames
from reelqa.inference.video_input import VideoInput
from reelqa.inference.zero_shot import (
    WEIGHTS_HINT,
    PredictorSpec,
    SegmentBatch,
    WorkerSetup,
    Workload,
    ZeroShotPredictor,
    load_worker_predictor,
    reject_options,
)
from reelqa.runs.run import Run
from reelqa.runs.zero_shot_options import DEFAULT_FRAME_COUNT, AnswerOptions, Precision
from reelqa.store import Destination, Source
from reelqa.util.errors import ClipError, ReelqaError
from reelqa.util.object_storage import Location

_CHAT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "video_preprocessor_config.json",
)
_HALF_PRECISIONS: dict[object, Precision] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_MAX_SEGMENT_COUNTS = {"cuda": 32, "cpu": 8}


class GenerativePredictor(ZeroShotPredictor):
    reads_speech = True
    follows_protocol = True

    def __init__(self, spec: PredictorSpec) -> None:
        super().__init__(spec)
        self._directory = Path(spec.weights.path)
        self._strategy: CacheStrategy | None = None
        self._is_check_deferred = False
        self._last_cache: tuple[VideoSegment, PrefixCache] | None = None
        self._trial_batch: SegmentBatch | None = None

    @classmethod
    def select_precision(cls, source: str, revision: str, has_remote_gpu: bool) -> Precision:
        if not (has_remote_gpu or accel.default_device().type == "cuda"):
            return "float32"
        dtype = model_memory.read_checkpoint_dtype(_fetch_config(source, revision))
        return _HALF_PRECISIONS.get(dtype, "float32")

    @classmethod
    def fetch_checkpoint(
        cls, source: str, revision: str, options: AnswerOptions, local_copy_count: int
    ) -> tuple[Weights, tuple[str, ...]]:
        reject_options(options, ["captions"], f"{source} is a generative model")
        if local_copy_count:
            directory = _fetch_config(source, revision)
            model_memory.require_memory(directory, options.precision, local_copy_count)
        checkpoint = Checkpoint(source, parts=("images", "tokenizer"), companions=_CHAT_FILES)
        weights = fetch_weights(checkpoint, WEIGHTS_HINT, revision)
        is_one_video_frame = options.frame_count == 1 and options.frames_as == "video"
        sets_tiling = any("do_image_splitting=" in pair for pair in options.processor_options)
        return weights, list_input_conventions(
            Path(weights.path),
            allows_reasoning=options.allows_reasoning,
            is_frame_untiled=is_one_video_frame and not sets_tiling,
        )

    @cached_property
    def format(self) -> ChatFormat:
        options = self.options
        conventions = self.spec.input_conventions
        return ChatFormat(
            self._directory, options.frames_as, options.processor_options, conventions
        )

    @cached_property
    def _requests(self) -> RequestBuilder:
        return RequestBuilder(self.format, self.options)

    @cached_property
    def _extractor(self) -> VisualTokenExtractor:
        precision = self.options.precision
        return VisualTokenExtractor(self._directory, chat_format=self.format, precision=precision)

    @property
    def model(self) -> ChatModel:
        return self._extractor.model

    @cached_property
    def prefix_loader(self) -> PrefixLoader:
        return PrefixLoader(self._extractor, self.options)

    def load_model(self) -> None:
        _ = self._extractor

    def get_max_segment_count(self) -> int:
        return _MAX_SEGMENT_COUNTS[self.model.device.type]

    def needs_several_gpus(self) -> bool:
        return model_memory.needs_several_gpus(self._directory, self.options.precision)

    def get_prompt(self, task_name: str) -> str:
        return prompts.GENERATIVE.resolve(self.options.prompt, task_name)

    def describe_scoring(self, task_name: str) -> str | None:
        return self.options.scoring if task_name == "choice" else "reply"

    def check_question(self, question: Question) -> None:
        self.format_prompt(question.text, question.choices, "free")

    def open_clip(self, video: VideoInput, run: Run | None = None) -> ClipSource:
        source = super().open_clip(video, run)
        if self.options.processor_options and run is None:
            clip_file = None if self.options.blind else Source(path=video.get_clip_path())
            segment = VideoSegment(video.get_clip_name(), clip_file, video.span)
            self.format.require_effective_options(read_segment_frames(segment, self.options))
        return source

    def open_token_store(self, store: Location | None) -> VisualTokenStore | None:
        options = self.options
        if store is None or options.blind:
            return None
        settings = {name: getattr(options, name) for name in VisualTokenExtractor.implied}
        settings["frame_count"] = options.frame_count or DEFAULT_FRAME_COUNT
        settings["folder_fps"] = options.effective_folder_fps
        return VisualTokenStore(store, self.spec.weights, settings, self.spec.input_conventions)

    # Before a run, in the main process

    def check_workload(self, workload: Workload) -> None:
        for segment, _ in workload.pending:
            other_file = workload.name_conflicts.get(segment.clip)
            if other_file and segment.source:  # a run without --clips relies on unique names
                raise ReelqaError(
                    f"the clip {segment.clip!r} in {workload.store} came from {other_file.path}, "
                    f"and {segment.source.path} is a different file of that name; use another "
                    "--store, or --relative-names"
                )
        self._require_prompts_fit(workload, self.probe_prefix_length(workload))

    def probe_prefix_length(self, workload: Workload) -> int:
        """Count a prompt's tokens without its text, and keep a decodable batch as the trial."""
        errors = []
        # Only corrupt clips may be pending in a resumed run.
        for batch in (*workload.pending, *workload.all_batches):
            if not (batch.segment.has_file or self.options.blind):
                continue
            try:
                frames = read_segment_frames(batch.segment, self.options)
            except ClipError as error:
                errors.append(error)
                continue
            self._trial_batch = batch
            prefix_length = self.format.create_inputs(frames, "")["input_ids"].shape[1]
            if workload.is_new_run:  # a run that has begun keeps its options
                self.format.require_effective_options(frames)
            return prefix_length
        token_store = self.open_token_store(workload.store)
        for batch in workload.all_batches:
            if token_store and batch.segment in token_store:
                self._trial_batch = batch
                return token_store.read_prefix_length(batch.segment, self.format)
        cause = errors[0] if errors else "the files have moved, so name them with --clips"
        raise ReelqaError(f"none of the clips can be read: {cause}")

    def _require_prompts_fit(self, workload: Workload, prefix_length: int) -> None:
        """Every segment's frames take `prefix_length` tokens, unless the clips differ in size.

        Speech is not counted, since it is thinned until it fits.
        """
        for segment, questions in workload.pending:
            for question in questions:
                prompt, *_ = self._requests.list_prompts(question, workload.source.task_name)
                token_count = self._requests.estimate_token_count(prefix_length, prompt)
                description = f"{question.text!r:.40} about {segment.clip}"
                self.format.require_prompt_fits(token_count, description)

    def start_workers(
        self, workload: Workload, pool: Pool, stack: ExitStack
    ) -> tuple[WorkerSetup, dict[str, Any]]:
        strategy = self._select_pool_strategy(workload, pool)
        store = workload.store if strategy.kind == "tokens" else None
        token_store = self.open_token_store(store)
        destinations = []
        # The features are locked only if there is something to add, so that runs can share them.
        if token_store and strategy.token_shape:
            segments = [segment for segment, _ in workload.pending if segment.has_file]
            if missing := [segment for segment in segments if segment not in token_store]:
                lock = token_store.lock_features(strategy.token_shape, missing)
                destinations = stack.enter_context(lock)
        setup = partial(
            GenerativePredictor.use_strategy,
            strategy=strategy,
            store=store,
            destinations=destinations,
        )
        return setup, {"route": vars(strategy)}

    def _select_pool_strategy(self, workload: Workload, pool: Pool) -> CacheStrategy:
        assert self._trial_batch
        segment, (question, *_) = self._trial_batch
        source = replace(workload.source, segments={question.id: segment})
        strategies = pool.run_on_all_workers(
            partial(_select_worker_strategy, self.spec, workload.store, question, source)
        )
        strategy = select_slowest_strategy(strategies)
        if not self.options.blind:
            strategy.log_limits(self.name, has_store=bool(workload.store))
        return strategy

    # In the process that holds the weights

    @contextmanager
    def use_strategy(
        self,
        strategy: CacheStrategy | None,
        store: Location | None,
        destinations: Sequence[Destination] = (),
    ) -> Iterator[None]:
        """Read visual tokens from `store`, and write new ones to `destinations`."""
        if strategy != self._strategy:
            self.clear_cache()
        self._strategy = strategy
        self.prefix_loader.token_store = token_store = self.open_token_store(store)
        with token_store.open_parts(destinations) if token_store else nullcontext():
            yield

    def prefetch(self, segments: Sequence[VideoSegment]) -> AbstractContextManager[None]:
        is_plain = self._strategy is None or self._strategy.kind == "plain"
        return nullcontext() if is_plain else self.prefix_loader.prefetch(segments)

    def clear_cache(self) -> None:
        """Call this after the language model's weights have changed."""
        self._last_cache = None

    def predict(self, questions: Sequence[Question], source: FeatureSource) -> list[Prediction]:
        """The questions may be about several segments, whose replies are decoded in one batch."""
        strategy = self._strategy or self._select_initial_strategy(questions, source)
        is_fallback = strategy.kind == "plain" and not self.options.blind
        predictions = {}
        for request, generations in self._generate(questions, source, strategy):
            question = questions[request.question_index]
            segment = source.get_segment(question)
            replies = [self._requests.to_reply(each, len(question.choices)) for each in generations]
            predictions[request.question_index] = replace(
                combine_replies(segment.to_question(question.text, question.choices), replies),
                fallback_reason=strategy.reason if is_fallback else "",
                frame_times=tuple(request.frame_times),
                is_speech_thinned=request.segment.speech != segment.speech,
            )
        return [predictions[index] for index in range(len(questions))]

    def _select_initial_strategy(
        self, questions: Sequence[Question], source: FeatureSource
    ) -> CacheStrategy:
        """The self-check encodes selected frames twice, so it waits for a second question."""
        is_only_question = len(questions) == 1 and not self._is_check_deferred
        if is_only_question and source.get_segment(questions[0]).frame_times:
            self._is_check_deferred = True
            return CacheStrategy("plain", is_packed=False)
        self._strategy = self.select_cache_strategy(questions[0], source)
        if not self.options.blind:
            self._strategy.log_limits(self.name, has_store=False)
        return self._strategy

    def _generate(
        self, questions: Sequence[Question], source: FeatureSource, strategy: CacheStrategy
    ) -> Iterator[tuple[Request, list[Generation]]]:
        """Yield each question's generations, one for each of its prompts."""
        if strategy.kind == "plain":
            for index, question in enumerate(questions):
                yield self._generate_plain(index, question, source)
            return
        unanswered: deque[Request] = deque()

        def iter_groups() -> Iterator[tuple[PrefixCache, list[Prompt]]]:
            for cache, requests in self._group_by_cache(questions, source, strategy):
                unanswered.extend(requests)
                yield cache, [prompt for request in requests for prompt in request.prompts]

        generations = generate_replies(self.model, iter_groups(), is_packed=strategy.is_packed)
        for first in generations:
            request = unanswered.popleft()
            yield request, [first, *islice(generations, len(request.prompts) - 1)]

    def _group_by_cache(
        self, questions: Sequence[Question], source: FeatureSource, strategy: CacheStrategy
    ) -> Iterator[tuple[PrefixCache, list[Request]]]:
        """Yield a cache for each segment, and another for each thinning of its speech."""
        indices_by_segment = defaultdict(list)
        for index, question in enumerate(questions):
            indices_by_segment[source.get_segment(question)].append(index)
        for indices in indices_by_segment.values():
            prefix = load_prefix(self.prefix_loader, questions[indices[0]], source, strategy.kind)
            prefix_length = len(prefix.encode_prompt(self.format, ""))
            requests_by_segment = defaultdict(list)
            for index in indices:
                request = self._requests.create_request(
                    index, questions[index], source, prefix_length, prefix.frame_times
                )
                requests_by_segment[request.segment].append(request)
            for segment, requests in requests_by_segment.items():
                if self._last_cache is None or self._last_cache[0] != segment:
                    speech = segment.speech_prefix
                    cache = PrefixCache(self.model, prefix, speech, is_packed=strategy.is_packed)
                    self._last_cache = segment, cache
                yield self._last_cache[1], requests

    def _generate_plain(
        self, index: int, question: Question, source: FeatureSource
    ) -> tuple[Request, list[Generation]]:
        batch = source.read_frames(question)
        prefix_length = 0
        if source.read_speech(question):
            prefix_length = self.format.create_inputs(batch, "")["input_ids"].shape[1]
        request = self._requests.create_request(index, question, source, prefix_length, batch.times)
        generations = []
        for prompt in request.prompts:
            inputs = self.format.create_inputs(batch, request.segment.speech_prefix + prompt.text)
            generations.append(generate_plain_reply(self.model, inputs, prompt))
        return request, generations

    def format_prompt(self, text: str, choices: Sequence[str], open_task_name: str) -> str:
        return format_prompt(self.options, text, choices, open_task_name)

    def select_cache_strategy(self, question: Question, source: FeatureSource) -> CacheStrategy:
        """Answer `question` by a plain call, and return the fastest strategy that matches it."""
        self.clear_cache()
        check = StrategyCheck(self._requests, self.prefix_loader, question, source)
        return check.select_strategy()


def _fetch_config(source: str, revision: str) -> Path:
    """Return the checkpoint's directory, which may hold nothing else yet."""
    return Repository(source, WEIGHTS_HINT, revision).get_file("config.json").parent


def load_generative_worker(spec: PredictorSpec) -> GenerativePredictor:
    predictor = load_worker_predictor(spec)
    assert isinstance(predictor, GenerativePredictor)
    return predictor


def _select_worker_strategy(
    spec: PredictorSpec, store: Location | None, question: Question, source: FeatureSource
) -> CacheStrategy:
    segment = source.get_segment(question)
    with accel.tuned_process():
        predictor = load_generative_worker(spec)
        with predictor.use_strategy(None, store):
            is_readable = segment.has_file or predictor.prefix_loader.is_stored(segment)
            if segment.source and not is_readable:
                raise make_inaccessible_path_error(segment.source.path)
            return predictor.select_cache_strategy(question, source)

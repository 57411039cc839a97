"""The predictor of a model that reelqa trains, over a store or over one raw clip."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from reelqa import accel
from reelqa.datasets import DATASETS, Dataset, Question
from reelqa.datasets.subtitles import Cue
from reelqa.datasets.tokens import Vocabulary, count_words
from reelqa.decode import Sampling
from reelqa.inference.base import FeatureSource, Prediction, Predictor, SplitPlan
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.inference.trained.inputs import (
    JOINT,
    Inputs,
    Lexicon,
    LoadedSplit,
    create_row_selection,
    create_text_encoder,
)
from reelqa.inference.trained.loader import BatchLoader
from reelqa.inference.trained.weights import load_model
from reelqa.inference.video_input import VideoInput
from reelqa.models import Model, Result
from reelqa.runs.record import RunOptions
from reelqa.runs.results import SplitResult, save_result
from reelqa.runs.run import Run
from reelqa.runs.train_options import TrainOptions
from reelqa.store import Feature, Layout, MemoryFeature, cue_rows
from reelqa.streams.batch import Batch
from reelqa.streams.batching import create_sorted_batches
from reelqa.streams.contexts import SPAN_MARGIN_SECONDS, Contexts
from reelqa.streams.examples import Examples
from reelqa.streams.kinds import SUBTITLES
from reelqa.tasks import TASKS, AnswerValue, Task, open_task
from reelqa.tasks.base import mask_padded_scores
from reelqa.tasks.ranking import select_candidate
from reelqa.util.errors import (
    AbortedError,
    ReelqaError,
    describe_differences,
    format_truncated_list,
)

logger = logging.getLogger(__name__)

_MAX_DISPLAYED_OPTION_COUNT = 5


class DivergedError(AbortedError):
    def __str__(self) -> str:
        return (
            "the loss, scores, gradients or weights stopped being finite; the last good "
            "checkpoint is kept. Try a lower --learning-rate"
        )


@dataclass
class _StoreSource(FeatureSource):
    """One split's stored features. Its examples are built once and scored many times."""

    inputs: Inputs
    loaded_split: LoadedSplit
    lexicon: Lexicon

    def get_contexts(self) -> Contexts:
        return self.inputs.contexts

    def embed_texts(self, feature_name: str, texts: Collection[str]) -> Feature:
        return self.inputs.features[feature_name]

    @cached_property
    def examples(self) -> Examples:
        return self.inputs.build_examples(self.loaded_split, self.lexicon)

    @cached_property
    def adjustment_counts(self) -> dict[str, int]:
        return self.examples.count_adjustments()


@dataclass
class _ClipSource(FeatureSource):
    """One raw clip's features, computed in memory with the settings that the run recorded."""

    video: VideoInput
    run: Run
    options: TrainOptions
    span_in_rows: bool
    extracted_streams: Sequence[str]
    cues_by_stream: Mapping[str, list[Cue]]

    def get_contexts(self) -> Contexts:
        return self._contexts

    @cached_property
    def _contexts(self) -> Contexts:
        from reelqa.extract.from_metadata import extract_clip_from_metadata  # slow to import

        video = self.video
        clip = video.get_clip_name()
        padded_span = None
        if video.span and not self.span_in_rows:
            padded_span = video.span[0] - SPAN_MARGIN_SECONDS, video.span[1] + SPAN_MARGIN_SECONDS
        features = extract_clip_from_metadata(
            video.video,
            {name: self.run.record.features[name] for name in self.extracted_streams},
            span=padded_span,
            boxes=video.boxes,
            moved=video.moved_extractors,
            trust_code=video.trust_code,
        )
        subtitles = None
        for name, cues in self.cues_by_stream.items():
            if name == SUBTITLES:
                subtitles = {clip: cues}
            else:
                features[name] = feature = MemoryFeature(name, Layout.cues())
                feature.add_clip(clip, cue_rows(cues))
        return Contexts(
            features,
            subtitles,
            timestamps=not self.options.no_timestamps,
            span_in_rows=self.span_in_rows,
            tag_all_cues=bool(self.options.tag_all_cues),
        )

    def embed_texts(self, feature_name: str, texts: Collection[str]) -> Feature:
        from reelqa.extract.from_metadata import embed_texts_from_metadata

        return embed_texts_from_metadata(
            texts,
            feature_name,
            self.run.record.features[feature_name],
            moved=self.video.moved_extractors,
            trust_code=self.video.trust_code,
        )


def create_split_plan(inputs: Inputs, loaded_split: LoadedSplit, lexicon: Lexicon) -> SplitPlan:
    questions = loaded_split.questions
    contexts = inputs.contexts
    return SplitPlan(
        loaded_split.split,
        open_task(inputs.dataset, questions[0], lexicon.answers),
        questions,
        _StoreSource(inputs, loaded_split, lexicon),
        inputs.compute_fingerprint(loaded_split),
        inputs.dataset.notes(loaded_split.split),
        uses_spans=bool(contexts.streams) and any(map(contexts.get_span, questions)),
    )


class TrainedPredictor(Predictor):
    fitted_splits = ("train", "val")

    def __init__(
        self, run: Run, options: TrainOptions, lexicon: Lexicon, distributed: DistributedContext
    ) -> None:
        """`options` are the run's, with the current location of any outside code."""
        self.run = run
        self.options = options
        self.lexicon = lexicon
        self.distributed = distributed
        self._loaders: dict[Examples, BatchLoader] = {}

    @classmethod
    def from_run(cls, run: Run, *, trust_code: bool, code: Mapping[str, str]) -> "TrainedPredictor":
        options = run.get_trusted_options(trust_code=trust_code, code=code)
        assert isinstance(options, TrainOptions)
        return cls(run, options, Lexicon(**run.read_json("lexicon")), DistributedContext())

    @cached_property
    def model(self) -> Model:
        """The run's kept weights, unless a trainer assigns the model that it is training."""
        return load_model(self.run, self.options).to(self.distributed.device)

    @cached_property
    def _dataset(self) -> Dataset:
        """Supplies the tokenizer and the answer format. Its annotations are not read."""
        return DATASETS[self.options.dataset](self.options)

    @cached_property
    def _vocabulary(self) -> Vocabulary | None:
        return Vocabulary(self.lexicon.words, self._dataset.words) if self.lexicon.words else None

    def plan_split(self, options: RunOptions, split: str) -> SplitPlan:
        assert isinstance(options, TrainOptions)
        for flag, path in {"--annotations": options.annotations, "--store": options.store}.items():
            if path and not path.exists():
                raise ReelqaError(f"{path} does not exist; give its current path with {flag}")
        inputs = Inputs(options)
        for name, feature in inputs.features.items():
            recorded_settings = self.run.record.features[name]["settings"]
            if differences := describe_differences(recorded_settings, feature.settings):
                raise ReelqaError(
                    f"{feature.directory} is not what {self.run.path} trained on: "
                    + "; ".join(differences)
                )
        plan = create_split_plan(inputs, inputs.load_split(split), self.lexicon)
        task_name = inputs.dataset.task(plan.questions[0])
        if task_name != self.run.record.task:
            raise ReelqaError(
                f"the {split} questions ask for a {task_name}, which {self.run.path} was not "
                "trained for"
            )
        return plan

    def get_examples(self, plan: SplitPlan) -> Examples:
        """The first call builds and validates them."""
        assert isinstance(plan.source, _StoreSource)
        return plan.source.examples

    def count_adjustments(self, plan: SplitPlan) -> Mapping[str, int]:
        assert isinstance(plan.source, _StoreSource)
        return plan.source.adjustment_counts

    @accel.tuned_process()
    def predict_split(self, plan: SplitPlan) -> list[Prediction]:
        """Each process scores a share of the batches, and all return every prediction."""
        examples = self.get_examples(plan)
        if examples not in self._loaders:
            self._loaders[examples] = self.distributed.create_loader(examples)
        batch_size = max(1, 2 * (self.options.batch_size or 1) // self.options.accumulate)
        all_batches = create_sorted_batches(examples.estimate_lengths(), batch_size)
        local_batches = all_batches[self.distributed.rank :: self.distributed.process_count]
        batches = self._loaders[examples].iter_batches(
            [(indices, None) for indices in local_batches]
        )
        self.model.eval()
        local_predictions: list[tuple[int, Prediction]] = []
        with torch.inference_mode():
            for indices, batch in zip(local_batches, batches, strict=True):
                predictions = _decode_batch(self.model(batch), batch, indices, examples, plan.task)
                local_predictions += zip(indices, predictions, strict=True)
        by_index = dict(self.distributed.gather(local_predictions))
        return [by_index[index] for index in range(len(examples))]

    def save_result(self, plan: SplitPlan, result: SplitResult, *, is_run_data: bool) -> None:
        if self.distributed.is_main_process and self.run.record.best:
            save_result(self.run, plan.split, result, is_run_data=is_run_data)

    def close(self) -> None:
        while self._loaders:
            self._loaders.popitem()[1].close()

    def open_clip(self, video: VideoInput) -> FeatureSource:
        run = self.run
        records = run.record.features
        span_in_rows = self._dataset.span_in_rows
        if video.span and self.options.no_timestamps and not span_in_rows:
            raise ReelqaError(f"{run.path} was trained on whole clips, so it takes no --span")
        if unknown_names := video.moved_extractors.keys() - records.keys():
            raise ReelqaError(
                f"--weights names {', '.join(sorted(unknown_names))}, and {run.path} reads "
                f"{', '.join(records) or 'no features'}"
            )
        samplings = [record["settings"].get("sampling", {}) for record in records.values()]
        rates = [sampling["folder_fps"] for sampling in samplings if "folder_fps" in sampling]
        video.require_span_inside(rates[0] if rates else Sampling.folder_fps)

        streams = self.model.config.streams
        subtitled_streams = []
        if SUBTITLES in streams:
            subtitled_streams = [SUBTITLES]
        elif video.subtitles:  # they replace the transcript
            subtitled_streams = [name for name, stream in streams.items() if stream.kind == "cues"]
            if not subtitled_streams:
                logger.warning("%s reads no speech, so --subtitles is not used", run.path)
        cues = {name: video.read_subtitles(run.path) for name in subtitled_streams}
        if SUBTITLES in cues and video.subtitles and self._dataset.family == "tvqa":
            # This reader tags speakers. The annotations may be gone, and it reads none of them.
            options = replace(self.options, annotations=run.path, encoding=video.encoding)
            cues[SUBTITLES] = type(self._dataset)(options).subtitles.read_file(video.subtitles)
        extracted_streams = [name for name in streams if name not in cues]
        return _ClipSource(video, run, self.options, span_in_rows, extracted_streams, cues)

    def check_question(self, question: Question) -> None:
        takes_choices = self.run.record.task == "choice"
        if takes_choices != bool(question.choices):
            expected = "two or more" if takes_choices else "no"
            raise ReelqaError(f"{self.run.path} takes {expected} --choices")

    def predict(self, questions: Sequence[Question], source: FeatureSource) -> list[Prediction]:
        """Spans are in seconds. The predictions include all that `ask` displays."""
        task = TASKS[self.model.config.task](self._dataset, self.lexicon.answers)
        predictions = []
        for question in questions:
            self._warn_about_unknown_words([question.text, *question.choices])
            examples = self._create_examples(question, source, task)
            batch = examples[[0], None].to(self.distributed.device)
            with torch.inference_mode():
                result = self.model(batch)
            (prediction,) = _decode_batch(result, batch, [0], examples, task)
            predictions.append(_add_display_fields(prediction, result, examples, task))
        return predictions

    def _warn_about_unknown_words(self, texts: Sequence[str]) -> None:
        """A run that reads only pretrained text embeddings has no vocabulary."""
        training_words = set(self.lexicon.words)
        words = [word for word in count_words(texts, self._dataset.words) if word.isalnum()]
        unknown_words = [word for word in words if word not in training_words]
        if training_words and unknown_words:
            logger.warning(
                "%d of %d words are not in the training vocabulary of %s, so the answer may be "
                "unreliable: %s",
                len(unknown_words),
                len(words),
                self.run.path,
                format_truncated_list(unknown_words, 10),
            )

    def _create_examples(self, question: Question, source: FeatureSource, task: Task) -> Examples:
        options = self.options
        contexts = source.get_contexts()
        if question.span and contexts.features and contexts.span_in_rows:
            feature = next(iter(contexts.features.values()))
            first_row, last_row = feature.rows_on_screen(question.clip, question.span)
            question = replace(question, span=(first_row, last_row))
        tokens = joint = None
        if self.model.config.embedded_text:
            tokens = source.embed_texts(str(options.text), set(contexts.iterate_texts([question])))
        if options.joint_text and question.choices:
            joint = source.embed_texts(JOINT, set(question.choices))
        model_class = type(self.model)
        return Examples(
            [question],
            contexts,
            create_row_selection(options, model_class, task),
            create_text_encoder(options, model_class, self._vocabulary, tokens),
            task,
            joint,
        )


def _decode_batch(
    result: Result, batch: Batch, indices: Sequence[int], examples: Examples, task: Task
) -> Iterator[Prediction]:
    if not result.scores.isfinite().all():
        raise DivergedError

    def to_array(scores: Tensor) -> np.ndarray:
        return (mask_padded_scores(scores, batch) if task.ranks else scores).double().cpu().numpy()

    outputs = to_array(result.scores)
    stream_outputs = {stream: to_array(scores) for stream, scores in result.votes.items()}
    confidences = [None] * len(batch)
    if task.ranks:
        confidences = mask_padded_scores(result.scores, batch).softmax(1).amax(1).tolist()
    for row, index in enumerate(indices):
        boxes = examples.get_proposal_boxes(index)
        decode = partial(decode_output, task, examples.questions[index], boxes)
        value, is_tied = decode(outputs[row])
        stream_values = {stream: decode(rows[row])[0] for stream, rows in stream_outputs.items()}
        yield Prediction(
            value, confidence=confidences[row], stream_values=stream_values, is_tied=is_tied
        )


def decode_output(
    task: Task, question: Question, boxes: np.ndarray | None, output: np.ndarray
) -> tuple[AnswerValue, bool]:
    """Return the value for one question's `output`, and whether its best score is tied."""
    if not task.ranks:
        return task.prediction(output.item(), boxes), False
    selection = select_candidate(output, question, partial(_get_label, task, question, boxes))
    return task.prediction(selection.candidate_index, boxes), selection.is_tied


def _get_label(task: Task, question: Question, boxes: np.ndarray | None, index: int) -> object:
    return task.shown(question, task.prediction(index, boxes))


def _add_display_fields(
    prediction: Prediction, result: Result, examples: Examples, task: Task
) -> Prediction:
    """`result` is that of the only question of `examples`."""
    question = examples.questions[0]
    answer = task.shown(question, prediction.value)
    scores = result.scores[0].float()
    if not task.ranks:
        return replace(prediction, answer=answer, scores=[scores.item()])

    ranking = scores.argsort(descending=True, stable=True).tolist()
    indices = list(range(len(question.choices))) or ranking[:_MAX_DISPLAYED_OPTION_COUNT]
    boxes = examples.get_proposal_boxes(0)
    votes = {
        stream: stream_scores[0].float().softmax(0)[indices].tolist()
        for stream, stream_scores in result.votes.items()
    }
    return replace(
        prediction,
        answer=answer,
        options=[_get_label(task, question, boxes, index) for index in indices],
        probabilities=scores.softmax(0)[indices].tolist(),
        scores=scores[indices].tolist(),
        votes=votes,
        attention=_get_attention_maps(result, examples.contexts),
    )


def _get_attention_maps(result: Result, contexts: Contexts) -> list[list[list[float]]]:
    grids = [name for name, stream in contexts.streams.items() if stream.kind == "grid"]
    if result.attention is None or not grids:
        return []
    row_count, column_count, _ = contexts.features[grids[0]].layout.columns["values"].shape
    return result.attention[0].unflatten(1, (row_count, column_count)).tolist()

"""Resolve a fine-tuning run's options, plan its splits, and describe them in its record."""

from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from reelqa.cluster import ClusterOptions
from reelqa.datasets import open_dataset
from reelqa.inference.generative import GenerativePredictor
from reelqa.inference.planning import SegmentPlan
from reelqa.inference.run_description import create_zero_shot_record, describe_inputs
from reelqa.inference.trained.segment_inputs import (
    check_inputs,
    create_planner,
    find_base_model,
    store_visual_tokens,
)
from reelqa.models.factory import require_fusion, require_task
from reelqa.models.pretrained import FineTuningSummary, PretrainedModel
from reelqa.runs.defaults import apply_defaults, drop_inapplicable_options
from reelqa.runs.record import RunRecord
from reelqa.runs.run import Run
from reelqa.runs.train_options import TrainOptions
from reelqa.runs.zero_shot_options import DEFAULT_FRAME_COUNT
from reelqa.train.class_options import require_class_answers
from reelqa.train.config import (
    clear_unused_options,
    count_training_data,
    expand_shorthands,
    plan_record,
)
from reelqa.train.fine_tuning.examples import ChatExamples, ReplyFormat, list_answers
from reelqa.train.fine_tuning.memory import load_text_config
from reelqa.util.errors import ReelqaError, format_truncated_list

_MIN_NEW_TOKENS = 16


class FineTuningData:
    """The constructor validates the inputs. Only `store_tokens` loads weights or writes."""

    def __init__(
        self, options: TrainOptions, previous: Run | None, cluster: ClusterOptions
    ) -> None:
        require_fusion(options.model, options.fusion)
        options = clear_unused_options(drop_inapplicable_options(expand_shorthands(options)), ())
        self._cluster = cluster
        self._dataset = dataset = open_dataset(options)
        task_name = dataset.task(dataset.load("train")[0])
        require_task(options.model, task_name)
        for split in ("train", "val"):
            if ids := [question.id for question in dataset.load(split) if question.answer is None]:
                raise ReelqaError(
                    f"{split} questions lack answers: ids {format_truncated_list(ids)}"
                )

        has_remote_gpu = bool(cluster.slurm_partition) and cluster.slurm_gpu
        spec = find_base_model(options, previous, has_remote_gpu=has_remote_gpu)
        question_count, clip_count = count_training_data(dataset)
        self._summary = FineTuningSummary(
            family=dataset.family,
            task=task_name,
            questions=question_count,
            clips=clip_count,
            hidden_size=load_text_config(spec).hidden_size,
            input_defaults=self._select_input_defaults(options, GenerativePredictor(spec)),
        )
        self.options = apply_defaults(options, self._summary)
        self.lora_options = PretrainedModel.Options(**self.options.model_spec.options)
        self._planner = create_planner(spec, self.options, dataset, previous)
        self._zero_shot_record = create_zero_shot_record(self._planner.streams, "train")
        self.training = self._planner.plan_split("train", None)
        self.validation = self._planner.plan_split("val", None)
        require_class_answers(
            self.options, self.training.task, self.training.questions, self.validation.questions
        )
        self.test: SegmentPlan | None = None
        with suppress(ReelqaError):  # there may be no test split, or no clips for it yet
            self.test = self._planner.plan_split("test", None)

        check_inputs(self.validation, is_new_run=False)
        self._prefix_length = check_inputs(self.training, is_new_run=previous is None)
        self._predictor = GenerativePredictor(self.training.spec)
        self.examples = ChatExamples(self.training, self._predictor)
        prefix_lengths = dict.fromkeys(self.examples.indices_by_segment, self._prefix_length)
        self.shared_lengths = self.examples.measure_shared_lengths(prefix_lengths)
        """For each training question. They assume clips of one size until `store_tokens`."""

    def _select_input_defaults(
        self, options: TrainOptions, predictor: GenerativePredictor
    ) -> dict[str, object]:
        """A zero-shot run's defaults, with replies long enough for every training answer."""
        dataset = self._dataset
        reply_format = ReplyFormat(predictor.format)
        defaults: dict[str, object] = {"speech": "none"}
        if not options.blind:
            defaults = {"frame_count": DEFAULT_FRAME_COUNT, "frames_as": "video"}
            defaults["speech"] = "subtitles" if dataset.subtitles.source_path else "none"
        splits = dataset.splits() if options.folds else ["train"]  # all folds get one default
        questions = [q for split in splits for q in dataset.load(split) if not q.choices]
        if answers := {answer for question in questions for answer in list_answers(question)}:
            longest = max(len(reply_format.encode_answer(answer)) for answer in answers)
            defaults["max_new_tokens"] = max(_MIN_NEW_TOKENS, longest + 1)
        return defaults

    def store_tokens(self) -> None:
        """Extract what the training and validation splits lack, and measure every prefix."""
        for plan in (self.training, self.validation):
            store_visual_tokens(plan, self._cluster)
        examples = self.examples
        estimate = dict.fromkeys(self.training.source.segments.values(), self._prefix_length)
        if examples.segments != list(
            map(self.training.source.get_segment, self.training.questions)
        ):
            examples = self.examples = ChatExamples(self.training, self._predictor)
        token_store = self._predictor.open_token_store(self.options.store)
        measured = {
            segment: token_store.read_prefix_length(segment, self._predictor.format)
            for segment in examples.indices_by_segment
            if token_store and segment in token_store
        }
        self.shared_lengths = examples.measure_shared_lengths(estimate | measured)

    def store_test_tokens(self) -> None:
        if self.test:
            with suppress(ReelqaError):  # scoring the test split reports it
                store_visual_tokens(self.test, self._cluster)

    def create_record(self) -> RunRecord:
        training = self.training
        inputs = self._zero_shot_record
        answer_options = training.spec.options
        return plan_record(self.options, self._summary).replace(
            label=self._create_label(),
            weights=inputs.weights,
            identity=inputs.identity,
            input_conventions=inputs.input_conventions,
            model={
                "task": inputs.task,
                "streams": {},
                "precision": answer_options.precision,
                "folder_fps": answer_options.folder_fps,
            },
            features=inputs.features,
            data={plan.split: plan.fingerprint for plan in (training, self.validation)},
            test_data=self.test and self.test.fingerprint,
            guesses=training.task.trivial_guesses(training.questions, self.validation.questions),
            versions=inputs.versions | {"peft": version("peft")},
        )

    def _create_label(self) -> str:
        inputs = describe_inputs(self._planner.streams, self._zero_shot_record, self.training)
        return f"{Path(self.options.model).name} fine-tuned ({', '.join(inputs)})"

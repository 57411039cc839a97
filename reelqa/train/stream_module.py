"""Train a built-in or outside `Model` on streams of stored features."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial

from torch import Tensor, nn

from reelqa.evaluation.leakage import QuestionKeys
from reelqa.evaluation.scoring import evaluate_predictor
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.inference.trained.predictor import TrainedPredictor, create_split_plan
from reelqa.inference.trained.weights import load_model
from reelqa.models import Model, build
from reelqa.models.base import TrainingSet
from reelqa.runs.results import SplitResult
from reelqa.streams.batch import Batch
from reelqa.streams.batching import create_shuffled_batches
from reelqa.streams.examples import BatchKey
from reelqa.train.class_options import compute_question_weights, require_class_answers
from reelqa.train.initialization import initialize_model
from reelqa.train.module import ForwardPass, TrainingModule
from reelqa.train.setup import PreparedRun
from reelqa.util.registry import to_short_name


class StreamModule(TrainingModule):
    predictor: TrainedPredictor

    def __init__(self, prepared: PreparedRun, distributed: DistributedContext) -> None:
        self.run = prepared.run
        self.question_count = len(prepared.training.questions)
        self.validation = create_split_plan(prepared.inputs, prepared.validation, prepared.lexicon)
        self._prepared = prepared
        self._distributed = distributed
        self._stack = ExitStack()
        options = prepared.inputs.options
        task = self.validation.task
        require_class_answers(options, task, prepared.training.questions, self.validation.questions)
        self._weights = compute_question_weights(options, task, prepared.training.questions)

    def compute_question_keys(self) -> QuestionKeys:
        prepared = self._prepared
        return QuestionKeys.from_questions(
            prepared.inputs.contexts, prepared.training.questions, prepared.validation.questions
        )

    def create_model(self) -> Model:
        prepared = self._prepared
        inputs = prepared.inputs
        distributed = self._distributed
        self._examples = inputs.build_examples(prepared.training, prepared.lexicon)
        self._lengths = self._examples.estimate_lengths()
        self.predictor = TrainedPredictor(self.run, inputs.options, prepared.lexicon, distributed)
        self._stack.callback(self.predictor.close)
        self.predictor.get_examples(self.validation)  # bad input fails now, not after an epoch
        self._loader = self._stack.enter_context(closing(distributed.create_loader(self._examples)))

        distributed.set_seed(inputs.options.seed)
        if self.run.checkpoint.exists():
            self._model = build(prepared.config)
        else:
            self._model = initialize_model(
                prepared.config, inputs, prepared.lexicon, self._examples
            )
        return self._model

    def solve(self) -> float | None:
        metric = self._prepared.inputs.options.select_metric
        return self._model.solve(
            TrainingSet(self._examples, self.validation.task, self._weights, metric)
        )

    def create_batches(self, batch_size: int, seed: Sequence[int]) -> list[list[int]]:
        return create_shuffled_batches(self._lengths, batch_size, seed)

    def split_batch(self, indices: list[int], shard_count: int) -> list[list[int]]:
        return [indices[shard::shard_count] for shard in range(shard_count)]

    def iter_forward_passes(
        self, wrapped_model: nn.Module, keys: Sequence[BatchKey]
    ) -> Generator[Sequence[ForwardPass], None, None]:
        with closing(self._loader.iter_batches(keys)) as batches:
            for (indices, _), batch in zip(keys, batches, strict=True):
                weights = self._weights[list(indices)].to(batch.target.device, non_blocking=True)
                yield [partial(self._compute_loss, wrapped_model, batch, weights)]

    def _compute_loss(self, wrapped_model: nn.Module, batch: Batch, weights: Tensor) -> Tensor:
        with self._distributed.autocast():
            result = wrapped_model(batch)
        return (weights * self._model.losses(result, batch)).sum()

    def validate(self, model: nn.Module | None) -> SplitResult:
        if model is None:
            model = load_model(self.run).to(self._distributed.device)
        assert isinstance(model, Model)
        self.predictor.model = model
        return evaluate_predictor(self.predictor, self.validation)

    def write_metadata(self) -> None:
        counts = self._examples.count_adjustments(measure_texts=False)
        if skipped_count := self._prepared.training.skipped:
            counts["more skipped for missing features"] = skipped_count
        self.run.update_record(adjustments=counts)
        self.run.write_json("lexicon", asdict(self._prepared.lexicon))

    def describe_model(self) -> str:
        options = self._prepared.inputs.options
        streams = "no stream (blind)" if options.blind else ", ".join(options.streams)
        return (
            f"{to_short_name(options.model)} with {to_short_name(options.fusion)} on {streams}; "
            f"{options.text}{' and joint' if options.joint_text else ''} text"
        )

    def close(self) -> None:
        self._stack.close()

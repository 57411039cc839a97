"""The predictor of a fine-tuned run: a generative predictor whose network has a LoRA adapter."""

import os
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import peft
import safetensors.torch
from torch import Tensor

from reelqa import accel
from reelqa.cluster import ClusterOptions
from reelqa.datasets import Question, open_dataset
from reelqa.features.pretrained import suppress_transformers_logging
from reelqa.inference.base import FeatureSource, Prediction, Predictor, SplitPlan
from reelqa.inference.cache_strategy import CacheStrategy
from reelqa.inference.cached import group_by_segment
from reelqa.inference.generative import GenerativePredictor
from reelqa.inference.planning import SegmentPlan
from reelqa.inference.prediction_cache import PredictionCache
from reelqa.inference.run_description import create_zero_shot_record
from reelqa.inference.trained.adapter import Adapter, inject_lora
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.inference.trained.segment_inputs import (
    check_inputs,
    create_planner,
    find_base_model,
    store_visual_tokens,
)
from reelqa.inference.trained.weights import load_best_weights
from reelqa.inference.video_input import VideoInput
from reelqa.inference.zero_shot import PredictorSpec
from reelqa.models.pretrained import PretrainedModel
from reelqa.runs.record import RunOptions
from reelqa.runs.results import SplitResult, save_result
from reelqa.runs.run import Run
from reelqa.runs.train_options import TrainOptions
from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_bytes
from reelqa.util.outputs import write_output_directory
from reelqa.util.progress import show_progress

_SEGMENTS_PER_CALL = 32


class FineTunedPredictor(Predictor):
    fitted_splits = ("train", "val")

    def __init__(
        self, run: Run, spec: PredictorSpec, distributed: DistributedContext | None = None
    ) -> None:
        self.run = run
        self.base = GenerativePredictor(spec)
        self._distributed = distributed or DistributedContext()
        self._strategy: CacheStrategy | None = None
        self._is_training = False

    @classmethod
    def from_run(
        cls, run: Run, *, trust_code: bool, code: Mapping[str, str]
    ) -> "FineTunedPredictor":
        options = run.get_trusted_options(trust_code=trust_code, code=code)
        assert isinstance(options, TrainOptions)
        return cls(
            run, find_base_model(replace(options, folder_fps=run.record.model["folder_fps"]), run)
        )

    @cached_property
    def _kept_weights(self) -> dict[str, Tensor]:
        return load_best_weights(self.run)

    @cached_property
    def peft_model(self) -> peft.PeftModel:
        """Its adapter has the run's kept weights, unless `create_adapter` was called first."""
        weights = self._kept_weights
        peft_model = self._inject_lora()
        Adapter(self.base.model.network).load_weights(weights, self.run.best_weights)
        return peft_model

    def create_adapter(self) -> Adapter:
        """Load the network, and add a new adapter that does not change its outputs yet."""
        self._is_training = True
        self.peft_model = self._inject_lora()
        return Adapter(self.base.model.network)

    def _inject_lora(self) -> peft.PeftModel:
        options = PretrainedModel.Options(**self.run.options.model_spec.options)
        return inject_lora(self.base.model, options)

    def plan_split(self, options: RunOptions, split: str) -> SegmentPlan:
        assert isinstance(options, TrainOptions)
        planner = create_planner(self.base.spec, options, open_dataset(options), self.run)
        record = create_zero_shot_record(planner.streams, split)
        if record.task != self.run.record.task:
            raise ReelqaError(
                f"the {split} questions ask for a {record.task}, which {self.run.path} was not "
                "trained for"
            )
        for name, feature in self.run.record.features.items():
            if record.features.get(name, {}).get("settings") != feature["settings"]:
                raise ReelqaError(f"{name} in {options.store} is not what {self.run.path} read")
        plan = planner.plan_split(split, None)
        check_inputs(plan, is_new_run=False)
        store_visual_tokens(plan, ClusterOptions())
        return plan

    @contextmanager
    def use_stored_tokens(self, plan: SegmentPlan) -> Iterator[CacheStrategy]:
        """Read the visual tokens of `plan`. The first call checks them against a plain call."""
        base = self.base
        self.peft_model.eval()
        base.clear_cache()
        token_store = GenerativePredictor(plan.spec).open_token_store(plan.options.store)
        if self._strategy is None:
            base.prefix_loader.token_store = token_store
            question = plan.input_questions[plan.questions[0].id]
            self._strategy = base.select_cache_strategy(question, plan.source)
        with base.use_strategy(self._strategy, None):
            base.prefix_loader.token_store = token_store  # its frame rate may be inferred
            yield self._strategy

    def predict_split(self, plan: SplitPlan) -> list[Prediction]:
        """The replies of the kept weights are cached, so that a stopped evaluation resumes."""
        assert isinstance(plan, SegmentPlan)
        cache = None
        predictions: dict[str, Prediction] = {}
        if not self._is_training:
            weights_hash = hash_bytes(safetensors.torch.save(self._kept_weights))
            cache = PredictionCache(self.run.path, plan.task.name, f"replies-{weights_hash}.jsonl")
            predictions |= cache.predictions
        is_writer = self._distributed.is_main_process and os.access(self.run.path, os.W_OK)
        with closing(self._iterate_predictions(plan, set(predictions))) as updates:
            for new_predictions in updates:
                predictions |= new_predictions
                if cache and is_writer:
                    cache.add(new_predictions)
        return [predictions[plan.input_keys[question.id]] for question in plan.questions]

    def _iterate_predictions(
        self, plan: SegmentPlan, cached_keys: Collection[str]
    ) -> Generator[dict[str, Prediction], None, None]:
        """By input key. Each process answers a share of the segments, and all yield every reply."""
        distributed = self._distributed
        batches = group_by_segment(plan, cached_keys)
        if not batches:
            return
        step = _SEGMENTS_PER_CALL * distributed.process_count
        answered_count = 0
        with (
            accel.tuned_process(),
            self.use_stored_tokens(plan),
            show_progress("Answering", "questions", distributed.is_main_process) as update_bar,
        ):
            for start in range(0, len(batches), step):
                stop = min(start + step, len(batches))
                shard = batches[start + distributed.rank : stop : distributed.process_count]
                questions = [question for batch in shard for question in batch.questions]
                keys = [plan.input_keys[question.id] for question in questions]
                replies = self.base.predict(questions, plan.source) if questions else []
                predictions = dict(distributed.gather(list(zip(keys, replies, strict=True))))
                yield predictions
                answered_count += len(predictions)
                update_bar(stop / len(batches), answered_count, plan.split)
        self.base.clear_cache()

    def save_result(self, plan: SplitPlan, result: SplitResult, *, is_run_data: bool) -> None:
        if self._distributed.is_main_process and self.run.record.best:
            save_result(self.run, plan.split, result, is_run_data=is_run_data)

    def open_clip(self, video: VideoInput) -> FeatureSource:
        if video.span and self.run.options.no_timestamps:
            raise ReelqaError(f"{self.run.path} was trained on whole clips, so it takes no --span")
        source = self.base.open_clip(video, self.run)
        if self.run.record.task != "choice":
            source.task_name = self.run.record.task  # it selects the prompt of the training
        return source

    def check_question(self, question: Question) -> None:
        task_name = self.run.record.task
        open_task_name = "free" if task_name == "choice" else task_name
        self.base.format_prompt(question.text, question.choices, open_task_name)

    def predict(self, questions: Sequence[Question], source: FeatureSource) -> list[Prediction]:
        self.peft_model.eval()
        return self.base.predict(questions, source)


def export_weights(run: Run, output_directory: Path, *, is_merged: bool) -> None:
    """Write the kept adapter for peft, or merged into the model, with the model's processor."""
    with write_output_directory(output_directory) as directory, suppress_transformers_logging():
        predictor = FineTunedPredictor(run, find_base_model(run.options, run))
        peft_model = predictor.peft_model
        if is_merged:
            peft_model.merge_and_unload().save_pretrained(directory)
        else:
            config = peft_model.active_peft_config
            config.base_model_name_or_path = run.record.weights["source"]
            config.revision = run.record.weights["revision"] or None
            peft_model.save_pretrained(str(directory), save_embedding_layers=False)
            (directory / "README.md").unlink(missing_ok=True)  # peft's blank model card
        predictor.base.format.processor.save_pretrained(directory)

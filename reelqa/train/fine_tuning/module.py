"""Fine-tune through the common training loop."""

import logging
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from reelqa.cluster import ClusterOptions
from reelqa.evaluation.leakage import QuestionKeys
from reelqa.evaluation.scoring import evaluate_predictor
from reelqa.features.pretrained import suppress_transformers_logging
from reelqa.features.prompt_prefix import PromptPrefix, UnsupportedPrefixError
from reelqa.features.segments import VideoSegment
from reelqa.inference.cache_strategy import DECOY_QUESTION
from reelqa.inference.generative import GenerativePredictor
from reelqa.inference.trained.adapter import Adapter
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.inference.trained.fine_tuned import FineTunedPredictor
from reelqa.inference.trained.weights import load_best_weights
from reelqa.runs.results import SplitResult
from reelqa.runs.run import Run
from reelqa.runs.train_options import TrainOptions
from reelqa.streams.examples import BatchKey
from reelqa.train.class_options import compute_question_weights
from reelqa.train.fine_tuning import loss
from reelqa.train.fine_tuning.data import FineTuningData
from reelqa.train.fine_tuning.examples import (
    MAX_GROUP_SIZE,
    ChatExample,
    create_grouped_batches,
    split_by_length,
)
from reelqa.train.fine_tuning.memory import MemoryPlan, plan_memory
from reelqa.train.module import ForwardPass, TrainingModule
from reelqa.util.errors import ReelqaError
from reelqa.util.prefetch import map_with_prefetch

logger = logging.getLogger(__name__)


class FineTuningModule(TrainingModule):
    predictor: FineTunedPredictor

    def __init__(
        self,
        options: TrainOptions,
        run_directory: Path,
        previous: Run | None,
        distributed: DistributedContext,
        cluster: ClusterOptions,
    ) -> None:
        self._distributed = distributed
        self._data = data = FineTuningData(options, previous, cluster)
        self._options = data.options
        self.run = Run(run_directory, data.create_record())
        self._initial_weights = self._load_initial_weights()
        self._plan_memory()  # a refusal comes before the extraction
        data.store_tokens()
        self.run.record = data.create_record()
        self.validation = data.validation
        self.question_count = len(data.training.questions)
        self._question_weights = compute_question_weights(
            data.options, data.training.task, data.training.questions
        ).tolist()
        self._last_validation: tuple[Mapping[str, Tensor], SplitResult] | None = None

    def _load_initial_weights(self) -> Mapping[str, Tensor] | None:
        if not self._options.init_from or self.run.checkpoint.exists():
            return None
        source = Run.open(self._options.init_from)
        names = ("model.lora_rank", "model.lora_alpha")
        actual, expected = (
            [record.weights.get("sha256"), *map(record.settings.get, names)]
            for record in (source.record, self.run.record)
        )
        if actual != expected:
            raise ReelqaError(
                f"--init-from {source.path} is not a run that fine-tuned {self._options.model} "
                "with the same lora_rank and lora_alpha"
            )
        return load_best_weights(source)

    def _plan_memory(self) -> MemoryPlan:
        data = self._data
        examples = data.examples
        group_size = min(MAX_GROUP_SIZE, max(map(len, examples.indices_by_segment.values())))
        longest_text = int(examples.text_lengths.max())
        text_length = max(
            longest_text, min(group_size * longest_text, data.lora_options.pack_tokens)
        )
        pack_length = int(data.shared_lengths.max()) + text_length
        reply_length = text_length * (examples.reply_lengths / examples.text_lengths).max()
        local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return plan_memory(
            data.training.spec,
            self._distributed.device,
            lora_rank=data.lora_options.lora_rank,
            pack_length=pack_length,
            reply_share=reply_length / pack_length,
            copy_count=1 if self._distributed.on_gpu else local_process_count,
        )

    def compute_question_keys(self) -> QuestionKeys:
        plans = self._data.training, self.validation
        segments = {q.clip: plan.source.get_segment(q) for plan in plans for q in plan.questions}
        return QuestionKeys.from_questions(segments, *(plan.questions for plan in plans))

    def create_model(self) -> Adapter:
        training = self._data.training
        self._memory = self._plan_memory()
        self.predictor = FineTunedPredictor(self.run, training.spec, self._distributed)
        self._model = model = self.predictor.base.model
        self._stop_id = self._data.examples.reply_format.select_stop_id(model.stop_token_ids)
        self._distributed.set_seed(self._options.seed)
        self._adapter = self.predictor.create_adapter()
        if self._initial_weights:
            self._adapter.load_weights(self._initial_weights, self._options.init_from)
        if self._memory.uses_checkpointing:
            # The recomputation needs the attention kernels of the forward pass.
            model.network.activation_checkpointing_enable(
                {
                    "use_reentrant": False,
                    "context_fn": lambda: (nullcontext(), model.attention_context()),
                }
            )
        self._token_store = GenerativePredictor(training.spec).open_token_store(self._options.store)
        with self.predictor.use_stored_tokens(training) as strategy:
            self._input_kind = strategy.kind
        self._fallback_reason = (
            strategy.reason if strategy.kind == "plain" else self._check_packing()
        )
        if self._fallback_reason:
            message = "%s trains on one question at a time, because %s"
            logger.warning(message, model.format.name, self._fallback_reason)
        return self._adapter

    def _check_packing(self) -> str:
        """Return why a packed step differs from the plain one, or "" if it does not."""
        first = self._create_example(0, seed=0)
        decoy = first._replace(
            prompt=self._data.examples.segments[0].speech_prefix + DECOY_QUESTION
        )
        groups = [loss.ExampleGroup(self._load_prefix(0), [decoy, first])]
        last_index = self.question_count - 1
        if len(list(self._split_passes([[0], [last_index]]))) == 1:  # a second row has padding
            last = self._create_example(last_index, seed=0)
            groups.append(loss.ExampleGroup(self._load_prefix(last_index), [last]))
        for module in self._model.network.get_decoder().modules():
            module.training = not isinstance(module, nn.Dropout)  # checkpointing needs `training`
        try:
            with suppress_transformers_logging():
                loss.require_isolation(self._model, groups[0])
                loss.require_same_step(self._model, groups)
        except UnsupportedPrefixError as error:
            return str(error)
        finally:
            self._model.network.eval()
        return ""

    def create_batches(self, batch_size: int, seed: Sequence[int]) -> list[list[int]]:
        indices_by_segment = list(self._data.examples.indices_by_segment.values())
        return create_grouped_batches(indices_by_segment, batch_size, seed)

    def split_batch(self, indices: list[int], shard_count: int) -> list[list[int]]:
        return [shard.tolist() for shard in np.array_split(indices, shard_count)]

    def iter_forward_passes(
        self, wrapped_model: nn.Module, keys: Sequence[BatchKey]
    ) -> Generator[Sequence[ForwardPass], None, None]:
        with closing(map_with_prefetch(self._read_stored_prefixes, keys, threads=1)) as prefetched:
            for (indices, seed), prefixes in zip(keys, prefetched, strict=True):
                if self._fallback_reason:
                    compute_loss = self._compute_plain_loss
                    passes = [[[index]] for index in indices]
                else:
                    compute_loss = self._compute_packed_loss
                    passes = list(self._split_passes(self._split_packs(indices)))
                yield [
                    partial(wrapped_model, partial(compute_loss, packs, prefixes, seed or 0))
                    for packs in passes
                ]

    def _read_stored_prefixes(self, key: BatchKey) -> dict[VideoSegment, PromptPrefix]:
        if self._input_kind != "tokens":
            return {}
        assert self._token_store
        segments = {self._data.examples.segments[index] for index in key[0]}
        return {segment: self._token_store.read(segment) for segment in segments}

    def _load_prefix(self, index: int) -> PromptPrefix:
        examples = self._data.examples
        if self._input_kind == "tokens":
            assert self._token_store
            return self._token_store.read(examples.segments[index])
        frames = self._data.training.source.read_frames(examples.questions[index])
        return PromptPrefix.from_frames(self._model.format, frames)

    def _split_packs(self, indices: Sequence[int]) -> list[list[int]]:
        examples = self._data.examples
        pack_tokens = self._data.lora_options.pack_tokens
        return [
            pack
            for _, group in groupby(indices, examples.segments.__getitem__)
            for pack in split_by_length(list(group), examples.text_lengths, pack_tokens)
        ]

    def _split_passes(self, packs: Sequence[list[int]]) -> Iterator[list[list[int]]]:
        """Packs of similar lengths share a pass, in which all are padded to the longest."""
        data = self._data

        def measure_pack(pack: list[int]) -> int:
            return data.shared_lengths[pack[0]] + data.examples.text_lengths[pack].sum()

        remaining = sorted(packs, key=measure_pack, reverse=True)
        while remaining:
            row_count = max(1, self._memory.max_pass_tokens // measure_pack(remaining[0]))
            yield remaining[:row_count]
            remaining = remaining[row_count:]

    def _create_example(self, index: int, seed: int) -> ChatExample:
        example = self._data.examples.create_example(
            index, seed, self._stop_id, shuffle_choices=self._data.lora_options.shuffle_choices
        )
        return example._replace(weight=self._question_weights[index])

    def _compute_packed_loss(
        self, packs: list[list[int]], prefixes: Mapping[VideoSegment, PromptPrefix], seed: int
    ) -> Tensor:
        segments = self._data.examples.segments
        groups = [
            loss.ExampleGroup(
                prefixes.get(segments[pack[0]]) or self._load_prefix(pack[0]),
                [self._create_example(index, seed) for index in pack],
            )
            for pack in packs
        ]
        with self._prepare_forward():
            return loss.compute_packed_loss(self._model, groups, self._options.label_smoothing or 0)

    def _compute_plain_loss(
        self, packs: list[list[int]], prefixes: Mapping[VideoSegment, PromptPrefix], seed: int
    ) -> Tensor:
        ((index,),) = packs
        examples = self._data.examples
        example = self._create_example(index, seed)
        if prefix := prefixes.get(examples.segments[index]):
            inputs = loss.create_prompt_inputs(self._model, prefix, example)
        else:
            frames = self._data.training.source.read_frames(examples.questions[index])
            inputs = self._model.format.create_inputs(frames, example.prompt)
        with self._prepare_forward():
            label_smoothing = self._options.label_smoothing or 0
            return loss.compute_plain_loss(self._model, inputs, example, label_smoothing)

    def _prepare_forward(self) -> torch.autocast:
        """Put the language model alone in training mode, and return the autocast context."""
        decoder = self._model.network.get_decoder()
        if not decoder.training:
            decoder.train()
        return self._distributed.autocast()

    def validate(self, model: nn.Module | None) -> SplitResult:
        weights = load_best_weights(self.run) if model is None else _copy_weights(model)
        if self._last_validation:
            last_weights, result = self._last_validation
            if all(torch.equal(weights[name], last_weights[name]) for name in weights):
                return result
        trained_weights = _copy_weights(self._adapter)
        self._adapter.load_weights(weights, self.run.path)
        result = evaluate_predictor(self.predictor, self.validation)
        self._adapter.load_weights(trained_weights, self.run.path)
        self._last_validation = weights, result
        return result

    def write_metadata(self) -> None:
        training = self._data.training
        counts = {description: count for description, count in training.counts.items() if count}
        if skipped_count := int(training.fingerprint["skipped"]):
            counts["more skipped for missing clips"] = skipped_count
        if self._fallback_reason:
            counts[f"trained one at a time, because {self._fallback_reason}"] = self.question_count
        route = {
            "kind": self._input_kind,
            "is_packed": not self._fallback_reason,
            "reason": self._fallback_reason,
            "gradient_checkpointing": self._memory.uses_checkpointing,
        }
        self.run.update_record(adjustments=counts, route=route)
        (self._data.test or self._data.validation).write_caches(self.run)

    def describe_model(self) -> str:
        clauses = [f"{self.run.record.label} with LoRA rank {self._data.lora_options.lora_rank}"]
        if self._memory.uses_checkpointing:
            clauses.append("gradient checkpointing")
        return "; ".join(clauses)


def _copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}

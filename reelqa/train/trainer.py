"""The training loop: restore, step, validate, save."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

import numpy as np
import torch

from reelqa import accel
from reelqa.cluster import ClusterOptions
from reelqa.evaluation.baselines import annotate_result
from reelqa.evaluation.leakage import QuestionKeys
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.inference.trained.predictor import DivergedError
from reelqa.inference.trained.weights import save_tensors
from reelqa.models import is_pretrained_name
from reelqa.runs.run import Run, load_run_if_exists, lock_run_directory
from reelqa.runs.train_options import TrainOptions
from reelqa.streams.examples import BatchKey
from reelqa.tasks.metrics import format_score_line, get_validation_metrics
from reelqa.train import resuming
from reelqa.train.checkpoints import TrainingState
from reelqa.train.config import TrainingPlan
from reelqa.train.module import ForwardPass, TrainingModule
from reelqa.train.setup import prepare_run
from reelqa.train.stream_module import StreamModule
from reelqa.train.tracking import LogMetrics, open_trackers, require_trackers
from reelqa.util.errors import AbortedError, ReelqaError
from reelqa.util.files import PathLike
from reelqa.util.process_resources import disable_gc, freeze_gc
from reelqa.util.progress import show_progress
from reelqa.util.signals import defer_signals

logger = logging.getLogger(__name__)

_LOG_INTERVAL_STEPS = 50  # on a GPU, also the interval of host-device synchronizations


def train(
    options: TrainOptions,
    out: PathLike,
    cancelled: Callable[[], bool] = lambda: False,
    on_checkpoint: Callable[[], None] = lambda: None,
    *,
    cluster: ClusterOptions | None = None,
) -> Run:
    """Train into the directory `out`, or resume the run there.

    Ctrl-C, SIGTERM, or `cancelled` returning True, saves a checkpoint and raises KeyboardInterrupt.
    `cluster` extracts the visual tokens that a pretrained model lacks. Training is in this process.
    """
    out = Path(out).absolute()
    with disable_gc():  # it imports accelerate
        require_trackers(options.trackers)
    with ExitStack() as stack:
        distributed = DistributedContext(options.precision)
        stack.enter_context(distributed.fork_rng())
        stack.enter_context(accel.tuned_process())
        previous = load_run_if_exists(out)
        module = _create_module(options, out, previous, distributed, cluster or ClusterOptions())
        stack.callback(module.close)
        if previous and resuming.is_run_complete(previous, module.run):
            logger.info("%s has finished already", out)
            return previous
        with disable_gc():
            trainer = _Trainer(module, previous, distributed, on_checkpoint)
        if distributed.is_main_process:
            stack.enter_context(lock_run_directory(out))
            if not previous and (concurrent_run := load_run_if_exists(out)):
                concurrent_run.require_resumable(module.run.record)
        trainer.restore()
        distributed.wait_for_everyone()  # every process reads the directory before one writes
        try:
            if distributed.is_main_process:
                trainer.write_metadata()
                trainer.log_summary()
            stack.enter_context(freeze_gc())
            trackers = options.trackers if distributed.is_main_process else ()
            with open_trackers(module.run, trackers) as log_metrics:
                trainer.fit(cancelled, log_metrics)
        except OSError as error:
            raise AbortedError(f"cannot write to {out}: {error}") from error
    return module.run


def _create_module(
    options: TrainOptions,
    out: Path,
    previous: Run | None,
    distributed: DistributedContext,
    cluster: ClusterOptions,
) -> TrainingModule:
    if previous:
        options = resuming.merge_recorded_options(previous, options)
        resuming.require_weights(previous, options)
    module: TrainingModule
    if is_pretrained_name(options.model):
        with disable_gc():  # it imports peft
            from reelqa.train.fine_tuning.module import FineTuningModule

        module = FineTuningModule(options, out, previous, distributed, cluster)
    elif cluster != ClusterOptions():
        raise ReelqaError(
            "--workers, --scheduler and SLURM only extract the tokens of a pretrained --model; "
            "to train in several processes, use `accelerate launch`"
        )
    else:
        with disable_gc():
            module = StreamModule(prepare_run(options, out, previous), distributed)
    if previous:
        previous.require_resumable(module.run.record)
        if test_data := module.run.record.test_data:
            resuming.require_same_test_data(previous, module.run.options, test_data)
    return module


def _collect_question_keys(module: TrainingModule, previous: Run | None) -> QuestionKeys:
    if previous and (stored_keys := QuestionKeys.load(previous)):
        return stored_keys
    keys = module.compute_question_keys()
    source = module.run.options.init_from
    if source and source.exists() and (source_keys := QuestionKeys.load(Run.open(source))):
        return keys.merge_training_keys(source_keys)
    return keys


class _Trainer:
    def __init__(
        self,
        module: TrainingModule,
        previous: Run | None,
        distributed: DistributedContext,
        on_checkpoint: Callable[[], None],
    ) -> None:
        self.module = module
        self.run = module.run
        self.distributed = distributed
        self.on_checkpoint = on_checkpoint
        self.plan = TrainingPlan.from_options(self.run.options)
        self.question_keys = _collect_question_keys(module, previous)
        self.overlaps = self.question_keys.count_overlaps(module.validation, "the run")

        model = module.create_model()
        steps_per_epoch = math.ceil(module.question_count / self.plan.batch_size)
        self.state = TrainingState(model, self.plan, distributed, steps_per_epoch)
        self.wrapped_model = distributed.wrap_model(self.state.model)
        self.unsynced_loss = torch.zeros((), device=distributed.device)
        self.checkpoint_time = time.monotonic()

    def restore(self) -> None:
        if self.run.checkpoint.exists():
            self.state.restore(self.run.checkpoint)

    def write_metadata(self) -> None:
        parameter_count = sum(weight.numel() for weight in self.state.model.parameters())
        self.run.update_record(parameters=parameter_count)
        self._save_record("training")  # first, since it marks the directory as a run
        self.module.write_metadata()
        self.question_keys.save(self.run)
        self.run.save()

    def log_summary(self) -> None:
        record = self.run.record
        counts = [f"{self.module.question_count:,} training questions"]
        counts += [f"{count:,} {description}" for description, count in record.adjustments.items()]
        clauses = [
            self.module.describe_model(),
            f"{record.parameters:,} parameters",
            f"{self.distributed.device_name} in {self.distributed.precision}",
            ", ".join(counts),
        ]
        if self.state.progress.step:
            clauses.append(f"resuming at step {self.state.progress.step:,}")
        logger.info("; ".join(clauses))

    def fit(self, cancelled: Callable[[], bool], log_metrics: LogMetrics) -> None:
        progress = self.state.progress
        try:
            if not progress.history and (loss := self.module.solve()) is not None:
                progress.epoch = 1
                self._validate(progress.epoch, loss, log_metrics)
                self._save_checkpoint()
            with defer_signals() as stop:
                while not self.plan.is_finished(progress.epoch, progress.best):
                    seed = self.plan.seed, progress.epoch
                    batch_indices = self.module.create_batches(self.plan.batch_size, seed)
                    self._train_epoch(
                        batch_indices, lambda: bool(stop.received_at) or cancelled(), log_metrics
                    )
        except DivergedError:
            self._save_record("diverged")
            raise
        if any(self.distributed.gather([stop.received_at])):  # it came during the last validation
            raise KeyboardInterrupt
        self._finish()

    def _train_epoch(
        self, batch_indices: list[list[int]], cancelled: Callable[[], bool], log_metrics: LogMetrics
    ) -> None:
        progress = self.state.progress
        remaining = batch_indices[progress.batch :]
        sync_interval = _LOG_INTERVAL_STEPS if self.distributed.on_gpu else 1
        title = f"Epoch {progress.epoch + 1}"
        keys = self._split_micro_batches(remaining)
        with (
            closing(self.module.iter_forward_passes(self.wrapped_model, keys)) as micro_batches,
            show_progress(title, "questions", self.distributed.is_main_process) as update_bar,
        ):
            start_time = time.perf_counter()
            question_count = 0
            for count, indices in enumerate(remaining, 1):
                is_epoch_end = count == len(remaining)
                should_validate = is_epoch_end or (
                    progress.since_validation + len(indices) >= self.plan.validate_every
                )
                should_log = should_validate or (progress.step + 1) % _LOG_INTERVAL_STEPS == 0
                self._train_step(micro_batches, len(indices), measure_gradient=should_log)
                question_count += len(indices)
                if not should_validate and progress.step % sync_interval:
                    continue

                should_stop, is_checkpoint_due = self._synchronize(cancelled())
                progress.seconds += time.perf_counter() - start_time
                update_bar(count / len(remaining), question_count, f"loss {progress.mean_loss:.3f}")
                if should_log:
                    log_metrics(self._get_training_metrics(), progress.step)
                if should_validate:
                    epoch = progress.epoch + progress.batch / len(batch_indices)
                    self._validate(epoch, progress.mean_loss, log_metrics)
                if is_epoch_end:
                    progress.epoch += 1
                    progress.batch = 0
                if should_validate or should_stop or is_checkpoint_due:
                    self._save_checkpoint()
                if should_stop:
                    raise KeyboardInterrupt
                start_time = time.perf_counter()

    def _split_micro_batches(self, batches: list[list[int]]) -> list[BatchKey]:
        """This process's micro-batches, each with the batch's seed."""
        process_count = self.distributed.process_count
        first_seed = self._derive_seed(0) + self.state.progress.batch
        keys: list[BatchKey] = []
        for seed, indices in enumerate(batches, first_seed):
            shards = self.module.split_batch(indices, self.plan.accumulate * process_count)
            local_shards = shards[self.distributed.rank :: process_count]
            # Every process must join every update, so an empty shard repeats a question.
            keys += [(shard or indices[:1], seed) for shard in local_shards]
        return keys

    def _derive_seed(self, *extra_entropy: int) -> int:
        entropy = [self.plan.seed, self.state.progress.epoch, *extra_entropy]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    @disable_gc()
    def _train_step(
        self,
        micro_batches: Iterator[Sequence[ForwardPass]],
        question_count: int,
        measure_gradient: bool,
    ) -> None:
        state = self.state
        distributed = self.distributed
        progress = state.progress
        distributed.set_seed(self._derive_seed(progress.step, distributed.rank, 1))
        state.model.train()
        # Gradients are averaged over the processes; this makes them a mean over questions.
        loss_weight = distributed.process_count / question_count
        for index in range(self.plan.accumulate):
            is_unique = distributed.rank + index * distributed.process_count < question_count
            forward_passes = next(micro_batches)
            for forward in forward_passes:
                is_last = index == self.plan.accumulate - 1 and forward is forward_passes[-1]
                with (
                    nullcontext() if is_last else distributed.skip_gradient_sync(self.wrapped_model)
                ):
                    loss = forward() * is_unique
                    state.scaler.scale(loss * loss_weight).backward()
                self.unsynced_loss += loss.detach()
        state.update(measure_gradient=measure_gradient)
        progress.batch += 1
        progress.step += 1
        progress.questions += question_count
        progress.since_validation += question_count

    def _synchronize(self, interrupted: bool) -> tuple[bool, bool]:
        """Collect the loss, and agree between processes on whether to stop and whether to save."""
        is_checkpoint_due = time.monotonic() - self.checkpoint_time >= self.plan.checkpoint_seconds
        reports = self.distributed.gather(
            [(self.unsynced_loss.item(), interrupted, is_checkpoint_due)]
        )
        losses, stops, saves = zip(*reports, strict=True)
        self.unsynced_loss.zero_()
        if not math.isfinite(sum(losses)):
            raise DivergedError
        self.state.progress.loss_sum += sum(losses)
        return any(stops), any(saves)

    def _get_training_metrics(self) -> dict[str, float]:
        progress = self.state.progress
        assert self.state.gradient_norm is not None
        return {
            "train/loss": progress.mean_loss,
            "train/learning_rate": self.state.learning_rate,
            "train/gradient_norm": self.state.gradient_norm.item(),
            "train/questions_per_second": progress.questions / progress.seconds,
        }

    def _validate(self, epoch: float, loss: float, log_metrics: LogMetrics) -> None:
        progress = self.state.progress
        self.state.require_finite()
        scores = self.module.validate(self.state.scored_model).scores
        metrics = get_validation_metrics(scores)
        point = {"step": progress.step, "epoch": epoch, "loss": loss, **metrics}
        progress.history.append(point)
        progress.loss_sum = 0.0
        progress.since_validation = 0
        best = progress.best
        has_improved = self.plan.is_improvement(point, best)
        if has_improved or self.plan.keep == "last":
            progress.best = point
            if self.distributed.is_main_process:
                save_tensors(self.run.best_weights, self.state.scored_model.state_dict(), point)
        log_metrics({f"val/{name}": value for name, value in metrics.items()}, progress.step)
        if self.distributed.is_main_process:
            marker = " *" if has_improved and self.plan.keep == "best" else ""
            score_line = format_score_line(scores)
            logger.info("Epoch %.3g: loss %.3f, validation %s%s", epoch, loss, score_line, marker)

    def _finish(self) -> None:
        self.distributed.wait_for_everyone()
        result = self.module.validate(None)
        annotate_result(result, self.run, self.overlaps, self.run.record.guesses)
        self.run.update_record(val=result.scores)
        self.module.predictor.save_result(self.module.validation, result, is_run_data=True)
        self._save_record("finished")

    def _save_checkpoint(self) -> None:
        self.state.require_finite()
        if self.distributed.is_main_process:
            self.state.save(self.run.checkpoint)
        self._save_record("training")
        self.checkpoint_time = time.monotonic()
        self.on_checkpoint()

    def _save_record(self, status: str) -> None:
        progress = self.state.progress
        progress.peak_bytes = max(progress.peak_bytes, self.distributed.get_memory_bytes())
        self.run.update_record(
            status=status,
            best=progress.best,
            history=progress.history,
            questions_per_second=progress.questions / progress.seconds
            if progress.seconds
            else None,
            hardware=self.distributed.describe_hardware(),
            peak_bytes=progress.peak_bytes,
        )
        if self.distributed.is_main_process:
            self.run.save()

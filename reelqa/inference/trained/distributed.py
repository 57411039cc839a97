"""The device, the precision and the process group in which a model runs."""

import atexit
import gc
import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

import psutil
import torch
from torch import nn

from reelqa import accel
from reelqa.inference.trained.loader import BatchLoader
from reelqa.streams.examples import Examples
from reelqa.util.process_resources import get_core_count

if TYPE_CHECKING:
    from accelerate import Accelerator

T = TypeVar("T")

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MAX_WORKER_COUNT = 4


class DistributedContext:
    """One process's view of the processes that `accelerate launch` started, if any."""

    def __init__(self, precision: str = "fp32") -> None:
        # An Accelerator fixes its settings for the whole process, so a single process uses none.
        self._accelerator = _join_group() if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None
        self.device = accel.default_device()
        self.rank = 0
        self.process_count = 1
        if self._accelerator:
            self.device = self._accelerator.device
            self.rank = self._accelerator.process_index
            self.process_count = self._accelerator.num_processes
        self.on_gpu = self.device.type == "cuda"
        self.precision = self._select_precision() if precision == "auto" else precision
        self.device_name = "cpu"
        if self.on_gpu:
            self.device_name = torch.cuda.get_device_name(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)

    def _select_precision(self) -> str:
        if not self.on_gpu:
            return "fp32"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"

    @property
    def is_main_process(self) -> bool:
        """Whether this is the one process that writes the run's files."""
        return self.rank == 0

    def describe_hardware(self) -> dict[str, object]:
        return {
            "device": self.device_name,
            "processes": self.process_count,
            "precision": self.precision,
            "fast_paths": accel.status(),
        }

    def get_memory_bytes(self) -> int:
        """The GPU's peak, or this process's resident size."""
        if self.on_gpu:
            return torch.cuda.max_memory_allocated(self.device)
        return psutil.Process().memory_info().rss

    def fork_rng(self) -> AbstractContextManager[None]:
        """Seeds set within the block are undone at its end."""
        return torch.random.fork_rng(devices=[self.device] if self.on_gpu else [])

    def set_seed(self, seed: int) -> None:
        """Unlike `torch.manual_seed`, this does not seed other GPUs, and is fast."""
        torch.default_generator.manual_seed(seed)
        if self.on_gpu:
            torch.cuda.manual_seed(seed)

    def autocast(self) -> torch.autocast:
        """For training steps. Scores are float32, since in bf16 close ones tie."""
        return torch.autocast(self.device.type, _DTYPES[self.precision], self.precision != "fp32")

    def create_loss_scaler(self) -> torch.amp.GradScaler:
        # Under any autocast, torch runs cuDNN's LSTMs in fp16, where small gradients become zero.
        uses_fp16 = self.precision == "fp16" or (self.precision == "bf16" and self.on_gpu)
        return torch.amp.GradScaler(self.device.type, enabled=uses_fp16)

    def create_loader(self, examples: Examples) -> BatchLoader:
        worker_count = min(_MAX_WORKER_COUNT, get_core_count() // self.process_count)
        return BatchLoader(examples, self.device, worker_count if self.on_gpu else 0)

    def wrap_model(self, model: nn.Module) -> nn.Module:
        """The model, with its gradients averaged over the processes."""
        return self._accelerator.prepare_model(model) if self._accelerator else model

    def skip_gradient_sync(self, wrapped_model: nn.Module) -> AbstractContextManager[None]:
        return self._accelerator.no_sync(wrapped_model) if self._accelerator else nullcontext()

    def wait_for_everyone(self) -> None:
        if self._accelerator:
            self._accelerator.wait_for_everyone()

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items, in rank order."""
        if not self._accelerator:
            return items
        from accelerate.utils import gather_object

        return list(gather_object(items))


def _join_group() -> "Accelerator":
    import torch.distributed.nn  # imported later, its default arguments would keep the group alive
    from accelerate import Accelerator
    from accelerate.utils import DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision="no",  # or a saved `accelerate config` would overrule --precision
        # A batch of one-row clips, as in a blind run, never writes to HME's video memory.
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    if accelerator.device.type == "cpu":
        atexit.register(_leave_group)
    return accelerator


def _leave_group() -> None:
    """Gloo's threads abort the process if one frees a tensor while Python is shutting down."""
    if torch.distributed.is_initialized():
        gc.collect()  # the threads last as long as any model that was wrapped for the group
        torch.distributed.destroy_process_group()

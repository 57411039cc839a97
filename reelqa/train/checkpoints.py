"""The mutable state of training (weights, optimizer, counters), and its checkpoint."""

import copy
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim.swa_utils import get_ema_multi_avg_fn

from reelqa.inference.trained.distributed import DistributedContext
from reelqa.inference.trained.predictor import DivergedError
from reelqa.inference.trained.weights import load_tensors, save_tensors
from reelqa.runs.record import ValidationPoint
from reelqa.train.config import TrainingPlan

_MIN_LOSS_SCALE = 2**-10


@dataclass
class TrainerProgress:
    """The order of batches and every random draw follow from the seed and these counters."""

    epoch: int = 0
    batch: int = 0
    step: int = 0
    since_validation: int = 0
    loss_sum: float = 0.0
    """Over the questions since the last validation."""
    best: ValidationPoint | None = None
    history: list[ValidationPoint] = field(default_factory=list)
    questions: int = 0
    seconds: float = 0.0
    """Spent on training steps, waiting for batches included."""
    peak_bytes: int = 0

    @property
    def mean_loss(self) -> float:
        return self.loss_sum / self.since_validation


class TrainingState:
    def __init__(
        self,
        model: nn.Module,
        plan: TrainingPlan,
        distributed: DistributedContext,
        steps_per_epoch: int,
    ) -> None:
        self.model = model.to(distributed.device)
        self.plan = plan
        self.steps_per_epoch = steps_per_epoch
        self.progress = TrainerProgress()
        self.optimizer = _create_optimizer(self.model, plan)
        self.scaler = distributed.create_loss_scaler()
        self.average = _copy_model(self.model) if plan.average_epochs else None
        self.learning_rate = 0.0
        self.gradient_norm: Tensor | None = None
        """Of the last update that measured it, before clipping. It stays on the device."""

    @property
    def scored_model(self) -> nn.Module:
        return self.model if self.average is None else self.average

    def update(self, *, measure_gradient: bool) -> None:
        """Apply the gradients, without a host-device synchronization."""
        step = self.progress.step
        self.learning_rate = self.plan.get_learning_rate(step, self.steps_per_epoch)
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate
        # Only fused optimizers can skip an overflowed step without synchronizing.
        masks_overflow = self.scaler.is_enabled() and not self.optimizer.defaults.get("fused")
        if measure_gradient or masks_overflow or self.plan.clip_norm:
            self._measure_and_clip_gradients(zero_if_overflowed=masks_overflow)
        if masks_overflow:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.average is not None:
            self._update_average(
                self.average, self.plan.get_average_decay(step, self.steps_per_epoch)
            )

    def _measure_and_clip_gradients(self, *, zero_if_overflowed: bool) -> None:
        self.scaler.unscale_(self.optimizer)
        weights = list(self.model.parameters())
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        self.gradient_norm = norm = get_total_norm(gradients)
        if self.plan.clip_norm:
            clip_grads_with_norm_(weights, self.plan.clip_norm, norm)
        if zero_if_overflowed:
            overflowed = ~norm.isfinite()
            for gradient in gradients:
                gradient.masked_fill_(overflowed, 0)

    @torch.no_grad()
    def _update_average(self, average: nn.Module, decay: float) -> None:
        update_average = get_ema_multi_avg_fn(decay)
        update_average(list(average.parameters()), list(self.model.parameters()), None)
        for averaged, current in zip(average.buffers(), self.model.buffers(), strict=True):
            averaged.copy_(current)

    def require_finite(self) -> None:
        # The scaler drops gradients that are not finite, and would drop them indefinitely.
        has_scale_collapsed = self.scaler.get_scale() < _MIN_LOSS_SCALE
        if has_scale_collapsed or not all(x.isfinite().all() for x in self.model.parameters()):
            raise DivergedError

    def _get_models(self) -> dict[str, nn.Module]:
        return {"model": self.model} | ({} if self.average is None else {"average": self.average})

    def save(self, path: Path) -> None:
        tensors: dict[str, Tensor] = {}
        for prefix, model in self._get_models().items():
            tensors |= {f"{prefix}/{name}": tensor for name, tensor in model.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
        state = {"position": asdict(self.progress), "scaler": self.scaler.state_dict()}
        save_tensors(path, tensors, state)

    def restore(self, path: Path) -> None:
        tensors, state = load_tensors(path)
        weights: dict[str, dict[str, Tensor]] = {prefix: {} for prefix in self._get_models()}
        moments: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            prefix, name = key.split("/", 1)
            if prefix == "optimizer":
                index, name = name.split("/")
                moments.setdefault(int(index), {})[name] = tensor
            else:
                weights[prefix][name] = tensor
        for prefix, model in self._get_models().items():
            model.load_state_dict(weights[prefix])
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.progress = TrainerProgress(**state["position"])


def _copy_model(model: nn.Module) -> nn.Module:
    copied = copy.deepcopy(model)
    for module in copied.modules():
        if isinstance(module, nn.RNNBase):  # deepcopy splits cuDNN's contiguous weight buffer
            module.flatten_parameters()
    return copied


def _create_optimizer(model: nn.Module, plan: TrainingPlan) -> torch.optim.Optimizer:
    rate = plan.learning_rate
    decay = plan.weight_decay
    weights = list(model.parameters())
    if plan.optimizer == "radam":
        return torch.optim.RAdam(weights, rate, weight_decay=decay, decoupled_weight_decay=True)
    if plan.optimizer == "adam":
        return torch.optim.Adam(weights, rate, weight_decay=decay, fused=True)
    # As is usual with AdamW, biases and the gains of norms do not decay.
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, rate, fused=True)

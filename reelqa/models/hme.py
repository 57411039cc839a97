"""The heterogeneous memory enhanced model (Fan et al., 2019).

The whole network runs once for each candidate answer. Tensors are (questions, candidates, width)
or, packed over time, (rows, candidates, width); open-ended and count tasks have one candidate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reelqa import fusion
from reelqa.accel import linear
from reelqa.fusion.layers import Dropout
from reelqa.models.base import Model, Result
from reelqa.models.config import DataSummary, ModelConfig
from reelqa.models.factory import IncompatibleConfigError
from reelqa.models.hme_memory import QuestionMemory, VideoMemory, create_normal_linear
from reelqa.models.packed_lstm import LSTM, LSTMState
from reelqa.models.packing import Packing
from reelqa.streams.batch import Batch, Sequences
from reelqa.streams.kinds import Stream
from reelqa.tasks.base import mask_padded_scores
from reelqa.util.errors import ReelqaError, require_positive

_ROLES = ("frames", "motion")
_TRAINING = {
    "optimizer": "adam",
    "weight_decay": 0.0,
    "epochs": 100,
    "patience": 10,
    "max_rows": 35,
    "max_tokens": 35,
    "unit_rows": False,
}
_TRAINING_BY_FAMILY: dict[str, dict[str, Any]] = {
    "tgif": {"validate_every": 3200},
    "msvd": {"max_rows": 20},
    "msrvtt": {"max_rows": 20},
    "youtube2text": {"max_rows": 20, "epochs": 20},
    "egovqa": {
        "max_rows": 30,
        "thinning": "egovqa",
        "batch_size": 8,
        "weight_decay": 5e-4,
        "epochs": 500,
        "patience": 500,
    },
    "tvqa": {"max_rows": 50, "max_tokens": 50, "batch_size": 64, "unit_rows": True},
}
_OPTIONS_BY_FAMILY: dict[str, dict[str, Any]] = {
    "msvd": {"slots": 20, "wide_init": True},
    "msrvtt": {"slots": 20},
    "youtube2text": {"slots": 20, "width": 256},
    "egovqa": {"slots": 20, "width": 256},
    "tvqa": {"slots": 50},
}

_REASONING_STEP_COUNT = 3


class _TemporalAttention(nn.Module):
    def __init__(self, value_width: int, query_width: int, width: int) -> None:
        super().__init__()
        self.key = create_normal_linear(value_width, width)
        self.score = create_normal_linear(width, 1)
        self.query = create_normal_linear(query_width, width, bias=True)

    def forward(self, values: Tensor, keys: Tensor, query: Tensor, packing: Packing) -> Tensor:
        """`keys` is `self.key(values)`, which a caller can keep for several queries."""
        query = self.query(query).view(len(packing), values.shape[1], -1)
        hidden = (query.index_select(0, packing.sequence_of_row) + keys).tanh_()
        weights = packing.compute_softmax(self.score(hidden).squeeze(-1))
        return packing.sum(weights[..., None] * values)


class _Reasoner(nn.Module):
    """Multi-step fusion: a controller that attends to both memories and mixes the results."""

    def __init__(self, config: ModelConfig, width: int, wide_init: bool) -> None:
        super().__init__()
        self.start = nn.Linear(2 * width, width)
        self.next = nn.Linear(2 * width, width)
        self.controller = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(2))
        self.attend = nn.ModuleList(_TemporalAttention(width, width, width) for _ in range(2))
        self.compare = nn.ModuleList(
            create_normal_linear(width, width, bias=True) for _ in range(2)
        )
        self.compare_state = create_normal_linear(width, width)
        self.weigh = create_normal_linear(width, 1)
        self.carry = nn.ModuleList(create_normal_linear(width, width, True, 0.02) for _ in range(2))
        self.carry_state = create_normal_linear(width, width, bias=True)
        self.operator = None
        if config.fusion != "concat":
            self.operator = config.operator(width, width, 2 * width)
        self.dropout = Dropout(0.2)
        if wide_init:
            for name, weight in self.named_parameters():
                if name.startswith(("attend", "carry_state")) and name.endswith("weight"):
                    nn.init.normal_(weight, std=0.1)
            self.carry = nn.ModuleList(nn.Linear(width, width) for _ in range(2))

    def forward(self, last_frame: Tensor, memories: Sequence[tuple[Tensor, Packing]]) -> Tensor:
        """`memories` is the video's, then the question's. Returns both layers' last states."""
        u = self.dropout(self.start(last_frame.flatten(0, 1)).tanh())
        attend = [module for module in self.attend if isinstance(module, _TemporalAttention)]
        keys = [
            attention.key(values) for attention, (values, _) in zip(attend, memories, strict=True)
        ]
        states = [(torch.zeros_like(u), torch.zeros_like(u))] * 2
        for iteration in range(_REASONING_STEP_COUNT):
            for layer, cell in enumerate(self.controller):
                states[layer] = _step_lstm_cell(cell, u, states[layer])
                u = states[layer][0]
            if iteration == _REASONING_STEP_COUNT - 1:
                break  # the rest of the last iteration never reaches the output
            attended = [
                attention(values, key, u, packing).flatten(0, 1)
                for attention, key, (values, packing) in zip(attend, keys, memories, strict=True)
            ]
            u = self._compute_next_input(u, attended)
        return torch.cat([hidden for hidden, _ in states], -1).unflatten(0, last_frame.shape[:2])

    def _compute_next_input(self, state: Tensor, attended: list[Tensor]) -> Tensor:
        shared = self.compare_state(state)
        compared = [layer(x) + shared for layer, x in zip(self.compare, attended, strict=True)]
        joint = torch.cat(compared, -1) if self.operator is None else self.operator(*compared)
        weights = self.weigh(joint.unflatten(-1, (2, -1)).tanh()).softmax(1)  # (sequences, 2, 1)
        carried = torch.stack([layer(x) for layer, x in zip(self.carry, attended, strict=True)], 1)
        y = (self.carry_state(state) + (weights * carried).sum(1)).tanh()
        return self.dropout(self.next(torch.cat([state, y], -1)).tanh())


def _step_lstm_cell(cell: nn.Module, x: Tensor, state: LSTMState) -> LSTMState:
    input_weight, state_weight, input_bias, state_bias = cell.parameters()
    gates = linear(x, input_weight, input_bias) + linear(state[0], state_weight, state_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    memory = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * memory.tanh(), memory


class _TwoLayerLSTM(nn.ModuleList):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__([LSTM(input_width, width), LSTM(width, width)])

    def forward(
        self, x: Tensor, packing: Packing, states: Sequence[LSTMState | None] = (None, None)
    ) -> tuple[list[Tensor], list[LSTMState]]:
        """Return each layer's outputs and its last state."""
        outputs = []
        last_states = []
        for layer, state in zip(self, states, strict=True):
            assert isinstance(layer, LSTM)
            x, cell = layer.run([x], packing, state)
            outputs.append(x)
            last_states.append((packing.select_last_step(x), cell))
        return outputs, last_states


class HME(Model):
    @dataclass(frozen=True, kw_only=True)
    class Options(Model.Options):
        width: int = 512
        slots: int = 35
        """The number of slots in each memory."""
        wide_init: bool = False
        """Initialize the multi-step fusion with larger weights, as HME's MSVD-QA code does."""

        def __post_init__(self) -> None:
            require_positive(width=self.width, slots=self.slots)

    options: Options
    tasks = ("choice", "word", "count")
    stream_kinds = ("rows",)
    aligned_streams = True
    class_tables = ("out.weight", "out.bias")

    @classmethod
    def default_streams(
        cls, available: Mapping[str, Stream], options: Mapping[str, Any]
    ) -> tuple[str, ...]:
        present = tuple(name for name in _ROLES if name in available)
        return present or super().default_streams(available, options)[:2] or _ROLES

    @classmethod
    def default_options(cls, data: DataSummary) -> dict[str, Any]:
        return _OPTIONS_BY_FAMILY.get(data.family, {})

    @classmethod
    def default_training(cls, data: DataSummary) -> dict[str, Any]:
        return {**_TRAINING, **_TRAINING_BY_FAMILY.get(data.family, {})}

    @classmethod
    def default_operator(cls, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
        return fusion.paper_options(name, fusion.usual_hidden_dim(name, 1600))

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        if len(config.streams) > len(_ROLES):
            raise IncompatibleConfigError(
                f"the hme model reads two streams at most, got {', '.join(config.streams)}"
            )
        if config.label_smoothing and config.task == "choice":
            raise ReelqaError("hme's hinge loss has no labels to smooth; use --label-smoothing 0")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = self.options.width
        self.stream_of_role = _assign_roles(config.streams)
        self.text = _TwoLayerLSTM(config.text_width, width)
        self.video = nn.ModuleDict()
        self.pool = nn.ModuleDict()
        for role in _ROLES:
            if role in self.stream_of_role:
                input_width = config.streams[self.stream_of_role[role]].width
            else:
                self.add_constant(role)
                input_width = config.text_width
            self.video[role] = _TwoLayerLSTM(input_width, width)
            self.pool[role] = _TemporalAttention(2 * width, 2 * width, width)
        self.video_memory = VideoMemory(width, self.options.slots)
        self.question_memory = QuestionMemory(width, self.options.slots)
        self.reasoner = _Reasoner(config, width, self.options.wide_init)
        self.heads = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))
        self.out = nn.Linear(3 * width, config.classes or 1)

    def forward(self, batch: Batch) -> Result:
        device = batch.question.rows.device
        question = self.embed(batch.question)
        choices = batch.choices and self.embed(batch.choices)
        initial_states = self._encode_initial_states(question, choices)

        first_context = next(iter(batch.contexts.values()), None)
        video = Packing(
            first_context.lengths if first_context else np.ones(len(batch), np.int64), device
        )
        layers = {}
        last_hiddens = []
        for role, encoder in self.video.items():
            if role in self.stream_of_role:
                rows = batch.contexts[self.stream_of_role[role]].rows
            else:
                rows = self.constant(role, video.lengths).rows
            layers[role], last_states = encoder(video.pack(rows)[:, None], video, initial_states)
            last_hiddens.append([hidden for hidden, _ in last_states])

        tokens = _concat_question_and_choices(question, choices) if choices else question
        text = Packing(tokens.lengths, device)
        sums = [(a + m).flatten(0, 1)[:, None] for a, m in zip(*last_hiddens, strict=True)]
        starts = [(hidden, torch.zeros_like(hidden)) for hidden in sums]
        (_, words), last_states = self.text(text.pack(tokens.rows)[:, None], text, starts)
        query = torch.cat([hidden for hidden, _ in last_states], -1)

        summaries = []
        for role, attention in self.pool.items():
            assert isinstance(attention, _TemporalAttention)
            states = torch.cat(layers[role], -1)
            summaries.append(attention(states, attention.key(states), query, video))
        memories = [
            (self.video_memory(layers["frames"][1], layers["motion"][1], video), video),
            (self.question_memory(words, text), text),
        ]
        summaries.append(self.reasoner(torch.cat([top for _, top in last_hiddens], -1), memories))
        z = torch.cat([head(x) for head, x in zip(self.heads, summaries, strict=True)], -1).tanh()
        scores = self.out(z).flatten(1)
        return Result(scores.squeeze(1) if self.config.task == "count" else scores)

    def _encode_initial_states(
        self, question: Sequences, choices: Sequences | None
    ) -> list[LSTMState]:
        """Return the text LSTM's state after each candidate. The question is encoded only once."""
        question_packing = Packing(question.lengths, question.rows.device)
        _, states = self.text(question_packing.pack(question.rows)[:, None], question_packing)
        if choices is None:
            return states
        choice_packing = Packing(choices.lengths, question_packing.device)
        candidate_count = len(choice_packing) // len(question_packing)
        shape = len(question_packing), candidate_count, -1
        expanded = [
            tuple(x.expand(shape).flatten(0, 1)[:, None] for x in state) for state in states
        ]
        _, states = self.text(choice_packing.pack(choices.rows)[:, None], choice_packing, expanded)
        return [(hidden.view(shape), cell.view(shape)) for hidden, cell in states]

    def losses(self, result: Result, batch: Batch) -> Tensor:
        """Choices have a hinge loss, averaged over the wrong ones."""
        if batch.choices is None:
            return super().losses(result, batch)
        scores = mask_padded_scores(result.scores, batch)
        target = batch.target[:, None]
        margins = (1 + scores - scores.gather(1, target)).relu().scatter(1, target, 0)
        choice_count = scores.shape[1] if batch.offered is None else batch.offered.sum(1)
        return margins.sum(1) / (choice_count - 1)


def _assign_roles(streams: Mapping[str, Stream]) -> dict[str, str]:
    """A stream named after a role takes it, and the others take the remaining roles in order."""
    named = {role: role for role in _ROLES if role in streams}
    free_roles = [role for role in _ROLES if role not in named]
    others = [name for name in streams if name not in named]
    return named | dict(zip(free_roles, others, strict=False))


def _concat_question_and_choices(question: Sequences, choices: Sequences) -> Sequences:
    """Concatenate the question and each of its choices, giving one sequence for each choice."""
    question_count = len(question.lengths)
    candidate_count = len(choices.lengths) // question_count
    table = torch.cat([question.rows, choices.rows])
    lengths = np.concatenate([question.lengths, choices.lengths])
    question_indices = np.arange(question_count).repeat(candidate_count)
    choice_indices = question_count + np.arange(len(choices.lengths))
    # The table's sequences, in their new order.
    order = np.stack([question_indices, choice_indices], 1).ravel()
    sizes = lengths[order]
    old_starts = (np.cumsum(lengths) - lengths)[order]
    new_starts = np.cumsum(sizes) - sizes
    rows = np.arange(sizes.sum()) + np.repeat(old_starts - new_starts, sizes)
    joined = table.index_select(0, torch.from_numpy(rows).to(table.device, non_blocking=True))
    return Sequences(joined, sizes.reshape(-1, 2).sum(1))

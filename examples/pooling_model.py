"""A model of your own: reelqa train --model examples/pooling_model.py:Pooling --fusion mlb ..."""

from dataclasses import dataclass

import torch
from torch import nn

from reelqa.models import Batch, Model, ModelConfig, Result


class Pooling(Model):
    """Averages each stream over time, fuses it with the question, and scores the answers."""

    @dataclass(frozen=True, kw_only=True)
    class Options(Model.Options):
        width: int = 128
        dropout: float = 0.1

    tasks = ("choice", "word")
    plain_fusions = ("concat",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = self.options.width
        self.read = nn.Linear(config.text_width, width)
        context_width = sum(stream.width or config.text_width for stream in config.streams.values())
        self.look = nn.Linear(width + context_width, width)
        self.operator = None if config.fusion == "concat" else config.operator(width, width, width)
        self.dropout = nn.Dropout(self.options.dropout)
        self.out = nn.Linear(width, config.classes or width)

    def forward(self, batch: Batch) -> Result:
        question = self.read(self.embed(batch.question).mean())  # (questions, width)
        means = [question]
        for name, stream in self.config.streams.items():
            context = batch.contexts[name]
            means.append(self.embed(context).mean() if stream.is_text else context.mean())
        state = self.look(torch.cat(means, 1)).relu()
        if self.operator is not None:
            state = self.operator(question, state)
        output = self.out(self.dropout(state))
        if batch.choices is None:
            return Result(output)  # (questions, classes)
        choices = self.read(self.embed(batch.choices).mean()).unflatten(0, (len(batch), -1))
        return Result((choices * output[:, None]).sum(2))  # (questions, choices)

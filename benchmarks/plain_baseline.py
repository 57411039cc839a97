"""The plain baseline that the transformer model must beat, in plain torch on arrays in memory.

A bag of words and word pairs is multiplied by one plus the tanh of the clip's projected,
standardised mean row. It answers open-ended questions. Without --store it is blind.

    python -m benchmarks.plain_baseline ANNOTATIONS --store features.zarr --split val
"""

import argparse
import copy
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import reelqa
from reelqa import datasets
from reelqa.datasets import Question
from reelqa.datasets.tokens import split_chunk

WIDTH = 512
BATCH_SIZE = 64
MAX_ANSWER_COUNT = 1000


class Arrays(NamedTuple):
    terms: Tensor
    """(questions, longest) ids of words and word pairs, with 0 for padding and the unknown."""
    rows: Tensor
    """(questions, width) standardised mean rows."""
    targets: Tensor
    """-1 for an answer outside the classes, which always counts as wrong."""


class Baseline(nn.Module):
    def __init__(self, terms: int, row_width: int, classes: int) -> None:
        super().__init__()
        self.bag = nn.EmbeddingBag(terms, WIDTH, mode="sum", padding_idx=0)
        nn.init.normal_(self.bag.weight, std=0.1)
        self.gate = nn.Linear(row_width, WIDTH)
        self.dropout = nn.Dropout(0.5)
        self.score = nn.Linear(WIDTH, classes)

    def forward(self, terms: Tensor, rows: Tensor) -> Tensor:
        gate = 1 + self.gate(self.dropout(rows)).tanh()
        return self.score(self.dropout(self.bag(terms) * gate))


def extract_terms(question: Question) -> list[str]:
    words = [word for chunk in question.text.split() for word in split_chunk(chunk)]
    return words + [" ".join(pair) for pair in pairwise(words)]


def read_mean_rows(questions: Sequence[Question], store: str | None) -> Tensor:
    if store is None:
        return torch.zeros(len(questions), 1)
    opened = reelqa.open_store(store)
    clips = {question.clip for question in questions}
    means = {clip: opened.read("frames", clip).mean(0, dtype=np.float32) for clip in clips}
    return torch.from_numpy(np.stack([means[question.clip] for question in questions]))


def build_arrays(splits: dict[str, list[Question]], store: str | None) -> dict[str, Arrays]:
    vocabulary = sorted({term for question in splits["train"] for term in extract_terms(question)})
    term_ids = {term: index for index, term in enumerate(vocabulary, start=1)}
    answers = Counter(question.answer for question in splits["train"]).most_common(MAX_ANSWER_COUNT)
    classes = {answer: index for index, (answer, _) in enumerate(answers)}
    rows = {name: read_mean_rows(questions, store) for name, questions in splits.items()}
    std, mean = torch.std_mean(rows["train"], 0)

    arrays = {}
    for name, questions in splits.items():
        ids = [
            torch.tensor([term_ids.get(term, 0) for term in extract_terms(q)]) for q in questions
        ]
        arrays[name] = Arrays(
            terms=nn.utils.rnn.pad_sequence(ids, batch_first=True),
            rows=(rows[name] - mean) / (std + 1e-6),
            targets=torch.tensor([classes.get(question.answer, -1) for question in questions]),
        )
    return arrays


@torch.no_grad()
def compute_accuracy(model: Baseline, data: Arrays) -> float:
    predictions = model.eval()(data.terms, data.rows).argmax(1)
    return (predictions == data.targets).float().mean().item()


def fit(train: Arrays, validation: Arrays, epochs: int) -> Baseline:
    """The model as it was after its best epoch on the validation questions."""
    terms = int(train.terms.max()) + 1
    model = Baseline(terms, train.rows.shape[1], int(train.targets.max()) + 1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    best = model
    best_accuracy = -1.0
    for _ in range(epochs):
        model.train()
        for batch in torch.randperm(len(train.targets)).split(BATCH_SIZE):
            scores = model(train.terms[batch], train.rows[batch])
            loss = functional.cross_entropy(
                scores, train.targets[batch], ignore_index=-1, label_smoothing=0.1
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        accuracy = compute_accuracy(model, validation)
        if accuracy > best_accuracy:
            best = copy.deepcopy(model)
            best_accuracy = accuracy
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("annotations")
    parser.add_argument("--dataset", default="custom")
    parser.add_argument("--store")
    parser.add_argument("--split", default="val")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    names = {"train", "val", arguments.split}
    splits = {name: datasets.load(arguments.dataset, arguments.annotations, name) for name in names}
    if not isinstance(splits["train"][0].answer, str):
        parser.error("the baseline takes open-ended questions only")
    arrays = build_arrays(splits, arguments.store)
    torch.manual_seed(arguments.seed)
    model = fit(arrays["train"], arrays["val"], arguments.epochs)
    print(f"{arguments.split} accuracy {compute_accuracy(model, arrays[arguments.split]):.2%}")


if __name__ == "__main__":
    main()

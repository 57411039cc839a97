"""Ridge regression with one penalty for each block of columns, selected by inner validation.

scikit-learn's estimators share one penalty between all columns, and would recompute the Gram
matrix for every candidate and fold. Here each fold's is computed once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 1e3, 1e5)
"""The candidates, for blocks whose rows have a length near 1."""

_INITIAL_PENALTY = 1.0
_FOLD_COUNT = 5
_MAX_ROWS_WITH_ALL_FOLDS = 4000  # above it, one fold is a large enough validation set
_MAX_BLOCK_WIDTH = 1024
_COMPONENT_COUNT = 512
_MAX_SVD_ROW_COUNT = 2048

Scorer = Callable[[Tensor, Tensor], float]
"""Maps the indices of held-out rows and their outputs to a score. Higher is better."""


class RidgeFit(NamedTuple):
    coefficients: dict[str, Tensor]
    """(block width, outputs) for each block."""
    intercept: Tensor
    penalties: dict[str, float]
    validation_indices: Tensor
    validation_outputs: Tensor
    """From the fits that excluded each row's fold."""


class _Moments(NamedTuple):
    gram: Tensor
    cross: Tensor

    def solve(self, column_penalties: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(self.gram + column_penalties.diag())
        return torch.cholesky_solve(self.cross, factor)


@dataclass
class RidgeProblem:
    blocks: Mapping[str, Tensor]
    """(rows, block width) each. Penalties are selected in this order."""
    targets: Tensor
    """(rows, outputs)"""
    weights: Tensor
    """(rows,)"""
    groups: np.ndarray
    """(rows,) Rows with equal values stay in one inner fold."""

    def __post_init__(self) -> None:
        self._bases = {name: _compute_basis(block) for name, block in self.blocks.items()}
        columns = [
            self.blocks[name] if basis is None else self.blocks[name] @ basis
            for name, basis in self._bases.items()
        ]
        self._widths = [block.shape[1] for block in columns]
        self._design = torch.cat([*columns, torch.ones(len(self.targets), 1)], 1).double()
        self._total = self._compute_moments(slice(None))
        self._folds = _split_folds(self.groups)
        self._fold_moments = []
        for indices in self._folds:
            gram, cross = self._compute_moments(indices)
            self._fold_moments.append(_Moments(self._total.gram - gram, self._total.cross - cross))

    def fit(self, penalty: float | None = None, score: Scorer | None = None) -> RidgeFit:
        """Without `penalty`, maximize `score` block by block, with ties going to squared error."""
        penalties = dict.fromkeys(self.blocks, penalty or _INITIAL_PENALTY)
        if penalty is None and self._folds:
            for name in self.blocks:
                candidates = [penalties | {name: value} for value in PENALTIES]
                penalties = max(candidates, key=lambda each: self._rank_penalties(each, score))

        solution = self._total.solve(self._expand_penalties(penalties)).float()
        *parts, intercept = solution.split([*self._widths, 1])
        coefficients = {
            name: part if basis is None else basis @ part
            for (name, basis), part in zip(self._bases.items(), parts, strict=True)
        }
        return RidgeFit(
            coefficients, intercept[0], penalties, *self._predict_out_of_fold(penalties)
        )

    def _compute_moments(self, rows: Tensor | slice) -> _Moments:
        design = self._design[rows]
        weighted = design.T * self.weights[rows]
        return _Moments(weighted @ design, weighted @ self.targets[rows].double())

    def _expand_penalties(self, penalties: Mapping[str, float]) -> Tensor:
        """The last column is the intercept, which has no penalty."""
        return torch.from_numpy(np.repeat([*penalties.values(), 0.0], [*self._widths, 1]))

    def _predict_out_of_fold(self, penalties: Mapping[str, float]) -> tuple[Tensor, Tensor]:
        column_penalties = self._expand_penalties(penalties)
        if not self._folds:  # a single row
            outputs = self._design @ self._total.solve(column_penalties)
            return torch.arange(len(outputs)), outputs.float()
        fold_outputs = [
            self._design[indices].float() @ moments.solve(column_penalties).float()
            for indices, moments in zip(self._folds, self._fold_moments, strict=True)
        ]
        return torch.cat(list(self._folds)), torch.cat(fold_outputs)

    def _rank_penalties(
        self, penalties: Mapping[str, float], score: Scorer | None
    ) -> tuple[float, float]:
        indices, outputs = self._predict_out_of_fold(penalties)
        squared_errors = (outputs - self.targets[indices]).square().sum(1)
        error = (self.weights[indices] * squared_errors).sum().item()
        return score(indices, outputs) if score else 0, -error


def _compute_basis(block: Tensor) -> Tensor | None:
    """Return fewer orthonormal columns to solve in, if any, since the cost is cubic in the width.

    The solution lies in the span of the rows, so a basis of few distinct rows loses nothing.
    Otherwise, a wide block is reduced to its leading right singular vectors.
    """
    width = block.shape[1]
    row_hashes = block.numpy() @ np.random.default_rng(0).normal(size=width)
    _, distinct_indices = np.unique(row_hashes, return_index=True)
    if len(distinct_indices) < min(width, _MAX_BLOCK_WIDTH):
        return torch.linalg.qr(block[distinct_indices].T).Q
    if width <= _MAX_BLOCK_WIDTH:
        return None
    from sklearn.utils.extmath import randomized_svd  # slow to import

    sample = block[:: -(-len(block) // _MAX_SVD_ROW_COUNT)].numpy()
    _, _, components = randomized_svd(sample, _COMPONENT_COUNT, n_iter=1, random_state=0)
    return torch.from_numpy(components.T.copy())


def _split_folds(groups: np.ndarray) -> Sequence[Tensor]:
    """Return the held-out rows of each inner fold. A single group is divided by row."""
    from sklearn.model_selection import GroupKFold  # slow to import

    if len(groups) < 2:
        return []
    if len(np.unique(groups)) < 2:
        groups = np.arange(len(groups))
    splitter = GroupKFold(min(_FOLD_COUNT, len(np.unique(groups))))
    folds = [torch.from_numpy(indices) for _, indices in splitter.split(groups, groups=groups)]
    return folds if len(groups) <= _MAX_ROWS_WITH_ALL_FOLDS else folds[:1]

"""Bilinear fusion operators and deep CCA, usable in any torch model.

Every operator maps x (..., x_dim) and y (..., y_dim) to (..., out_dim). Leading axes broadcast,
and work on an input is done before it is broadcast wherever that gives the same result.
"""

from reelqa.fusion.cca import DeepCCA, cca_loss
from reelqa.fusion.compact import MCB, CompactBilinear
from reelqa.fusion.conformance import check_operator
from reelqa.fusion.controls import ConcatMLP, LinearSum
from reelqa.fusion.factorised import MFB, MFH, MLB
from reelqa.fusion.registry import (
    OPERATORS,
    create,
    default_options,
    full_options,
    paper_options,
    parameter_count,
    usual_hidden_dim,
)
from reelqa.fusion.tensor import Block, BlockTucker, Mutan, Tucker

__all__ = [
    "MCB",
    "MFB",
    "MFH",
    "MLB",
    "OPERATORS",
    "Block",
    "BlockTucker",
    "CompactBilinear",
    "ConcatMLP",
    "DeepCCA",
    "LinearSum",
    "Mutan",
    "Tucker",
    "cca_loss",
    "check_operator",
    "create",
    "default_options",
    "full_options",
    "paper_options",
    "parameter_count",
    "usual_hidden_dim",
]

"""An LSTM layer over packed sequences whose inputs are partly shared between candidates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from reelqa.accel import fast_path
from reelqa.models.packing import Mixture, Packing

InputTerm = Tensor | Mixture
LSTMState = tuple[Tensor, Tensor]
"""Hidden and cell states, each (sequences, candidates, width)."""


class LSTM(nn.LSTM):
    """One layer of torch's LSTM.

    The input is a list of terms to concatenate, each (rows, candidates, width) or, when
    all candidates share it, (rows, 1, width).
    """

    def run(
        self, terms: Sequence[InputTerm], packing: Packing, state: LSTMState | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs (rows, candidates, directions x width) and the last cell states.

        A starting state, and the cell states, are for the forward direction.
        """
        candidates = max(x.shape[1] for x in (*terms, *(state or ())))
        sizes = [size * candidates for size in packing.batch_sizes]
        start = None
        if state is not None:
            start = [packing.sort(x).expand(-1, candidates, -1).flatten(0, 1) for x in state]
        outputs, cells = self._run_recurrence(terms, candidates, sizes, start)
        cells = packing.restore_order(cells.unflatten(0, (-1, candidates)))
        return outputs.unflatten(0, (-1, candidates)), cells

    @fast_path("lstm")
    def _run_recurrence(
        self,
        terms: Sequence[InputTerm],
        candidates: int,
        sizes: list[int],
        start: Sequence[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """Each candidate is a separate sequence, and `sizes` has their number at each step."""
        # For bf16 inputs, torch 2.9 bypasses cuDNN. For float32, autocast runs cuDNN in fp16.
        dtype = self.get_parameter("weight_hh_l0").dtype
        dense = [term.compute_values() if isinstance(term, Mixture) else term for term in terms]
        inputs = torch.cat([term.expand(-1, candidates, -1) for term in dense], -1)
        packed = PackedSequence(inputs.flatten(0, 1).to(dtype), torch.tensor(sizes, device="cpu"))
        state = None
        if start is not None:
            hidden, cell = (x[None].to(dtype).contiguous() for x in start)
            state = (hidden, cell)
        self.training = torch.is_grad_enabled()  # cuDNN has no backward pass otherwise
        with torch.autocast("cpu", enabled=False):  # many processors have no half-precision LSTM
            outputs, (_, cells) = self(packed, state)
        return outputs.data, cells[0]

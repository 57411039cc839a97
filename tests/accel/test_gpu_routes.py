"""Which operations a GPU would be given, as recorded on a CPU with the fast paths off."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from reelqa import accel, fusion
from reelqa.models.hme_memory import QuestionMemory, VideoMemory
from reelqa.models.packed_lstm import LSTM
from reelqa.models.packing import Packing

PACKING = Packing(np.array([3, 2]), torch.device("cpu"))


class OuterProductCounter(TorchDispatchMode):
    """Counts the calls that torch 2.14 would hand to Triton."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.bmm.default and args[0].shape[2] == 1:
            self.count += 1
        return function(*args, **kwargs or {})


def test_hmes_memories_make_no_outer_product_bmm():
    x = torch.randn(5, 2, 6, requires_grad=True)
    with OuterProductCounter() as counter:
        out = VideoMemory(6, 4)(x, x, PACKING) + QuestionMemory(6, 4)(x, PACKING)
        out.sum().backward()
    assert counter.count == 0


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="needs a newer torch")
def test_triton_bmm_is_disabled_only_within_tuned_process(monkeypatch):
    disabled = torch.backends.python_native.is_operation_disabled
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with accel.tuned_process():
        assert disabled("bmm")
    assert not disabled("bmm")


def test_the_sketch_takes_no_matrix_product_off_the_cpu():
    pool = fusion.CompactBilinear((2048, 2048), 16_000).to("meta")
    cells = torch.empty(64, 196, 2048, device="meta", requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        pool.sketches[0](cells).sum().backward()
    assert counter.get_total_flops() == 0


def test_torchs_lstm_never_receives_bfloat16():
    """torch 2.9 would run it step by step, without cuDNN."""
    layer, lstm_inputs = LSTM(4, 3), []
    layer.register_forward_pre_hook(
        lambda _, inputs: lstm_inputs.extend([inputs[0].data, *inputs[1]])
    )
    state = torch.zeros(2, 1, 3, dtype=torch.bfloat16)
    with accel.no_fast_paths(), torch.autocast("cpu", torch.bfloat16):
        layer.run([torch.zeros(5, 1, 4, dtype=torch.bfloat16)], PACKING, (state, state))
    assert [x.dtype for x in lstm_inputs] == [torch.float32] * 3

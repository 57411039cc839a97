"""Device selection, and detection of CUDA failures."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from reelqa.util.errors import ReelqaError

if TYPE_CHECKING:
    import torch


def default_device() -> "torch.device":
    """Return the GPU if there is one, else the CPU. A GPU that torch cannot use is an error."""
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.cuda.device_count() == 0:
        return torch.device("cpu")
    cause = "CUDA does not start"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
    raise ReelqaError(
        f"this machine has a GPU that torch {torch.__version__} cannot use: {cause}. Update the "
        'driver, install a torch built for it, or set CUDA_VISIBLE_DEVICES="" to work on the CPU'
    )


def has_sticky_cuda_error() -> bool:
    """Whether an illegal access or a failed assertion makes every later CUDA call fail.

    This does not synchronise with the GPU.
    """
    torch = sys.modules.get("torch")
    # `cuda` is missing while another thread is still importing torch.
    cuda = getattr(torch, "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return False
    try:
        cuda.current_stream().query()
    except RuntimeError:
        return True
    return False


def disable_triton_bmm() -> AbstractContextManager[None]:
    """Keep `bmm` on cuBLAS. Newer torch runs outer products on Triton, which needs a C compiler.

    Attention over a sequence of length 1 is an outer product, so any model can produce one.
    """
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch.backends, "python_native"):
        return nullcontext()
    if not torch.cuda.is_available():
        return nullcontext()
    return torch.backends.python_native.operations_disabled("bmm")


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """cuDNN plans attention anew for each sequence length, which made BERT five times slower."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)

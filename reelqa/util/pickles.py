"""Read pickles of plain data and NumPy arrays. Nothing that a file names is ever imported."""

import codecs
import pickle
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from reelqa.util.errors import ReelqaError


class _SafeDtype:
    """Replaces `numpy.dtype`, whose own unpickling trusts the file about object pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.wrapped = np.dtype(code)
        if self.wrapped.kind not in "biufSU":
            raise pickle.UnpicklingError(f"it holds an array of {self.wrapped}")

    def __setstate__(self, state: tuple) -> None:
        self.wrapped = self.wrapped.newbyteorder(state[1])


class _SafeArray(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, fortran, data = state
        super().__setstate__((version, shape, dtype.wrapped, fortran, _as_bytes(data)))


def _as_bytes(data: Any) -> bytes:
    return data.encode("latin1") if isinstance(data, str) else bytes(data)


def _from_buffer(data: Any, dtype: _SafeDtype, shape: tuple = (), order: Any = "C") -> np.ndarray:
    return np.frombuffer(_as_bytes(data), dtype.wrapped).reshape(shape, order=order)


_NUMPY_GLOBALS = {
    "dtype": _SafeDtype,
    "ndarray": None,
    "_reconstruct": lambda *_: _SafeArray(0),
    "_frombuffer": _from_buffer,
    "scalar": lambda dtype, data: _from_buffer(data, dtype).item(),
}
_STANDARD_GLOBALS = {
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "defaultdict"): defaultdict,
    **{(module, "list"): list for module in ("builtins", "__builtin__")},
    **{(module, "bytes"): lambda: b"" for module in ("builtins", "__builtin__")},
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_GLOBALS:
            return _NUMPY_GLOBALS[name]
        if (module, name) in _STANDARD_GLOBALS:
            return _STANDARD_GLOBALS[module, name]
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def load_restricted_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _RestrictedUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a corrupt pickle can raise any exception
        raise ReelqaError(f"{path} is not a pickle of plain data: {error}") from error

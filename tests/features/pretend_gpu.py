"""A fake CUDA device whose tensors compute on the CPU.

Extractors need real values, which torch's own fake tensors lack. Mixing devices raises, and every
call that would synchronise the host with a GPU is recorded.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
_COPIES = ("to", "_to_copy", "copy_", "cpu", "type_as")
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_")
_SYNCHRONIZING = (
    "item",
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "nonzero",
    "nms",
    "_unique2",
)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=CUDA
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return PretendGpu().__torch_dispatch__(function, types, args, kwargs)

    def tolist(self):
        return self.cpu().tolist()


class PretendGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name == "_has_compatible_shallow_copy_type":
            return args[0].device == args[1].device
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        has_remote = any(isinstance(tensor, OnGpu) for tensor in tensors)
        local = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
        target_devices = [leaf.type for leaf in leaves if isinstance(leaf, torch.device)]
        stays_remote = target_devices == ["cuda"] if target_devices else has_remote
        if has_remote and local and name not in _COPIES + _TAKE_HOST_INDICES:
            raise RuntimeError(f"{name} mixes devices")

        names = [argument.name for argument in function._schema.arguments]
        arguments = dict(zip(names, args, strict=False)) | (kwargs or {})
        uploads = local and stays_remote and not arguments.get("non_blocking")
        masks = name == "index" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if uploads or (has_remote and (not stays_remote or masks or name in _SYNCHRONIZING)):
            self.waits.append(name)

        args, kwargs = tree_map_only(OnGpu, lambda tensor: tensor.inner, (args, kwargs or {}))
        args, kwargs = tree_map_only(torch.device, _to_host_device, (args, kwargs))
        kwargs.pop("pin_memory", None)
        result = function(*args, **kwargs)
        if name.endswith("_") and not name.endswith("__"):
            return tensors[0]
        return tree_map_only(torch.Tensor, OnGpu, result) if stays_remote else result


def _to_host_device(device):
    return torch.device("cpu") if device.type == "cuda" else device

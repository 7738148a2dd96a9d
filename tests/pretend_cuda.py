"""A stand-in for a CUDA device on a machine without one.

Meta and fake tensors hold no values, so they cannot run a search, which branches on them. Here every tensor really
lives on the CPU, and a mark on its storage says that it is on `cuda:0`. What CUDA would refuse raises an error.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda:0")
PROPERTIES = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
HOST_ONLY = (Tensor.numpy, Tensor.__array__)
INDEXING = (Tensor.__getitem__, Tensor.__setitem__)


class StrayTensor(BaseException):
    """No handler in the code under test should catch it."""


def on_cuda(tensor):
    return getattr(tensor.untyped_storage(), "on_cuda", False)


def tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def mark(result):
    for tensor in tensors(result):
        if not tensor.is_meta:
            tensor.untyped_storage().on_cuda = True
    return result


class PretendCuda(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is Tensor.untyped_storage or func is torch.device:
            return func(*args, **kwargs)
        if func in PROPERTIES and on_cuda(args[0]):
            return PROPERTIES[func]
        if func is Tensor.cpu:
            return args[0].clone() if on_cuda(args[0]) else args[0]
        if func is Tensor.to:
            return self.move(*args, **kwargs)
        if func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            if torch.device(kwargs["device"]).type != "cuda":
                return func(*args, **kwargs)
            made = func(*args, **kwargs | {"device": "cpu"})
            return mark(made.clone() if func is torch.as_tensor else made)
        given = tensors((args, kwargs))
        if not any(map(on_cuda, given)):
            return func(*args, **kwargs)
        if func is Tensor.copy_ or getattr(func, "__name__", "") in ("__set__", "_has_compatible_shallow_copy_type"):
            return func(*args, **kwargs)
        # Indices may come from the host, and so may scalars.
        operands = tensors((args[0], args[2:])) if func in INDEXING else given
        if func in HOST_ONLY or any(not on_cuda(tensor) and tensor.ndim for tensor in operands):
            raise StrayTensor(func)
        return mark(func(*args, **kwargs))

    def move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (CUDA if on_cuda(args[0]) else args[0].device, args[0].dtype)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        cuda = on_cuda(tensor) if device is None else device.type == "cuda"
        moved = tensor.to(dtype=dtype, copy=copy or cuda != on_cuda(tensor))
        return mark(moved) if cuda else moved

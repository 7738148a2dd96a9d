"""Strict reading and writing of safetensors files whose tensor names differ from a module's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from soto_env.errors import CheckpointError, SotoError
from soto_env.models.linear import freeze

Layout = Callable[[str], Sequence[str]]
"""Maps a key of a module's state dict to its names in the file. Several names are equal parts along dimension 0."""

View = Callable[[str, Tensor], Tensor]
"""Maps a key and one of its parts to a view in the file's shape. What the view leaves out is zero."""


def _whole(key: str, part: Tensor) -> Tensor:
    return part


class _SkipInit(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init" or func in (Tensor.normal_, Tensor.uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def empty_weights() -> Iterator[None]:
    """Build modules on the meta device, without `nn.init`: there it imports torch._dynamo, which takes seconds."""
    with torch.device("meta"), _SkipInit():
        yield


def load_weights(
    module: nn.Module,
    path: Path,
    layout: Layout,
    *,
    device: torch.device | str,
    dtype: torch.dtype | None,
    skip: tuple[str, ...] = (),
    view: View = _whole,
) -> None:
    """Give a module built under `empty_weights` the file's tensors, one at a time, and freeze it for inference.

    Every tensor in the file must be used, unless its name starts with one of `skip`; those are never read.
    Floats become `dtype`, or for None keep the module's types. Buffers outside the state dict are left as they are.
    """
    state = module.state_dict()
    expected = {name: list(part.shape) for name, part in _parts(state, layout, view)}
    try:
        with safe_open(path, framework="pt") as file:
            # Activation checkpointing, if it was on in training, leaves this segment in names.
            keys = {key.replace("_checkpoint_wrapped_module.", ""): key for key in file.keys()}  # noqa: SIM118
            names = [name for name in keys if name in expected or not name.startswith(skip)]
            check_shapes(path, expected, {name: file.get_slice(keys[name]).get_shape() for name in names})
            for key, empty in state.items():
                kind = dtype if dtype and empty.is_floating_point() else empty.dtype
                state[key] = torch.zeros(empty.shape, device=device, dtype=kind)
            for name, part in _parts(state, layout, view):
                stored = file.get_tensor(keys[name])
                if stored.is_floating_point() != part.is_floating_point():
                    raise SotoError(f"{path}: tensor {name} has type {stored.dtype}, expected {part.dtype}")
                part.copy_(stored)
    except (OSError, SafetensorError) as error:
        raise SotoError(f"{path} is not a complete safetensors file: {error}") from error
    module.load_state_dict(state, assign=True)
    freeze(module)


def save_weights(
    module: nn.Module, path: Path, layout: Layout, *, dtype: torch.dtype = torch.float32, view: View = _whole
) -> None:
    """Write the file that `load_weights` reads with the same layout, with floats as `dtype`."""
    tensors = {}
    for name, part in _parts(module.state_dict(), layout, view):
        tensors[name] = part.to("cpu", dtype if part.is_floating_point() else part.dtype, copy=True).contiguous()
        if not tensors[name].isfinite().all():
            raise SotoError(f"{path} was not written: tensor {name} is not finite in {dtype}")
    save_file(tensors, path)


def _parts(state: dict[str, Tensor], layout: Layout, view: View) -> Iterator[tuple[str, Tensor]]:
    """Yield each name in the file with the view of `state` that it stands for."""
    for key, tensor in state.items():
        names = layout(key)
        for name, part in zip(names, tensor.chunk(len(names)) if len(names) > 1 else [tensor], strict=True):
            yield name, view(key, part)


def check_shapes(path: Path, expected: dict[str, list[int]], found: dict[str, list[int]]) -> None:
    """Refuse a file whose tensors are not exactly those expected, naming the first at fault."""
    faults = [f"tensor {name} is missing" for name in expected if name not in found]
    for name, shape in found.items():
        if name not in expected:
            faults.append(f"tensor {name} is left over")
        elif shape != expected[name]:
            faults.append(f"tensor {name} has shape {shape}, expected {expected[name]}")
    if faults:
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        raise CheckpointError(f"{path} does not match its config: {faults[0]}{more}", path)

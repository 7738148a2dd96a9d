"""Strict reading of the PyTorch pickles in which some authors release their weights."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from soto_env.errors import CheckpointError
from soto_env.models.checkpoint import check_shapes
from soto_env.models.linear import freeze
from soto_env.models.loading import reading


def read_pickle(path: Path, *entries: str) -> dict[str, Tensor]:
    """Map a file's tensors into memory without running its code, from under the first of `entries` that it has."""
    # Training scripts save their arguments beside the weights. A Namespace holds only attributes.
    with reading(path), torch.serialization.safe_globals([Namespace]):
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if isinstance(state, dict):
        state = next((state[entry] for entry in entries if entry in state), state)
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise CheckpointError(f"{path} does not hold named tensors.", path)
    return state


def stored_shapes(module: nn.Module) -> dict[str, list[int]]:
    """Return the names and shapes that a module's file must have. A "/" in a layer's name is a "." in the file."""
    return {key.replace("/", "."): list(tensor.shape) for key, tensor in module.state_dict().items()}


def fill(
    module: nn.Module, state: Mapping[str, Tensor], path: Path, device: torch.device, skip: tuple[str, ...] = ()
) -> None:
    """Give a module on the meta device the tensors of `path`, each in the module's own dtype, and freeze it.

    Every tensor must be used, unless its name starts with one of `skip`.
    """
    found = {name: list(tensor.shape) for name, tensor in state.items() if not name.startswith(skip)}
    check_shapes(path, stored_shapes(module), found)
    empty = module.state_dict()
    placed = {key: state[key.replace("/", ".")].to(device, like.dtype, copy=True) for key, like in empty.items()}
    module.load_state_dict(placed, assign=True)
    freeze(module)

"""What the families that read their authors' PyTorch files have in common."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from soto_env import hub
from soto_env.models.flexar.text import empty_t5, t5_source
from soto_env.worlds.folders import locate
from soto_env.worlds.memory import weight_bytes
from soto_env.worlds.world import World, check_agreement


def fetch_weights(world: World, source: str, file: hub.File, licences: Mapping[str, str]) -> Path:
    """Return a file of the repository or folder that a world's options name."""
    return hub.fetch_file(locate(source, world.config.folder), file, licence=licences.get(source))


def checked_t5(world: World, source: str, width: int) -> str:
    """Return the repository or folder of a T5, once its config shows the right width."""
    source = locate(source, world.config.folder)
    check_agreement(source, text_width=(width, t5_source(source).settings.get("d_model")))
    return source


def t5_bytes(source: str, dtype: torch.dtype) -> int:
    return weight_bytes(empty_t5(t5_source(source)), dtype)


def module_bytes(module: nn.Module) -> int:
    """Return the size of a module's weights, each in its own dtype."""
    return sum(weight.nbytes for weight in module.parameters())

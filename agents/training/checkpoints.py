"""What resuming needs, in one safetensors file: the weights, the optimizer's state and the learning curve."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.optim import Optimizer

from soto_agents.policy_files import WorldStamp
from soto_env.errors import SotoError
from soto_env.files import write_whole

CHECKPOINT = "checkpoint.safetensors"
FORMAT_VERSION = "1"

Curve = list[dict[str, Any]]


def save_checkpoint(folder: Path, world: WorldStamp, network: nn.Module, optimizer: Optimizer, curve: Curve) -> None:
    """Replace the folder's checkpoint, whole or not at all."""
    tensors = {f"network/{name}": tensor for name, tensor in network.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
    metadata = {"format_version": FORMAT_VERSION, "world": world.model_dump_json(), "curve": json.dumps(curve)}
    write_whole(folder / CHECKPOINT, [save(tensors, metadata)])


def load_checkpoint(folder: Path, world: WorldStamp, network: nn.Module, optimizer: Optimizer) -> Curve:
    """Put the network and the optimizer back as they were saved, and return the curve."""
    path = folder / CHECKPOINT
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if (version := metadata.get("format_version")) != FORMAT_VERSION:
                raise SotoError(f"its format version is {version!r:.20}, and this package reads {FORMAT_VERSION}.")
            WorldStamp.model_validate_json(metadata["world"]).check(world, "it")
            for key in file.keys():  # noqa: SIM118
                group, name = key.split("/")
                groups[group][name] = file.get_tensor(key)
        network.load_state_dict(groups.pop("network"))
        state = {int(index): tensors for index, tensors in groups.items()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return json.loads(metadata["curve"])
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise SotoError(f"Cannot resume from {path}: {error}") from error

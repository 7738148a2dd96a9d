"""A trained network as a folder: `policy.json` says what it is and for which world, `policy.safetensors` holds it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import torch
from safetensors import SafetensorError
from torch import nn

from soto_env.errors import SotoError
from soto_env.files import replacing
from soto_env.hub import read_json
from soto_env.models.checkpoint import empty_weights, load_weights, save_weights
from soto_env.search import Simulator
from soto_env.settings import Settings

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "policy.json", "policy.safetensors"
SAMPLED_WEIGHTS = 8

M = TypeVar("M", bound=nn.Module)


class WorldStamp(Settings):
    """What a network's inputs mean. It is plain data, so it can be compared where no model is loaded.

    Attributes:
        token_features: The size of a token's features.
        prompt_features: The size of a prompt's embedding.
        weights: A few of the detokenizer's weights. They tell retrained worlds apart and, unlike a hash, survive a
            change of precision.
    """

    name: str
    vocab_size: int
    max_length: int
    token_features: int
    prompt_features: int
    weights: tuple[float, ...] = ()

    @classmethod
    def of(cls, simulator: Simulator, prompt: str) -> Self:
        """Describe a simulator's world, given any prompt that it can draw."""
        detokenizer = simulator.world.detokenizer
        networks = [part for part in (detokenizer, *vars(detokenizer).values()) if isinstance(part, nn.Module)]
        tensors = networks[0].parameters() if networks else ()
        largest = max(tensors, key=torch.numel, default=torch.empty(0)).flatten()
        first_token = torch.zeros(1, dtype=torch.long, device=simulator.device)
        return cls(
            name=simulator.world.config.name,
            vocab_size=detokenizer.vocab_size,
            max_length=detokenizer.max_length,
            token_features=simulator.token_features(first_token).shape[1],
            prompt_features=simulator.embed_prompts([prompt]).shape[1],
            weights=tuple(largest[:: len(largest) // SAMPLED_WEIGHTS + 1].tolist()),
        )

    def check(self, other: "WorldStamp", source: Path | str) -> None:
        """Refuse to use `source`, which was made for this world, in the `other`."""
        if self.name != other.name:
            raise SotoError(f"{source} was made for the world {self.name!r}, not {other.name!r}.")
        refusal = f"{source} was made for another version of the world {self.name!r}"
        for field, size in self.model_dump(exclude={"name", "weights"}).items():
            if size != getattr(other, field):
                raise SotoError(f"{refusal}: {field} was {size}, and is now {getattr(other, field)}.")
        pairs = zip(self.weights, other.weights, strict=False)
        if not all(math.isclose(old, new, rel_tol=0.02, abs_tol=1e-4) for old, new in pairs):
            raise SotoError(f"{refusal}: the detokenizer's weights differ.")


class PolicyInfo(Settings):
    """The contents of `policy.json`.

    Attributes:
        kind: What the network does, and so which agent runs it: a key of `soto_agents.registry.KINDS`.
        network: The settings that rebuild the network.
        env: The env keywords that it was trained with.
        search: For a policy of `SoTo/Search-v0`, that env's own keywords.
        training: How it was trained and what that cost, for the reader.
    """

    format_version: Literal[1] = 1
    kind: str
    world: WorldStamp
    network: dict[str, Any]
    env: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    search: dict[str, Any] = {}  # noqa: RUF012
    training: dict[str, Any] = {}  # noqa: RUF012


def save_policy(folder: Path, info: PolicyInfo, network: nn.Module, dtype: torch.dtype = torch.float32) -> None:
    """Write a policy into a folder. Neither file is replaced until both are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / DESCRIPTION) as description, replacing(folder / WEIGHTS) as weights:
        description.write_bytes(info.model_dump_json(indent=2).encode() + b"\n")
        try:
            save_weights(network, weights, lambda key: [key], dtype=dtype)
        except SafetensorError as error:  # As on a full disk.
            raise OSError(f"Cannot write {folder / WEIGHTS}: {error}") from error


def read_policy_info(folder: Path) -> PolicyInfo:
    """Read a policy's description, loading no weights."""
    path = folder / DESCRIPTION
    if not path.is_file():
        raise SotoError(f"{folder} is not a policy: a folder with {DESCRIPTION} and {WEIGHTS}, as `soto train` writes.")
    values = read_json(path)
    try:
        if (version := values.get("format_version")) != FORMAT_VERSION:
            raise SotoError(f"its format version is {version!r:.20}, and this package reads {FORMAT_VERSION}.")
        return PolicyInfo.parse(values)
    except ValueError as error:
        raise SotoError(f"Cannot read {path}: {error}") from error


def load_network(folder: Path, build: Callable[[], M], device: torch.device | str) -> M:
    """Return the network that `build` makes, with the folder's weights, frozen. Its buffers must be persistent."""
    with empty_weights():
        network = build()
    load_weights(network, folder / WEIGHTS, lambda key: [key], device=device, dtype=torch.float32)
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise SotoError(f"{folder / WEIGHTS} holds weights that are not numbers.")
    return network

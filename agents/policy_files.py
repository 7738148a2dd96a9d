"""A trained network as a folder: `policy.json` says what it is and for which world, `policy.safetensors` holds it."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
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
from soto_env.search.config import EnvSettings
from soto_env.settings import Settings
from soto_env.verifiers import describe_verifier
from soto_env.worlds.world import WorldConfig

FORMAT_VERSION = 2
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
        noise: In a diffusion world, the weight of the noise in each step's sample.
    """

    name: str
    vocab_size: int
    max_length: int
    token_features: int
    prompt_features: int
    weights: tuple[float, ...] = ()
    noise: tuple[float, ...] = ()

    @classmethod
    def of(cls, simulator: Simulator, prompt: str) -> Self:
        """Describe a simulator's world, given any prompt that it can draw."""
        detokenizer = simulator.world.detokenizer
        first_token = torch.zeros(1, dtype=torch.long, device=simulator.device)
        levels = getattr(getattr(detokenizer, "schedule", None), "noise_levels", torch.empty(0, 3))
        return cls(
            name=simulator.world.config.name,
            vocab_size=detokenizer.vocab_size,
            max_length=detokenizer.max_length,
            token_features=simulator.token_features(first_token).shape[1],
            prompt_features=simulator.embed_prompts([prompt]).shape[1],
            weights=_sample_weights(detokenizer),
            noise=tuple(levels[:, 1].tolist()),
        )

    def check(self, other: "WorldStamp", source: Path | str) -> None:
        """Refuse to use `source`, which was made for this world, in the `other`."""
        if self.name != other.name:
            raise SotoError(f"{source} was made for the world {self.name!r}, not {other.name!r}.")
        refusal = f"{source} was made for another version of the world {self.name!r}"
        for field, size in self.model_dump(exclude={"name", "weights", "noise"}).items():
            if size != getattr(other, field):
                raise SotoError(f"{refusal}: {field} was {size}, and is now {getattr(other, field)}.")
        if not _agree(self.weights, other.weights):
            raise SotoError(f"{refusal}: the detokenizer's weights differ.")
        if not _agree(self.noise, other.noise):
            raise SotoError(f"{refusal}: its steps are at other noise levels.")


class Objective(Settings):
    """What a network learned to please, and what proposed its tokens.

    Attributes:
        verifier: Its spec.
        prior: The env's keyword, or None where a file of version 1 does not say.
        prior_weights: A few of the prior's weights, as in `WorldStamp`.
    """

    verifier: Any
    prior: str | None = None
    prior_weights: tuple[float, ...] = ()

    @classmethod
    def of(cls, simulator: Simulator) -> Self:
        """Describe a simulator's verifier and prior, loading no model."""
        spec = simulator.world.describe_verifier(simulator.keywords["verifier"])
        spec = json.loads(json.dumps(spec, default=lambda part: type(part).__name__))
        return cls(verifier=spec, prior=simulator.settings.prior)

    def with_weights(self, simulator: Simulator) -> Self:
        """Add the weights of a simulator's prior."""
        weights = () if self.prior == "uniform" else _sample_weights(simulator.world.prior)
        return self.model_copy(update={"prior_weights": weights})

    def difference(self, other: "Objective") -> str | None:
        """Say what this has in the place of what the `other` has, or return None if they are the same."""
        mine, theirs = _essence(self.verifier), _essence(other.verifier)
        if mine != theirs:
            names = [spec.get("name", spec) if isinstance(spec, dict) else spec for spec in (mine, theirs)]
            return "the verifier {}, not {}".format(*map(_show, names if names[0] != names[1] else (mine, theirs)))
        if self.prior and other.prior and self.prior != other.prior:
            return f"the prior {self.prior!r}, not {other.prior!r}"
        return None if _agree(self.prior_weights, other.prior_weights) else "a prior with other weights"


class PolicyInfo(Settings):
    """The contents of `policy.json`.

    Attributes:
        kind: What the network does, and so which agent runs it: a key of `soto_agents.registry.KINDS`.
        objective: What it was trained for. Version 1 has none.
        network: The settings that rebuild the network.
        env: The env keywords that it was trained with.
        search: For a policy of `SoTo/Search-v0`, that env's own keywords. For a critic, the agent's settings.
        training: How it was trained and what that cost, for the reader.
    """

    format_version: Literal[1, 2] = 2
    kind: str
    world: WorldStamp
    objective: Objective | None = None
    network: dict[str, Any]
    env: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    search: dict[str, Any] = {}  # noqa: RUF012
    training: dict[str, Any] = {}  # noqa: RUF012

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"

    def trained_for(self, world: WorldConfig) -> Objective:
        """Return the objective. For version 1 it follows from the training's settings, and else from the world's."""
        verifier = self.training.get("config", {}).get("verifier") or world.verifier
        return self.objective or Objective(verifier=verifier, prior=EnvSettings.resolve(world, self.env).prior)


def save_policy(folder: Path, info: PolicyInfo, network: nn.Module, dtype: torch.dtype = torch.float32) -> None:
    """Write a policy into a folder. Neither file is replaced until both are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / DESCRIPTION) as description, replacing(folder / WEIGHTS) as weights:
        description.write_bytes(info.to_bytes())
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
        if (version := values.get("format_version")) not in (1, FORMAT_VERSION):
            raise SotoError(f"its format version is {version!r:.20}, and this package reads 1 and 2.")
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


def _sample_weights(model: Any) -> tuple[float, ...]:
    networks = [part for part in (model, *getattr(model, "__dict__", {}).values()) if isinstance(part, nn.Module)]
    tensors = [tensor for tensor in networks[0].parameters() if not tensor.is_meta] if networks else []
    largest = max(tensors, key=torch.numel, default=torch.empty(0)).flatten()
    return tuple(largest[:: len(largest) // SAMPLED_WEIGHTS + 1].tolist())


def _agree(weights: tuple[float, ...], others: tuple[float, ...]) -> bool:
    return all(math.isclose(*pair, rel_tol=0.02, abs_tol=1e-4) for pair in zip(weights, others, strict=False))


def _essence(spec: Any) -> Any:
    """Return a verifier's spec in one spelling, without its working precision. A live object is its class's name."""
    with suppress(SotoError):  # The spec may name a live object, or a verifier that only its world knows.
        spec = describe_verifier(spec)
    if not isinstance(spec, dict):
        return spec
    options = {key: value for key, value in spec.items() if key != "precision" and value is not None}
    if "members" in options:
        weighted = ((dict(member), member.get("weight")) for member in options["members"] if isinstance(member, dict))
        members = [[weight, _essence({k: v for k, v in m.items() if k != "weight"})] for m, weight in weighted]
        return options | {"members": members or options["members"]}
    return re.split("[:.]", str(options["name"]))[-1] if list(options) == ["name"] else options


def _show(spec: Any) -> str:
    return "of the world" if spec is None else json.dumps(spec)

"""`soto train`: each method is a config class with a `run` method."""

import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from soto_env.errors import SotoError, suggest
from soto_env.settings import Settings

METHODS = {
    "ppo": "soto_agents.training.ppo:PPOConfig",
}

Progress = Callable[[int, int, str], object]
"""Called with the work done, all the work, and a few words on how it is going."""


class TrainConfig(Settings):
    """What the configs of all methods hold.

    Attributes:
        method: A key of `METHODS`.
        prompts: The training prompts, by default the world's.
        env: The env's other keywords, such as `schedule`.
    """

    method: str
    world: str = "sprites"
    verifier: str | dict[str, Any] | list[Any] | None = None
    device: str | None = None
    seed: NonNegativeInt = 0
    prompts: str | tuple[str, ...] | None = None
    env: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)

    @abstractmethod
    def run(self, folder: Path, progress: Progress | None = None) -> dict[str, Any]:
        """Train into `folder`, or resume there, so that it holds a policy. Return the final figures, as plain data."""


def parse_training(values: Mapping[str, Any]) -> TrainConfig:
    """Return the config of the method that `values` name."""
    method = values.get("method")
    if not isinstance(method, str) or method not in METHODS:
        raise SotoError(f"A training config needs a 'method' among {suggest(str(method), METHODS)}, got {method!r}.")
    return pkgutil.resolve_name(METHODS[method]).parse(values)

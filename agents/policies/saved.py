"""The base of agents that run a saved network."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from soto_agents.base import SearchAgent
from soto_agents.policy_files import WEIGHTS, PolicyInfo, WorldStamp, read_policy_info
from soto_env.search import Simulator
from soto_env.settings import merge


class SavedAgent(SearchAgent):
    """An agent whose env keywords default to those that its network was trained with.

    Attributes:
        policy: The policy's folder.
        sha256: The hash of its weights when it was opened, so that no evaluation is resumed with others.
    """

    policy: str
    sha256: str = ""

    @classmethod
    def open(cls, folder: str | Path, **settings: Any) -> Self:
        """Return the agent for a policy's folder."""
        read_policy_info(Path(folder))
        digest = hashlib.sha256((Path(folder) / WEIGHTS).read_bytes()).hexdigest()
        return cls.parse(settings | {"policy": str(folder), "sha256": digest})

    @cached_property
    def info(self) -> PolicyInfo:
        return read_policy_info(Path(self.policy))

    def defaults(self, simulator: Simulator) -> dict[str, Any]:
        return merge(super().defaults(simulator), {"env": self.info.env})

    def check_world(self, simulator: Simulator, prompt: str) -> None:
        """Refuse a world other than the policy's. `prompt` is any that the simulator can draw."""
        self.info.world.check(WorldStamp.of(simulator, prompt), f"The policy {self.policy}")

"""The base of agents that run a saved network."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from soto_agents.base import SearchAgent
from soto_agents.policy_files import WEIGHTS, Objective, PolicyInfo, WorldStamp, read_policy_info
from soto_env.errors import SotoError
from soto_env.search import Simulator
from soto_env.settings import merge


class SavedAgent(SearchAgent):
    """An agent whose env keywords default to those that its network was trained with.

    Attributes:
        policy: The policy's folder.
        sha256: The hash of its weights when it was opened, so that no evaluation is resumed with others.
        transfer: Run it even under a verifier or prior that it was not trained for.
    """

    env_defaults: ClassVar[Mapping[str, Any]] = {}  # A policy sees the candidates that it was trained on.

    policy: str
    sha256: str = ""
    transfer: bool = False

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
        """Refuse a world, verifier or prior other than the policy's. `prompt` is any that the simulator can draw."""
        self.info.world.check(WorldStamp.of(simulator, prompt), f"The policy {self.policy}")
        trained_for = self.info.trained_for(simulator.world.config)
        if not self.transfer and (
            difference := trained_for.difference(Objective.of(simulator).with_weights(simulator))
        ):
            raise SotoError(
                f"The policy {self.policy} was trained with {difference}, so it would steer by the wrong one. "
                "Use --agent beam, train a policy for this run, or accept that with --set transfer=true."
            )

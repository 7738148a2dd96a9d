"""Everything that decides a run's results, as a `--config` file holds it."""

from typing import Any

from pydantic import NonNegativeInt

from soto_agents.base import SearchAgent, check_budget
from soto_agents.registry import make_agent
from soto_env.errors import SotoError
from soto_env.search import Simulator
from soto_env.settings import Settings


class RunConfig(Settings):
    """A run.

    Attributes:
        settings: The agent's settings.
        env: The env's other keywords, such as `prior` and `schedule`.
    """

    world: str = "sprites"
    verifier: str | dict[str, Any] | list[Any] | None = None
    device: str | None = None
    agent: str = "beam"
    budget: float = 64
    seed: NonNegativeInt = 0
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    env: dict[str, Any] = {}  # noqa: RUF012

    def build(self) -> tuple[SearchAgent, Simulator]:
        """Return the agent and its simulator, having checked the settings and loaded no model."""
        check_budget(self.budget)
        if misplaced := sorted(self.env.keys() & {"world", "verifier", "device"}):
            raise SotoError(f"The setting {misplaced[0]!r} belongs at the top of the config, not under 'env'.")
        return make_agent(self.agent, **self.settings), Simulator(self.world, self.verifier, self.device, **self.env)

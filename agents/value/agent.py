"""The `learned` agent."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import NonNegativeFloat, PositiveInt

from soto_agents.best_of_n import BestOfN, best_drawn
from soto_agents.policies.saved import SavedAgent
from soto_agents.policy_files import Objective, load_network
from soto_agents.value.critic import Critic, Layout
from soto_agents.value.fitting import build_critic
from soto_agents.value.guide import Guide
from soto_agents.value.version1 import ValueNetwork, ValueShape
from soto_env.errors import SotoError
from soto_env.search import Simulator
from soto_env.search.config import MAX_CANDIDATES
from soto_env.settings import merge
from soto_env.tasks import Task
from soto_env.worlds.registry import read_world_config

SHIPPED = Path(__file__).parent / "shipped"

# The defaults for each kind of critic. A prior's unlikely tokens are new to the critic, so only a few are valued.
TOKEN_DEFAULTS = {"width": 8, "children": 8, "trust": 0.03, "jitter": 0.05, "env": {"coverage": 0.95}}
DIFFUSION_DEFAULTS = {"width": 1, "jitter": 0.0}  # Each beam costs a whole pass of the model.
UNIFORM_CHILDREN = 1024  # Without a prior, every token is as familiar as any other.


class Learned(SavedAgent):
    """Best-of-N over guided samples. Each is a beam search on a critic's predictions, with no image scored.

    The defaults below are for networks of format version 1. A newer critic brings those that suit its kind.

    Attributes:
        policy: The critic's folder, by default the one shipped for the world.
        width: About how many beams stand behind each sample. The exact number is whatever spends the budget.
        children: The candidates valued for each beam. It is at most the env's `num_candidates`.
        trust: The weight of the prior's log-probability beside the standardised value. It keeps the search among
            sequences like those that the critic has seen.
        jitter: The noise added to each value. It makes samples differ, and leaves close choices to chance.
    """

    name = "learned"
    env_defaults: ClassVar[Mapping[str, Any]] = {"num_candidates": MAX_CANDIDATES}

    policy: str = ""
    width: PositiveInt = 12
    children: PositiveInt = 16
    trust: NonNegativeFloat = 0.04
    jitter: NonNegativeFloat = 0.1

    def suits(self, simulator: Simulator) -> bool:
        """A shipped critic knows only its world's own weights, prior and verifier."""
        world = simulator.world.config
        if world.name not in _shipped():
            return False
        own, trained_for = read_world_config(world.name), self._saved(simulator).info.trained_for(world)
        same_models = (world.family, world.options) == (own.family, own.options)
        return same_models and not trained_for.difference(Objective.of(simulator))

    def defaults(self, simulator: Simulator) -> dict[str, Any]:
        saved = self._saved(simulator)
        kind: dict[str, Any] = {}
        if layout := saved._layout():
            kind = merge(DIFFUSION_DEFAULTS if layout.sample else TOKEN_DEFAULTS, {"env": {"schedule": "single"}})
            if saved.info.trained_for(simulator.world.config).prior == "uniform":
                kind["children"] = UNIFORM_CHILDREN
        return merge(kind, SavedAgent.defaults(saved, simulator), {"sha256": saved.sha256})

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> None:
        saved = self._saved(simulator)
        saved.check_world(simulator, tasks[0].prompt)
        critic = load_network(Path(saved.policy), saved._build, simulator.device)
        children = min(self.children, simulator.settings.num_candidates, simulator.world.token_space()[0])
        guide = Guide(critic, saved._reader(simulator), children, self.trust, self.jitter)
        guide, count = guide.plan(simulator, budget, self.width)
        if guide.children == 1:
            BestOfN().solve(simulator, tasks, budget, seed)
        else:
            simulator = simulator.variant(num_candidates=guide.children)
            best_drawn(count, guide, guide.widest(simulator), simulator, tasks, seed)

    def _saved(self, simulator: Simulator) -> Self:
        if self.policy and self.sha256:
            return self
        name = simulator.world.config.name
        if not self.policy and name not in _shipped():
            raise SotoError(
                f"No critic is shipped for the world {name!r}, only for {', '.join(_shipped())}. "
                "Train one with `soto train --config value --world WORLD`, and pass its folder as the agent."
            )
        return self.open(self.policy or SHIPPED / name, transfer=self.transfer)

    def _layout(self) -> Layout | None:
        """Return the critic's layout, or None for a network of format version 1."""
        if self.info.kind != "value":
            raise SotoError(f"The policy {self.policy} is not a critic. Pass its folder as the agent.")
        return None if self.info.format_version == 1 else Layout.parse(self.info.network)

    def _build(self) -> Critic:
        layout, world = self._layout(), self.info.world
        return build_critic(layout, world) if layout else ValueNetwork(ValueShape.parse(self.info.network), world)

    def _reader(self, simulator: Simulator) -> Simulator:
        """Under another verifier or prior, a critic still reads prompts through the encoders that it was trained on."""
        layout, own = self._layout(), self.info.trained_for(simulator.world.config)
        if layout is None or not own.difference(Objective.of(simulator)):
            return simulator
        verifier = own.verifier if layout.embedding else simulator.keywords["verifier"]
        return Simulator(simulator.world, verifier, prior=own.prior or simulator.settings.prior)


def _shipped() -> list[str]:
    return sorted(folder.name for folder in SHIPPED.iterdir())

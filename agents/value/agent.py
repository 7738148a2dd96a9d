"""The `learned` agent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from soto_agents.base import largest
from soto_agents.best_of_n import affordable, best_drawn, best_of
from soto_agents.policies.saved import SavedAgent
from soto_agents.policy_files import load_network
from soto_agents.value.network import ValueNetwork, ValueShape
from soto_env.errors import SotoError
from soto_env.randomness import normal
from soto_env.search import Answer, Simulator, State
from soto_env.search.config import MAX_CANDIDATES
from soto_env.tasks import Task
from soto_env.worlds.registry import read_world_config

SHIPPED = Path(__file__).parent / "shipped"


class Learned(SavedAgent):
    """Best-of-N over guided samples. Each is a beam search on a value network's predictions, with nothing decoded.

    Attributes:
        policy: The network's folder, by default the one shipped for the world.
        width: The beams behind each sample, at most `children`.
        children: The candidates valued for each beam. It is at most the env's `num_candidates`.
        trust: The weight of the prior's log-probability beside the standardised value. It keeps the search among
            sequences like those that the network has seen.
        jitter: The noise added to each value. Without it, the samples of all seeds would be nearly the same.
    """

    name = "learned"
    env_defaults: ClassVar[Mapping[str, Any]] = {"num_candidates": MAX_CANDIDATES}

    policy: str = ""
    width: PositiveInt = 12
    children: PositiveInt = 16
    trust: NonNegativeFloat = 0.04
    jitter: NonNegativeFloat = 0.1

    def suits(self, simulator: Simulator) -> bool:
        """A shipped network knows only its world's own weights, prior and verifier."""
        world = simulator.world
        if world.config.name not in {folder.name for folder in SHIPPED.iterdir()}:
            return False
        shipped = read_world_config(world.config.name)
        return (
            (world.config.family, world.config.options) == (shipped.family, shipped.options)
            and simulator.settings.prior == shipped.env.get("prior", "conditional")
            and world.describe_verifier(simulator.keywords["verifier"]) == world.describe_verifier(shipped.verifier)
        )

    def defaults(self, simulator: Simulator) -> dict[str, Any]:
        saved = self._saved(simulator)
        return SavedAgent.defaults(saved, simulator) | {"sha256": saved.sha256}

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> list[Answer]:
        saved = self._saved(simulator)
        saved.check_world(simulator, tasks[0].prompt)
        if saved.info.kind != "value":
            raise SotoError(f"The policy {saved.policy} is not a value network. Pass its folder as the agent.")
        shape = ValueShape.parse(saved.info.network)
        network = load_network(Path(saved.policy), lambda: ValueNetwork(shape, saved.info.world), simulator.device)
        children = min(self.children, simulator.settings.num_candidates)
        guide = _Guide(network, self.width, children, self.trust, self.jitter)

        def fits(guide: _Guide) -> bool:
            return simulator.costs.in_units(guide.cost(simulator)) <= budget

        # A short budget gives up beams, then children, and at last the network.
        guide = replace(guide, width=largest(lambda n: fits(replace(guide, width=n)), 1, guide.width))
        guide = replace(guide, children=largest(lambda n: fits(replace(guide, children=n)), 1, guide.children))
        if guide.children == 1:
            return best_of(1, simulator, tasks, seed)
        count = affordable(simulator, guide.cost(simulator), budget)
        return best_drawn(count, guide, guide.width, simulator.variant(num_candidates=guide.children), tasks, seed)

    def _saved(self, simulator: Simulator) -> Self:
        if self.policy:
            return self if self.sha256 else self.open(self.policy)
        name = simulator.world.config.name
        if name not in (shipped := {folder.name: folder for folder in SHIPPED.iterdir()}):
            raise SotoError(
                f"No value network is shipped for the world {name!r}, only for {', '.join(shipped)}. "
                "Train one with `soto train --config value`, and pass its folder as the agent."
            )
        return self.open(shipped[name])


@dataclass(frozen=True)
class _Guide:
    network: ValueNetwork
    width: int
    children: int
    trust: float
    jitter: float

    def __call__(self, simulator: Simulator, beams: State) -> State:
        """Take each empty prefix to one complete sequence."""
        prompts = simulator.embed_prompts([task.prompt for task in beams.tasks])
        size = len(beams)
        for _, length, _, kept in self._steps(simulator):
            proposal = simulator.propose(beams)
            stem = proposal.stem
            seen = prompts.repeat_interleave(len(beams) // size, 0)
            values = self._values(simulator, seen, stem.tokens[:, :length], proposal.tokens)
            simulator.ledger.charge(stem.accounts, self.network.flops(length, self.children))
            merits = values + self.trust * (stem.logprobs[:, None] + proposal.logprobs)
            merits = merits + self.jitter * normal(stem.keys, (self.children,))
            merits = merits.masked_fill(~proposal.mask[:, : self.children], -torch.inf).view(size, -1)
            # Where filtering leaves too few, a masked candidate stands in, and plays the first one again.
            best = merits.sort(descending=True, stable=True).indices[:, :kept]
            best = (best + torch.arange(size, device=best.device)[:, None] * merits.shape[1]).flatten()
            beams = simulator.advance(beams[best // self.children], best % self.children)
        return beams

    def cost(self, simulator: Simulator) -> float:
        """Return the most FLOPs that one guided sample takes, with its scoring."""
        costs, beams = simulator.costs, 1
        total = float(costs.score(simulator.schedule[-1]))
        for start, length, end, kept in self._steps(simulator):
            total += beams * (float(costs.prior(start, length + 1)) + self.network.flops(length, self.children))
            total, beams = total + kept * float(costs.prior(length + 1, end)), kept
        return total

    def _steps(self, simulator: Simulator) -> Iterator[tuple[int, int, int, int]]:
        """Yield each step's lengths at its start, at its choice and at its end, and the beams that it keeps."""
        for start, end in pairwise((0, *simulator.schedule)):
            length = start if simulator.settings.branch_at == "first" else end - 1
            yield start, length, end, 1 if end == simulator.schedule[-1] else min(self.width, self.children)

    def _values(self, simulator: Simulator, prompts: Tensor, prefixes: Tensor, candidates: Tensor) -> Tensor:
        length = prefixes.shape[1]
        tokens = torch.cat([prefixes, candidates], 1)
        positions = torch.arange(tokens.shape[1], device=tokens.device).clamp_max(length)
        terms = self.network.terms(prompts, positions[None], tokens, simulator.token_features(tokens))
        return self.network(prompts, terms[:, :length].sum(1, keepdim=True) + terms[:, length:])[..., 0]

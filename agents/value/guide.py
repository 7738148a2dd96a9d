"""A beam search on a critic's values, which decodes no image, and how it is sized from a budget."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from soto_agents.base import largest
from soto_agents.best_of_n import affordable
from soto_agents.value.critic import Critic
from soto_env.randomness import normal
from soto_env.search import Simulator, State

MAX_WIDENING = 4  # Where beams are nearly free, what a budget has left over would buy more of them than memory holds.


@dataclass(frozen=True)
class Guide:
    """Draws one sample for each empty prefix. `Learned` describes `children`, `trust` and `jitter`.

    Attributes:
        reader: The simulator in which the critic reads tasks, with the verifier and prior of its training.
        extra: The beams beyond one a step. They are dealt to the steps in turns, early steps first.
    """

    critic: Critic
    reader: Simulator
    children: int
    trust: float
    jitter: float
    extra: int = 0

    def __call__(self, simulator: Simulator, beams: State) -> State:
        size, memory = len(beams), self.critic.start(self.reader, beams.tasks)
        for previous, length, kept in self._steps(simulator):
            simulator.ledger.charge(beams.accounts, self.critic.flops(previous, length, self.children))
            proposal = simulator.propose(beams)
            values, memory = self.critic.values(simulator, memory, proposal, previous, length)
            merits = values + self.trust * (proposal.stem.logprobs[:, None] + proposal.logprobs)
            merits = merits + self.jitter * normal(proposal.stem.keys, (self.children,))
            merits = merits.masked_fill(~proposal.mask[:, : self.children], -torch.inf).view(size, -1)
            # Where filtering leaves too few, a masked candidate stands in, and plays the first one again.
            best = merits.sort(descending=True, stable=True).indices[:, :kept]
            best = (best + torch.arange(size, device=best.device)[:, None] * merits.shape[1]).flatten()
            parents = best // self.children
            beams, memory = simulator.advance(beams[parents], best % self.children), [part[parents] for part in memory]
        return simulator.complete(beams) if len(self._lengths(simulator)) < len(simulator.schedule) else beams

    def plan(self, simulator: Simulator, budget: float, width: int) -> tuple["Guide", int]:
        """Return the guide and the number of samples that spend a budget, at about `width` beams a sample.

        A short budget gives up beams, then children. If even two children are too many, the guide has one.
        """

        def fits(count: int, **changes: Any) -> bool:
            return simulator.costs.in_units(count * replace(self, **changes).cost(simulator)) <= budget

        if not fits(1):
            return replace(self, children=largest(lambda n: fits(1, children=n), 1, self.children)), 1
        choices = max(len(self._lengths(simulator)) - 1, 0)
        wanted = replace(self, extra=(width - 1) * choices).cost(simulator)
        nearest = affordable(simulator, wanted, budget + wanted / simulator.costs.unit / 2)
        count = affordable(simulator, self.cost(simulator), budget, nearest)
        extra = largest(lambda n: fits(count, extra=n), 0, (MAX_WIDENING * width - 1) * choices)
        return replace(self, extra=extra), count

    def cost(self, simulator: Simulator) -> float:
        """Return the most FLOPs that one sample takes, with its scoring."""
        price, beams = simulator.price(np.array((0, *simulator.schedule))), 1
        total = float(price.finish[len(self._lengths(simulator))])
        for step, (previous, length, kept) in enumerate(self._steps(simulator)):
            total += beams * (price.propose[step] + self.critic.flops(previous, length, self.children))
            total, beams = total + kept * price.advance[step], kept
        return float(total)

    def widest(self, simulator: Simulator) -> int:
        """Return the most beams that one sample holds at once."""
        return max((kept for _, _, kept in self._steps(simulator)), default=1)

    def _steps(self, simulator: Simulator) -> Iterator[tuple[int, int, int]]:
        """For each guided step, yield the lengths at the last choice and at its own, and the beams that it keeps."""
        lengths, kept = self._lengths(simulator), 1
        share, rest = divmod(self.extra, max(len(lengths) - 1, 1))
        for step, (previous, length) in enumerate(pairwise((-1, *lengths))):
            kept = 1 if length == lengths[-1] else min(1 + share + (step < rest), kept * self.children)
            yield previous, length, kept

    def _lengths(self, simulator: Simulator) -> list[int]:
        """Return the prefix's length at each choice within the critic's horizon."""
        first = simulator.settings.branch_at == "first"
        lengths = [start if first else end - 1 for start, end in pairwise((0, *simulator.schedule))]
        return [length for length in lengths if self.critic.horizon is None or length < self.critic.horizon]

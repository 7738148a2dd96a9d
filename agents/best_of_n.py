"""Best-of-N sampling, and plain sampling as its smallest case."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from pydantic import PositiveInt

from soto_agents.base import SearchAgent, Trace, largest
from soto_env.randomness import derive_seeds
from soto_env.search import Answer, Simulator, State
from soto_env.tasks import Task


class BestOfN(SearchAgent):
    """Score independent samples and keep the best. Each has its own seed, so this searches over decoder noise too.

    Attributes:
        samples: The most samples to draw, by default as many as the budget buys.
    """

    name = "best-of-n"

    samples: PositiveInt | None = None

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> list[Answer]:
        costs, end = simulator.costs, simulator.schedule[-1]
        each = float(costs.grow(0, end) + costs.score(end))
        return best_of(affordable(simulator, each, budget, self.samples), simulator, tasks, seed)


class Direct(SearchAgent):
    """Draw one sample from the prior: generation without search. It is best-of-N's first sample, and costs 1."""

    name = "direct"

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> list[Answer]:
        return best_of(1, simulator, tasks, seed)


def affordable(simulator: Simulator, flops: float, budget: float, most: int | None = None) -> int:
    """Return how many samples of this cost the budget buys, from 1 to `most`."""
    # The default bound only binds when samples are nearly free, as under a verifier that needs no decode.
    return largest(lambda n: simulator.costs.in_units(n * flops) <= budget, 1, most or int(64 * budget))


def best_of(count: int, simulator: Simulator, tasks: Sequence[Task], seed: int) -> list[Answer]:
    """Answer each task with the best of `count` plain samples."""
    return best_drawn(count, _sample, 1, simulator.variant(num_candidates=1), tasks, seed)


def best_drawn(
    count: int,
    draw: Callable[[Simulator, State], State],
    width: int,
    simulator: Simulator,
    tasks: Sequence[Task],
    seed: int,
) -> list[Answer]:
    """Answer each task with the best of `count` samples. `draw` completes empty prefixes, in `width` rows each."""
    roots = simulator.start(tasks, seed)
    places = torch.arange(len(tasks) * count, device=simulator.device)
    owners, turns = places // count, places % count
    seeds = torch.where(turns == 0, roots.seeds[owners], derive_seeds(roots.seeds[owners], turns))

    parts, scores = [], []
    for rows in places.split(max(simulator.memory.batch(simulator.world.config.max_rows) // width, 1)):
        state = draw(simulator, simulator.reseed(roots[owners[rows]], seeds[rows]))
        state = replace(state, cache=None)  # Finished samples need not hold on to the prior's memory.
        parts.append(state)
        scores.append(simulator.evaluate(state))

    samples, trace = simulator.join(parts), Trace(tasks)
    order, ranks = simulator.order(torch.cat([part.members for part in scores]), owners)
    best, totals = order[ranks == 0], torch.cat([part.total for part in scores])
    nodes = trace.add(samples, samples.lengths, totals, owners, torch.full_like(owners, -1), best)
    return trace.answers(simulator, samples[best], nodes[best])


def _sample(simulator: Simulator, state: State) -> State:
    for _ in simulator.schedule:
        state = simulator.advance(state, torch.zeros_like(state.lengths))
    return state

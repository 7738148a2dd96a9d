"""Best-of-N sampling, and plain sampling as its smallest case."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from pydantic import PositiveInt

from soto_agents.base import SearchAgent, largest
from soto_env.randomness import derive_seeds
from soto_env.search import Simulator, State
from soto_env.tasks import Task


class BestOfN(SearchAgent):
    """Score independent samples and keep the best. Each has its own seed, so this searches over decoder noise too.

    Attributes:
        samples: The most samples to draw, by default as many as the budget buys.
    """

    name = "best-of-n"

    samples: PositiveInt | None = None

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> None:
        best_of(affordable(simulator, float(simulator.price(0).finish), budget, self.samples), simulator, tasks, seed)


class Direct(SearchAgent):
    """Draw one sample from the prior: generation without search. It is best-of-N's first sample, and costs 1."""

    name = "direct"

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> None:
        best_of(1, simulator, tasks, seed)


def affordable(simulator: Simulator, flops: float, budget: float, most: int | None = None) -> int:
    """Return how many samples of this cost the budget buys, from 1 to `most`."""
    # The default bound only binds when samples are nearly free, as under a verifier that needs no decode.
    return largest(lambda n: simulator.costs.in_units(n * flops) <= budget, 1, most or int(64 * budget))


def best_of(count: int, simulator: Simulator, tasks: Sequence[Task], seed: int) -> None:
    """Score `count` plain samples of each task."""
    best_drawn(count, Simulator.complete, 1, simulator.variant(num_candidates=1), tasks, seed)


def best_drawn(
    count: int,
    draw: Callable[[Simulator, State], State],
    width: int,
    simulator: Simulator,
    tasks: Sequence[Task],
    seed: int,
) -> None:
    """Score `count` samples of each task. `draw` completes empty prefixes, in `width` rows each."""
    roots = simulator.start(tasks, seed)
    most = max(simulator.memory.batch(simulator.world.config.max_rows) // width, 1)
    for turns in _rounds(count, most, simulator.stops_early):
        live, size = np.flatnonzero(simulator.left(roots) > 0), most // len(turns)
        for start in range(0, len(live), size):
            starts = roots[live[start : start + size].repeat(len(turns))]
            turn = starts.seeds.new_tensor(turns).repeat(len(starts) // len(turns))
            seeds = torch.where(turn == 0, starts.seeds, derive_seeds(starts.seeds, turn))
            # Finished samples need not hold on to the prior's memory while they are scored.
            simulator.evaluate(replace(draw(simulator, simulator.reseed(starts, seeds)), cache=None))


def _rounds(count: int, most: int, gradual: bool) -> Iterator[range]:
    """Split a task's samples into rounds. Gradual rounds start with single samples, and grow with the total."""
    done = 0
    while done < count:
        size = min(max(done // 4, 1) if gradual else count, most, count - done)
        yield range(done, done + size)
        done += size

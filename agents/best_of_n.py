"""Best-of-N sampling, and plain sampling as its smallest case."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from soto_agents.base import SearchAgent, largest
from soto_env.randomness import derive_seeds
from soto_env.search import Simulator, State
from soto_env.tasks import Task

Draw = Callable[[Simulator, State], State]

MAX_SAMPLES_A_UNIT = 64  # It only binds when samples are nearly free, as under a verifier that needs no decode.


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
    return largest(lambda n: simulator.costs.in_units(n * flops) <= budget, 1, most or int(MAX_SAMPLES_A_UNIT * budget))


def best_of(count: int, simulator: Simulator, tasks: Sequence[Task], seed: int) -> None:
    """Score `count` plain samples of each task."""
    best_drawn(count, Simulator.complete, 1, simulator.variant(num_candidates=1), tasks, seed)


def best_drawn(count: int, draw: Draw, width: int, simulator: Simulator, tasks: Sequence[Task], seed: int) -> None:
    """Score `count` samples of each task. `draw` completes empty prefixes, in `width` rows each."""
    _score_samples(simulator, simulator.start(tasks, seed), np.full(len(tasks), count), draw, width)


def sample_rest(simulator: Simulator, tasks: Sequence[Task], seed: int, first: int = 1) -> None:
    """Spend what is left of each task's budget on plain samples: best-of-N's, from its `first`."""
    simulator = simulator.variant(num_candidates=1)
    roots, each = (
        simulator.start(tasks, seed),
        max(simulator.price(0).finish, simulator.costs.unit / MAX_SAMPLES_A_UNIT),
    )
    _score_samples(simulator, roots, (simulator.left(roots) // each).astype(int), Simulator.complete, 1, first)


def sample_seeds(roots: State, turns: np.ndarray) -> Tensor:
    """Return the seed of each root's `turns`-th sample. Sample 0 keeps the search's own seed."""
    index = roots.seeds.new_tensor(turns)
    return torch.where(index == 0, roots.seeds, derive_seeds(roots.seeds, index))


def _score_samples(
    simulator: Simulator, roots: State, counts: np.ndarray, draw: Draw, width: int, first: int = 0
) -> None:
    most, done = max(simulator.memory.batch(simulator.world.config.max_rows) // width, 1), 0
    while len(live := np.flatnonzero((counts > done) & (simulator.left(roots) > 0))):
        # A search that may stop early starts with single samples, and its rounds grow with their total.
        size = min(max(done // 4, 1) if simulator.stops_early else counts.max(), most)
        for start in range(0, len(live), most // size):
            some = live[start : start + most // size]
            owners, turns = np.nonzero(done + np.arange(size) < counts[some, None])
            starts = roots[some[owners]]
            starts = simulator.reseed(starts, sample_seeds(starts, first + done + turns))
            # Finished samples need not hold on to the prior's memory while they are scored.
            simulator.evaluate(replace(draw(simulator, starts), cache=None))
        done += size

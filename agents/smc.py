"""Sequential Monte Carlo, as in Feynman-Kac steering (Singhal et al. 2025, arXiv:2501.06848)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from soto_agents.base import SearchAgent, largest
from soto_agents.best_of_n import best_of, sample_rest, sample_seeds
from soto_env.randomness import uniform
from soto_env.search import Simulator, State
from soto_env.tasks import Task

MAX_PARTICLES = 16_384


class SMC(SearchAgent):
    """Grow particles from the prior, and after each step resample them by how much their scores rose.

    With a fixed `strength` the weighted particles converge to prior(x) * exp(strength * score(x)).

    Attributes:
        particles: The most particles, by default as many as the budget buys.
        strength: The inverse temperature, in the verifier's units. By default each step chooses it from `pressure`.
        pressure: That inverse temperature times the standard deviation of the step's scores.
        preview: How the decodes before the last step differ from a full one, such as `{steps: 1}`.
    """

    name = "smc"

    particles: PositiveInt | None = None
    strength: NonNegativeFloat | None = None
    pressure: NonNegativeFloat = 3.0
    preview: dict[str, Any] | None = None

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> None:
        simulator = simulator.variant(num_candidates=1)
        previews = simulator.price([0, *simulator.schedule[:-1]], self.preview).score[:-1]
        each, most = float(simulator.price(0).finish + previews.sum()), self.particles or MAX_PARTICLES
        count = largest(lambda n: simulator.costs.in_units(n * each) <= budget, 1, most)
        if count == 1:  # One particle is never resampled, so it needs no scores on the way.
            best_of(1, simulator, tasks, seed)
        else:
            simulator.memory.check(len(tasks) * count, "the budget")
            self.sample(simulator, tasks, count, seed)
        if count < most:
            sample_rest(simulator, tasks, seed, first=count)

    def sample(self, simulator: Simulator, tasks: Sequence[Task], count: int, seed: int) -> tuple[State, Tensor]:
        """Return `count` finished particles for each task, one task's after another's, and their weights [T, count]."""
        owners, turns = np.divmod(np.arange(len(tasks) * count), count)
        roots = simulator.start(tasks, seed)[owners]
        state, groups = simulator.reseed(roots, sample_seeds(roots, turns)), roots.seeds.new_tensor(owners)
        potentials = torch.zeros_like(state.logprobs)  # The log of what each particle has been favoured by so far.
        for length in simulator.schedule:
            state, last = simulator.advance(state, np.zeros_like(owners)), length == simulator.schedule[-1]
            scores = simulator.merits(simulator.evaluate(state, None if last else self.preview).members, groups)
            before, potentials = potentials, self._potentials(scores.view(-1, count)).flatten()
            weights = (potentials - before).view(-1, count).softmax(1)
            if not last:
                rows = _resample(weights, uniform(state.keys[::count]))
                # Copies of one particle would draw the same tokens from here on.
                state, potentials = simulator.rekey(state[rows], turns.tolist()), potentials[rows]
        return state, weights

    def _potentials(self, scores: Tensor) -> Tensor:
        centred = scores - scores.mean(1, keepdim=True)
        if self.strength is not None:
            return self.strength * centred
        return self.pressure * centred / scores.std(1, keepdim=True).clamp_min(1e-12)


def _resample(weights: Tensor, offsets: Tensor) -> Tensor:
    """Systematic resampling of each row of `weights` [T, n], from one uniform number each. Return flat indices."""
    tasks, count = weights.shape
    points = (offsets[:, None] + torch.arange(count, device=weights.device)) / count
    picked = torch.searchsorted(weights.cumsum(1), points).clamp_max(count - 1)
    return (picked + count * torch.arange(tasks, device=weights.device)[:, None]).flatten()

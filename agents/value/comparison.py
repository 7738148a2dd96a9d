"""Compares a trained agent with the untrained ones on held-out prompts. It reads the verifier, never the judge."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import NonNegativeInt

from soto_agents.base import SearchAgent
from soto_agents.registry import make_agent
from soto_agents.training import Progress
from soto_env.evaluation.batches import split_batches
from soto_env.evaluation.intervals import estimate_mean
from soto_env.search import Simulator
from soto_env.settings import Settings
from soto_env.tasks import Task

MAX_SHARE = 0.25


class Comparison(Settings):
    """The comparison that ends a training.

    Attributes:
        prompts: How many prompts, spread evenly over the list, are kept out of training. At most a quarter are.
        agents: The untrained agents, each with its world's settings.
    """

    prompts: NonNegativeInt = 32
    budget: float = 16
    agents: tuple[str, ...] = ("best-of-n", "beam", "halving")

    def split(self, tasks: Sequence[Task]) -> tuple[Sequence[Task], Sequence[Task]]:
        """Return the tasks to train on, and those held out."""
        distinct = list(dict.fromkeys(task.prompt for task in tasks))
        count = min(self.prompts, int(MAX_SHARE * len(distinct)))
        held = {distinct[turn * len(distinct) // count] for turn in range(count)}
        held_out = {task.prompt: task for task in tasks if task.prompt in held}
        return [task for task in tasks if task.prompt not in held], list(held_out.values())

    def run(
        self, agent: SearchAgent, simulator: Simulator, tasks: Sequence[Task], seed: int, progress: Progress
    ) -> dict[str, Any]:
        """Return each agent's mean score, and a verdict in words."""

        def scores(name: str, agent: SearchAgent) -> np.ndarray:
            batches = split_batches(dict(enumerate(tasks)), simulator.world.config.max_rows, self.budget)
            found: list[float] = []
            for batch in batches:
                progress(len(found), len(tasks), f"comparing on held-out prompts: {name}")
                found += [answer.score for answer in agent.search(simulator, list(batch.values()), self.budget, seed)]
            return np.array(found)

        own, rivals = scores("learned", agent), {name: scores(name, make_agent(name)) for name in self.agents}
        best = max(rivals, key=lambda name: rivals[name].mean())
        return {
            "scores": {name: float(values.mean()) for name, values in ({"learned": own} | rivals).items()},
            "verdict": verdict(own, rivals[best], best, self.budget),
        }


def verdict(own: np.ndarray, rival: np.ndarray, name: str, budget: float) -> str:
    """Say whether the scores `own` beat the `rival` agent's on the same prompts."""
    gains = own - rival
    low, high = estimate_mean(gains, range(len(gains))).interval or (0, 0)
    outcome = "LOST to" if gains.mean() < 0 else "beat" if low > 0 else "did not clearly beat"
    interval = f" (95% interval of the gain: {low:.3g} to {high:.3g})" if len(gains) > 1 else ""
    return (
        f"The learned agent {outcome} {name}, the best untrained agent, at budget {budget:g} on {len(gains)} held-out "
        f"prompts: score {own.mean():.4g} against {rival.mean():.4g}{interval}."
    )

"""What agents share: settings with a world's defaults, sizing from a budget, and the record of a search."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from soto_agents.recorder import recording
from soto_env.errors import SotoError
from soto_env.isolation import isolated
from soto_env.search import Answer, Node, Simulator, State, run_search
from soto_env.search.budgets import MAX_BUDGET, check_budget
from soto_env.search.config import EnvSettings
from soto_env.settings import Settings, merge
from soto_env.tasks import Task

__all__ = ["MAX_BUDGET", "SearchAgent", "Trace", "check_budget", "largest", "merits_of"]


class SearchAgent(Settings):
    """An agent is its settings. Those left unset come from the world's YAML file, under the agent's name.

    Attributes:
        name: The key of the agent's settings in a world's YAML file.
        env_defaults: The class's own defaults for env keywords. Every other source of settings wins over them.
        env: Env keywords that suit the agent, such as `schedule`. Keywords given to the env itself win.
        record: A folder to which every search adds its scored nodes.
    """

    name: ClassVar[str] = ""
    env_defaults: ClassVar[Mapping[str, Any]] = {"coverage": 0.95}

    env: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    record: str | None = None

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SotoError(f"For the agent {type(self).__name__}: {self._refusal(error)}") from None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        return cls(**values)

    @isolated
    def search(self, env: Any, tasks: Iterable[Task | str], budget: float = 64, seed: int = 0) -> list[Answer]:
        """Answer each task within `budget`. `env` is a `Simulator` or one of our envs, whose episode is left alone."""
        check_budget(budget)
        if isinstance(tasks, str | Task):
            raise SotoError(f"Expected a list of prompts, got one {'string' if isinstance(tasks, str) else 'task'}.")
        simulator = getattr(getattr(env, "unwrapped", None), "simulator", env)
        if not isinstance(simulator, Simulator):
            raise SotoError(f"Expected a Simulator, or an env from gym.make or gym.make_vec, got {env!r:.80}.")
        given = [task if isinstance(task, Task) else Task(task) for task in tasks]
        simulator.prepare(given)
        agent, simulator = self.resolve(simulator)
        with recording(Path(self.record), simulator, given) if self.record else nullcontext():
            return run_search(agent.solve, simulator, given, budget, seed)

    def resolve(self, simulator: Simulator) -> tuple[Self, Simulator]:
        """Return the agent and the simulator with every setting filled in, loading no model.

        From weakest to strongest: `env_defaults`, the world's settings for the env, `defaults`, this agent's own
        settings, and the env's keywords. Resolving the result again changes nothing.
        """
        world, keywords = simulator.world.config, simulator.given
        # The defaults depend on the prior, which this agent's own settings may choose.
        defaults = self.defaults(simulator.variant(**merge(self.env, keywords)))
        agent = self.parse(merge(defaults, self))
        settings = EnvSettings.resolve(world, agent.env, keywords, defaults=self.env_defaults)
        return agent, simulator.variant(**dict(settings))

    def suits(self, simulator: Simulator) -> bool:
        """Return whether this agent can be the default for a simulator. It loads no model."""
        return True

    def defaults(self, simulator: Simulator) -> dict[str, Any]:
        """Return the settings that suit a simulator."""
        return simulator.world.config.agents.get(self.name, {})

    @abstractmethod
    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> list[Answer] | None:
        """Do the search, with the settings resolved. Return nothing to answer with the best finished image scored."""


class Trace:
    """Builds answers from the rows that an agent picks, for one that does not want the best scored image."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks
        self._nodes: list[list[Node]] = [[] for _ in tasks]

    def add(
        self, seen: State, lengths: Tensor, scores: Tensor, owners: Tensor, parents: Tensor, kept: Tensor
    ) -> Tensor:
        """Record the rows of `seen` and return their indices [B], for their children to name as `parents`.

        `owners` [B] indexes the tasks, `lengths` [B] leaves out any lookahead, and `kept` lists the surviving rows.
        """
        survives = torch.zeros_like(seen.done).index_fill(0, kept, True)
        columns = (owners, parents, seen.seeds, seen.tokens, seen.lengths, lengths, scores, survives)
        indices = []
        for owner, parent, seed, tokens, end, *rest in zip(*(column.tolist() for column in columns), strict=True):
            indices.append(len(self._nodes[owner]))
            self._nodes[owner].append(Node(parent, seed % 2**64, tuple(tokens[:end]), *rest))
        return owners.new_tensor(indices)

    def answers(self, simulator: Simulator, best: State, nodes: Tensor) -> list[Answer]:
        """Return the answers, given each task's winning row and its index [T] in the trace."""
        settings = simulator.keywords | simulator.settings.model_dump(mode="json")
        rows = zip(self._tasks, self._nodes, nodes.tolist(), best.actions.tolist(), simulator.spent(best), strict=True)
        return [
            Answer(
                task=task,
                tokens=trace[index].tokens,
                score=trace[index].score,
                spent=spent,
                seed=trace[index].seed,
                actions=tuple(action for action in actions if action >= 0),
                settings=settings,
                trace=tuple(trace),
            )
            for task, trace, index, actions, spent in rows
        ]


def merits_of(simulator: Simulator, members: list[list[float]]) -> np.ndarray:
    """Return the numbers by which one task's candidates compare, given each one's `Scores.members`."""
    scores = torch.tensor(members, device=simulator.device)
    return simulator.merits(scores, scores.new_zeros(len(scores), dtype=torch.long)).cpu().numpy()


def largest(fits: Callable[[int], bool], low: int, high: int) -> int:
    """Return the largest size up to `high` that fits, by bisection, or else `low`."""
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low

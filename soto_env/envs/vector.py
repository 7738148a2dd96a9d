"""The two envs as natively batched vector envs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from soto_env.envs.batched import BatchedEnv, Rows
from soto_env.envs.memory import check_memory
from soto_env.envs.observations import (
    Observation,
    frontier_space,
    observation_space,
    observe_prompts,
    observe_start,
    observe_trees,
    step_prefixes,
)
from soto_env.search import Answer, State
from soto_env.search.frontier import Frontier, FrontierSettings, Tree
from soto_env.tasks import Task


class TokensVectorEnv(BatchedEnv[State]):
    """`num_envs` episodes of `TokensEnv`, which documents them."""

    @property
    def state(self) -> State:
        """The current prefixes, to plan from."""
        return self._current.state

    def _setup(self, task: Task) -> spaces.Dict:
        space = observation_space(self.simulator, task)
        check_memory(self.simulator, space, self.num_envs, 1, "num_envs or num_candidates")
        return space

    def _start(self, tasks: Sequence[Task], seeds: Tensor) -> Rows[State]:
        state = self.simulator.start(tasks, seeds)
        seen = observe_start(self.simulator, state)
        return Rows(state, seen, np.zeros(len(tasks), bool), np.zeros(len(tasks)))

    def _advance(self, state: State, observation: Observation, actions: np.ndarray) -> Rows[State]:
        state, seen = step_prefixes(self.simulator, state, observation, actions)
        return Rows(state, seen, state.done.cpu().numpy(), seen["score"][:, 0].astype(np.float64))

    def _join(self, states: Sequence[State]) -> State:
        return self.simulator.join(states)

    def _shown(self) -> State:
        return self.state


class SearchVectorEnv(BatchedEnv[np.ndarray]):
    """`num_envs` episodes of `SearchEnv`, which documents them."""

    _keywords = (*BatchedEnv._keywords, *FrontierSettings.model_fields)

    def __init__(self, num_envs: int = 1, **keywords: Any) -> None:
        self.settings, others = FrontierSettings.split(keywords)
        super().__init__(num_envs, **others)

    def answers(self) -> list[Answer | None]:
        """Return each row's best finished prefix so far, if it has one."""
        rows = zip(self._current.state, self._current.prompt_ids, strict=True)
        return [None if tree.answer is None else self.frontier.answer(tree, self.tasks[i]) for tree, i in rows]

    def _setup(self, task: Task) -> spaces.Dict:
        self.simulator.memory.check(self.num_envs * self.settings.frontier_size, "num_envs or frontier_size")
        self.frontier = Frontier(self.simulator, self.settings, self.feedback)
        space, nodes = frontier_space(self.frontier, task), min(self.frontier.size, self.frontier.max_steps + 1)
        check_memory(self.simulator, space, self.num_envs, nodes, "num_envs, frontier_size or num_candidates")
        return space

    def _start(self, tasks: Sequence[Task], seeds: Tensor) -> Rows[np.ndarray]:
        rows = self._rows(self.frontier.start(tasks, seeds))
        return replace(
            rows, observation=rows.observation | {"prompt_embedding": observe_prompts(self.simulator, tasks)}
        )

    def _advance(self, state: np.ndarray, observation: Observation, actions: np.ndarray) -> Rows[np.ndarray]:
        rows = self._rows(trees := self.frontier.step(state.tolist(), actions))
        if self.feedback:
            rows.observation["feedback"] = np.fromiter((tree.feedback for tree in trees), object)
        return rows

    def _join(self, states: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(states)

    def _shown(self) -> State:
        shown = [tree.root if tree.answer is None else tree.answer for tree in self._current.state]
        return self.simulator.join([replace(state, cache=None, proposal=None) for state in shown])

    def _rows(self, trees: Sequence[Tree]) -> Rows[np.ndarray]:
        done = np.array([tree.done for tree in trees])
        earned = np.array([tree.score - self.settings.price * self.frontier.spent(tree) for tree in trees])
        if self.simulator.settings.reward == "final":
            earned = np.where(done, earned, 0.0)
        return Rows(np.array(trees), observe_trees(self.frontier, trees), done, earned)

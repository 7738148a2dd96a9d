"""Any function from observations to actions, as an agent."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from gymnasium import spaces
from pydantic import NonNegativeFloat, PositiveInt
from torch.utils.flop_counter import FlopCounterMode

from soto_agents.base import SearchAgent
from soto_agents.best_of_n import affordable, best_drawn
from soto_env.envs.observations import (
    Observation,
    frontier_space,
    observation_space,
    observe_prompts,
    observe_start,
    observe_trees,
    step_prefixes,
)
from soto_env.errors import SotoError
from soto_env.randomness import prompt_key
from soto_env.search import Answer, Simulator, State
from soto_env.search.frontier import Frontier, FrontierSettings
from soto_env.settings import merge
from soto_env.tasks import Task


class PolicyAgent(SearchAgent):
    """Let a policy play an env's episodes: `PolicyAgent(lambda obs: obs["candidate_logprobs"].argmax(1))`.

    In `SoTo/Tokens-v0` it plays as many episodes as the budget buys, and the best one is the answer. In
    `SoTo/Search-v0` it plays one. The global generators of torch, NumPy and Python are seeded for each task and
    then restored, so a policy that samples from them gives the same answer in any batch and on any worker.

    Attributes:
        policy: A function from a batch of observations, as `gym.make_vec` gives them, to a batch of actions. Or an
            SB3 model, whose spaces then set `env_id`, `num_candidates`, `stop_action`, `observe` and `frontier_size`.
        env_id: The env that the policy plays. Its keywords go in `env`.
        frontier: The keywords that only `SoTo/Search-v0` takes, such as `frontier_size`.
        samples: The most episodes of `SoTo/Tokens-v0`.
        flops: The cost of one action, by default what torch counts in one call on an observation of zeros.
        deterministic: Whether an SB3 model takes its likeliest action.
    """

    name = "policy"
    env_defaults: ClassVar[Mapping[str, Any]] = {}  # A policy gets the plain env, on which it was trained.

    policy: Any
    env_id: Literal["SoTo/Tokens-v0", "SoTo/Search-v0"] = "SoTo/Tokens-v0"
    frontier: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    samples: PositiveInt | None = None
    flops: NonNegativeFloat | None = None
    deterministic: bool = True

    def __init__(self, policy: Any = None, **settings: Any) -> None:
        if not (callable(policy) or hasattr(policy, "predict")):
            raise SotoError(
                f"A policy is a function from observations to actions, or an SB3 model; got {policy!r:.80}."
            )
        super().__init__(policy=policy, **settings)

    def defaults(self, simulator: Simulator) -> dict[str, Any]:
        return merge(super().defaults(simulator), _settings_of(getattr(self.policy, "observation_space", None)))

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> list[Answer] | None:
        answers = []
        for task in tasks:
            with _seeded((seed + prompt_key(task.prompt)) % 2**32):
                if self.env_id == "SoTo/Search-v0":
                    answers.append(self._steer(simulator, task, budget, seed))
                else:
                    self._sample(simulator, task, budget, seed)
        return answers or None

    def _sample(self, simulator: Simulator, task: Task, budget: float, seed: int) -> None:
        space = observation_space(simulator, simulator.prepare([task])[0])
        thinking = self._thinking(simulator, space)
        each = _episode_flops(simulator) + thinking * len(simulator.schedule)
        if (needed := simulator.costs.in_units(each)) > budget:
            raise SotoError(
                f"One episode of the policy costs {needed:.3f}, and the budget is {budget:g}. If it does not read "
                "the score, env={'reward': 'final'} spares a decode at every step."
            )

        def draw(simulator: Simulator, state: State) -> State:
            seen, ended = _blank(space, len(state)) | observe_start(simulator, state), []
            for length in simulator.schedule:
                simulator.ledger.charge(state.accounts, thinking)
                actions = self._act(simulator, space, seen)
                # `best_drawn` scores the finished prefixes, so a last step must not.
                ends = (actions == simulator.settings.num_candidates) | (length == simulator.schedule[-1])
                if ends.any():
                    ended.append(simulator.advance(state[ends], actions[ends]))
                if ends.all():
                    break
                seen = {name: values[~ends] for name, values in seen.items()}
                state, seen = step_prefixes(simulator, state[~ends], seen, actions[~ends])
            return simulator.join(ended)

        best_drawn(affordable(simulator, each, budget, self.samples), draw, 1, simulator, [task], seed)

    def _steer(self, simulator: Simulator, task: Task, budget: float, seed: int) -> Answer:
        settings = self.frontier | {"budget": budget}
        space = frontier_space(Frontier(simulator, FrontierSettings.parse(settings)), simulator.prepare([task])[0])
        frontier = Frontier(
            simulator, FrontierSettings.parse(settings | {"step_flops": self._thinking(simulator, space)})
        )
        trees, prompt = frontier.start([task], seed), {"prompt_embedding": observe_prompts(simulator, [task])}
        while not trees[0].done:
            trees = frontier.step(trees, self._act(simulator, space, observe_trees(frontier, trees) | prompt))
        return frontier.answer(trees[0], task)

    def _act(self, simulator: Simulator, space: spaces.Dict, seen: Observation) -> np.ndarray:
        """Ask the policy. As in the env, a masked action plays the first legal one."""
        legal = seen["action_mask"].astype(bool)
        actions = self._function()({name: seen[name].astype(part.dtype) for name, part in space.items()})
        actions = simulator.check_actions(actions, *legal.shape)
        allowed = legal[np.arange(len(legal)), actions]
        if simulator.settings.on_masked == "raise" and not allowed.all():
            raise SotoError(f"The policy's action {actions[~allowed][0]} is masked.")
        return np.where(allowed, actions, legal.argmax(1))

    def _function(self) -> Callable[[Observation], Any]:
        if not hasattr(self.policy, "predict"):
            return self.policy
        masks = "action_masks" in inspect.signature(self.policy.predict).parameters

        def predict(seen: Observation) -> Any:
            extra = {"action_masks": seen["action_mask"].astype(bool)} if masks else {}
            return self.policy.predict(seen, deterministic=self.deterministic, **extra)[0]

        return predict

    def _thinking(self, simulator: Simulator, space: spaces.Dict) -> float:
        """Return the FLOPs of one action."""
        if self.flops is not None:
            return self.flops
        seen = _blank(space, 1)
        for name in seen.keys() & {"action_mask", "node_mask"}:
            seen[name][:] = 1
        with FlopCounterMode(display=False) as counter:
            self._act(simulator, space, seen)
        return counter.get_total_flops()


def _episode_flops(simulator: Simulator) -> float:
    """Return the most that the env charges for an episode of `SoTo/Tokens-v0`."""
    settings, price = simulator.settings, simulator.price([0, *simulator.schedule[:-1]])
    previews = "candidate_scores" in settings.observe
    total = price.total(1, 1, scored=False).sum() + price.score.max()
    if previews:
        total += price.total(0, settings.num_candidates).sum()
    elif settings.reward == "delta":
        total += price.score[:-1].sum()
    # Pixels come with a score, if that is paid for by decoding an image.
    if "pixels" in settings.observe and (previews or settings.reward == "final"):
        total += simulator.costs.decode(np.array(simulator.schedule[:-1], int)).sum()
    return float(total)


def _settings_of(space: Any) -> dict[str, Any]:
    """Return the settings of the env that has this observation space, as far as it shows them."""
    parts: dict[str, Any] = dict(space) if isinstance(space, spaces.Dict) else {}
    if "node_children" in parts:
        children = parts["node_children"]
        frontier, env = {"frontier_size": children.shape[0]}, {"num_candidates": int(children.high.max())}
        return {"env_id": "SoTo/Search-v0", "frontier": frontier, "env": env}
    if not parts.keys() >= {"candidates", "action_mask"}:
        return {}
    (count,), observe = parts["candidates"].shape, [name for name in ("pixels", "candidate_scores") if name in parts]
    return {"env": {"num_candidates": count, "stop_action": parts["action_mask"].shape[0] > count, "observe": observe}}


def _blank(space: spaces.Dict, rows: int) -> Observation:
    return {name: np.zeros((rows, *(part.shape or ())), part.dtype) for name, part in space.items()}


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)

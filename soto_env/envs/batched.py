"""What the two natively batched envs share: prompts, seeds, masks, autoreset and info."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from soto_env.envs.observations import Observation
from soto_env.envs.planning import Planning
from soto_env.errors import SotoError, suggest
from soto_env.isolation import isolated
from soto_env.prompts.sets import Prompts, load_tasks
from soto_env.randomness import as_seeds, choose, derive_seeds
from soto_env.search import Simulator, State
from soto_env.search.decoding import to_pixels
from soto_env.search.simulator import KEYWORDS
from soto_env.settings import check_names
from soto_env.tasks import Task

MAX_ROWS = 65_536
RENDER_METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 2}

Info = dict[str, Any]
S = TypeVar("S", State, np.ndarray)


@dataclass(frozen=True)
class Rows(Generic[S]):
    """Where some episodes stand.

    Attributes:
        observation: It has at least `score` and `action_mask`. After a step, keys that are left out stay as they were.
            If the env gives feedback, it is kept here under `feedback`, and handed out in the info.
        done: [B], whether each has ended.
        earned: [B], the sum of each one's rewards so far.
    """

    state: S
    observation: Observation
    done: np.ndarray
    earned: np.ndarray


@dataclass(frozen=True)
class _Episodes(Rows[S]):
    """All rows. A call replaces it only once it has succeeded, so an error leaves the env as it was.

    Attributes:
        steps: [B], how many steps each episode has taken.
    """

    prompt_ids: np.ndarray
    seeds: Tensor
    steps: np.ndarray


class BatchedEnv(Planning, VectorEnv, Generic[S]):
    """`num_envs` episodes in one batch, with one set of models. A subclass says how rows start and advance."""

    _keywords: tuple[str, ...] = (
        *KEYWORDS,
        "num_envs",
        "prompts",
        "autoreset_mode",
        "render_mode",
        "max_episode_steps",
        "feedback",
    )

    @isolated
    def __init__(
        self,
        num_envs: int = 1,
        prompts: Prompts | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        feedback: bool = False,
        **keywords: Any,
    ) -> None:
        keywords.pop("disable_env_checker", None)  # `make_vec` passes on this keyword of `gym.make`. No checker runs.
        check_names(keywords, self._keywords)
        if not isinstance(num_envs, int | np.integer) or not 1 <= num_envs <= MAX_ROWS:
            raise SotoError(f"num_envs must be from 1 to {MAX_ROWS:,}, got {num_envs!r}.")
        if render_mode not in (None, "rgb_array"):
            raise SotoError(f"render_mode must be None or 'rgb_array', got {render_mode!r}.")
        if not isinstance(feedback, bool):
            raise SotoError(f"feedback must be True or False, got {feedback!r:.80}.")
        self.feedback = feedback
        self.num_envs, self.render_mode = int(num_envs), render_mode
        self.autoreset_mode = parse_autoreset_mode(autoreset_mode)
        self.max_episode_steps = _step_limit(max_episode_steps)
        self.metadata = RENDER_METADATA | {"autoreset_mode": self.autoreset_mode}

        self.simulator = Simulator(**keywords)
        self.simulator.memory.check(self.num_envs, "num_envs")
        self.tasks = load_tasks(self.simulator.world.config.prompts if prompts is None else prompts)
        # A world's own training set is large and suits it, so its first task stands for the rest.
        checked = self.simulator.prepare(self.tasks[:1] if prompts is None else self.tasks)
        self.schedule = self.simulator.schedule

        self.single_observation_space: spaces.Dict = self._setup(checked[0])
        self.single_action_space = spaces.Discrete(*self.single_observation_space["action_mask"].shape)  # type: ignore[misc]
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        # Some wrappers edit the spaces in place, so the env keeps its own record of what it observes.
        self._blank: Observation = {
            name: np.zeros(part.shape or (), part.dtype) for name, part in self.single_observation_space.items()
        }
        self._episodes: _Episodes[S] | None = None

    @abstractmethod
    def _setup(self, task: Task) -> spaces.Dict:
        """Finish construction, check the memory, and return one row's observation space. `task` probes sizes."""

    @abstractmethod
    def _start(self, tasks: Sequence[Task], seeds: Tensor) -> Rows[S]:
        """Start an episode for each task. Observations that are left out are zero."""

    @abstractmethod
    def _advance(self, state: S, observation: Observation, actions: np.ndarray) -> Rows[S]:
        """Step some live rows, whose actions may be masked ones. `observation` is a copy, free to be changed."""

    @abstractmethod
    def _join(self, states: Sequence[S]) -> S:
        """Concatenate rows."""

    @abstractmethod
    def _shown(self) -> State:
        """Return the prefix to render in each row."""

    def action_masks(self) -> np.ndarray:
        """Return which actions are legal, as bool [num_envs, actions]."""
        return self._current.observation["action_mask"].astype(bool)

    @isolated
    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, Info]:
        """Start new episodes. Seed `s` gives row `i` the seed `s + i`; a list gives one seed or None a row.

        `options["reset_mask"]` restricts the reset to some rows, and `options["prompt_id"]` picks the prompts.
        """
        options = check_options(options, ("prompt_id", "reset_mask"))
        mask = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise SotoError(f"reset_mask must be {self.num_envs} booleans, at least one of them true.")
        episodes = self._episodes if mask.all() else self._current
        seeds, prompt_ids = self._seeds(seed), self._prompt_ids(options.get("prompt_id"))
        self._episodes = episodes = self._begin(episodes, mask, seeds, prompt_ids)
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
        return _observed(episodes.observation), _info(episodes, np.zeros_like(mask), mask)

    @isolated
    def step(self, actions: Any) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Play one action in each row."""
        before = self._current
        legal, live = before.observation["action_mask"], ~before.done
        actions = self.simulator.check_actions(actions, self.num_envs, legal.shape[1])
        if self.autoreset_mode is AutoresetMode.DISABLED and not live.all():
            raise ResetNeeded(f"The episode in row {live.argmin()} has ended: reset it before the next step.")
        masked = live & (legal[np.arange(self.num_envs), actions] == 0)
        if self.simulator.settings.on_masked == "raise" and masked.any():
            raise SotoError(f"Action {actions[masked][0]} is masked in row {masked.argmax()}.")

        after = before
        if live.any():
            seen = {name: values[live] for name, values in before.observation.items()}
            rows = self._advance(before.state[live], seen, np.where(masked, legal.argmax(1), actions)[live])
            after = self._replace(before, live, rows, before.prompt_ids, before.seeds, before.steps + 1)
        rewards, terminated, truncated = after.earned - before.earned, live & after.done, np.zeros_like(live)
        if self.max_episode_steps is not None:
            truncated = live & (after.steps >= self.max_episode_steps)
            after = replace(after, done=after.done | truncated)
        ended = terminated | truncated

        final: Info = {}
        restart = ended if self.autoreset_mode is AutoresetMode.SAME_STEP else ~live
        if (restart & ended).any():
            final, masked = _final_info(after, masked, ended), masked & ~ended
        if restart.any():
            after = self._begin(after, restart, self._seeds(None), None)
        self._episodes = after
        info = _info(after, masked, np.ones_like(live)) | final
        return _observed(after.observation), rewards, terminated, truncated, info

    @isolated
    def render(self) -> tuple[np.ndarray, ...] | None:
        """Return a picture for each row, free of charge."""
        if self.render_mode is None:
            return None
        state = self._shown()
        prefixes = [row[:length] for row, length in zip(state.tokens.tolist(), state.lengths.tolist(), strict=True)]
        seeds = [seed % 2**64 for seed in state.seeds.tolist()]
        return tuple(to_pixels(self.simulator.draw(state.tasks, seeds, prefixes)).cpu().numpy())

    @property
    def _current(self) -> _Episodes[S]:
        if self._episodes is None:
            raise ResetNeeded("Call reset() on all rows first.")
        return self._episodes

    def _seeds(self, seed: int | Sequence[int | None] | None) -> Tensor:
        """Each row's next seed: the one given, or else one that follows from its last episode's."""
        if self._episodes is None:
            seeds = torch.from_numpy(np.random.default_rng().integers(2**53, size=self.num_envs))
        else:
            seeds = derive_seeds(self._episodes.seeds)
        if seed is None:
            return seeds
        if not isinstance(seed, Iterable):
            return as_seeds([seed]) + torch.arange(self.num_envs)
        given = list(seed)
        if len(given) != self.num_envs:
            raise SotoError(f"Expected one seed or a list of {self.num_envs}, got {len(given)}.")
        return as_seeds(own if new is None else new for new, own in zip(given, seeds.tolist(), strict=True))

    def _prompt_ids(self, given: Any) -> np.ndarray | None:
        """Each row's prompt as `reset` was told it, with -1 in the rows that leave it to their seed."""
        if given is None:
            return None
        ids = np.array(given.tolist() if isinstance(given, Tensor) else given, object)
        picked = [i for i in ids.flat if i is not None]
        are_indices = all(np.issubdtype(type(i), np.integer) and 0 <= i < len(self.tasks) for i in picked)
        if ids.shape not in ((), (self.num_envs,)) or not are_indices:
            raise SotoError(f"prompt_id must be one number or one a row, from 0 to {len(self.tasks) - 1}.")
        return np.broadcast_to([-1 if i is None else int(i) for i in ids.flat], self.num_envs)

    def _begin(
        self, old: _Episodes[S] | None, mask: np.ndarray, seeds: Tensor, prompt_ids: np.ndarray | None
    ) -> _Episodes[S]:
        """Start an episode in the rows of `mask`."""
        drawn = choose(seeds, len(self.tasks)).numpy()
        prompt_ids = drawn if prompt_ids is None else np.where(prompt_ids < 0, drawn, prompt_ids)
        rows = self._start([self.tasks[i] for i in prompt_ids[mask]], seeds[torch.tensor(mask)])
        seen = {name: np.repeat(blank[None], len(rows.done), 0) for name, blank in self._blank.items()}
        for name, values in rows.observation.items():
            seen[name][:] = values
        if self.feedback:
            seen["feedback"] = np.fromiter([()] * len(rows.done), object)
        steps = np.zeros(self.num_envs, np.int64)
        if old is None:
            return _Episodes(rows.state, seen, rows.done, rows.earned, prompt_ids, seeds, steps)
        return self._replace(old, mask, replace(rows, observation=seen), prompt_ids, seeds, steps)

    def _replace(
        self,
        old: _Episodes[S],
        mask: np.ndarray,
        rows: Rows[S],
        prompt_ids: np.ndarray,
        seeds: Tensor,
        steps: np.ndarray,
    ) -> _Episodes[S]:
        """Return `old` with new `rows` where `mask` is true. The last three arguments have an entry for every row."""
        observation, done, earned, state = _copy(old.observation), old.done.copy(), old.earned.copy(), rows.state
        for name, values in rows.observation.items():
            observation[name][mask] = values
        done[mask], earned[mask] = rows.done, rows.earned
        if not mask.all():
            state = self._join([state, old.state[~mask]])[np.argsort(~mask, kind="stable").argsort()]
        prompt_ids, seeds = np.where(mask, prompt_ids, old.prompt_ids), seeds.where(torch.tensor(mask), old.seeds)
        return _Episodes(state, observation, done, earned, prompt_ids, seeds, np.where(mask, steps, old.steps))


def check_options(options: Any, known: Collection[str]) -> dict[str, Any]:
    """Return the options of a `reset`, refusing those that would be ignored."""
    if not isinstance(options, Mapping | None):
        raise SotoError(f"The options of reset() must be a dict, got {options!r:.80}.")
    for name in options or {}:
        if name not in known:
            raise SotoError(f"Unknown reset option {name!r:.80}. Nearest: {suggest(str(name), known)}.")
    return dict(options or {})


def row_info(info: Info, row: int) -> Info:
    """Return one row of batched info as plain values, less what `SAME_STEP` adds about a finished episode."""
    return {name: values.item(row) for name, values in info.items() if not name.startswith(("_", "final_"))}


def parse_autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    """Return the mode that a member, its value or its name stands for."""
    for member in AutoresetMode:
        if mode in (member, member.value, member.name, member.name.lower()):
            return member
    raise SotoError(f"autoreset_mode must be one of {[member.value for member in AutoresetMode]}, got {mode!r}.")


def _step_limit(steps: int | None) -> int | None:
    if steps is not None and (not isinstance(steps, int | np.integer) or (steps < 1 and steps != -1)):
        raise SotoError(f"max_episode_steps must be a positive whole number, or None for no limit, got {steps!r:.80}.")
    return None if steps in (None, -1) else steps  # To `gym.make`, -1 also means no limit.


def _copy(observation: Observation) -> Observation:
    return {name: values.copy() for name, values in observation.items()}


def _observed(observation: Observation, rows: int | slice = slice(None)) -> Observation:
    return {name: values[rows].copy() for name, values in observation.items() if name != "feedback"}


def _info(episodes: _Episodes, masked: np.ndarray, valid: np.ndarray) -> Info:
    """Gymnasium's batched info: each key has a twin that marks the rows in which it is valid."""
    values = {
        "score": episodes.observation["score"][:, 0].astype(np.float64),
        "prompt_id": episodes.prompt_ids,
        "masked_action": masked,
    }
    values = {name: column * valid for name, column in values.items()}
    if "feedback" in episodes.observation:
        values["feedback"] = np.where(valid, episodes.observation["feedback"], np.array(None))
    return values | {f"_{name}": valid.copy() for name in values}


def _final_info(episodes: _Episodes, masked: np.ndarray, ended: np.ndarray) -> Info:
    last = np.full(len(ended), None, object)
    for row in np.flatnonzero(ended):
        last[row] = _observed(episodes.observation, int(row))
    info = _info(episodes, masked, ended)
    return {"final_obs": last, "_final_obs": ended.copy(), "final_info": info, "_final_info": ended.copy()}

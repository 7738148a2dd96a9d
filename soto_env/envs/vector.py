"""`SoTo/Tokens-v0` as a natively batched vector env."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from soto_env.envs.observations import Observation, observation_space, observe_prefixes, observe_prompts
from soto_env.envs.planning import Planning
from soto_env.errors import SotoError
from soto_env.evaluation.prompts import Prompts, load_tasks
from soto_env.search import Simulator, State
from soto_env.search.decoding import to_pixels
from soto_env.search.randomness import as_seeds, choose, derive_seeds

MAX_ROWS = 65_536
RENDER_METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 2}

Info = dict[str, Any]


@dataclass(frozen=True)
class _Episodes:
    """Where every row stands. A call replaces it only once it has succeeded, so an error leaves the env as it was."""

    state: State
    observation: Observation
    prompt_ids: np.ndarray


class TokensVectorEnv(Planning, VectorEnv):
    """`num_envs` episodes of `TokensEnv`, which documents them, in one batch with one set of models."""

    def __init__(
        self,
        num_envs: int = 1,
        prompts: Prompts | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(num_envs, int | np.integer) or not 1 <= num_envs <= MAX_ROWS:
            raise SotoError(f"num_envs must be from 1 to {MAX_ROWS:,}, got {num_envs!r}.")
        if render_mode not in (None, "rgb_array"):
            raise SotoError(f"render_mode must be None or 'rgb_array', got {render_mode!r}.")
        self.num_envs, self.render_mode = int(num_envs), render_mode
        self.autoreset_mode = _autoreset_mode(autoreset_mode)
        self.metadata = RENDER_METADATA | {"autoreset_mode": self.autoreset_mode}

        self.simulator = Simulator(**keywords)
        self.tasks = load_tasks(self.simulator.world.config.prompts if prompts is None else prompts)
        # A world's own training set is large and suits it, so its first task stands for the rest.
        checked = self.simulator.prepare(self.tasks[:1] if prompts is None else self.tasks)
        self.schedule = self.simulator.schedule

        self.single_observation_space: spaces.Dict = observation_space(self.simulator, checked[0])
        self.single_action_space = spaces.Discrete(self.simulator.settings.num_actions)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._episodes: _Episodes | None = None

    @property
    def state(self) -> State:
        """The current prefixes, to plan from."""
        return self._current.state

    def action_masks(self) -> np.ndarray:
        """Return which actions are legal, as bool [num_envs, actions]."""
        return self._current.observation["action_mask"].astype(bool)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, Info]:
        """Start new episodes. Seed `s` gives row `i` the seed `s + i`; a list gives one seed or None a row.

        `options["reset_mask"]` restricts the reset to some rows, and `options["prompt_id"]` picks the prompts.
        """
        options = options or {}
        mask = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise SotoError(f"reset_mask must be {self.num_envs} booleans, at least one of them true.")
        episodes = self._episodes if mask.all() else self._current
        seeds, prompt_ids = self._seeds(seed), self._prompt_ids(options.get("prompt_id"))
        self._episodes = episodes = self._begin(episodes, mask, seeds, prompt_ids)
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
        return _copy(episodes.observation), _info(episodes, np.zeros_like(mask), mask)

    def step(self, actions: Any) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Append each row's chosen tokens and pay the change in its score."""
        before = self._current
        actions = self.simulator.check_actions(actions, self.num_envs)
        live = ~before.state.done.cpu().numpy()
        if self.autoreset_mode is AutoresetMode.DISABLED and not live.all():
            raise ResetNeeded(f"The episode in row {live.argmin()} has ended: reset it before the next step.")
        masked = live & (before.observation["action_mask"][np.arange(self.num_envs), actions] == 0)
        if self.simulator.settings.on_masked == "raise" and masked.any():
            raise SotoError(f"Action {actions[masked][0]} is masked in row {masked.argmax()}.")

        after = self._continue(before, live, np.where(masked, 0, actions)) if live.any() else before
        rewards = after.observation["score"][:, 0].astype(np.float64) - before.observation["score"][:, 0]
        terminated = live & after.state.done.cpu().numpy()

        final: Info = {}
        restart = terminated if self.autoreset_mode is AutoresetMode.SAME_STEP else ~live
        if (restart & terminated).any():
            final, masked = _final_info(after, masked, terminated), masked & ~terminated
        if restart.any():
            after = self._begin(after, restart, self._seeds(None), None)
        self._episodes = after
        info = _info(after, masked, np.ones_like(live)) | final
        return _copy(after.observation), rewards, terminated, np.zeros_like(live), info

    def render(self) -> tuple[np.ndarray, ...] | None:
        """Return each row's prefix as a picture, free of charge."""
        if self.render_mode is None:
            return None
        state = self.state
        prefixes = [row[:length] for row, length in zip(state.tokens.tolist(), state.lengths.tolist(), strict=True)]
        seeds = [seed % 2**64 for seed in state.seeds.tolist()]
        return tuple(to_pixels(self.simulator.draw(state.tasks, seeds, prefixes)).cpu().numpy())

    @property
    def _current(self) -> _Episodes:
        if self._episodes is None:
            raise ResetNeeded("Call reset() on all rows first.")
        return self._episodes

    def _seeds(self, seed: int | Sequence[int | None] | None) -> Tensor:
        """Each row's next seed: the one given, or else one that follows from its last episode's."""
        if self._episodes is None:
            seeds = torch.from_numpy(np.random.default_rng().integers(2**53, size=self.num_envs))
        else:
            seeds = derive_seeds(self._episodes.state.seeds.cpu())
        if seed is None:
            return seeds
        if not isinstance(seed, Iterable):
            return as_seeds([seed]) + torch.arange(self.num_envs)
        given = list(seed)
        if len(given) != self.num_envs:
            raise SotoError(f"Expected one seed or a list of {self.num_envs}, got {len(given)}.")
        return as_seeds(own if new is None else new for new, own in zip(given, seeds.tolist(), strict=True))

    def _prompt_ids(self, given: Any) -> np.ndarray | None:
        if given is None:
            return None
        ids = np.asarray(given)
        fits = ids.shape in ((), (self.num_envs,)) and ids.dtype.kind in "iu"
        if not fits or ids.min() < 0 or ids.max() >= len(self.tasks):
            raise SotoError(f"prompt_id must be one number or one a row, from 0 to {len(self.tasks) - 1}.")
        return np.broadcast_to(ids, self.num_envs).astype(np.int64)

    def _begin(
        self, old: _Episodes | None, mask: np.ndarray, seeds: Tensor, prompt_ids: np.ndarray | None
    ) -> _Episodes:
        """Start an episode in the rows of `mask`."""
        if prompt_ids is None:
            prompt_ids = choose(seeds, len(self.tasks)).numpy()
        state = self.simulator.start([self.tasks[i] for i in prompt_ids[mask]], seeds[torch.tensor(mask)])
        seen = observe_prefixes(self.simulator, state) | {"prompt_embedding": observe_prompts(self.simulator, state)}
        blank = {
            name: np.zeros((self.num_envs, *space.shape), space.dtype)  # type: ignore[misc]
            for name, space in self.single_observation_space.items()
        }
        seen = {name: seen.get(name, zeros[mask]) for name, zeros in blank.items()}
        return self._replace(old or _Episodes(state, blank, prompt_ids), mask, state, seen, prompt_ids)

    def _continue(self, old: _Episodes, mask: np.ndarray, actions: np.ndarray) -> _Episodes:
        """Step the rows of `mask`."""
        simulator, settings, actions = self.simulator, self.simulator.settings, actions[mask]
        state = simulator.advance(old.state[mask], actions)
        grew, scores, pixels = actions < settings.num_candidates, old.observation["score"][mask, 0], None
        due = grew if settings.reward == "delta" else state.done.cpu().numpy()
        if "candidate_scores" in settings.observe:
            # The new prefix's score is known and paid for, so it is used unless the row has stopped.
            known = due & grew
            scores[known] = old.observation["candidate_scores"][mask][known, actions[known]]
            due = due & ~grew
        if "pixels" in settings.observe:
            pixels = old.observation["pixels"][mask]
            if (grew & ~due).any():
                pixels[grew & ~due] = simulator.pixels(state[grew & ~due]).cpu().numpy()
        if due.any():
            result = simulator.evaluate(state[due], pixels=pixels is not None)
            scores[due] = result.total.cpu().numpy()
            if pixels is not None and result.pixels is not None:
                pixels[due] = result.pixels.cpu().numpy()
        seen = observe_prefixes(simulator, state) | {"score": scores[:, None]}
        return self._replace(old, mask, state, seen if pixels is None else seen | {"pixels": pixels}, old.prompt_ids)

    def _replace(
        self, old: _Episodes, mask: np.ndarray, state: State, seen: Observation, prompt_ids: np.ndarray
    ) -> _Episodes:
        """Return `old` with a new state and observations in the rows of `mask`."""
        observation = _copy(old.observation)
        for name, values in seen.items():
            observation[name][mask] = values
        if not mask.all():
            state = self.simulator.join([state, old.state[~mask]])[np.argsort(~mask, kind="stable").argsort()]
        return _Episodes(state, observation, np.where(mask, prompt_ids, old.prompt_ids))


def _autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    for member in AutoresetMode:
        if mode in (member, member.value, member.name, member.name.lower()):
            return member
    raise SotoError(f"autoreset_mode must be one of {[member.value for member in AutoresetMode]}, got {mode!r}.")


def _copy(observation: Observation) -> Observation:
    return {name: values.copy() for name, values in observation.items()}


def _info(episodes: _Episodes, masked: np.ndarray, valid: np.ndarray) -> Info:
    """Gymnasium's batched info: each key has a twin that marks the rows in which it is valid."""
    values = {
        "score": episodes.observation["score"][:, 0].astype(np.float64),
        "prompt_id": episodes.prompt_ids,
        "masked_action": masked,
    }
    return {name: column * valid for name, column in values.items()} | {f"_{name}": valid.copy() for name in values}


def _final_info(episodes: _Episodes, masked: np.ndarray, ended: np.ndarray) -> Info:
    last = np.full(len(ended), None, object)
    for row in np.flatnonzero(ended):
        last[row] = {name: values[row].copy() for name, values in episodes.observation.items()}
    info = _info(episodes, masked, ended)
    return {"final_obs": last, "_final_obs": ended.copy(), "final_info": info, "_final_info": ended.copy()}

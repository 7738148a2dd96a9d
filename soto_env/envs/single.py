"""`SoTo/Tokens-v0` as a plain Gymnasium env: a view of a batch of one row."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from soto_env.envs.observations import Observation
from soto_env.envs.planning import Planning
from soto_env.envs.vector import RENDER_METADATA, Info, TokensVectorEnv
from soto_env.errors import SotoError
from soto_env.search import State


class TokensEnv(Planning, gymnasium.Env):
    """Draw a prompt by choosing its image's tokens, coarse to fine.

    ## Actions
    `Discrete(K)`: append one of K distinct candidates drawn from the prior, which fills in the step's other tokens.
    Action 0 is an exact sample. With `stop_action`, action K ends the episode at the current prefix. A masked action
    plays action 0 and sets `info["masked_action"]`.

    ## Observations
    A flat `Dict`: `tokens`, `length`, `score`, `prompt_embedding`, `candidates`, `candidate_logprobs`,
    `candidate_features` and `action_mask`, and on request `pixels` and `candidate_scores`.

    ## Rewards
    They add up to the verifier's score for the final prefix: each change of score, or the whole of it at the end.

    ## Episode end
    An episode terminates when its schedule ends or it stops. It is never truncated.

    ## Arguments
    `world`, `verifier`, `prompts`, `device`, `render_mode`, and the fields of `soto_env.search.config.EnvSettings`.

    ## Versions
    v0: the first.
    """

    metadata = RENDER_METADATA

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        keywords.pop("autoreset_mode", None)  # It belongs to whichever vector env holds this one.
        keywords.setdefault("cache_mb", 16)  # `SyncVectorEnv` makes a cache a row.
        self._batch = TokensVectorEnv(1, autoreset_mode=AutoresetMode.DISABLED, render_mode=render_mode, **keywords)
        self.metadata = dict(RENDER_METADATA)
        self.render_mode = render_mode
        self.simulator, self.tasks = self._batch.simulator, self._batch.tasks
        self.observation_space = self._batch.single_observation_space
        self.action_space = self._batch.single_action_space

    @property
    def state(self) -> State:
        """The current prefix, to plan from."""
        return self._batch.state

    def action_masks(self) -> np.ndarray:
        """Return which actions are legal."""
        return self._batch.action_masks()[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        """Start an episode. The seed picks the prompt, unless `options["prompt_id"]` does."""
        observation, info = self._batch.reset(seed=seed, options={"prompt_id": (options or {}).get("prompt_id")})
        super().reset(seed=None if seed is None else int(seed))
        return _first(observation, info)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, Info]:
        """Append the chosen tokens and pay the change in score."""
        if np.ndim(action) != 0:
            raise SotoError(f"Expected one action, got shape {list(np.shape(action))}.")
        observations, rewards, terminated, _, infos = self._batch.step(np.asarray(action)[None])
        observation, info = _first(observations, infos)
        return observation, float(rewards[0]), bool(terminated[0]), False, info

    def render(self) -> Any:
        """Return the prefix as a picture: uint8 [H, W, 3]."""
        frames = self._batch.render()
        return frames[0] if frames else None


def _first(observations: Observation, infos: Info) -> tuple[Observation, Info]:
    info = {name: values[0].item() for name, values in infos.items() if not name.startswith("_")}
    return {name: values[0] for name, values in observations.items()}, info

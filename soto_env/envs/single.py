"""The two envs as plain Gymnasium envs: views of a batch of one row."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from soto_env.envs.batched import RENDER_METADATA, BatchedEnv, Info, check_options, parse_autoreset_mode, row_info
from soto_env.envs.observations import Observation
from soto_env.envs.planning import Planning
from soto_env.envs.vector import SearchVectorEnv, TokensVectorEnv
from soto_env.errors import SotoError
from soto_env.search import Answer, State


class _OneRow(Planning, gymnasium.Env):
    metadata = RENDER_METADATA
    _batched: ClassVar[type[BatchedEnv]]

    def __init__(self, render_mode: str | None = None, **keywords: Any) -> None:
        # A stock vector env passes its keywords down to its rows, which cannot tell it how to reset them.
        mode = parse_autoreset_mode(keywords.pop("autoreset_mode", AutoresetMode.NEXT_STEP))
        if mode is not AutoresetMode.NEXT_STEP:
            raise SotoError(
                "A single env never resets itself, so it cannot take autoreset_mode. Under vectorization_mode 'sync' "
                f"or 'async', pass vector_kwargs={{'autoreset_mode': {mode.value!r}}} instead."
            )
        keywords.setdefault("cache_mb", 16)  # `SyncVectorEnv` makes a cache a row.
        self._batch = self._batched(1, autoreset_mode=AutoresetMode.DISABLED, render_mode=render_mode, **keywords)
        self.metadata = dict(RENDER_METADATA)
        self.render_mode = render_mode
        self.simulator, self.tasks = self._batch.simulator, self._batch.tasks
        self.observation_space = self._batch.single_observation_space
        self.action_space = self._batch.single_action_space

    def action_masks(self) -> np.ndarray:
        """Return which actions are legal."""
        return self._batch.action_masks()[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Info]:
        """Start an episode. The seed picks the prompt, unless `options["prompt_id"]` does."""
        observation, info = self._batch.reset(seed=seed, options=check_options(options, ["prompt_id"]))
        super().reset(seed=None if seed is None else int(seed))
        return _first(observation), row_info(info, 0)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, Info]:
        """Play one action."""
        if np.ndim(action) != 0:
            raise SotoError(f"Expected one action, got shape {list(np.shape(action))}.")
        observation, rewards, terminated, truncated, info = self._batch.step(np.asarray(action)[None])
        return _first(observation), float(rewards[0]), bool(terminated[0]), bool(truncated[0]), row_info(info, 0)

    def render(self) -> Any:
        """Return the picture so far: uint8 [H, W, 3]."""
        frames = self._batch.render()
        return frames[0] if frames else None


class TokensEnv(_OneRow):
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
    An episode terminates when its schedule ends or it stops. Only `max_episode_steps` truncates it.

    ## Arguments
    `world`, `verifier`, `prompts`, `device`, `render_mode`, `feedback`, and the fields of
    `soto_env.search.config.EnvSettings`.

    ## Versions
    v0: the first.
    """

    _batched = TokensVectorEnv
    _batch: TokensVectorEnv

    @property
    def state(self) -> State:
        """The current prefix, to plan from."""
        return self._batch.state


class SearchEnv(_OneRow):
    """Steer a search for a prompt's image within a budget, over a frontier of F nodes.

    ## Actions
    `Discrete(3F + 2)`: expand a node by its next child, preview it cheaply, or score it fully; restart from an empty
    prefix under a new seed; or stop. What does not apply, or would overspend, is masked. A masked action plays the
    first legal one and sets `info["masked_action"]`.

    ## Observations
    A flat `Dict`: for each slot, the `node_*` and `parent_*` keys; and `score`, `budget_left`, `steps_left`,
    `prompt_embedding` and `action_mask`.

    ## Rewards
    They add up to the answer's score, less `price` for each unit of budget spent. The answer is the best finished
    prefix that was scored fully.

    ## Episode end
    An episode terminates when it stops, can do nothing else, or reaches `max_steps`. If it has no answer by then, its
    best node is sampled to the end and scored, within the budget. Only `max_episode_steps` truncates it.

    ## Arguments
    Those of `TokensEnv`, and the fields of `soto_env.search.frontier.FrontierSettings`.

    ## Versions
    v0: the first.
    """

    _batched = SearchVectorEnv
    _batch: SearchVectorEnv

    def answer(self) -> Answer | None:
        """Return the best finished prefix so far, if there is one."""
        return self._batch.answers()[0]


def _first(observations: Observation) -> Observation:
    return {name: values[0] for name, values in observations.items()}

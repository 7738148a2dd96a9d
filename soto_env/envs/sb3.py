"""A natively batched env as a stable-baselines3 `VecEnv`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from soto_env.envs.batched import BatchedEnv, check_options, row_info
from soto_env.envs.observations import Observation
from soto_env.errors import SotoError

ENV_IDS = ("SoTo/Tokens-v0", "SoTo/Search-v0")


def make_sb3_env(
    num_envs: int = 64, env_id: str = "SoTo/Tokens-v0", seed: int | None = None, **keywords: Any
) -> VecEnv:
    """Return `num_envs` episodes for stable-baselines3, with one set of models and one batch a step.

    `keywords` are the env's. Episode statistics are recorded, and `.unwrapped.batch` is the Gymnasium vector env.
    """
    if env_id not in ENV_IDS:
        raise SotoError(f"env_id must be one of {', '.join(ENV_IDS)}, got {env_id!r}.")
    if "autoreset_mode" in keywords:
        raise SotoError("stable-baselines3 always resets in the same step, so leave autoreset_mode out.")
    if keywords.pop("vectorization_mode", None) not in (None, "vector_entry_point"):
        raise SotoError("make_sb3_env always runs its rows as one batch, so leave vectorization_mode out.")
    batch = gymnasium.make_vec(env_id, num_envs, autoreset_mode=AutoresetMode.SAME_STEP, **keywords)
    assert isinstance(batch, BatchedEnv)
    env = VecMonitor(BatchedVecEnv(batch))
    if seed is not None:
        env.seed(seed)
    return env


class BatchedVecEnv(VecEnv):
    """All rows belong to one env, `batch`, so they share its attributes and a method is called once for them all."""

    def __init__(self, batch: BatchedEnv) -> None:
        self.batch = batch
        space = spaces.Dict({name: _as_floats(part) for name, part in batch.single_observation_space.items()})
        super().__init__(batch.num_envs, space, batch.single_action_space)

    def reset(self) -> Observation:
        ids = [check_options(options, ["prompt_id"]).get("prompt_id") for options in self._options]
        observation, info = self.batch.reset(seed=self._seeds, options={"prompt_id": ids})
        self.reset_infos = [row_info(info, row) for row in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return observation

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, terminated, truncated, info = self.batch.step(self._actions)
        ended = terminated | truncated
        infos = [row_info(info, row) for row in range(self.num_envs)]
        for row in np.flatnonzero(ended).tolist():
            last = row_info(info["final_info"], row) | {"terminal_observation": info["final_obs"][row]}
            self.reset_infos[row], infos[row] = infos[row], last | {"TimeLimit.truncated": not terminated[row]}
        return observation, rewards.astype(np.float32), ended, infos

    def close(self) -> None:
        self.batch.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.batch.render() or [None] * self.num_envs

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self.batch, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise SotoError(f"All rows share one env, so {attr_name!r} cannot be set for only some of them.")
        setattr(self.batch, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **keywords: Any) -> list[Any]:
        result = getattr(self.batch, method_name)(*args, **keywords)
        by_row = method_name in ("action_masks", "answers", "render") and result is not None
        return [result[row] if by_row else result for row in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def _as_floats(space: spaces.Space) -> spaces.Box:
    """Widen a space of integers, unless it holds images, to the float type that contains it.

    stable-baselines3 stores rollouts in the space's type, which would cut the output of `VecNormalize` to integers.
    """
    assert isinstance(space, spaces.Box)
    if is_image_space(space):
        return space
    kind = np.promote_types(space.low.dtype, np.float32)
    return spaces.Box(space.low.astype(kind), space.high.astype(kind), dtype=kind.type)

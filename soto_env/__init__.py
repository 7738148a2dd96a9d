"""Test-time search over image tokens as a Gymnasium environment."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

from soto_env.errors import SotoError
from soto_env.tasks import Task

if TYPE_CHECKING:
    from soto_env.envs.sb3 import make_sb3_env
    from soto_env.search import Simulator
    from soto_env.worlds import World, WorldConfig, load_world

__all__ = ["Simulator", "SotoError", "Task", "World", "WorldConfig", "load_world", "make_sb3_env"]

# These need torch, so they are imported when first used.
_HOMES = {
    "Simulator": "search",
    "World": "worlds",
    "WorldConfig": "worlds",
    "load_world": "worlds",
    "make_sb3_env": "envs.sb3",
}

gymnasium.register(
    "SoTo/Tokens-v0",
    entry_point="soto_env.envs.single:TokensEnv",
    vector_entry_point="soto_env.envs.vector:TokensVectorEnv",
)
gymnasium.register(
    "SoTo/Search-v0",
    entry_point="soto_env.envs.single:SearchEnv",
    vector_entry_point="soto_env.envs.vector:SearchVectorEnv",
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'soto_env' has no attribute {name!r}")
    return getattr(import_module(f"soto_env.{_HOMES[name]}"), name)

"""Worlds: from names to models."""

from soto_env.worlds.registry import load_world
from soto_env.worlds.world import World, WorldConfig

__all__ = ["World", "WorldConfig", "load_world"]

"""Agents that search the environment, and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from soto_agents.registry import Beam, BestOfN, Direct, Halving, Learned, Lookahead, SearchAgent, make_agent

__all__ = ["Beam", "BestOfN", "Direct", "Halving", "Learned", "Lookahead", "SearchAgent", "make_agent"]


def __getattr__(name: str) -> Any:
    # Agents need torch, which `soto --help` should not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'soto_agents' has no attribute {name!r}")
    return getattr(import_module("soto_agents.registry"), name)

"""Agents that search the environment, and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from soto_agents.one_prompt import search
    from soto_agents.policy import PolicyAgent
    from soto_agents.registry import (
        MCTS,
        SMC,
        Beam,
        BestOfN,
        Direct,
        Halving,
        Learned,
        Lookahead,
        Revise,
        SearchAgent,
        make_agent,
    )
    from soto_env.plugins import load_plugin

__all__ = [
    "MCTS",
    "SMC",
    "Beam",
    "BestOfN",
    "Direct",
    "Halving",
    "Learned",
    "Lookahead",
    "PolicyAgent",
    "Revise",
    "SearchAgent",
    "load_plugin",
    "make_agent",
    "search",
]

_HOMES = {"PolicyAgent": "soto_agents.policy", "load_plugin": "soto_env.plugins", "search": "soto_agents.one_prompt"}


def __getattr__(name: str) -> Any:
    # Agents need torch, which `soto --help` should not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'soto_agents' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "soto_agents.registry")), name)

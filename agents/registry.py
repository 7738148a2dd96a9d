"""From an agent's name and settings to the agent."""

from typing import Any

from soto_agents.base import SearchAgent
from soto_agents.beam import Beam, Lookahead
from soto_agents.best_of_n import BestOfN, Direct
from soto_env.errors import SotoError, suggest

AGENTS: dict[str, type[SearchAgent]] = {agent.name: agent for agent in (Direct, BestOfN, Beam, Lookahead)}


def make_agent(name: str, /, **settings: Any) -> SearchAgent:
    """Return the named agent."""
    if name not in AGENTS:
        raise SotoError(f"Unknown agent {name!r}. Nearest: {suggest(name, AGENTS)}.")
    return AGENTS[name].parse(settings)

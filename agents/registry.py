"""From an agent's name and settings to the agent."""

import pkgutil
from pathlib import Path
from typing import Any

from soto_agents.base import SearchAgent
from soto_agents.beam import Beam
from soto_agents.best_of_n import BestOfN, Direct
from soto_agents.halving import Halving
from soto_agents.lookahead import Lookahead
from soto_agents.policy_files import read_policy_info
from soto_agents.value.agent import Learned
from soto_env.errors import SotoError, suggest

AGENTS: dict[str, type[SearchAgent]] = {
    agent.name: agent for agent in (Direct, BestOfN, Beam, Lookahead, Halving, Learned)
}

# For each `kind` of saved policy, the `SavedAgent` that runs it.
KINDS = {
    "value": "soto_agents.value.agent:Learned",
    "tokens": "soto_agents.policies.agents:TokenPolicyAgent",
    "search": "soto_agents.policies.agents:SearchPolicyAgent",
}


def make_agent(name: str, /, **settings: Any) -> SearchAgent:
    """Return the named agent, or the one that runs the policy saved in that folder."""
    if name in AGENTS:
        return AGENTS[name].parse(settings)
    if not name or not Path(name).exists():
        raise SotoError(f"Unknown agent {name!r}. Nearest: {suggest(name, AGENTS)}. Nor is it a policy's folder.")
    kind = read_policy_info(Path(name)).kind
    if kind not in KINDS:
        raise SotoError(f"The policy {name} is of the unknown kind {kind!r:.80}. The kinds are {', '.join(KINDS)}.")
    return pkgutil.resolve_name(KINDS[kind]).open(name, **settings)

"""From an agent's name and settings to the agent."""

import inspect
import pkgutil
from pathlib import Path
from typing import Any

from soto_agents.base import SearchAgent
from soto_agents.beam import Beam
from soto_agents.best_of_n import BestOfN, Direct
from soto_agents.halving import Halving
from soto_agents.lookahead import Lookahead
from soto_agents.mcts import MCTS
from soto_agents.policy_files import read_policy_info
from soto_agents.revise import Revise
from soto_agents.smc import SMC
from soto_agents.value.agent import Learned
from soto_env.errors import SotoError, suggest
from soto_env.plugins import Extensions, class_name
from soto_env.search import Agent, Simulator
from soto_env.settings import merge

AGENTS: dict[str, type[SearchAgent]] = {
    agent.name: agent for agent in (Direct, BestOfN, Beam, Lookahead, Halving, SMC, MCTS, Revise, Learned)
}

# For each `kind` of saved policy, the `SavedAgent` that runs it.
KINDS = {
    "value": "soto_agents.value.agent:Learned",
    "tokens": "soto_agents.policies.agents:TokenPolicyAgent",
    "search": "soto_agents.policies.agents:SearchPolicyAgent",
}


def is_agent(value: Any) -> bool:
    """Return whether an object, or the instances of a class, can be called as `search(env, tasks, budget, seed)`."""
    kind = value if isinstance(value, type) else type(value)
    if not inspect.isfunction(search := getattr(kind, "search", None)) or inspect.isabstract(kind):
        return False
    try:
        inspect.signature(search).bind("self", "env", "tasks", "budget", "seed")
    except TypeError:
        return False
    return True


USERS_AGENTS = Extensions("soto_env.agents", "agent", is_agent, "an agent or its class")


def make_agent(agent: Any, /, **settings: Any) -> Any:
    """Return an agent with these settings, given its name, its class, an instance, or a saved policy's folder."""
    if isinstance(agent, str | Path) and _named(agent) is None:
        return _policy_class(agent).open(str(agent), **settings)
    agent = _find(agent)
    if isinstance(agent, SearchAgent):
        return agent.parse(merge(agent, settings)) if settings else agent
    if isinstance(agent, type):
        try:
            return agent(**settings)
        except TypeError as error:
            raise SotoError(f"For the agent {agent.__name__}: {error}.") from error
    if settings:
        raise SotoError(f"The agent {agent_name(agent)!r} takes no settings, got {next(iter(settings))!r}.")
    return agent


def resolve_agent(agent: Agent, simulator: Simulator) -> tuple[Agent, Simulator]:
    """Do `SearchAgent.resolve`. An agent of another class has no settings in the world's file to fill in."""
    return agent.resolve(simulator) if isinstance(agent, SearchAgent) else (agent, simulator)


def setting_names(agent: Any) -> list[str]:
    """Return the settings of anything that `make_agent` takes."""
    found = _find(agent)
    if issubclass(kind := found if isinstance(found, type) else type(found), SearchAgent):
        return list(kind.model_fields)
    return list(inspect.signature(found).parameters) if found is kind else []


def agent_name(agent: Any) -> str:
    """Return what runs and reports call anything that `make_agent` takes."""
    if isinstance(agent, str | Path):
        return str(agent)
    return class_name(agent if isinstance(agent, type) else type(agent))


def default_agent(simulator: Simulator) -> str:
    """Return the first of the world's default agents that suits the simulator, or else `beam`."""
    named = simulator.world.config.agent
    for name in [named] if isinstance(named, str) else named:
        if not isinstance(agent := make_agent(name), SearchAgent) or agent.suits(simulator):
            return name
    return Beam.name


def _find(agent: Any) -> Any:
    """Return the class or instance that `agent` stands for."""
    found = (_named(agent) or _policy_class(agent)) if isinstance(agent, str | Path) else agent
    if not is_agent(found):
        raise SotoError(f"{agent!r:.80} is not an agent. Subclass SearchAgent, or wrap a policy in PolicyAgent.")
    return found


def _named(name: str | Path) -> Any:
    return USERS_AGENTS.find(str(name), built_in=name in AGENTS) or AGENTS.get(str(name))


def _policy_class(path: str | Path) -> Any:
    folder = str(path)
    if not folder or not Path(folder).exists():
        nearest = suggest(folder, [*AGENTS, *sorted(USERS_AGENTS.names())])
        raise SotoError(
            f"Unknown agent {folder!r}. Nearest: {nearest}. Nor is it a policy's folder, or in a --plugin file."
        )
    kind = read_policy_info(Path(folder)).kind
    if kind not in KINDS:
        raise SotoError(f"The policy {folder} is of the unknown kind {kind!r:.80}. The kinds are {', '.join(KINDS)}.")
    return pkgutil.resolve_name(KINDS[kind])

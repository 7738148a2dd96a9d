"""The dynamics of search over tokens: state, candidates, schedule, scoring, cache and cost."""

from soto_env.search.answers import Agent, Answer, Node
from soto_env.search.budgets import BudgetExceeded
from soto_env.search.running import Stop, run_search
from soto_env.search.scoring import Scores
from soto_env.search.simulator import Simulator
from soto_env.search.state import Proposal, State

__all__ = [
    "Agent",
    "Answer",
    "BudgetExceeded",
    "Node",
    "Proposal",
    "Scores",
    "Simulator",
    "State",
    "Stop",
    "run_search",
]

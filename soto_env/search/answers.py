"""What an agent is, and what it hands back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from soto_env.search.budgets import Reason
from soto_env.search.simulator import Simulator
from soto_env.tasks import Task


@dataclass(frozen=True)
class Node:
    """One scored candidate of a search.

    Attributes:
        parent: The index in the trace of its nearest scored ancestor, or -1.
        tokens: What was decoded, including any lookahead.
        length: How many of those tokens are the candidate's own.
        kept: Whether the search went on from it, or answered with it.
        finished: Whether it could be the answer: a complete sequence, scored at full quality.
    """

    parent: int
    seed: int
    tokens: tuple[int, ...]
    length: int
    score: float
    kept: bool
    finished: bool = False


@dataclass(frozen=True)
class Answer:
    """The result for one task.

    To replay it, make the env with `prompts=[task]` and `settings`, reset it with `seed`, and step through `actions`.
    An answer that was not built left to right has no actions. Its `seed` and `tokens` still decode to its image.

    Attributes:
        spent: The cost of the whole search, in units of budget.
        trace: Every candidate scored, parents first.
        stopped: What ended the search early, if anything did.
    """

    task: Task
    tokens: tuple[int, ...]
    score: float
    spent: float
    seed: int
    actions: tuple[int, ...]
    settings: Mapping[str, Any]
    trace: tuple[Node, ...] = field(default=(), repr=False)
    stopped: Reason | None = None

    def to_json(self) -> dict[str, Any]:
        """Return what is particular to this answer, less the trace."""
        return {
            "prompt": self.task.prompt,
            "tokens": self.tokens,
            "score": self.score,
            "spent": self.spent,
            "seed": self.seed,
            "actions": self.actions,
        }


class Agent(Protocol):
    """Turns tasks and a budget into answers."""

    def search(self, env: Simulator, tasks: Iterable[Task | str], budget: float, seed: int) -> list[Answer]:
        """Answer each task, spending at most `budget` on it. An answer never depends on the other tasks."""

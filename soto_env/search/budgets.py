"""Each task's account, and the budget that holds while an agent searches."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, NamedTuple

from soto_env.errors import SotoError
from soto_env.protocols import Quality
from soto_env.tasks import Task

MAX_BUDGET = 1_000_000

Reason = Literal["until", "seconds", "interrupt"]

RUNNING: ContextVar["Search | None"] = ContextVar("running_search", default=None)
"""The innermost search of this thread, whichever simulator it is on."""


class BudgetExceeded(SotoError):
    """An agent asked for work that its budget does not cover. That work was not done."""


class Stopped(BaseException):
    """Ends an agent's search early. Like `KeyboardInterrupt`, it passes through `except Exception`."""

    def __init__(self, search: "Search", reason: Reason) -> None:
        self.search, self.reason = search, reason


class Scored(NamedTuple):
    """One row of a call of `evaluate`. The first five fields are those of `Node`.

    Attributes:
        members: The score of each member of the verifier.
        actions: The actions that led to it, if they replay.
        settings: The env's keywords, under which they do.
    """

    seed: int
    tokens: tuple[int, ...]
    length: int
    score: float
    finished: bool
    members: list[float]
    actions: list[int]
    settings: Mapping[str, Any]


@dataclass(eq=False)
class Account:
    """A task being searched, and the FLOPs spent on it by all the prefixes that descend from its roots.

    Attributes:
        limit: The most FLOPs that it may spend. Outside a `Search` there is no limit, and nothing is `scored`.
        outer: The same task's account in an enclosing search, which pays and records too.
        until: The score of a finished image at which the account closes.
        closed: Whether that happened. Whatever its batch goes on to do is neither charged to it nor recorded.
    """

    task: Task
    flops: float = 0.0
    limit: float = math.inf
    outer: "Account | None" = None
    until: float = math.inf
    closed: bool = False
    scored: list[Scored] = field(default_factory=list, repr=False)

    @property
    def left(self) -> float:
        """The FLOPs that are still worth spending."""
        return 0.0 if any(account.closed for account in self._chain()) else self.limit - self.flops

    def pay(self, flops: float) -> None:
        if not self.closed:
            self.flops += flops
        if self.outer is not None:
            self.outer.pay(flops)

    def record(self, rows: Sequence[Scored]) -> None:
        for account in self._chain():
            if not account.closed:
                account.scored += rows
                account.closed = any(row.finished and row.score >= account.until for row in rows)

    def _chain(self) -> Iterator["Account"]:
        yield self
        if self.outer is not None:
            yield from self.outer._chain()


class Search:
    """The open accounts of one call of an agent. Equal tasks share one, and searches may nest.

    Attributes:
        unit: The FLOPs of one unit of budget.
        verify: The FLOPs that it charges for the verifier's work on one image.
        quality: That of a full decode. An image of another quality is a preview, and cannot be the answer.
        deadline: The `time.monotonic()` at which to stop.
    """

    def __init__(
        self, tasks: Sequence[Task], budget: float, unit: float, verify: float, quality: Quality, outer: "Search | None"
    ) -> None:
        self.tasks, self.unit, self.verify, self.quality, self.outer = tasks, unit, verify, quality, outer
        self.deadline = math.inf
        # Rounding must not refuse a plan for which `flops / unit <= budget` holds.
        limit = float(math.floor(budget * unit * (1 + 2**-50)))
        self.accounts = {task: Account(task, limit=limit) for task in tasks}
        if outer is not None:
            for account, paying in zip(self.accounts.values(), outer.find(self.accounts), strict=True):
                account.outer, account.limit = paying, min(limit, paying.limit - paying.flops)

    @property
    def spent(self) -> list[float]:
        """What each task has cost, in units of budget."""
        return [account.flops / self.unit for account in self.find(self.tasks)]

    @property
    def stops_early(self) -> bool:
        """Whether a score or a time may end the search, so that an agent should finish images in small rounds."""
        own = self.deadline < math.inf or any(account.until < math.inf for account in self.accounts.values())
        return own or (self.outer is not None and self.outer.stops_early)

    def find(self, tasks: Iterable[Task]) -> list[Account]:
        """Return the accounts of prepared tasks."""
        try:
            return [self.accounts[task] for task in tasks]
        except KeyError as error:
            prompt = error.args[0].prompt
            raise SotoError(f"The agent started {prompt!r:.80}, which is not among the tasks of its search.") from None

    def approve(self, amounts: Mapping[Account, float]) -> None:
        """Raise unless the search should go on, and each account can pay its amount."""
        self.check_stop()
        for account, amount in amounts.items():
            if account.limit == math.inf:
                raise SotoError("The agent used a state from outside its search. Make states with `simulator.start`.")
            if not amount >= 0:
                raise SotoError(f"A charge must be 0 or more FLOPs, got {amount}.")
            if account.flops + amount > account.limit:
                raise BudgetExceeded(
                    f"The agent tried to spend {(account.flops + amount) / self.unit:.6g} of a budget of "
                    f"{account.limit / self.unit:.6g} on {account.task.prompt!r:.80}. "
                    "Size the search with `simulator.price` and `simulator.left`."
                )

    def check_stop(self) -> None:
        """Raise `Stopped` if every task has reached its score, or if time is up."""
        accounts = self.accounts.values()
        if all(account.closed for account in accounts):
            raise Stopped(self, "until")
        # A task with no answer, and too little budget left to make one afresh, is about to get it from the agent.
        if time.monotonic() >= self.deadline and all(
            account.left >= self.unit or any(row.finished for row in account.scored) for account in accounts
        ):
            raise Stopped(self, "seconds")
        if self.outer is not None:
            self.outer.check_stop()


def check_simulator(search: Search | None) -> None:
    """Refuse work during a search on a simulator that is not part of it. `search` is the one on that simulator."""
    if (running := RUNNING.get()) is not None and running is not search:
        raise SotoError(
            "The agent used a simulator or env of its own, or a copy, whose work the budget would not count. "
            "Use the simulator that it was given: `variant` changes its settings, and `state[rows]` forks a state."
        )


def check_budget(budget: float) -> None:
    """Refuse a budget that cannot buy one answer."""
    if not isinstance(budget, Real) or not 1 <= budget <= MAX_BUDGET:
        raise SotoError(f"The budget must be from 1, the cost of one sample, to {MAX_BUDGET:,}; got {budget!r}.")

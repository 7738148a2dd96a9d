"""Running any agent within its budget, and turning the simulator's record of the search into answers."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from pydantic import PositiveFloat

from soto_env.errors import SotoError
from soto_env.randomness import as_seeds, derive_seeds
from soto_env.search.answers import Answer, Node
from soto_env.search.budgets import Reason, Scored, Search, Stopped
from soto_env.search.simulator import Simulator
from soto_env.settings import Settings
from soto_env.tasks import Task

Solve = Callable[[Simulator, list[Task], float, int], Sequence[Answer] | None]
"""An agent's `search` or `solve`. One that returns None answers with the best finished image that it scored."""


class Stop(Settings):
    """When to end a search before its budget is spent, with the best answer so far.

    Attributes:
        until: A task ends once a finished image has this score. A plain sample is tried before the agent starts.
        seconds: All tasks end after this long. One that has no finished image yet completes its best prefix.
        interrupt: Whether Ctrl-C does the same.
    """

    until: float | None = None
    seconds: PositiveFloat | None = None
    interrupt: bool = False


def run_search(
    solve: Solve,
    simulator: Simulator,
    tasks: Iterable[Task | str],
    budget: float,
    seed: int = 0,
    stop: Stop | None = None,
) -> list[Answer]:
    """Call an agent under an enforced budget. Each answer's `spent` and `trace` are the simulator's own record.

    An agent plans with one price list. If the verifier's cost depends on the task, it is called once for each price.
    """
    given, stop = [task if isinstance(task, Task) else Task(task) for task in tasks], stop or Stop()
    groups: dict[float, list[Task]] = {}
    for task, price in zip(given, simulator.verifier_prices(simulator.prepare(given)), strict=True):
        groups.setdefault(price, []).append(task)
    stop = stop.model_copy(update={"seconds": stop.seconds and stop.seconds / len(groups)})
    answers = {a.task: a for group in groups.values() for a in _search(solve, simulator, group, budget, seed, stop)}
    return [answers[task] for task in given]


def _search(
    solve: Solve, simulator: Simulator, given: list[Task], budget: float, seed: int, stop: Stop
) -> list[Answer]:
    with simulator.budgeted(given, budget) as search:
        distinct = dict(zip(search.tasks, given, strict=True))  # A repeated task would only repeat its search.
        chosen, reason = _run(solve, simulator, search, distinct, budget, seed, stop)
    answers = []
    for task, prepared, spent in zip(given, search.tasks, search.spent, strict=True):
        account = search.accounts[prepared]
        answer = chosen.get(prepared) or _best(simulator, task, account.scored)
        stopped = "until" if account.closed else reason or answer.stopped
        answers.append(replace(answer, task=task, spent=spent, trace=_trace(account.scored, answer), stopped=stopped))
    return answers


def _run(
    solve: Solve, simulator: Simulator, search: Search, tasks: dict[Task, Task], budget: float, seed: int, stop: Stop
) -> tuple[dict[Task, Answer], Reason | None]:
    """Return the answers that the agent chose itself, by prepared task, and why it was stopped."""
    search.deadline = time.monotonic() + (stop.seconds or math.inf)
    for account in search.accounts.values():
        account.until = math.inf if stop.until is None else stop.until
    reason: Reason
    try:
        if stop.until is not None and budget >= 2:
            # Under a seed of its own, so that the agent does not pay for the same sample again.
            simulator.score(simulator.complete(simulator.start(tasks.values(), _other_seed(seed, len(tasks)))))
            search.check_stop()
            tasks, budget = {key: task for key, task in tasks.items() if not search.accounts[key].closed}, budget - 1
        # The agent has accounts of its own, which go on counting for a task that is closed while its batch is not.
        with simulator.budgeted(tasks.values(), budget):
            answers = solve(simulator, list(tasks.values()), budget, seed)
        if answers is not None:
            _check_answers(answers, tasks)
        return ({} if answers is None or stop.until is not None else dict(zip(tasks, answers, strict=True))), None
    except Stopped as stopped:
        if stopped.search is not search:
            raise
        reason = stopped.reason
    except KeyboardInterrupt:
        if not stop.interrupt:
            raise
        reason = "interrupt"
    _finish(simulator, search, seed)
    return {}, reason


def _check_answers(answers: object, tasks: dict[Task, Task]) -> None:
    if not (
        isinstance(answers, Sequence) and len(answers) == len(tasks) and all(isinstance(a, Answer) for a in answers)
    ):
        raise SotoError(f"An agent must return None or one Answer for each of {len(tasks)} tasks, got {answers!r:.80}.")
    for answer, (prepared, given) in zip(answers, tasks.items(), strict=True):
        if answer.task.prompt not in (prepared.prompt, given.prompt):
            raise SotoError(
                f"Answers must be in the order of their tasks. The one for {given.prompt!r:.60} is to "
                f"{answer.task.prompt!r:.60}."
            )


def _other_seed(seed: int, rows: int) -> torch.Tensor:
    return derive_seeds(as_seeds([seed] * rows), -1)


def _finish(simulator: Simulator, search: Search, seed: int) -> None:
    """Give each task that has no finished image one, by completing the best of its longest prefixes."""
    search.deadline = math.inf
    if not (accounts := [a for a in search.accounts.values() if not any(row.finished for row in a.scored)]):
        return
    for account in accounts:  # Only Ctrl-C can come with less than one sample's cost left.
        account.limit = max(account.limit, account.flops + simulator.costs.unit)
    rows = [max(account.scored, key=lambda row: (row.length, row.score), default=None) for account in accounts]
    roots = simulator.start([account.task for account in accounts], [row.seed if row else seed for row in rows])
    simulator.score(simulator.complete(simulator.from_tokens(roots, [row.tokens if row else () for row in rows])))


def _best(simulator: Simulator, task: Task, scored: Sequence[Scored]) -> Answer:
    if not (rows := [row for row in scored if row.finished]):
        raise SotoError(
            f"The agent gave no answer for {task.prompt!r:.80}: it scored no finished image at full quality."
        )
    members = torch.tensor([row.members for row in rows], dtype=torch.float32, device=simulator.device)
    best = rows[int(simulator.order(members, members.new_zeros(len(rows), dtype=torch.long))[0][0])]
    actions = tuple(action for action in best.actions if action >= 0)
    return Answer(task, best.tokens, best.score, 0.0, best.seed, actions, best.settings)


def _trace(scored: Sequence[Scored], answer: Answer) -> tuple[Node, ...]:
    """Link each row to the longest of its prefixes that was scored before it."""
    lengths = sorted({row.length for row in scored}, reverse=True)
    latest: dict[tuple[int, tuple[int, ...]], int] = {}
    parents = []
    for index, row in enumerate(scored):
        prefixes = ((row.seed, row.tokens[:length]) for length in lengths if length < row.length)
        parents.append(next((latest[prefix] for prefix in prefixes if prefix in latest), -1))
        latest[row.seed, row.tokens[: row.length]] = index
    if (winner := latest.get((answer.seed, tuple(answer.tokens)))) is None:
        return answer.trace  # The simulator never scored this answer, so only the agent can say where it came from.
    kept = {winner, *parents}
    return tuple(
        Node(parent, row.seed, row.tokens, row.length, row.score, index in kept, row.finished)
        for index, (parent, row) in enumerate(zip(parents, scored, strict=True))
    )

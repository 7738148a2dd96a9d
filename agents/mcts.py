"""Monte Carlo tree search: UCT (Kocsis and Szepesvari 2006) with progressive widening (Coulom 2007)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat

from soto_agents.base import SearchAgent, merits_of
from soto_agents.best_of_n import MAX_SAMPLES_A_UNIT, sample_rest
from soto_env.search import Simulator, State
from soto_env.tasks import Task


@dataclass(eq=False)
class Prefix:
    """A node of the tree: row `row` of `batch`, which holds its candidates. A finished sequence has no `room`.

    Attributes:
        room: How many children it can have.
        rollouts: The indices of its task's rollouts that passed through it.
        exhausted: Whether every sequence below it has been scored.
    """

    batch: State
    row: int
    length: int
    room: int
    children: list["Prefix"] = field(default_factory=list)
    rollouts: list[int] = field(default_factory=list)
    exhausted: bool = False


class MCTS(SearchAgent):
    """Walk down the tree to a promising prefix, give it a new child, sample that to the end, and score the image.

    A prefix's value is its best rollout's score, scaled to [0, 1] among the task's rollouts.

    Attributes:
        exploration: The weight of the bonus for children that have been visited less.
        widening: A prefix that has been visited n times has up to n ** widening children.
        preview: How the rollouts' decodes differ from a full one, such as `{steps: 1}`. The best is then decoded fully.
    """

    name = "mcts"
    env_defaults: ClassVar[Mapping[str, Any]] = {"num_candidates": 64, **SearchAgent.env_defaults}

    exploration: NonNegativeFloat = 0.1
    widening: Annotated[float, Field(gt=0, le=1)] = 0.6
    preview: dict[str, Any] | None = None

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> None:
        end, full = simulator.schedule[-1], float(simulator.price(0).finish)
        preview = self.preview if budget >= 3 else None
        reserve = 0 if preview is None else simulator.price(end).score
        scoring, start = simulator.price(end, preview).score + reserve, simulator.start(tasks, seed)
        simulator.memory.check(len(tasks) * int(budget * simulator.costs.unit / max(full, 1)), "the budget")
        roots = _prefixes(simulator, start)
        leaves: list[list[Prefix]] = [[] for _ in tasks]
        members: list[list[list[float]]] = [[] for _ in tasks]

        live = list(range(len(tasks)))
        for _ in range(int(MAX_SAMPLES_A_UNIT * budget)):
            paths = {t: self._select(roots[t], _values(simulator, members[t])) for t in live if not roots[t].exhausted}
            left = simulator.left(start)
            lengths = np.array([path[-1].length for path in paths.values()], int)
            costs = simulator.costs.grow(lengths, end) - simulator.price(lengths).propose + scoring
            if not (live := [task for task, cost in zip(paths, costs, strict=True) if cost <= left[task]]):
                break
            scores = simulator.evaluate(_roll_out(simulator, [paths[task] for task in live]), preview)
            for task, row in zip(live, scores.members.tolist(), strict=True):
                for node in reversed(paths[task]):
                    node.rollouts.append(len(leaves[task]))
                    node.exhausted = len(node.children) == node.room and all(c.exhausted for c in node.children)
                leaves[task].append(paths[task][-1])
                members[task].append(row)
            if reserve and simulator.stops_early:  # Only a full decode can end the search, so each new best gets one.
                left = simulator.left(start)
                rose = [t for t in live if _values(simulator, members[t]).argmax() == len(members[t]) - 1]
                if best := [leaves[task][-1] for task in rose if left[task] >= 2 * reserve]:
                    simulator.evaluate(_states(simulator, best))
        if reserve:
            best = [found[_values(simulator, rows).argmax()] for found, rows in zip(leaves, members, strict=True)]
            simulator.evaluate(_states(simulator, best))
        sample_rest(simulator, tasks, seed)  # What is left once a tree is exhausted goes to other noise.

    def _select(self, root: Prefix, values: np.ndarray) -> list[Prefix]:
        """Return the path to the prefix that gets the next child."""
        path = [root]
        while True:
            node, visits = path[-1], len(path[-1].rollouts)
            unfinished = [child for child in node.children if not child.exhausted]
            if len(node.children) < node.room and (
                not unfinished or len(node.children) < (visits + 1) ** self.widening
            ):
                return path
            bonus = self.exploration * math.sqrt(math.log(visits))
            path.append(max(unfinished, key=lambda c: values[c.rollouts].max() + bonus / math.sqrt(len(c.rollouts))))


def _roll_out(simulator: Simulator, paths: Sequence[list[Prefix]]) -> State:
    """Continue each path from its last prefix's next candidate, and return the finished sequences."""
    growing, state = list(paths), _states(simulator, [path[-1] for path in paths])
    while growing:
        state = simulator.advance(state, [len(path[-1].children) for path in growing])
        for path, child in zip(growing, _prefixes(simulator, state), strict=True):
            path[-1].children.append(child)
            path.append(child)
        rows = [row for row, path in enumerate(growing) if path[-1].room]
        growing, state = [growing[row] for row in rows], state[rows] if rows else state
    return _states(simulator, [path[-1] for path in paths])


def _prefixes(simulator: Simulator, state: State) -> list[Prefix]:
    rooms = simulator.propose(state).mask[:, : simulator.settings.num_candidates].sum(1) * ~state.done
    finished = replace(state, cache=None, proposal=None)  # It need not hold on to the prior's memory.
    rows = enumerate(zip(state.lengths.tolist(), rooms.tolist(), strict=True))
    return [Prefix(state if room else finished, row, length, room) for row, (length, room) in rows]


def _states(simulator: Simulator, nodes: Sequence[Prefix]) -> State:
    return simulator.join([node.batch[node.row] for node in nodes])


def _values(simulator: Simulator, members: list[list[float]]) -> np.ndarray:
    """Scale the merits of one task's rollouts to [0, 1]."""
    if not members:
        return np.zeros(0)
    merits = merits_of(simulator, members)
    return (merits - merits.min()) / max(np.ptp(merits), 1e-12)

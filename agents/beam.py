"""Beam search, as in the SoTo paper (EPFL-VILAB/search-over-tokens)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from soto_agents.base import SearchAgent, largest
from soto_agents.best_of_n import sample_rest, sample_seeds
from soto_env.protocols import Quality, StatefulDetokenizer
from soto_env.search import Simulator, State
from soto_env.tasks import Task

MAX_POOL = 16_384
MIN_RESTART = 4  # The least budget of a further search.
STRETCH = 2  # How many times its planned pool a step may take, from what earlier steps left.


@dataclass(frozen=True)
class Step:
    """One step of a beam search, for one task.

    Attributes:
        beams: The prefixes expanded.
        pool: Their children in all. If they do not divide evenly, the better beams get one more.
        scored: False when there is nothing to choose between, and no answer to score.
        ahead: Tokens of lookahead.
        quality: That of a preview, or None for a full decode.
    """

    beams: int
    pool: int
    scored: bool
    ahead: int
    quality: Quality | None = None


class Beam(SearchAgent):
    """At each step, expand every beam, score all the children, and keep the best by this step's score alone.

    The search is the largest that fits the budget and these settings. What a step leaves unspent, for want of likely
    children, goes to the next step. What is left at the end buys smaller searches under other seeds, then samples.

    Attributes:
        width: The beams kept, as far as the budget gives each of them two children.
        children: The most children of one beam. It is at most the env's `num_candidates`.
        ratio: Without a `width`, the children of one beam divided by the width.
    """

    name = "beam"
    env_defaults: ClassVar[Mapping[str, Any]] = {"num_candidates": MAX_POOL, **SearchAgent.env_defaults}

    width: PositiveInt | None = None
    children: PositiveInt | None = None
    ratio: PositiveFloat = 2.0

    def defaults(self, simulator: Simulator) -> dict[str, Any]:
        tuned = super().defaults(simulator)
        has_prior = simulator.settings.prior != "uniform" or simulator.world.holds_prior
        if has_prior or (tuned and simulator.world.config.env.get("prior") == "uniform"):
            return tuned
        # The paper's training-free search. With no prior to fill in tokens, each one has to be chosen.
        vocab_size, max_length = simulator.world.token_space()
        schedule = list(range(1, min(max_length, 32) + 1))
        return {"width": 5, "children": max(round(vocab_size / 100), 2), "env": {"schedule": schedule}}

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> None:
        plan = self._plan(simulator, budget)
        _check_memory(simulator, plan, len(tasks))
        roots = simulator.start(tasks, seed)
        if plan == self._steps(simulator, _most_extra(simulator)):  # Its settings limit it, and not its budget.
            self._follow(simulator, roots, plan, None)
            return
        self._follow(simulator, roots, plan, budget)
        sizes = [
            budget / 2**halvings for halvings in range(1, int(math.log2(budget / MIN_RESTART)) + 1) for _ in range(2)
        ]
        for turn, size in enumerate(sizes, 1):
            if len(live := np.flatnonzero(simulator.left(roots) >= size * simulator.costs.unit)):
                others = simulator.reseed(roots[live], sample_seeds(roots[live], np.full(len(live), turn)))
                self._follow(simulator, others, self._plan(simulator, size), size)
        sample_rest(simulator, tasks, seed, first=len(sizes) + 1)

    def _follow(self, simulator: Simulator, roots: State, plan: Sequence[Step], budget: float | None) -> None:
        """Search by a plan. Given a `budget`, a step may grow by what the earlier ones left of it."""
        count = max(math.ceil(step.pool / step.beams) for step in plan)
        count = min(count * (STRETCH if budget else 1), self._children(simulator))
        simulator, beams, before = simulator.variant(num_candidates=count), roots, np.array(simulator.spent(roots))

        # For each beam: its task, and its place among that task's beams.
        owners = torch.arange(len(roots), device=simulator.device)
        places, widths = torch.zeros_like(owners), [*(step.beams for step in plan[1:]), 1]
        for index, (step, start, width) in enumerate(zip(plan, (0, *simulator.schedule[:-1]), widths, strict=True)):
            pools = np.full(len(roots), step.pool)
            if budget and step.scored:
                left = np.minimum(
                    simulator.left(roots), (budget + before - simulator.spent(roots)) * simulator.costs.unit
                )
                spare = (left - _cost(simulator, plan[index:])).clip(0)
                each = max(simulator.price(start, step.quality, step.ahead).total(0, 1), 1)
                pools = np.minimum(pools + spare // each, STRETCH * step.pool)
            legal = simulator.propose(beams).mask[:, :count]
            parents, actions = _deal(legal, owners, places, owners.new_tensor(pools.astype(int)))
            beams, owners = simulator.advance(beams[parents], actions), owners[parents]
            if not step.scored:
                continue
            seen = self._look(simulator, beams, step.ahead) if step.ahead else beams
            order, places = simulator.order(simulator.evaluate(seen, step.quality).members, owners)
            kept, places = order[places < width], places[places < width]
            beams, owners = beams[kept], owners[kept]

    def plan(self, simulator: Simulator, budget: float) -> list[Step]:
        """Return the steps of the largest search that fits the budget."""
        agent, simulator = self.resolve(simulator)
        return agent._plan(simulator, budget)

    def _plan(self, simulator: Simulator, budget: float) -> list[Step]:
        def fits(extra: int) -> bool:
            return simulator.costs.in_units(_cost(simulator, self._steps(simulator, extra))) <= budget

        return self._steps(simulator, largest(fits, 0, _most_extra(simulator)))

    def _steps(self, simulator: Simulator, extra: int) -> list[Step]:
        """Give each step one candidate, and deal out `extra` more in turns, early steps first."""
        schedule, children = simulator.schedule, self._children(simulator)
        share, rest = divmod(extra, len(schedule))
        width = self._width(share + 1, children)
        steps, pool = [], 1
        for index, length in enumerate(schedule):
            wanted, last = share + 1 + (index < rest), index == len(schedule) - 1
            beams = min(width, pool, wanted)
            pool = min(wanted, beams * children)
            # The last step looks no further, so that the answer's score is that of its own tokens.
            ahead = self._ahead(simulator.world.detokenizer.max_length - length) if pool > 1 and not last else 0
            steps.append(Step(beams, pool, pool > 1 or last, ahead))
        return steps

    def _children(self, simulator: Simulator) -> int:
        limit = simulator.settings.num_candidates
        return min(self.children or limit, limit, simulator.world.detokenizer.vocab_size)

    def _width(self, pool: int, children: int) -> int:
        if self.width:
            return min(self.width, max(pool // 2, math.ceil(pool / children)))
        return max(round(math.sqrt(pool / self.ratio)), math.ceil(pool / children))

    def _ahead(self, left: int) -> int:
        return 0

    def _look(self, simulator: Simulator, beams: State, count: int) -> State:
        return simulator.extend(beams, count)


def _most_extra(simulator: Simulator) -> int:
    return (MAX_POOL - 1) * len(simulator.schedule)


def _deal(legal: Tensor, owners: Tensor, places: Tensor, pools: Tensor) -> tuple[Tensor, Tensor]:
    """Deal each task's pool to its beams in turns, best beam first. Return the children's parents and actions."""
    parents, actions = legal.nonzero(as_tuple=True)
    order = ((owners[parents] * legal.shape[1] + actions) * len(legal) + places[parents]).argsort()
    tasks = owners[parents[order]]
    turns = torch.arange(len(order), device=order.device) - torch.searchsorted(tasks, tasks)
    dealt = order[turns < pools[tasks]].sort().values
    return parents[dealt], actions[dealt]


def _check_memory(simulator: Simulator, steps: Sequence[Step], tasks: int) -> None:
    """Refuse a plan whose caches cannot fit. A child has its own once the prior continues it, or a decoder's."""
    stateful = isinstance(simulator.world.detokenizer, StatefulDetokenizer)
    for step, (start, end) in zip(steps, pairwise((0, *simulator.schedule)), strict=True):
        continued = stateful or step.ahead or (simulator.settings.branch_at == "first" and end - start > 1)
        simulator.memory.check(tasks * (step.pool if continued else step.beams), "the budget", end + step.ahead)


def _cost(simulator: Simulator, steps: Sequence[Step]) -> float:
    """The most FLOPs that a plan, or its last steps, can take."""
    return sum(
        float(simulator.price(start, step.quality, step.ahead).total(step.beams, step.pool, step.scored))
        for step, start in zip(steps, (0, *simulator.schedule[:-1])[-len(steps) :], strict=True)
    )

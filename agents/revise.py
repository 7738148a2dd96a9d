"""Revising a sample by the verifier's feedback: keep the tokens that earn credit, and redraw those that get blame.

The choice is Thompson sampling on a sparse linear model, after BOCS (Baptista and Poloczek 2018, arXiv:1806.08838).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from soto_agents.base import SearchAgent, merits_of
from soto_agents.best_of_n import sample_rest, sample_seeds
from soto_agents.credit import Credit
from soto_env.search import Simulator, State
from soto_env.tasks import Task

MET = 0.5  # From this score up, a part of the feedback counts as met.
MIN_EDITS, MAX_EDITS = 4, 64  # Of one step. Fewer are not worth a draft, and after more a new draft does better.
TOLERANCE = 4.5  # A token does not fit its prefix if its log-probability is this far below that of another.
MERIT = 0.1  # What one standard deviation of the whole score weighs beside one part of the feedback.


@dataclass(eq=False)
class Versions:
    """The versions of one step of one task that have been scored.

    Attributes:
        best: The state of the version with the highest merit.
        parts: For each version's tokens, the score of each part of its feedback.
    """

    best: State
    random: np.random.Generator
    parts: dict[tuple[int, ...], dict[str, float]] = field(default_factory=dict)
    members: list[list[float]] = field(default_factory=list)
    merits: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def tokens(self) -> tuple[int, ...]:
        """Those of the best version."""
        return [*self.parts][self.merits.argmax()]

    def table(self) -> np.ndarray:
        """Return each version's score on each part, as [n, P]. A part that it was not given counts as met."""
        labels = dict.fromkeys(label for parts in self.parts.values() for label in parts)
        return np.array([[parts.get(label, 1.0) for label in labels] for parts in self.parts.values()])

    def worth_editing(self, patient: bool) -> bool:
        """Whether the best version fails a part. Without patience, only one that another version met counts."""
        met = self.table() >= MET
        return not met.size or bool((~met[self.merits.argmax()] & (patient | met.any(0))).any())

    def credit(self, noise: float) -> Credit:
        table = self.table()
        merits = self.merits / max(self.merits.std(), 1e-12) * (MERIT if table.size else 1)
        return Credit([*self.parts], np.column_stack([table, merits]), noise, self.random)


class Revise(SearchAgent):
    """Draft an image, and then repair it from coarse to fine, one step of the schedule at a time.

    A step's versions are judged by the image of the prefix that ends with it. Without feedback, the score alone gives
    credit. Leftover budget starts a new draft.

    Attributes:
        steps: How many of the schedule's steps are edited, by default all.
        taper: Each step's share of the budget, relative to the share of the step before it.
        greed: The weight of a token's credit beside its log-probability.
        noise: How much the credit of a little-known token varies from one edit to the next.
        preview: How the decodes of drafts and prefixes differ from a full one, such as `{steps: 1}`.
    """

    name = "revise"
    env_defaults: ClassVar[Mapping[str, Any]] = {"num_candidates": 32, **SearchAgent.env_defaults}

    steps: PositiveInt | None = None
    taper: Annotated[float, Field(gt=0, le=1)] = 0.7
    greed: NonNegativeFloat = 6.0
    noise: NonNegativeFloat = 0.25
    preview: dict[str, Any] | None = None

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> None:
        end, ends = simulator.schedule[-1], simulator.schedule[: self.steps]
        simulator = simulator.variant(schedule=list(range(1, end + 1)))
        edits = MIN_EDITS * self._cost(simulator, 0, ends[0])
        least = self._cost(simulator, 0, end) + edits + simulator.price(0).finish
        roots, turn = simulator.start(tasks, seed), 0
        while turn < budget and len(live := np.flatnonzero(simulator.left(roots) >= least)):
            state = simulator.reseed(roots[live], sample_seeds(roots[live], np.full(len(live), turn)))
            drafts, turn = simulator.complete(state), turn + 1
            feedback = simulator.evaluate(drafts, self.preview, feedback=True).feedback or []
            flawed = np.array([not parts or min(part.score for part in parts) < MET for parts in feedback])
            for index, (start, stop) in enumerate(pairwise((0, *ends))):
                share = flawed / sum(self.taper**later for later in range(len(ends) - index))
                allowance = share * (simulator.left(state) - simulator.price(start).finish)
                state = self._revise(simulator, state, _keep(simulator, state, drafts, stop), allowance)
            simulator.evaluate(_keep(simulator, state, drafts, end))
        sample_rest(simulator, tasks, seed, first=turn)

    def _revise(self, simulator: Simulator, stems: State, state: State, allowance: np.ndarray) -> State:
        """Improve the tokens that `state` adds to `stems`, within an allowance [B] of FLOPs."""
        start, stop = int(stems.lengths[0]), int(state.lengths[0])
        # A token that is kept without being among the candidates is paid for twice.
        each = self._cost(simulator, start, stop) + simulator.costs.drawing(start, stop)
        floor, keys = simulator.left(state) - allowance, state.keys.tolist()
        rows = np.flatnonzero(allowance >= 2 * each).tolist()
        live = tasks = {row: Versions(state[row], np.random.default_rng(keys[row] % 2**64)) for row in rows}
        for turn in range(MAX_EDITS if tasks else 0):
            versions = [*live.values()]
            edited = self._edit(simulator, simulator.rekey(stems[[*live]], turn), versions) if turn else state[rows]
            self._score(simulator, edited, versions, start)
            left = simulator.left(state) - floor
            live = {r: v for r, v in live.items() if left[r] >= each and v.worth_editing(left[r] > allowance[r] / 2)}
            if not live:
                break
        return simulator.join([tasks[row].best if row in tasks else state[row] for row in range(len(state))])

    def _edit(self, simulator: Simulator, state: State, tasks: Sequence[Versions]) -> State:
        """Write a new version of the step, choosing each token among the prior's candidates by its credit."""
        credits, best = [task.credit(self.noise) for task in tasks], [task.tokens for task in tasks]
        start = int(state.lengths[0])
        for position in range(len(best[0])):
            proposal, written = simulator.propose(state), state.tokens[:, : start + position].tolist()
            columns = (proposal.tokens.tolist(), proposal.logprobs.tolist(), proposal.mask.sum(1).tolist())
            actions, kept = [], {}
            for row, (tokens, logprobs, legal) in enumerate(zip(*columns, strict=True)):
                if flat := legal >= len(tokens) and np.exp(logprobs).sum() < 0.9:
                    # The prior allows far more tokens than it can list, so the choice is to keep or to redraw.
                    tokens, logprobs = [tokens[0], best[row][position]], [0, 0]
                odds = np.array(logprobs[:legal])
                values = odds + tasks[row].random.gumbel(size=len(odds)) - 1e3 * (odds < odds.max() - TOLERANCE)
                for action, token in enumerate(tokens[:legal]):
                    repeats = (*written[row][start:], token) in tasks[row].parts
                    values[action] += self.greed * credits[row].of(position, token) - 1e4 * repeats
                actions.append(int(values.argmax()))
                if flat and actions[-1]:
                    kept[row] = [*written[row], tokens[1]]
            state = _grow(simulator, state, np.array(actions), kept)
        return state

    def _score(self, simulator: Simulator, state: State, tasks: Sequence[Versions], start: int) -> None:
        """Score the rows that are new to their tasks."""
        versions = [tuple(row) for row in state.tokens[:, start : state.lengths[0]].tolist()]
        if rows := [row for row, task in enumerate(tasks) if versions[row] not in task.parts]:
            scores = simulator.evaluate(state[rows], self.preview, feedback=True)
            for row, members, feedback in zip(rows, scores.members.tolist(), scores.feedback or [], strict=True):
                task = tasks[row]
                task.parts[versions[row]] = {part.label: part.score for part in feedback}
                task.members.append(members)
                task.merits = merits_of(simulator, task.members)
                if task.tokens == versions[row]:
                    task.best = state[row]

    def _cost(self, simulator: Simulator, start: int, stop: int) -> float:
        """The FLOPs of growing a prefix from `start` to `stop` tokens and previewing it."""
        return float(simulator.variant(schedule=[stop]).price(start, self.preview).total(1, 1))


def _grow(simulator: Simulator, state: State, actions: np.ndarray, kept: Mapping[int, list[int]]) -> State:
    """Take each row's action, except in the rows that `kept` gives the tokens of."""
    drawn = [row for row in range(len(state)) if row not in kept]
    parts = [simulator.advance(state[drawn], actions[drawn])] if drawn else []
    parts += [simulator.from_tokens(state[[*kept]], [*kept.values()], tolerance=TOLERANCE)] if kept else []
    return simulator.join(parts)[np.argsort([*drawn, *kept])]


def _keep(simulator: Simulator, state: State, drafts: State, length: int) -> State:
    """Continue equally long prefixes with their drafts' tokens, as far as those still fit."""
    tokens, start = drafts.tokens.clone(), int(state.lengths[0])
    tokens[:, :start] = state.tokens[:, :start]
    return simulator.from_tokens(state, tokens, length, tolerance=TOLERANCE)

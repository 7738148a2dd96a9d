"""The dynamics of `SoTo/Search-v0`: a policy grows and scores a tree, one node a step, within a budget."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, InstanceOf, NonNegativeFloat, PositiveInt
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.protocols import Feedback, Quality
from soto_env.randomness import derive_seeds
from soto_env.search.answers import Answer, Node
from soto_env.search.simulator import Simulator
from soto_env.search.state import State
from soto_env.settings import Settings, merge
from soto_env.tasks import Task

EXPAND, PREVIEW, SCORE = range(3)
"""With F slots, action `kind * F + slot` does that to the slot's node."""

RESTART, STOP = -2, -1
"""The last two actions."""


class FrontierSettings(Settings):
    """The keywords of `SoTo/Search-v0` beyond those of `SoTo/Tokens-v0`.

    Attributes:
        budget: The most that an episode spends, in plain samples with their scoring.
        frontier_size: F, the number of nodes held at once.
        preview: The quality of a preview. Keys that are left out give a quarter of the flow steps, unguided.
        price: What the return loses for each unit of budget spent.
        max_steps: The step at which an episode is stopped, by default enough to spend the budget on whole samples
            twice over.
        step_flops: The cost of the policy's own network, charged for each step at which it has a choice.
    """

    budget: Annotated[float, Field(ge=1, le=1_000_000)] = 16
    frontier_size: Annotated[int, Field(ge=3, le=4096)] = 32
    preview: dict[str, Any] | InstanceOf[Quality] | None = None
    price: NonNegativeFloat = 0.0
    max_steps: PositiveInt | None = None
    step_flops: NonNegativeFloat = 0.0

    @classmethod
    def split(cls, keywords: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Return these settings, and the other keywords."""
        own = {name: value for name, value in keywords.items() if name in cls.model_fields}
        return cls.parse(own), {name: value for name, value in keywords.items() if name not in own}


class _Preview(Settings):
    preview: Quality


@dataclass(eq=False)
class Tree:
    """One episode's search.

    Attributes:
        root: The episode's empty prefix, which stays in slot 0.
        nodes: [F] records, of which those with `ids` above 0 are in use.
        answer: The best finished prefix scored so far, and `answer_node`, its index in `trace`.
        trace: Every prefix scored fully.
        feedback: If the frontier asks for it, the verifier's feedback on the last node that the latest step scored.
    """

    root: State
    nodes: np.ndarray
    steps: int = 0
    restarts: int = 0
    answer: State | None = None
    answer_node: int = -1
    trace: tuple[Node, ...] = ()
    done: bool = False
    feedback: tuple[Feedback, ...] = ()

    @property
    def score(self) -> float:
        """The answer's score, or 0 while there is none."""
        return 0.0 if self.answer is None else self.trace[self.answer_node].score

    @property
    def flops(self) -> float:
        return self.root.accounts[0].flops


class Frontier:
    """Steps a batch of trees, with one call of the simulator for each kind of action."""

    def __init__(self, simulator: Simulator, settings: FrontierSettings, feedback: bool = False) -> None:
        if simulator.settings.observe:
            raise SotoError("SoTo/Search-v0 has nothing extra to observe: a policy previews or scores what it wants.")
        self.simulator, self.settings, self.feedback = simulator, settings, feedback
        preview = merge(Quality(max(simulator.quality.steps // 4, 1), 1.0, False), settings.preview or {})
        self.preview = _Preview.parse({"preview": preview}).preview
        self.size, self.num_actions = settings.frontier_size, 3 * settings.frontier_size + 2
        self.max_steps = settings.max_steps or math.ceil(2 * settings.budget * (len(simulator.schedule) + 2))
        floats = [(name, np.float32) for name in ("logprobs", "scores", "previews", "parent_scores")]
        flags = [(name, bool) for name in ("scored", "previewed", "parent_scored", "finished", "proposed")]
        # `anchors` is the place in the trace of the node or its nearest scored ancestor; `used` is a step number.
        counts = [(name, np.int64) for name in ("ids", "parents", "lengths", "children", "room", "anchors", "used")]
        tokens = ("tokens", np.int64, (simulator.world.detokenizer.max_length,))
        self._record = np.dtype([*floats, *flags, *counts, tokens, ("chosen", np.int64), ("states", object)])

    def start(self, tasks: Iterable[Task | str], seeds: Tensor | int) -> list[Tree]:
        """Return a tree for each task, holding only its empty prefix."""
        roots = self.simulator.start(tasks, seeds)
        trees = [Tree(roots[row], np.zeros(self.size, self._record)) for row in range(len(roots))]
        self._add(trees, roots, [None] * len(trees))
        return trees

    def legal(self, trees: Sequence[Tree]) -> np.ndarray:
        """Return which actions apply and are affordable, as bool [B, 3F + 2]. Stopping always is."""
        simulator, costs, end = self.simulator, self.simulator.costs, self.simulator.schedule[-1]
        nodes = np.stack([tree.nodes for tree in trees])
        lengths, unscored = nodes["lengths"], (nodes["lengths"] > 0) & ~nodes["scored"]
        ends = np.append(simulator.schedule, end)[np.searchsorted(simulator.schedule, lengths, side="right")]
        price = simulator.price(lengths)
        growth = price.propose * ~nodes["proposed"] + price.advance

        left = self._left(trees) - round(self.settings.step_flops)
        # Until there is an answer, enough is kept back to finish the deepest node and score it.
        unanswered, deepest = np.array([[tree.answer is None] for tree in trees]), lengths.max(1, keepdims=True)
        spare = left - unanswered * self._finishing(deepest)
        spare_after_growth = left - unanswered * self._finishing(np.maximum(deepest, ends))
        answers = nodes["finished"] | simulator.settings.stop_action
        parts = (
            (nodes["children"] < nodes["room"]) & (growth <= spare_after_growth),
            unscored & ~nodes["previewed"] & (costs.score(lengths, self.preview) <= spare),
            unscored & (costs.score(lengths) <= np.where(answers, left, spare)),
            self._finishing(0) <= spare,
            np.ones_like(left, bool),
        )
        return np.concatenate(parts, 1)

    def step(self, trees: Sequence[Tree], actions: np.ndarray) -> list[Tree]:
        """Return the trees after one action each. A masked action plays the first legal one."""
        paid = [tree.flops for tree in trees]
        try:
            return self._step(trees, actions)
        except BaseException:  # Old and new trees share their accounts, and a failed step must cost no budget.
            for tree, flops in zip(trees, paid, strict=True):
                tree.root.accounts[0].flops = flops
            raise

    def _step(self, trees: Sequence[Tree], actions: np.ndarray) -> list[Tree]:
        legal = self.legal(trees)
        actions = np.where(legal[np.arange(len(trees)), actions], actions, legal.argmax(1))
        trees = [replace(tree, nodes=tree.nodes.copy(), steps=tree.steps + 1, feedback=()) for tree in trees]
        deciding = [tree.root.accounts[0] for tree, row in zip(trees, legal, strict=True) if row.sum() > 1]
        self.simulator.ledger.charge(np.array(deciding), self.settings.step_flops)

        kinds, slots = np.divmod(actions, self.size)
        for kind, act in ((EXPAND, self._expand), (PREVIEW, self._preview), (SCORE, self._score)):
            if len(rows := np.flatnonzero(kinds == kind)):
                for row in rows:
                    trees[row].nodes["used"][slots[row]] = trees[row].steps
                act([trees[row] for row in rows], slots[rows])
        if len(rows := np.flatnonzero(actions == self.num_actions + RESTART)):
            self._restart([trees[row] for row in rows])

        stops = (actions == self.num_actions + STOP) | ~self.legal(trees)[:, :STOP].any(1)
        for tree, stop in zip(trees, stops, strict=True):
            tree.done = bool(stop) or tree.steps >= self.max_steps
        if unanswered := [tree for tree in trees if tree.done and tree.answer is None]:
            self._finish(unanswered)
        return trees

    def spent(self, tree: Tree) -> float:
        """Return a tree's cost so far, in units of budget."""
        return self.simulator.costs.in_units(tree.flops)

    def answer(self, tree: Tree, task: Task) -> Answer:
        """Return a finished tree's answer to its task. It replays in `SoTo/Tokens-v0`."""
        if tree.answer is None:
            raise SotoError("This search has no answer yet.")
        simulator, best = self.simulator, tree.trace[tree.answer_node]
        actions = [action for action in tree.answer.actions[0].tolist() if action >= 0]
        kept = {tree.answer_node, *(node.parent for node in tree.trace)}
        return Answer(
            task=task,
            tokens=best.tokens,
            score=best.score,
            spent=self.spent(tree),
            seed=best.seed,
            actions=tuple(actions if tree.answer.done[0] else [*actions, simulator.settings.num_candidates]),
            settings=simulator.keywords | simulator.settings.model_dump(mode="json"),
            trace=tuple(replace(node, kept=index in kept) for index, node in enumerate(tree.trace)),
        )

    def _expand(self, trees: Sequence[Tree], slots: np.ndarray) -> None:
        """Give each node its next child."""
        simulator, parents = self.simulator, _pick(trees, slots)
        if fresh := [parent for parent in parents if not parent["proposed"]]:
            states = simulator.join([parent["states"] for parent in fresh])
            rooms = simulator.propose(states).mask[:, : simulator.settings.num_candidates].sum(1).tolist()
            for row, parent in enumerate(fresh):
                parent["states"], parent["proposed"], parent["room"] = states[row], True, rooms[row]
        states = simulator.join([parent["states"] for parent in parents])
        children = simulator.advance(states, [parent["children"] for parent in parents])
        for parent in parents:
            parent["children"] += 1
        self._add(trees, children, parents)

    def _restart(self, trees: Sequence[Tree]) -> None:
        """Add an empty prefix under the next seed."""
        for tree in trees:
            tree.restarts += 1
        roots = self.simulator.join([tree.root for tree in trees])
        seeds = derive_seeds(roots.seeds, roots.seeds.new_tensor([tree.restarts for tree in trees]))
        self._add(trees, self.simulator.reseed(roots, seeds), [None] * len(trees))

    def _preview(self, trees: Sequence[Tree], slots: np.ndarray) -> None:
        nodes = _pick(trees, slots)
        for node, score in zip(nodes, self._scores(trees, nodes, self.preview), strict=True):
            node["previews"], node["previewed"] = score, True

    def _score(self, trees: Sequence[Tree], slots: np.ndarray) -> None:
        nodes = _pick(trees, slots)
        for tree, node, score in zip(trees, nodes, self._scores(trees, nodes, None), strict=True):
            state, length = node["states"], int(node["lengths"])
            tokens, seed = tuple(node["tokens"][:length].tolist()), int(state.seeds[0]) % 2**64
            tree.trace += (Node(int(node["anchors"]), seed, tokens, length, score, False),)
            node["scores"], node["scored"], node["anchors"] = score, True, len(tree.trace) - 1
            children = tree.nodes["parents"] == node["ids"]
            tree.nodes["parent_scores"][children], tree.nodes["parent_scored"][children] = score, True
            can_answer = node["finished"] or self.simulator.settings.stop_action
            if can_answer and (tree.answer is None or score > tree.score):
                tree.answer, tree.answer_node = state, len(tree.trace) - 1

    def _finish(self, trees: Sequence[Tree]) -> None:
        """Sample a node to the end and score it: the best scored one that is affordable, or else the deepest."""
        nodes = np.stack([tree.nodes for tree in trees])
        fit = nodes["scored"] & (self._finishing(nodes["lengths"]) <= self._left(trees))
        slots = np.where(fit.any(1), np.where(fit, nodes["scores"], -np.inf).argmax(1), nodes["lengths"].argmax(1))
        if len(rows := np.flatnonzero(~nodes["finished"][np.arange(len(trees)), slots])):
            growing = [trees[row] for row in rows.tolist()]
            parents = _pick(growing, slots[rows])
            states = self.simulator.join([parent["states"] for parent in parents])
            while not states.done.all():
                states = self.simulator.advance(states, np.zeros_like(rows))
            slots[rows] = self._add(growing, states, parents)
        self._score(trees, slots)

    def _finishing(self, lengths: np.ndarray | int) -> np.ndarray:
        """The most FLOPs that it takes to make an answer of a prefix."""
        return self.simulator.price(lengths).finish

    def _left(self, trees: Sequence[Tree]) -> np.ndarray:
        """The FLOPs [B, 1] that each tree may still spend."""
        costs = self.simulator.costs
        limit = math.floor(self.settings.budget * costs.unit)
        return np.array([[-math.inf if tree.done else limit - tree.flops] for tree in trees])

    def _scores(self, trees: Sequence[Tree], nodes: Sequence[np.void], quality: Quality | None) -> list[float]:
        states = [replace(node["states"], cache=None, proposal=None) for node in nodes]
        scores = self.simulator.evaluate(self.simulator.join(states), quality, feedback=self.feedback)
        for tree, feedback in zip(trees, scores.feedback or (), strict=self.feedback):
            tree.feedback = feedback
        return scores.total.tolist()

    def _add(self, trees: Sequence[Tree], states: State, parents: Sequence[np.void | None]) -> np.ndarray:
        """Put each row into its tree, in a free slot or in place of the node that was used longest ago."""
        new = np.zeros(len(trees), self._record)
        columns = {"tokens": states.tokens, "lengths": states.lengths, "logprobs": states.logprobs}
        for name, values in (columns | {"finished": states.done}).items():
            new[name] = values.cpu().numpy()
        new["room"], new["anchors"] = ~new["finished"], -1
        slots = np.zeros(len(trees), np.int64)
        for row, (tree, parent) in enumerate(zip(trees, parents, strict=True)):
            node, ids = new[row], tree.nodes["ids"]
            # A finished prefix need not hold on to the prior's memory.
            node["states"] = replace(states[row], cache=None) if node["finished"] else states[row]
            node["ids"], node["used"] = ids.max() + 1, tree.steps
            if parent is not None:
                node["parents"], node["anchors"] = parent["ids"], parent["anchors"]
                node["parent_scores"], node["parent_scored"] = parent["scores"], parent["scored"]
                first = self.simulator.settings.branch_at == "first"
                node["chosen"] = node["tokens"][parent["lengths"] if first else node["lengths"] - 1]
            if ids[0]:
                kept = np.arange(self.size) == 0
                if tree.answer is None and node["lengths"] < tree.nodes["lengths"].max():
                    kept[tree.nodes["lengths"].argmax()] = True  # The budget counts on finishing this one.
                slots[row] = np.lexsort((ids, tree.nodes["used"], kept))[0]
            tree.nodes[slots[row]] = node
        return slots


def _pick(trees: Sequence[Tree], slots: np.ndarray) -> list[Any]:
    """Return one node of each tree, as views that write through."""
    return [tree.nodes[slot] for tree, slot in zip(trees, slots, strict=True)]

"""What an agent is, and what it hands back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol, Self

from PIL import Image

from soto_env.search.budgets import Reason
from soto_env.search.display import FAINT, KEPT, WINNER, Card, enlarge, html_row, to_pictures
from soto_env.search.simulator import Simulator
from soto_env.tasks import Task

SHOWN_LEVELS, SHOWN_NODES, NODE_PIXELS, ANSWER_PIXELS = 6, 6, 96, 256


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
        others: The next best images, if a search was asked to keep several.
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
    others: tuple["Answer", ...] = field(default=(), repr=False)

    @cached_property
    def image(self) -> Image.Image:
        """The answer's picture. It is decoded when first read, free of charge, and a tiny one is enlarged."""
        return self._draw([self])[0]

    def with_image(self, image: Image.Image) -> Self:
        """Supply `image`, which spares decoding it again."""
        vars(self)["image"] = image
        return self

    def line(self) -> list[int]:
        """Return the answer's index in `trace` and then its ancestors', or nothing if the trace lacks it."""
        trace = self.trace
        line = [i for i, node in enumerate(trace) if (node.tokens, node.seed) == (self.tokens, self.seed)][-1:]
        while line and trace[line[-1]].parent >= 0:
            line.append(trace[line[-1]].parent)
        return line

    def levels(self, most: int, width: int) -> list[tuple[int, int, list[int]]]:
        """Choose what to show of the search: up to `most` lengths, the longest among them, and `width` nodes of each.

        Return each length with its number of nodes and the best ones' indices in `trace`, those on `line` included.
        """
        trace, line = self.trace, self.line()
        order = sorted(range(len(trace)), key=lambda i: (trace[i].length, not trace[i].kept, -trace[i].score))
        levels = [(length, list(indices)) for length, indices in groupby(order, lambda i: trace[i].length)]
        chosen = []
        for length, nodes in levels[:-1][: most - 1] + levels[-1:]:
            last = [index for index in nodes[width:] if index in line] or nodes[width - 1 : width]
            chosen.append((length, len(nodes), nodes[: width - 1] + last))
        return chosen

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

    def _repr_html_(self) -> str:
        """Jupyter shows the image, and under it the best candidates of each step."""
        images = [Card(answer.image, answer.score, WINNER) for answer in (self, *self.others)]
        rows, line = [html_row(f"{self.task.prompt} (spent {self.spent:.1f})", images, ANSWER_PIXELS)], self.line()
        for length, count, shown in self.levels(SHOWN_LEVELS, SHOWN_NODES) if len(self.trace) > 1 else ():
            nodes = [self.trace[index] for index in shown]
            cards = [
                Card(picture, node.score, WINNER if index in line else KEPT if node.kept else FAINT)
                for index, node, picture in zip(shown, nodes, self._draw(nodes), strict=True)
            ]
            rows.append(html_row(f"Length {length}: {len(shown)} of {count} scored", cards, NODE_PIXELS))
        return f"<div>{''.join(rows)}</div>"

    def _draw(self, nodes: Sequence["Node | Answer"]) -> list[Image.Image]:
        # An answer holds no simulator, whose cached images would stay on the device for as long as it lives.
        simulator = Simulator(**self.settings)
        tasks = [simulator.world.prepare(self.task)] * len(nodes)
        return to_pictures(enlarge(simulator.draw(tasks, [n.seed for n in nodes], [n.tokens for n in nodes])))


class Agent(Protocol):
    """Turns tasks and a budget into answers."""

    def search(self, env: Simulator, tasks: Iterable[Task | str], budget: float, seed: int) -> list[Answer]:
        """Answer each task, spending at most `budget` on it. An answer never depends on the other tasks."""

"""The layout of a stored search, with the image of each node, for a page to draw."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from PIL import Image

from soto_env.reporting.canvas import count_tokens
from soto_env.search import Answer, Node, Simulator
from soto_env.search.display import to_pictures
from soto_env.tasks import Task

MAX_NODES, WRAP = 600, 12


@dataclass(frozen=True)
class Placed:
    """A node in the grid of the tree.

    Attributes:
        fate: `answer` for the answer and its ancestors, else `kept` or `dropped`.
        parent: The column and row of its parent, if that is shown.
    """

    node: Node
    column: int
    row: int
    fate: str
    parent: tuple[int, int] | None
    image: Image.Image


@dataclass(frozen=True)
class Tree:
    """Rows of nodes, each with lines of text that describe it. `answer` is the answer, decoded again."""

    rows: list[tuple[str, ...]]
    columns: int
    nodes: list[Placed]
    answer: Image.Image


def lay_out(simulator: Simulator, answer: Answer) -> Tree:
    """Give each step a row, with siblings side by side and best first. Of a large search, each row's best are shown."""
    trace, line = answer.trace, answer.line()
    steps = _steps(trace)
    room = max(MAX_NODES // len(steps), 1)
    rows: list[tuple[tuple[str, ...], list[int]]] = []
    positions: dict[int, int] = {}
    for step in steps:
        shown = sorted(step, key=lambda i: (i not in line, not trace[i].kept, -trace[i].score))[:room]
        shown.sort(key=lambda i: (positions.get(trace[i].parent, -1), -trace[i].score))
        positions |= {index: position for position, index in enumerate(shown, len(positions))}
        count = f"{len(shown)} of {len(step)}" if len(shown) < len(step) else f"{len(step)} scored"
        label, width = (count_tokens(trace[step[0]].length), count), WRAP if len(steps) == 1 else len(shown)
        rows += [(() if start else label, shown[start : start + width]) for start in range(0, len(shown), width)]

    places = {index: (column, row) for row, (_, indices) in enumerate(rows) for column, index in enumerate(indices)}
    (task,) = simulator.prepare([answer.task])
    nodes = []
    for index, image in zip(places, _draw(simulator, task, [trace[index] for index in places]), strict=True):
        node = trace[index]
        fate = "answer" if index in line else "kept" if node.kept else "dropped"
        nodes.append(Placed(node, *places[index], fate, places.get(node.parent), image))
    columns = max(len(indices) for _, indices in rows)
    return Tree([label for label, _ in rows], columns, nodes, nodes[list(places).index(line[0])].image)


def _steps(trace: Sequence[Node]) -> list[list[int]]:
    """Group nodes by length. One that scores its parent's prefix again stands a row below it."""
    keys: list[tuple[int, int]] = []
    groups = defaultdict(list)
    for index, node in enumerate(trace):
        again = node.parent >= 0 and trace[node.parent].length == node.length
        keys.append((node.length, keys[node.parent][1] + 1 if again else 0))
        groups[keys[index]].append(index)
    return [groups[key] for key in sorted(groups)]


def _draw(simulator: Simulator, task: Task, nodes: Sequence[Node]) -> Iterator[Image.Image]:
    for start in range(0, len(nodes), simulator.micro_batch):
        part = nodes[start : start + simulator.micro_batch]
        yield from to_pictures(simulator.draw([task] * len(part), [n.seed for n in part], [n.tokens for n in part]))

"""A picture of a search: a row of candidates for each step, best first, with the answer's line picked out."""

import textwrap
from collections.abc import Sequence
from itertools import groupby

from PIL import Image, ImageDraw, ImageFont

from soto_env.search import Answer, Node, Simulator
from soto_env.search.decoding import to_pixels

COLUMNS, MAX_ROWS, GRID_ROWS = 8, 9, 4
# Sizes in pixels. The picture is drawn at twice its size and reduced, since Pillow does not smooth lines.
THUMB, GAP, LABEL, LINKS, MARGIN, GUTTER, HEADER, ANSWER = 192, 28, 44, 72, 64, 220, 240, 576
PAPER, INK, MUTED, FAINT, KEPT, WINNER = "#fbfaf7", "#1f2430", "#7b8190", "#d9dbe1", "#3f7fd9", "#f08c1a"

Point = tuple[int, int]


def draw_search(simulator: Simulator, answer: Answer, caption: str) -> Image.Image:
    """Draw an answer's trace. The candidates shown are decoded again if need be, free of charge."""
    trace = answer.trace
    line = _winning_line(answer)
    rows = _rows(trace, line)
    places = {
        index: (MARGIN + GUTTER + column * (THUMB + GAP), HEADER + row * (THUMB + LABEL + LINKS))
        for row, (_, indices) in enumerate(rows)
        for column, index in enumerate(indices)
    }
    shown = [trace[index] for index in places]
    tasks = simulator.prepare([answer.task]) * len(shown)
    pixels = to_pixels(simulator.draw(tasks, [node.seed for node in shown], [node.tokens for node in shown]))
    images = dict(zip(places, map(Image.fromarray, pixels.cpu().numpy()), strict=True))

    left = max(x for x, _ in places.values()) + THUMB + MARGIN
    bottom = max(HEADER + ANSWER, *(y + THUMB for _, y in places.values())) + LABEL + MARGIN
    canvas = Image.new("RGB", (left + ANSWER + MARGIN, bottom), PAPER)
    pen = ImageDraw.Draw(canvas)
    _write(pen, (MARGIN, 56), textwrap.shorten(answer.task.prompt, canvas.width // 30, placeholder="..."), 56, INK)
    _write(pen, (MARGIN, 136), caption, 30, MUTED)
    for row, (label, _) in enumerate(rows):
        _write(pen, (MARGIN, HEADER + row * (THUMB + LABEL + LINKS) + THUMB // 3), label, 28, MUTED)

    # The answer's line is drawn last, over the others.
    for index in sorted(places, key=lambda index: (index in line, trace[index].kept)):
        node, (x, y) = trace[index], places[index]
        colour = WINNER if index in line else KEPT if node.kept else FAINT
        if node.parent in places:
            from_x, from_y = places[node.parent]
            start, end = (from_x + THUMB // 2, from_y + THUMB + LABEL), (x + THUMB // 2, y - 6)
            pen.line(_curve(start, end), colour, 7 if index in line else 4 if node.kept else 3, joint="curve")
        _frame(canvas, images[index], (x, y), THUMB, colour, 8 if node.kept else 2)
        _write(pen, (x + THUMB // 2, y + THUMB + 12), f"{node.score:.3f}", 26, INK if node.kept else MUTED, "mt")

    _frame(canvas, images[line[0]], (left, HEADER), ANSWER, WINNER, 8)
    _write(pen, (left + ANSWER // 2, HEADER + ANSWER + 24), f"answer, score {answer.score:.3f}", 32, INK, "mt")
    if len(line) > 2:
        for row, (label, colour) in enumerate([("led to the answer", WINNER), ("kept", KEPT), ("dropped", FAINT)]):
            top = HEADER + ANSWER + 110 + 48 * row
            pen.rounded_rectangle((left, top, left + 28, top + 28), 6, colour)
            _write(pen, (left + 44, top + 14), label, 28, MUTED, "lm")
    return canvas.reduce(2)


def _winning_line(answer: Answer) -> list[int]:
    """The answer's index in its trace, then its ancestors'."""
    trace = answer.trace
    line = [max(i for i, node in enumerate(trace) if (node.tokens, node.seed) == (answer.tokens, answer.seed))]
    while trace[line[-1]].parent >= 0:
        line.append(trace[line[-1]].parent)
    return line


def _rows(trace: Sequence[Node], line: Sequence[int]) -> list[tuple[str, list[int]]]:
    """Choose what to show: each row's label and nodes. A search of one step fills several rows."""
    order = sorted(range(len(trace)), key=lambda i: (trace[i].length, not trace[i].kept, -trace[i].score))
    levels = [(length, list(indices)) for length, indices in groupby(order, lambda i: trace[i].length)]
    room = COLUMNS * GRID_ROWS if len(levels) == 1 else COLUMNS
    rows = []
    for length, indices in levels[:-1][: MAX_ROWS - 1] + levels[-1:]:
        shown = indices[: room - 1] + ([i for i in indices[room:] if i in line] or indices[room - 1 : room])
        count = f"{len(shown)} of {len(indices)}" if len(shown) < len(indices) else f"{len(indices)} scored"
        label = f"{length} token{'s' * (length != 1)}\n{count}"
        rows += [("" if start else label, shown[start : start + COLUMNS]) for start in range(0, len(shown), COLUMNS)]
    return rows


def _curve(start: Point, end: Point) -> list[tuple[float, float]]:
    """An S from one point down to another."""
    (x0, y0), (x1, y1) = start, end
    times = [step / 32 for step in range(33)]
    return [(x0 + (x1 - x0) * t * t * (3 - 2 * t), y0 + (y1 - y0) * t * (1.5 - 1.5 * t + t * t)) for t in times]


def _frame(canvas: Image.Image, image: Image.Image, corner: Point, size: int, colour: str, border: int) -> None:
    x, y = corner
    box = (x - border, y - border, x + size + border - 1, y + size + border - 1)
    ImageDraw.Draw(canvas).rounded_rectangle(box, 12 + border, colour)
    mask = Image.new("L", (size, size))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, size - 1, size - 1), 12, 255)
    canvas.paste(image.resize((size, size), Image.Resampling.LANCZOS), corner, mask)


def _write(pen: ImageDraw.ImageDraw, at: Point, text: str, size: int, colour: str, anchor: str = "la") -> None:
    pen.text(at, text, colour, ImageFont.load_default(size), anchor, spacing=10)

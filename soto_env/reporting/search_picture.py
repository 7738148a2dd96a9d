"""A picture of a search: a row of candidates for each step, best first, with the answer's line picked out."""

from PIL import Image, ImageDraw

from soto_env.reporting.canvas import (
    FAINT,
    HEADER,
    INK,
    KEPT,
    MARGIN,
    MUTED,
    WINNER,
    Point,
    count_tokens,
    frame,
    titled_canvas,
    to_pictures,
    write,
)
from soto_env.search import Answer, Simulator

COLUMNS, MAX_ROWS, GRID_ROWS = 8, 9, 4
THUMB, GAP, LABEL, LINKS, GUTTER, ANSWER = 192, 28, 44, 72, 220, 576  # Pixels.


def draw_search(simulator: Simulator, answer: Answer, caption: str) -> Image.Image:
    """Draw an answer's trace. The candidates shown are decoded again if need be, free of charge."""
    trace = answer.trace
    line, rows = answer.line(), _rows(answer)
    places = {
        index: (MARGIN + GUTTER + column * (THUMB + GAP), HEADER + row * (THUMB + LABEL + LINKS))
        for row, (_, indices) in enumerate(rows)
        for column, index in enumerate(indices)
    }
    shown = [trace[index] for index in places]
    tasks = simulator.prepare([answer.task]) * len(shown)
    decoded = simulator.draw(tasks, [node.seed for node in shown], [node.tokens for node in shown])
    images = dict(zip(places, to_pictures(decoded), strict=True))

    left = max(x for x, _ in places.values()) + THUMB + MARGIN
    bottom = max(HEADER + ANSWER, *(y + THUMB for _, y in places.values())) + LABEL + MARGIN
    canvas = titled_canvas((left + ANSWER + MARGIN, bottom), answer.task.prompt, caption)
    pen = ImageDraw.Draw(canvas)
    for row, (label, _) in enumerate(rows):
        write(canvas, (MARGIN, HEADER + row * (THUMB + LABEL + LINKS) + THUMB // 3), label, 28, MUTED)

    # The answer's line is drawn last, over the others.
    for index in sorted(places, key=lambda index: (index in line, trace[index].kept)):
        node, (x, y) = trace[index], places[index]
        colour = WINNER if index in line else KEPT if node.kept else FAINT
        if node.parent in places:
            from_x, from_y = places[node.parent]
            start, end = (from_x + THUMB // 2, from_y + THUMB + LABEL), (x + THUMB // 2, y - 6)
            pen.line(_curve(start, end), colour, 7 if index in line else 4 if node.kept else 3, joint="curve")
        frame(canvas, images[index], (x, y), THUMB, colour, 8 if node.kept else 2)
        write(canvas, (x + THUMB // 2, y + THUMB + 12), f"{node.score:.3f}", 26, INK if node.kept else MUTED, "mt")

    frame(canvas, images[line[0]], (left, HEADER), ANSWER, WINNER, 8)
    write(canvas, (left + ANSWER // 2, HEADER + ANSWER + 24), f"answer, score {answer.score:.3f}", 32, INK, "mt")
    if len(line) > 2:
        for row, (label, colour) in enumerate([("led to the answer", WINNER), ("kept", KEPT), ("dropped", FAINT)]):
            top = HEADER + ANSWER + 110 + 48 * row
            pen.rounded_rectangle((left, top, left + 28, top + 28), 6, colour)
            write(canvas, (left + 44, top + 14), label, 28, MUTED, "lm")
    return canvas.reduce(2)


def _rows(answer: Answer) -> list[tuple[str, list[int]]]:
    """Choose what to show: each row's label and nodes. A search of one step fills several rows."""
    room = COLUMNS * GRID_ROWS if len({node.length for node in answer.trace}) == 1 else COLUMNS
    rows = []
    for length, scored, shown in answer.levels(MAX_ROWS, room):
        count = f"{len(shown)} of {scored}" if len(shown) < scored else f"{scored} scored"
        label = f"{count_tokens(length)}\n{count}"
        rows += [("" if start else label, shown[start : start + COLUMNS]) for start in range(0, len(shown), COLUMNS)]
    return rows


def _curve(start: Point, end: Point) -> list[tuple[float, float]]:
    """An S from one point down to another."""
    (x0, y0), (x1, y1) = start, end
    times = [step / 32 for step in range(33)]
    return [(x0 + (x1 - x0) * t * t * (3 - 2 * t), y0 + (y1 - y0) * t * (1.5 - 1.5 * t + t * t)) for t in times]

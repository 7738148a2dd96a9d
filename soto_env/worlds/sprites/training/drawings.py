"""Drawings of the classes that have no fitting emoji. Coordinates run from 0 to 30, so a unit is about a pixel."""

from collections.abc import Callable
from functools import partial

from PIL import Image, ImageDraw

SCALE = 12  # Drawn large, because ImageDraw does not smooth edges.
MARGIN = 8  # Room for tilted and overhanging shapes.

Shape = Callable[[ImageDraw.ImageDraw], None]

BLACK, DARK, GREY, STEEL, WHITE = "#1c1e22", "#454b54", "#7d8791", "#b4bec6", "#fafafa"
WOOD, DARK_WOOD, LIGHT_WOOD = "#b06f32", "#683a18", "#e0ac69"
RED, DARK_RED, BLUE, DARK_BLUE, SKY, YELLOW = "#e02b27", "#961616", "#2b7fd9", "#174a8c", "#8fd3f7", "#ffc629"


def _scaled(*coordinates: float) -> list[float]:
    return [(value + MARGIN) * SCALE for value in coordinates]


def box(color: str, *corners: float, radius: float = 0.5) -> Shape:
    return partial(ImageDraw.ImageDraw.rounded_rectangle, xy=_scaled(*corners), radius=radius * SCALE, fill=color)


def oval(color: str, *corners: float) -> Shape:
    return lambda pen: pen.ellipse(_scaled(*corners), color)


def dot(color: str, x: float, y: float, radius: float) -> Shape:
    return oval(color, x - radius, y - radius, x + radius, y + radius)


def ring(color: str, *corners: float, width: float, angles: tuple[int, int] = (0, 360)) -> Shape:
    return lambda pen: pen.arc(_scaled(*corners), *angles, color, round(width * SCALE))


def lower_half(color: str, *corners: float) -> Shape:
    return lambda pen: pen.chord(_scaled(*corners), 0, 180, color)


def polygon(color: str, *points: float) -> Shape:
    return lambda pen: pen.polygon(_scaled(*points), color)


def line(color: str, *points: float, width: float = 1) -> Shape:
    return lambda pen: pen.line(_scaled(*points), color, round(width * SCALE), joint="curve")


def text(color: str, words: str, x: float, y: float, size: float) -> Shape:
    left, top = _scaled(x, y)
    return lambda pen: pen.text((left, top), words, color, anchor="mm", font_size=size * SCALE, stroke_width=3)


# Long, thin objects are drawn upright and then turned clockwise by these degrees, to fill more of their cell.
TILTS = {"baseball bat": 45, "fork": 45, "snowboard": 45, "surfboard": 35, "tennis racket": 45, "tv remote": 25}

DRAWINGS: dict[str, list[Shape]] = {
    "baseball bat": [
        polygon(WOOD, 12.2, 2, 17.8, 2, 17.5, 11, 16, 22, 16, 32, 14, 32, 14, 22, 12.5, 11),
        box(WOOD, 12.2, -2, 17.8, 6, radius=2.4), line(LIGHT_WOOD, 14, 0, 14.3, 13, width=1.4),
        box(BLACK, 13.8, 23, 16.2, 32), oval(DARK_WOOD, 12.7, 31.4, 17.3, 33.6),
    ],
    "baseball glove": [
        polygon(DARK_WOOD, 17, 3, 24, 4, 28, 10, 23, 20, 15, 16),
        *(box(DARK_WOOD, x, y, x + 5.4, 21, radius=2.7) for x, y in ((1, 7), (5, 3), (9.3, 1), (13.6, 1))),
        *(box(WOOD, x + 0.6, y + 0.6, x + 4.8, 21, radius=2.1) for x, y in ((1, 7), (5, 3), (9.3, 1), (13.6, 1))),
        oval(WOOD, 1.5, 10, 25, 29), line(WOOD, 19, 24, 26.5, 12, width=6), dot(WOOD, 26.5, 12, 3),
        line(LIGHT_WOOD, 19, 5, 25, 7), line(LIGHT_WOOD, 19, 8.5, 24, 10), box(DARK_WOOD, 6, 26, 19, 30, radius=1.5),
        dot(DARK_WOOD, 15, 17, 6.5), dot(WHITE, 15, 17, 5.2),
        ring(RED, 5.5, 13, 13.5, 21, width=0.8, angles=(-60, 60)),
        ring(RED, 16.5, 13, 24.5, 21, width=0.8, angles=(120, 240)),
    ],
    "bench": [
        *(line(BLACK, x, 5, x, 22, width=1.6) for x in (5, 25)),
        *(box(WOOD, 2, y, 28, y + 2.6) for y in (5, 8.8, 12.6)),
        *(line(BLACK, x, 19, x, 26, width=1.8) for x in (2.5, 27.5)),
        polygon(LIGHT_WOOD, 3, 16.5, 27, 16.5, 30, 19, 0, 19), box(DARK_WOOD, 0, 19, 30, 20.6),
    ],
    "bottle": [
        box("#1f7a3a", 10, 11, 20, 30, radius=2), oval("#1f7a3a", 10, 8, 20, 17), box("#1f7a3a", 13.1, 1, 16.9, 11),
        box(DARK_RED, 12.8, 0, 17.2, 3), line("#8fd9a0", 12.2, 12, 12.2, 28, width=1.2), box("#f7ecc8", 10, 17, 20, 25),
    ],
    "bowl": [
        box(DARK_BLUE, 9, 22, 21, 25.5, radius=1), lower_half(BLUE, 0, -4, 30, 24), oval(DARK_BLUE, 0, 5, 30, 15),
        oval(WHITE, 1, 5.8, 29, 14), oval("#d5dde6", 6, 9.5, 24, 14),
    ],
    "computer keyboard": [
        line(BLACK, 15, 9, 15, 6, 20, 4.5, 21, 2), box(BLACK, 0, 8, 30, 22, radius=1.5), box(WHITE, 8, 18.3, 22, 20.4),
        *(box(WHITE, x, y, x + 2, y + 2) for x in range(2, 27, 3) for y in (9.3, 12.3, 15.3)),
        *(box(STEEL, x, 18.3, x + 2, 20.4) for x in (2, 5, 23, 26)),
    ],
    "couch": [
        *(box(BLACK, x, 22, x + 2, 25) for x in (3, 25)), box(DARK_RED, 2.5, 6, 27.5, 22, radius=2.5),
        *(box(RED, x, 7, x + 10.5, 15, radius=2) for x in (4, 15.5)),
        *(box("#f76b5c", x, 16, x + 9.5, 19.5, radius=1.2) for x in (5, 15.5)),
        *(box("#c42320", x, 12, x + 4.6, 22.5, radius=2) for x in (0, 25.4)),
    ],
    "dining table": [
        *(box(DARK_WOOD, x, 13, x + 1.8, 22) for x in (6.5, 21.7)), box(DARK_WOOD, 1.5, 13, 28.5, 16.5),
        *(box(WOOD, x, 14, x + 2.4, 27) for x in (1.5, 26.1)), polygon(LIGHT_WOOD, 5, 6, 25, 6, 30, 13, 0, 13),
        box(WOOD, 0, 12.6, 30, 14.4), oval(WHITE, 6, 8, 13, 11), oval(WHITE, 17, 8, 24, 11),
    ],
    "fire hydrant": [
        box(DARK_RED, 13.3, 0, 16.7, 4), oval(RED, 8.5, 2.5, 21.5, 15), box(DARK_RED, 4, 13, 26, 18, radius=1),
        box(RED, 9, 9, 21, 28), box(DARK_RED, 7, 8, 23, 10.3, radius=1), box(DARK_RED, 6.5, 27, 23.5, 30, radius=1),
        dot(DARK_RED, 15, 16, 3.8), dot(STEEL, 15, 16, 2.5), dot(DARK, 15, 16, 1),
    ],
    "fork": [
        *(box(DARK, x, -2, x + 1.3, 8) for x in (10.3, 13, 15.7, 18.4)), lower_half(DARK, 10.3, 2, 19.7, 12),
        polygon(DARK, 14, 11, 16, 11, 17, 31, 13, 31), dot(DARK, 15, 31, 2), line(STEEL, 15, 15, 15, 31),
    ],
    "hair drier": [
        line(BLACK, 10, 25, 10, 28, 13, 29.5, 18, 28), line("#7a2d9c", 10, 12, 9.5, 26, width=5.5),
        polygon("#b04fd6", 9, 1, 24, 4, 24, 12, 9, 16), dot("#b04fd6", 8.5, 8.5, 7.5),
        polygon(BLACK, 24, 4, 30, 2.5, 30, 13.5, 24, 12), dot(DARK, 8.5, 8.5, 4.5), dot(STEEL, 8.5, 8.5, 3),
        box(WHITE, 9, 18, 11, 21),
    ],
    "microwave": [
        *(box(BLACK, x, 23, x + 3, 25.2) for x in (3, 24)), box(DARK, 0, 5, 30, 24, radius=1.5),
        box(WHITE, 1, 6, 29, 23, radius=1), box(BLACK, 2.5, 8, 21, 21, radius=1), box("#8a7a45", 4.5, 10, 19, 19),
        oval(WHITE, 7, 16, 16.5, 18.3), box("#1d6b3c", 22.5, 8, 28, 11),
        *(box(DARK, x, y, x + 2, y + 1.8) for x in (22.7, 25.7) for y in (12.7, 15.7, 18.7)),
    ],
    "oven": [
        *(box(BLACK, x, 0, x + 7, 2) for x in (5.5, 17.5)), box(DARK, 2, 1.8, 28, 30, radius=1),
        box(STEEL, 3, 2.8, 27, 8), box(WHITE, 3, 9, 27, 28), *(dot(BLACK, x, 5.4, 1.5) for x in (6.5, 12, 18, 23.5)),
        box(DARK, 6, 10.5, 24, 12), box(BLACK, 5.5, 14, 24.5, 26, radius=1), box("#d9661a", 7.5, 16, 22.5, 24),
        *(line(BLACK, 7, y, 23, y, width=0.8) for y in (19, 22)),
    ],
    "parking meter": [
        box(DARK, 13.4, 18, 16.6, 30), box(DARK, 11, 28.8, 19, 30), dot(DARK, 15, 7, 7),
        polygon(DARK, 8, 7, 22, 7, 19.5, 20, 10.5, 20), dot(WHITE, 15, 7, 5.3),
        polygon(GREY, 9.3, 8, 20.7, 8, 18.6, 19, 11.4, 19), line(RED, 15, 7.6, 17.5, 3.5),
        box(BLUE, 11.5, 9.5, 18.5, 17.5), text(WHITE, "P", 15, 13.5, 7.5),
    ],
    "refrigerator": [
        *(box(BLACK, x, 28, x + 2, 30) for x in (8, 20)), box(DARK, 6, 0, 24, 29, radius=2),
        box(WHITE, 7, 1, 23, 9.6, radius=1.2), box(WHITE, 7, 10.8, 23, 28, radius=1.2),
        box(STEEL, 21, 1.5, 23, 9.4), box(STEEL, 21, 11, 23, 27.5),
        box(DARK, 9, 4, 10.5, 8), box(DARK, 9, 13, 10.5, 20),
    ],
    "sink": [
        box(GREY, 11, 20, 19, 30, radius=1), box(WHITE, 12, 20, 18, 29), lower_half(GREY, 0, 3, 30, 24),
        lower_half(WHITE, 1, 4, 29, 23), oval(GREY, 0, 9.5, 30, 17.5), oval(WHITE, 1, 10.2, 29, 16.7),
        oval(SKY, 4, 11.7, 26, 15.7), line(DARK, 13, 11, 13, 3.5, width=2),
        ring(DARK, 12, 0, 20, 8, width=2, angles=(180, 360)), line(BLUE, 19, 4.5, 19, 13, width=1.3),
        box(RED, 7, 7.5, 10, 10.5), box(DARK_BLUE, 21.5, 7.5, 24.5, 10.5),
    ],
    "skis": [
        line(RED, 7, 30, 20, 4, 22, 1.5, 24.5, 0.5, width=3), line(DARK_RED, 23, 30, 10, 4, 8, 1.5, 5.5, 0.5, width=3),
        *(line(BLACK, 15 + side * 3, 20, 15 + side * 5.2, 24.4, width=3.6) for side in (-1, 1)),
        *(line(DARK, x, 7, x, 29) for x in (2.5, 27.5)), *(box(BLACK, x - 1, 6, x + 1, 11) for x in (2.5, 27.5)),
        *(oval(BLACK, x - 2.3, 24.5, x + 2.3, 26) for x in (2.5, 27.5)),
    ],
    "snowboard": [
        box(DARK_BLUE, 10, -3, 20, 7, radius=5), box(DARK_BLUE, 10, 23, 20, 33, radius=5),
        polygon(DARK_BLUE, 10, 2, 20, 2, 19.2, 15, 20, 28, 10, 28, 10.8, 15),
        box(SKY, 11.5, -1.8, 18.5, 31.8, radius=3.5),
        *(box(BLACK, 9.5, y, 20.5, y + 4, radius=2) for y in (7, 19)), *(box(RED, 14, y, 16, y + 4) for y in (7, 19)),
    ],
    "stop sign": [
        polygon(WHITE, 8.8, 0, 21.2, 0, 30, 8.8, 30, 21.2, 21.2, 30, 8.8, 30, 0, 21.2, 0, 8.8),
        polygon(RED, 9.3, 1.3, 20.7, 1.3, 28.7, 9.3, 28.7, 20.7, 20.7, 28.7, 9.3, 28.7, 1.3, 20.7, 1.3, 9.3),
        text(WHITE, "STOP", 15, 15, 10),
    ],
    "surfboard": [
        oval("#c4570e", 10, -3, 20, 33), oval(YELLOW, 10.8, -2.2, 19.2, 32.2), line(WHITE, 15, -2, 15, 32, width=3),
        line(RED, 15, -2.5, 15, 32.5, width=1.3), polygon(DARK_BLUE, 15, 24, 22, 30, 15, 29),
    ],
    "tennis racket": [
        *(line(GREY, x, -1, x, 16, width=0.6) for x in (11.4, 13.8, 16.2, 18.6)),
        *(line(GREY, 9, y, 21, y, width=0.6) for y in (1.5, 4, 6.5, 9, 11.5, 14)),
        ring(BLUE, 7, -3, 23, 18, width=1.8), line(BLUE, 10.5, 15, 15, 23, 19.5, 15, width=1.4),
        box(BLACK, 13.6, 22.5, 16.4, 33),
    ],
    "tie": [
        polygon(DARK_BLUE, 11, 0, 19, 0, 17, 5.5, 13, 5.5), polygon(BLUE, 13, 5.5, 17, 5.5, 20.5, 24, 15, 30, 9.5, 24),
        line(WHITE, 12.3, 11.5, 17.3, 8.5, width=1.2), line(WHITE, 11.1, 17.5, 18.3, 13.3, width=1.2),
        line(WHITE, 10, 23.5, 19.2, 18, width=1.2),
    ],
    "toaster": [
        box(WOOD, 7, 2, 21, 12, radius=3), box("#f5d79b", 8.3, 3.3, 19.7, 12, radius=2),
        box(DARK, 1, 9, 27, 27, radius=4), box(STEEL, 2, 10, 26, 26, radius=3.3), box(BLACK, 5.5, 9, 22.5, 11.2),
        line(WHITE, 5, 13.5, 5, 22, width=1.6), box(BLACK, 0.5, 24.5, 27.5, 28, radius=1), box(BLACK, 26, 14, 30, 16.3),
        dot(BLACK, 20.5, 20, 2.3), dot(RED, 20.5, 20, 1.1),
    ],
    "tv remote": [
        box(BLACK, 9, 0, 21, 30, radius=2.5), dot(RED, 12.3, 3.4, 1.5), dot(STEEL, 17.8, 3.4, 1.1),
        ring(STEEL, 11.3, 6.3, 18.7, 13.7, width=1.8),
        *(dot(WHITE, x, y, 1) for x in (11.8, 15, 18.2) for y in (16.7, 20, 23.3, 26.6)),
    ],
}  # fmt: skip


def draw(name: str) -> Image.Image:
    """Return the drawing of class `name`, large, on a transparent ground."""
    side = (30 + 2 * MARGIN) * SCALE
    picture = Image.new("RGBA", (side, side))
    pen = ImageDraw.Draw(picture)
    for shape in DRAWINGS[name]:
        shape(pen)
    return picture.rotate(-TILTS.get(name, 0))

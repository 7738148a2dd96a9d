"""Random scenes, and the tiles that they are made of."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from soto_env.worlds.sprites.codec import join_cells
from soto_env.worlds.sprites.vocabulary import CELL_SIZE, CELLS, CLASSES, COLORS, MAX_OBJECTS

EMPTY = len(CLASSES)  # The class of a cell without an object.
NATURAL = len(COLORS)  # The look of an object that is not tinted.
LOOKS = NATURAL + 1
TEXTURES = 4  # The looks of an empty cell: faint specks, which give the last tokens some detail to describe.

BACKGROUNDS = ((178, 198, 216), (216, 202, 172), (178, 206, 180), (196, 190, 200))
TINTS = {
    "red": (222, 30, 30),
    "orange": (250, 130, 15),
    "yellow": (250, 220, 25),
    "green": (35, 160, 50),
    "blue": (30, 85, 225),
    "purple": (135, 50, 195),
    "pink": (255, 125, 185),
    "brown": (120, 72, 35),
    "black": (30, 30, 33),
    "white": (246, 246, 246),
}
SPECKS = ((), ((7, 9), (22, 24)), ((24, 6), (11, 21)), ((15, 14), (5, 27), (27, 17)))


@dataclass(frozen=True)
class Scenes:
    """A batch of scenes.

    Attributes:
        classes: [B, CELLS], or EMPTY.
        looks: [B, CELLS]: an object's colour or NATURAL, or an empty cell's texture.
        backgrounds: [B].
    """

    classes: Tensor
    looks: Tensor
    backgrounds: Tensor

    def __getitem__(self, rows: Tensor) -> "Scenes":
        return Scenes(self.classes[rows], self.looks[rows], self.backgrounds[rows])

    def pick(self, table: Tensor) -> Tensor:
        """Look each cell up in a table [background, class, look, ...], giving [B, CELLS, ...]."""
        return table[self.backgrounds[:, None], self.classes, self.looks]

    def render(self, tiles: Tensor) -> Tensor:
        """Draw images [B, 3, 96, 96] in [-1, 1]."""
        return join_cells(self.pick(tiles), CELL_SIZE)

    def object_cells(self) -> Tensor:
        """Return the cells [B, MAX_OBJECTS] of the objects in reading order, followed by empty ones."""
        return (self.classes == EMPTY).byte().argsort(dim=1, stable=True)[:, :MAX_OBJECTS]


def sample_scenes(count: int, generator: Generator) -> Scenes:
    """Draw scenes of one to four objects. In a fifth, all are of one class; a third of objects keep their colours."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(count, *shape, generator=generator, device=generator.device)

    def choice(options: int, *shape: int) -> Tensor:
        return torch.randint(options, (count, *shape), generator=generator, device=generator.device)

    objects = torch.bucketize(uniform(1), torch.tensor([0.12, 0.42, 0.68], device=generator.device)) + 1
    filled = uniform(CELLS).argsort(1) < objects
    classes = choice(EMPTY, CELLS)
    looks = torch.where(uniform(CELLS) < 1 / 3, NATURAL, choice(NATURAL, CELLS))
    kind = uniform(1)
    # A few scenes repeat a class beside other objects, as in "two cats and a dog".
    repeated = (kind < 0.2) | ((kind < 0.3) & (uniform(CELLS) < 0.6))
    classes = torch.where(repeated, classes[:, :1], classes)
    looks = torch.where(repeated & (uniform(1) < 0.8), looks[:, :1], looks)
    return Scenes(
        torch.where(filled, classes, EMPTY),
        torch.where(filled, looks, choice(TEXTURES, CELLS)),
        choice(len(BACKGROUNDS)),
    )


def make_tiles(glyphs: Tensor) -> Tensor:
    """Paint RGBA glyphs [classes, 4, 32, 32] in each look on each background.

    Returns:
        Flat cells in [-1, 1], as [background, class or EMPTY, look, CELL_PIXELS].
    """
    rgb, alpha = glyphs[:, None, :3], glyphs[:, None, 3:]
    luminance = (rgb * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(2, keepdim=True)

    def average(values: Tensor) -> Tensor:
        return (values * alpha).sum((3, 4), keepdim=True) / alpha.sum((3, 4), keepdim=True)

    # Shading is measured against each glyph's own mean, so that dark and light glyphs both take the tint.
    shade = luminance - average(luminance)
    shade = (0.2 * shade / average(shade**2).sqrt().clamp(min=0.08)).clamp(-0.65, 0.55)
    tints = torch.tensor([TINTS[color] for color in COLORS])[:, :, None, None] / 255
    tinted = tints * (1 + shade.clamp(max=0)) + (1 - tints) * shade.clamp(min=0)
    backgrounds = torch.tensor(BACKGROUNDS)[:, None, None, :, None, None] / 255
    objects = torch.cat([tinted, rgb], 1) * alpha + backgrounds * (1 - alpha)

    specks = torch.zeros(LOOKS, 1, CELL_SIZE, CELL_SIZE)
    for look in range(LOOKS):
        for x, y in SPECKS[look % TEXTURES]:
            specks[look, 0, y, x - 1 : x + 2] = specks[look, 0, y - 1 : y + 2, x] = 0.06
    return torch.cat([objects, backgrounds + specks], 1).flatten(3) * 2 - 1

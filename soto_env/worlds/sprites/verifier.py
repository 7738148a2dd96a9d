"""The miniature's verifier: a small phrase-grounding model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.geneval import Box
from soto_env.models.flops import linear_flops
from soto_env.protocols import Feedback
from soto_env.tasks import Clause, Task
from soto_env.verifiers.inputs import takes_images
from soto_env.worlds.sprites.codec import CELL_PIXELS, scene_cells
from soto_env.worlds.sprites.grammar import noun_phrase, parse
from soto_env.worlds.sprites.text import parse_phrases
from soto_env.worlds.sprites.vocabulary import CELLS, CLASSES, COLORS, GRID, RELATIONS

ATTRIBUTE_WEIGHT = 0.5  # What a colour or a relation is worth, beside 1 for a noun.
SURPLUS_WEIGHT = 0.5  # What each object beyond the number asked for adds to the total that the score is a share of.
UNNAMED_WEIGHT = 0.05  # Likewise for any unnamed object. It is small, since a short prefix leaves objects to chance.
FOUND = 0.25  # From this match up, a cell counts as showing a noun.
EMPTY_CONTRAST, FULL_CONTRAST = 0.03, 0.1  # Pixel deviations: an empty cell's is under 0.02, and a sprite's over 0.1.
_DIRECTIONS = {"left of": (-1.0, 0.0), "right of": (1.0, 0.0), "above": (0.0, -1.0), "below": (0.0, 1.0)}


@dataclass(frozen=True)
class _Grades:
    """Each part of a score, from 0 to 1.

    Attributes:
        present: [B, phrase]: the right number of its noun. `colored` and `placed` grade its colour and relation.
        chosen: [B, phrase, cell]: how well the cells that best show its noun do so, and 0 for the others.
        unnamed: [B, cell]: whether it holds something that no phrase accounts for.
        matches: [B, word, cell].
    """

    score: Tensor
    present: Tensor
    colored: Tensor
    placed: Tensor
    chosen: Tensor
    unnamed: Tensor
    matches: Tensor


class SpriteVerifier(nn.Module):
    """Scores from 0 to 1. Learned region and word vectors say how well each cell shows each noun and colour, and
    the prompt's grammar says how those matches add up. Every part of a prompt earns partial credit, and objects
    that it does not ask for cost some."""

    def __init__(self) -> None:
        super().__init__()
        self.regions = nn.Sequential(
            nn.Linear(CELL_PIXELS, 160), nn.GELU(), nn.Linear(160, 256), nn.GELU(), nn.Linear(256, 128), nn.GELU()
        )
        self.words = nn.Linear(128, len(CLASSES) + len(COLORS))
        self.flops = CELLS * linear_flops(self)

    def forward(self, cells: Tensor) -> Tensor:
        """Return logits [..., nouns + colours] for flat cells."""
        return self.words(self.regions(cells.to(self.words.weight.dtype))).float()

    def check(self, task: Task) -> None:
        parse(task.prompt)

    @takes_images
    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        return self._grade(images, tasks).score

    @takes_images
    def explain(self, images: Tensor, tasks: Sequence[Task]) -> tuple[Tensor, list[tuple[Feedback, ...]]]:
        """Also give feedback on each noun, colour and relation of the prompt, and on each unnamed object."""
        grades = self._grade(images, tasks)
        parts = torch.stack([grades.present, grades.colored, grades.placed], -1).clamp(0, 1)
        likeness, nearest = grades.matches[:, : len(CLASSES)].max(1)
        classes = nearest.masked_fill(likeness < FOUND, -1)
        columns = (part.tolist() for part in (parts, grades.chosen, grades.unnamed, classes))
        return grades.score, [tuple(_feedback(*row)) for row in zip(tasks, *columns, strict=True)]

    def _grade(self, images: Tensor, tasks: Sequence[Task]) -> _Grades:
        noun, color, count, relation, target = parse_phrases([task.prompt for task in tasks], images.device).unbind(-1)
        cells = scene_cells(images)
        matches = self(cells).sigmoid().mT  # [B, word, cell]
        nouns = matches.take_along_dim((noun - 1).clamp(min=0)[..., None], 1)  # [B, phrase, cell]
        colors = matches.take_along_dim((len(CLASSES) + color - 1)[..., None], 1)

        ranked, order = nouns.sort(descending=True)
        wanted = torch.arange(CELLS, device=images.device) < count[..., None]
        surplus = ranked.gather(2, count[..., None])[..., 0] * (count > 1)
        present = ((ranked * wanted).sum(-1) - surplus) / count.clamp(min=1) * (noun > 0)

        # Where each phrase's objects are. One that is missing might be anywhere.
        where = F.normalize(nouns.square() + 1e-3, p=1, dim=-1)
        colored = present * (where * colors).sum(-1) * (color > 0)
        other = (target - 1).clamp(min=0)
        geometry = _geometry(images.device)[relation]
        placed = torch.einsum("bpi,bpij,bpj->bp", where, geometry, where.take_along_dim(other[..., None], 1))
        placed = placed * (present + present.gather(1, other)) / 2

        # Contrast finds garbled objects too, which match no noun.
        occupied = ((_contrast(cells) - EMPTY_CONTRAST) / (FULL_CONTRAST - EMPTY_CONTRAST)).clamp(0, 1)
        chosen = torch.empty_like(nouns).scatter_(2, order, ranked * wanted)
        unnamed = occupied * (1 - chosen.amax(1) / FOUND).relu()
        penalty = SURPLUS_WEIGHT * (occupied.sum(1) - count.sum(1)).relu() + UNNAMED_WEIGHT * unnamed.sum(1)

        earned = present + ATTRIBUTE_WEIGHT * (colored + placed)
        possible = (noun > 0) + ATTRIBUTE_WEIGHT * ((color > 0).float() + (relation > 0))
        score = earned.sum(1) / (possible.sum(1) + penalty)
        return _Grades(score, present, colored, placed, chosen, unnamed, matches)


def _contrast(cells: Tensor) -> Tensor:
    """Return the standard deviation [B, CELLS] of pixels about their channel's mean. `Tensor.std` is far slower."""
    means = cells.unflatten(-1, (3, -1)).mean(-1)
    squares = torch.linalg.vector_norm(cells, dim=-1).square() / CELL_PIXELS
    return (squares - means.square().mean(-1)).relu().sqrt()


def _feedback(
    task: Task, parts: list[list[float]], chosen: list[list[float]], unnamed: list[float], classes: list[int]
) -> Iterator[Feedback]:
    """Word one image's grades. `classes` has the class that each cell shows, or -1."""
    clauses = parse(task.prompt).include
    for clause, (present, colored, placed), matches in zip(clauses, parts, chosen, strict=False):
        box = _box([cell for cell, match in enumerate(matches) if match >= FOUND])
        yield Feedback(noun_phrase(Clause(clause.name, clause.count)), present, box)
        if clause.color:
            yield Feedback(f"the {clause.name} is {clause.color}", colored, box)
        if clause.position:
            relation, target = clause.position
            yield Feedback(f"the {clause.name} is {relation} the {clauses[target].name}", placed, box)
    for cell, (amount, kind) in enumerate(zip(unnamed, classes, strict=True)):
        if amount > 0.5:
            yield Feedback(f"no extra {CLASSES[kind] if kind >= 0 else 'shape'}", 1 - amount, _box([cell]))


def _box(cells: Sequence[int]) -> Box | None:
    """Return the box around cells, in fractions of the image."""
    if not cells:
        return None
    rows, columns = zip(*(divmod(cell, GRID) for cell in cells), strict=True)
    return min(columns) / GRID, min(rows) / GRID, (max(columns) + 1) / GRID, (max(rows) + 1) / GRID


@cache
def _geometry(device: torch.device) -> Tensor:
    """Grade [1 + relation, cell, other cell]: 1 within 45 degrees of the relation's direction, 0 past about 70."""
    cell = torch.arange(CELLS, device=device)
    centres = torch.stack([cell % GRID, cell // GRID], 1).float()
    directions = torch.tensor([(0.0, 0.0), *(_DIRECTIONS[relation] for relation in RELATIONS)]).to(centres)
    cosines = torch.einsum("ijx,rx->rij", F.normalize(centres[:, None] - centres, dim=-1), directions)
    return (cosines / 0.35 - 1).clamp(0, 1)

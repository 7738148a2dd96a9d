"""The miniature's verifier: a small phrase-grounding model."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.flops import linear_flops
from soto_env.tasks import Task
from soto_env.worlds.sprites.codec import CELL_PIXELS, scene_cells
from soto_env.worlds.sprites.grammar import parse
from soto_env.worlds.sprites.text import parse_phrases
from soto_env.worlds.sprites.vocabulary import CELLS, CLASSES, COLORS, GRID, RELATIONS

ATTRIBUTE_WEIGHT = 0.5  # What a colour or a relation is worth, beside 1 for a noun.
_DIRECTIONS = {"left of": (-1.0, 0.0), "right of": (1.0, 0.0), "above": (0.0, -1.0), "below": (0.0, 1.0)}


class SpriteVerifier(nn.Module):
    """Scores from 0 to 1. Learned region and word vectors say how well each cell shows each noun and colour, and
    the prompt's grammar says how those matches add up. Every part of a prompt earns partial credit."""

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

    @torch.no_grad()
    def score(self, images: Tensor, tasks: Sequence[Task]) -> Tensor:
        noun, color, count, relation, target = parse_phrases([task.prompt for task in tasks], images.device).unbind(-1)
        matches = self(scene_cells(images)).sigmoid().mT  # [B, word, cell]
        nouns = matches.take_along_dim((noun - 1).clamp(min=0)[..., None], 1)  # [B, phrase, cell]
        colors = matches.take_along_dim((len(CLASSES) + color - 1)[..., None], 1)

        ranked = nouns.sort(descending=True).values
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

        earned = present + ATTRIBUTE_WEIGHT * (colored + placed)
        possible = (noun > 0) + ATTRIBUTE_WEIGHT * ((color > 0).float() + (relation > 0))
        return earned.sum(1) / possible.sum(1)


def _geometry(device: torch.device) -> Tensor:
    """Grade [1 + relation, cell, other cell]: 1 within 45 degrees of the relation's direction, 0 past about 70."""
    cell = torch.arange(CELLS, device=device)
    centres = torch.stack([cell % GRID, cell // GRID], 1).float()
    directions = torch.tensor([(0.0, 0.0), *(_DIRECTIONS[relation] for relation in RELATIONS)], device=device)
    cosines = torch.einsum("ijx,rx->rij", F.normalize(centres[:, None] - centres, dim=-1), directions)
    return (cosines / 0.35 - 1).clamp(0, 1)

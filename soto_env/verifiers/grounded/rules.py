"""A graded, batched form of GenEval's rules: from a detector's boxes to a score between 0 and 1.

Shapes: B rows, C clauses (padded), N boxes a clause. Boxes are (x0, y0, x1, y1) as shares of the image's sides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from soto_env.geneval import COLORS, MAX_PER_CLASS, POSITION_MARGIN
from soto_env.tasks import Record

CANDIDATES = 2 * MAX_PER_CLASS  # The boxes of a class that are looked at; many are duplicates.
SAME_OBJECT_IOU = 0.5
NESTED_SHARE = 0.7  # A box lies inside another when this much of its area does.
TOLERATED_SURPLUS = 0.25  # What an extra object costs if no `exclude` clause forbids it, beside 1 if one does.
_DIRECTIONS = {None: (0, 0), "left of": (-1, 0), "right of": (1, 0), "above": (0, -1), "below": (0, 1)}


@dataclass(frozen=True)
class Wanted:
    """A batch of records as tensors: the `include` clauses, then one clause for each class that is only excluded.

    Attributes:
        names: Each row's class names, one a clause.
        valid: [B, C], false for padding.
        count: [B, C], 0 for a class that is only excluded.
        allowed: [B, C], the most objects that the `exclude` clauses allow.
        color: [B, C], an index into `COLORS`, or -1.
        target: [B, C], the clause that a position refers to.
        direction: [B, C, 2], the unit (x, y) of that position, or zeros.
    """

    names: Sequence[tuple[str, ...]]
    valid: Tensor
    count: Tensor
    allowed: Tensor
    color: Tensor
    target: Tensor
    direction: Tensor

    @classmethod
    def of(cls, records: Sequence[Record], device: torch.device) -> "Wanted":
        names, tables = zip(*map(tabulate, records), strict=True)
        width = max(map(len, tables))
        padding = (0, 0, CANDIDATES, -1, 0, 0, 0)
        table = torch.tensor([[*rows, *[padding] * (width - len(rows))] for rows in tables], device=device)
        valid, count, allowed, color, target = table[..., :5].unbind(-1)
        return cls(names, valid.bool(), count, allowed, color, target, table[..., 5:])


@lru_cache(maxsize=4096)
def tabulate(record: Record) -> tuple[tuple[str, ...], tuple[tuple[int, ...], ...]]:
    """Return a record's class names, and for each a row of the numbers in `Wanted`."""
    allowed: dict[str, int] = {}
    for clause in record.exclude:
        allowed[clause.name] = min(clause.count - 1, allowed.get(clause.name, CANDIDATES))
    names, rows = [clause.name for clause in record.include], []
    for clause in record.include:
        relation, target = clause.position or (None, 0)
        color = COLORS.index(clause.color) if clause.color else -1
        rows.append((1, clause.count, allowed.get(clause.name, CANDIDATES), color, target, *_DIRECTIONS[relation]))
    absent = [name for name in allowed if name not in names]
    return (*names, *absent), (*rows, *((1, 0, allowed[name], -1, 0, 0, 0) for name in absent))


def find_objects(logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce a detector's Q boxes [B, Q, 4] to distinct objects, given logits [B, C, Q] that are 0 at its threshold.

    Returns:
        Each object's presence [B, C, N] from 0 to 1, highest first, and its index [B, C, N] among the boxes.
    """
    logits, index = (part[..., :CANDIDATES] for part in logits.sort(descending=True, stable=True))
    chosen = boxes[:, None].take_along_dim(index[..., None], 2)
    a, b = chosen[..., :, None, :], chosen[..., None, :, :]
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(-1)
    area = (chosen[..., 2:] - chosen[..., :2]).prod(-1)
    same = shared > SAME_OBJECT_IOU * (area[..., :, None] + area[..., None, :] - shared)
    holds = (shared > NESTED_SHARE * area[..., None, :]) & ~same  # [B, C, outer, inner]

    # Detectors also draw one box around a whole group, often with more confidence than any of its members has.
    members = (holds & (logits > 0)[..., None, :]).float()
    group = ((members @ (shared == 0).float()) * members).sum(-1) > 0

    keep = ~group
    hides = (same | holds | holds.mT).triu(1)
    for rank in range(index.shape[-1] - 1):
        keep = keep & ~(hides[..., rank, :] & keep[..., rank, None])
    presence, order = (logits.sigmoid() * keep).sort(descending=True, stable=True)
    return presence, index.gather(-1, order)


def grade(wanted: Wanted, presence: Tensor, boxes: Tensor, colors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean [B] of all count, colour and position terms, and the mean [B, C] of each clause's own.

    Args:
        presence: [B, C, N], highest first. As in GenEval, a clause for k objects is about the first k.
        boxes: [B, C, N, 4].
        colors: [B, C, N], the probability that each object has its clause's colour.
    """
    rank = torch.arange(presence.shape[-1], device=presence.device)
    asked = rank < wanted.count[..., None]
    needed = wanted.count.clamp(min=1)
    share = presence * asked / needed[..., None]  # What each object earns of its clause.

    # Extra boxes count as far as they rival the best one, so that the many faint ones do not add up to an object.
    rivalry = presence / presence[..., :1].clamp(min=1e-6)
    price = torch.where(rank >= wanted.allowed[..., None], 1, TOLERATED_SURPLUS * (wanted.count > 0)[..., None])
    surplus = (presence * rivalry * price * ~asked).sum(-1)
    count = (share.sum(-1) + (wanted.count == 0)) * needed / (needed + surplus)

    has_color = wanted.color >= 0
    color = (share * colors).sum(-1) * has_color

    target = wanted.target[..., None]
    placed = _placement(boxes, boxes.take_along_dim(target[..., None], 1), wanted.direction)
    position = torch.einsum("bci,bcij,bcj->bc", share, placed, share.take_along_dim(target, 1))

    terms = wanted.valid.long() + has_color + wanted.direction.any(-1)
    earned = count * wanted.valid + color + position
    return earned.sum(1) / terms.sum(1), earned / terms.clamp(min=1)


def _placement(subjects: Tensor, targets: Tensor, direction: Tensor) -> Tensor:
    """Grade all pairs, as [B, C, N, N]: 1 where GenEval sees the relation, falling to 0 at right angles to it."""
    a, b = subjects[..., :, None, :], targets[..., None, :, :]
    offset = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]) / 2
    margin = POSITION_MARGIN * (a[..., 2:] - a[..., :2] + b[..., 2:] - b[..., :2])
    clearance = (offset * direction[..., None, None, :] - margin).clamp(min=0).sum(-1)
    return (2 * clearance / offset.norm(dim=-1).clamp(min=1e-6)).clamp(max=1).square()

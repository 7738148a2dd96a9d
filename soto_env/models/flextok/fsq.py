"""Finite scalar quantization (Mentzer et al., 2023): between vectors, codes in [-1, 1] and token ids."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def bound(z: Tensor, levels: Sequence[int]) -> Tensor:
    """Squash `z` [..., C] so that rounding gives each component its number of levels."""
    count = torch.tensor(levels, device=z.device)
    half, offset = 1.001 * (count - 1) / 2, 0.5 * (count % 2 == 0)
    return half * torch.tanh(z.float() + torch.atanh(offset / half)) - offset


def quantize(z: Tensor, levels: Sequence[int]) -> Tensor:
    """Return the codes of `z` [..., C]. Gradients pass straight through the rounding."""
    bounded = bound(z, levels)
    return (bounded.round().detach() + (bounded - bounded.detach())) / (torch.tensor(levels, device=z.device) // 2)


def to_ids(codes: Tensor, levels: Sequence[int]) -> Tensor:
    """Turn codes [..., C] into ids [...]."""
    count, place = _places(levels, codes.device)
    return (((codes + 1) * (count // 2)).round().long() * place).sum(-1)


def to_codes(ids: Tensor, levels: Sequence[int]) -> Tensor:
    """Turn ids [...] into codes [..., C]."""
    count, place = _places(levels, ids.device)
    return (ids[..., None] // place % count) / (count // 2) - 1


def _places(levels: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    places = [math.prod(levels[:i]) for i in range(len(levels))]
    return torch.tensor(levels, device=device), torch.tensor(places, device=device)

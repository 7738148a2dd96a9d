"""Rotary positions on a square grid: the first half of a head turns with the row, and the second with the column."""

import torch
from torch import Tensor


def grid_turns(coordinates: Tensor, head_size: int) -> Tensor:
    """Return the cosines and sines [S * S, d / 2, 2] of a grid whose rows and columns lie at `coordinates` [S]."""
    rates = 10_000 ** -(torch.arange(0, head_size // 2, 2, device=coordinates.device) / (head_size // 2))
    angles = (torch.cartesian_prod(coordinates, coordinates)[..., None] * rates).flatten(1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each pair of neighbours in x [..., d] by `turns` [..., d / 2, 2], in float32."""
    (a, b), (cos, sin) = x.unflatten(-1, (-1, 2)).unbind(-1), turns.unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)

"""The conditioning on time that the flow head and the decoder share (Peebles and Xie 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.linear import Linear

EPS = 1e-6
FREQUENCIES = 128


def silu_mlp(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, width), nn.SiLU(), Linear(width, width))


def modulation(width: int, count: int) -> nn.Sequential:
    return nn.Sequential(nn.SiLU(), Linear(width, count * width))


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Normalise x, and then scale and shift it."""
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (scale + 1) + shift


class Time(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = silu_mlp(2 * FREQUENCIES, width)

    def forward(self, times: Tensor) -> Tensor:
        angles = times[:, None] * 10_000 ** -(torch.arange(FREQUENCIES, device=times.device) / FREQUENCIES)
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=-1))


class FinalLayer(nn.Module):
    def __init__(self, width: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.adaLN_modulation, self.linear = modulation(width, 2), Linear(inputs, outputs)

    def forward(self, x: Tensor, time: Tensor, *more: Tensor) -> Tensor:
        return self.linear(torch.cat([modulate(x, *self.adaLN_modulation(time).chunk(2, -1)), *more], dim=-1))

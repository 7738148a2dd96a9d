"""The layers of VQGAN's convolutional networks (Esser et al. 2021), which several tokenizers share."""

from collections import OrderedDict
from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor, nn

Layers = Iterable[tuple[str, nn.Module]]


def sequence(layers: Layers) -> nn.Sequential:
    """Chain layers under their names in a checkpoint. A module's name cannot hold ".", so "/" stands for it."""
    return nn.Sequential(OrderedDict((name.replace(".", "/"), layer) for name, layer in layers))


def conv(inputs: int, outputs: int, size: int = 3, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)


def output_layers(channels: int, outputs: int = 3) -> Layers:
    return [("norm_out", _norm(channels)), ("activation", nn.SiLU()), ("conv_out", conv(channels, outputs))]


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


class Residual(nn.Module):
    """Two convolutions and a shortcut.

    In MaskGIT's variant there are no biases, and a shortcut that changes the width reads the block's output.
    """

    def __init__(self, inputs: int, outputs: int, maskgit: bool = False) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm(inputs), conv(inputs, outputs, bias=not maskgit)
        self.norm2, self.conv2 = _norm(outputs), conv(outputs, outputs, bias=not maskgit)
        self.maskgit = maskgit
        self.nin_shortcut = None if inputs == outputs else conv(outputs if maskgit else inputs, outputs, 1, not maskgit)

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))
        return h + (x if self.nin_shortcut is None else self.nin_shortcut(h if self.maskgit else x))


class Attention(nn.Module):
    """One head over all pixels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _norm(channels)
        self.q, self.k, self.v, self.proj_out = (conv(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        q, k, v = (layer(h).flatten(2).mT[:, None].contiguous() for layer in (self.q, self.k, self.v))
        return x + self.proj_out(F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape))


class Upsample(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.interpolate(x, scale_factor=2.0))


class Downsample(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.pad(x, (0, 1, 0, 1)))

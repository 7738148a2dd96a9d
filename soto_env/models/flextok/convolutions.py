"""3 x 3 convolutions with a bias and a padding of 1, in fewer products. Both are exact up to rounding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILES_AT_ONCE = 128

# Winograd's transforms, from polynomials evaluated at 0, 1, -1, 2, -2 and infinity.
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # Times 24.
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def winograd(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Apply `conv` to one image [1, C, H, W], without gradients. The result has its channels last.

    Each kernel and each 6 x 6 tile of the input becomes 36 numbers, and their 36 products do the work of 144.
    """
    assert conv.bias is not None
    (_, channels, height, width), outputs = x.shape, conv.out_channels
    to_tiles, to_kernels, to_pixels = (torch.kron(m, m) for m in map(x.new_tensor, (_INPUT, _KERNEL, _OUTPUT)))
    kernels = (to_kernels / 24**2 @ conv.weight.view(-1, 9).T).view(36, outputs, channels).mT
    padded = F.pad(x[0].permute(1, 2, 0), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
    tiles = padded.unfold(0, 6, 4).unfold(1, 6, 4).permute(3, 4, 0, 1, 2)  # [6, 6, rows, columns, C]
    rows, columns = tiles.shape[2:4]
    result, band = x.new_empty(rows, 4, columns, 4, outputs), max(TILES_AT_ONCE // columns, 1)
    for part, out in zip(tiles.split(band, 2), result.split(band), strict=True):
        products = (to_tiles @ part.reshape(36, -1)).view(36, -1, channels) @ kernels
        pixels = (to_pixels @ products.flatten(1)).view(4, 4, -1, columns, outputs)
        torch.add(pixels.permute(2, 0, 3, 1, 4), conv.bias, out=out)
    return result.view(1, 4 * rows, 4 * columns, outputs)[:, :height, :width].permute(0, 3, 1, 2)


def upsample(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """Double each side by repeating pixels and apply `conv`, with 4 products an output in place of 9.

    Taps that fall on copies of one pixel are summed beforehand, which gives a 4 x 4 transposed convolution.
    """
    kernel = F.avg_pool2d(conv.weight.flip(2, 3), 2, stride=1, padding=1, divisor_override=1)
    return F.conv_transpose2d(x, kernel.transpose(0, 1), conv.bias, stride=2, padding=1)

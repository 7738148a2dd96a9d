"""The miniature's stand-in for the VAE: an MLP that codes each cell of a scene on its own."""

import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.flops import linear_flops
from soto_env.worlds.sprites.vocabulary import CELL_SIZE, CELLS, GRID

CELL_PIXELS = 3 * CELL_SIZE**2
LATENT_CHANNELS = 2
LATENT_CELL = 4  # A cell's vector is laid out as a square of latent pixels, so that a 4 x 4 grid cuts across cells.
LATENT_DIM = LATENT_CHANNELS * LATENT_CELL**2


def split_cells(maps: Tensor) -> Tensor:
    """Cut images or latents [B, C, H, W] into flat cells [B, CELLS, C * h * w]."""
    batch, channels, height, width = maps.shape
    cut = maps.reshape(batch, channels, GRID, height // GRID, GRID, width // GRID)
    return cut.permute(0, 2, 4, 1, 3, 5).reshape(batch, CELLS, -1)


def join_cells(cells: Tensor, size: int) -> Tensor:
    """Undo `split_cells`, for cells that are `size` wide."""
    cut = cells.reshape(len(cells), GRID, GRID, -1, size, size)
    return cut.permute(0, 3, 1, 4, 2, 5).reshape(len(cells), -1, GRID * size, GRID * size)


def scene_cells(images: Tensor) -> Tensor:
    """Cut images [B, 3, H, W] of any size in [0, 1] into cells [B, CELLS, CELL_PIXELS] in [-1, 1]."""
    side = GRID * CELL_SIZE
    if images.shape[-2:] != (side, side):
        images = F.interpolate(images, (side, side), mode="bilinear", antialias=True)
    return split_cells(images).mul(2).sub_(1)


class CellCodec(nn.Module):
    """Between images [B, 3, 96, 96] in [-1, 1] and latents [B, 2, 12, 12] with a mean square of 1 in each cell."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(CELL_PIXELS, 96),
            nn.GELU(),
            nn.Linear(96, LATENT_DIM),
            nn.RMSNorm(LATENT_DIM, eps=1e-6, elementwise_affine=False),
        )
        self.decoder = nn.Sequential(
            nn.Linear(LATENT_DIM, 256), nn.GELU(), nn.Linear(256, 512), nn.GELU(), nn.Linear(512, CELL_PIXELS)
        )
        self.decode_flops = CELLS * linear_flops(self.decoder)

    def encode(self, images: Tensor) -> Tensor:
        return join_cells(self.encoder(split_cells(images).to(next(self.parameters()))), LATENT_CELL).float()

    def decode(self, latents: Tensor) -> Tensor:
        return join_cells(self.decoder(split_cells(latents).to(next(self.parameters()))), CELL_SIZE).float()

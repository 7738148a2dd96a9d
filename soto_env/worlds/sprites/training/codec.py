"""Trains the pixel codec."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from soto_env.worlds.sprites.codec import LATENT_DIM, CellCodec
from soto_env.worlds.sprites.training.loop import Trainer
from soto_env.worlds.sprites.training.scenes import BACKGROUNDS, EMPTY, LOOKS, TEXTURES

STEPS = 4000
BATCH = 128


class _Student(nn.Module):
    """The codec, with linear heads that give class, look and background their own directions in the latent."""

    def __init__(self) -> None:
        super().__init__()
        self.codec = CellCodec()
        self.heads = nn.ModuleList(nn.Linear(LATENT_DIM, size) for size in (len(BACKGROUNDS), EMPTY + 1, LOOKS))
        pixels = self.codec.decoder[-1]
        assert isinstance(pixels, nn.Linear)
        nn.init.zeros_(pixels.weight)


def train_codec(trainer: Trainer, tiles: Tensor) -> CellCodec:
    def losses(student: _Student, generator: Generator) -> dict[str, Tensor]:
        background, kind, look = (
            torch.randint(size, (BATCH,), generator=generator, device=tiles.device)
            for size in (len(BACKGROUNDS), EMPTY + 8, LOOKS)
        )
        kind = kind.clamp(max=EMPTY)
        look = torch.where(kind == EMPTY, look % TEXTURES, look)
        cells = tiles[background, kind, look]
        latents = student.codec.encoder(cells).float()
        # Noise spreads the sprites apart, and teaches the decoder to forgive the flow's small errors.
        strength = 0.5 * torch.rand(BATCH, 1, generator=generator, device=tiles.device)
        noisy = latents + strength * torch.randn(latents.shape, generator=generator, device=tiles.device)
        labels = zip(student.heads, (background, kind, look), strict=True)
        return {
            "pixels": 30 * F.mse_loss(student.codec.decoder(noisy), cells),
            "labels": 0.1 * torch.stack([F.cross_entropy(head(noisy), label) for head, label in labels]).sum(),
        }

    return trainer.fit("codec", _Student, losses, STEPS, rate=1.5e-3).codec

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
    """Train both halves, and then the decoder alone with more weight on faint sprites, such as white ones."""

    def sample(generator: Generator) -> tuple[Tensor, Tensor, Tensor]:
        background, kind, look = (
            torch.randint(size, (BATCH,), generator=generator, device=tiles.device)
            for size in (len(BACKGROUNDS), EMPTY + 8, LOOKS)
        )
        kind = kind.clamp(max=EMPTY)
        return background, kind, torch.where(kind == EMPTY, look % TEXTURES, look)

    def disturb(latents: Tensor, most: float, generator: Generator) -> Tensor:
        """Noise spreads the sprites apart, and teaches the decoder to forgive the flow's small errors."""
        strength = most * torch.rand(BATCH, 1, generator=generator, device=tiles.device)
        return latents + strength * torch.randn(latents.shape, generator=generator, device=tiles.device)

    def losses(student: _Student, generator: Generator) -> dict[str, Tensor]:
        labels = sample(generator)
        cells = tiles[labels]
        noisy = disturb(student.codec.encoder(cells).float(), 0.5, generator)
        entropies = [F.cross_entropy(head(noisy), label) for head, label in zip(student.heads, labels, strict=True)]
        return {
            "pixels": 30 * F.mse_loss(student.codec.decoder(noisy), cells),
            "labels": 0.1 * torch.stack(entropies).sum(),
        }

    codec = trainer.fit("codec", _Student, losses, STEPS, rate=1.5e-3).codec
    latents = codec.encoder(tiles)
    contrast = tiles.unflatten(-1, (3, -1)).var(-1).mean(-1, keepdim=True).clamp(min=0.01)

    def polish(decoder: nn.Module, generator: Generator) -> dict[str, Tensor]:
        labels = sample(generator)
        errors = decoder(disturb(latents[labels], 0.35, generator)) - tiles[labels]
        return {"pixels": 3 * (errors.square() / contrast[labels]).mean()}

    trainer.fit("codec-polish", codec.decoder.requires_grad_, polish, STEPS, rate=1e-3)
    return codec

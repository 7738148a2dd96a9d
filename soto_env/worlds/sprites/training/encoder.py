"""Trains the two tokenizers' encoders, against small heads that read the codes and are then thrown away.

The heads play the part of FlexTok's REPA loss: they decide what each token is asked about, never which code means what.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from soto_env.models.flextok import fsq
from soto_env.models.flextok.config import FlexTokConfig, TrunkConfig
from soto_env.models.flextok.encoder import Encoder
from soto_env.worlds.sprites.codec import LATENT_CELL, LATENT_CHANNELS, join_cells
from soto_env.worlds.sprites.training.loop import Trainer
from soto_env.worlds.sprites.training.scenes import BACKGROUNDS, EMPTY, LOOKS, TEXTURES, Scenes, sample_scenes
from soto_env.worlds.sprites.vocabulary import CELLS, GRID, MAX_OBJECTS

STEPS = 3600
BATCH = 128
LEVELS = (4, 4, 4, 4, 4, 4)
TOKENS = 16
IGNORE = -100  # The label that cross_entropy skips.


def tokenizer_config(ordered: bool) -> FlexTokConfig:
    """The ordered tokenizer has a patch for each cell. Its twin's 4 x 4 patches cut each cell into four."""
    side = GRID if ordered else GRID + 1
    patch = GRID * LATENT_CELL // side
    return FlexTokConfig(
        levels=LEVELS,
        channels=LATENT_CHANNELS,
        patch=(patch, patch),
        grid=(side, side),
        encoder=TrunkConfig(dim=96, depth=3, head_dim=32, mlp_ratio=3.0),
        decoder=TrunkConfig(dim=128, depth=4, head_dim=32, mlp_ratio=3.0),
        registers=TOKENS if ordered else None,
        causal=ordered,
        adaln_sets=2 if ordered else 1,
        time_features=32,
        max_timestep=100.0,
        token_positions="first" if ordered else "never",
    )


def mlp(inputs: int, outputs: int, hidden: int = 192) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, outputs)
    )


def _entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _backdrop(background: Tensor, textures: Tensor, scenes: Scenes) -> Tensor:
    """The loss of logits for the background [B, n, backgrounds] and for the empty cells' looks [B, CELLS, looks]."""
    backgrounds = scenes.backgrounds[:, None].expand(background.shape[:2])
    looks = scenes.looks.masked_fill(scenes.classes != EMPTY, IGNORE)
    return 0.3 * _entropy(background, backgrounds) + 0.1 * _entropy(textures, looks)


class _OrderedHeads(nn.Module):
    """Asks tokens 1 to 4 for each object's class and cell, 5 to 8 for its colour, and the rest for the backdrop."""

    def __init__(self) -> None:
        super().__init__()
        self.objects = mlp(len(LEVELS), EMPTY + 1 + CELLS)
        self.colors = mlp(len(LEVELS), LOOKS + 1, 64)
        self.backdrop = mlp((TOKENS - 2 * MAX_OBJECTS) * len(LEVELS), len(BACKGROUNDS) + CELLS * TEXTURES, 128)

    def forward(self, codes: Tensor, scenes: Scenes, generator: Generator) -> dict[str, Tensor]:
        objects, colors, rest = codes.tensor_split([MAX_OBJECTS, 2 * MAX_OBJECTS], 1)
        cells = scenes.object_cells()
        classes, looks = scenes.classes.gather(1, cells), scenes.looks.gather(1, cells)
        what, where = self.objects(objects).tensor_split([EMPTY + 1], -1)
        # Nested dropout orders the backdrop's tokens among themselves.
        kept = torch.randint(2 * rest.shape[1], (len(rest), 1, 1), generator=generator, device=rest.device)
        rest = rest * (torch.arange(rest.shape[1], device=rest.device)[:, None] <= kept)
        background, textures = self.backdrop(rest.flatten(1)).tensor_split([len(BACKGROUNDS)], -1)
        return {
            "class": _entropy(what, classes),
            "cell": _entropy(where, cells.masked_fill(classes == EMPTY, IGNORE)),
            "color": _entropy(self.colors(colors), looks.masked_fill(classes == EMPTY, LOOKS)),
            "backdrop": _backdrop(background[:, None], textures.unflatten(1, (CELLS, -1)), scenes),
        }


class _GridHeads(nn.Module):
    """Asks the four tokens that overlap a cell for all that it holds."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.Parameter(torch.randn(CELLS, 16))
        self.read = mlp(4 * len(LEVELS) + 16, EMPTY + 1 + LOOKS + len(BACKGROUNDS), 256)

    def forward(self, codes: Tensor, scenes: Scenes, generator: Generator) -> dict[str, Tensor]:
        windows = codes.unflatten(1, (GRID + 1, GRID + 1)).unfold(1, 2, 1).unfold(2, 2, 1)
        logits = self.read(torch.cat([windows.reshape(len(codes), CELLS, -1), self.cell.expand(len(codes), -1, -1)], 2))
        what, look, background = logits.tensor_split([EMPTY + 1, EMPTY + 1 + LOOKS], -1)
        return {
            "class": 2 * _entropy(what, scenes.classes),
            "color": _entropy(look, scenes.looks.masked_fill(scenes.classes == EMPTY, IGNORE)),
            "backdrop": _backdrop(background, look, scenes),
        }


class _Student(nn.Module):
    def __init__(self, config: FlexTokConfig) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.heads = _OrderedHeads() if config.registers else _GridHeads()
        for rows in self.encoder.parameters(recurse=False):
            nn.init.normal_(rows, std=0.5)


def train_encoder(trainer: Trainer, name: str, config: FlexTokConfig, latents: Tensor) -> Encoder:
    """Train on `latents`, the codec's vector for each tile."""

    def losses(student: _Student, generator: Generator, settle: bool = False) -> dict[str, Tensor]:
        scenes = sample_scenes(BATCH, generator)
        z = student.encoder(join_cells(scenes.pick(latents), LATENT_CELL))
        # Half the rows are dithered instead of rounded: a smooth signal that moves meanings apart.
        rounded, smooth = z.chunk(2)
        dither = torch.rand(smooth.shape, generator=generator, device=z.device) - 0.5
        codes = torch.cat([fsq.quantize(rounded, LEVELS), (fsq.bound(smooth, LEVELS) + dither) / (LEVELS[0] // 2)])
        terms = student.heads(2 * codes + 0.5, scenes, generator)
        terms["saturation"] = (z.abs() - 2.5).relu().square().mean()
        if settle:
            # Pull unused components to zero and the rest to their levels, so that a meaning keeps few codes.
            # Synonyms would make the prior's job harder, and fill a search's candidates with copies.
            bounded = fsq.bound(z, LEVELS)
            terms["rate"] = 0.2 * bounded.square().mean() + (bounded - bounded.round()).square().mean()
        return terms

    student = trainer.fit(f"{name}-encoder", lambda: _Student(config), losses, STEPS)
    settled = trainer.fit(
        f"{name}-settle", lambda: student.requires_grad_(), partial(losses, settle=True), STEPS // 3, rate=1.5e-3
    )
    return settled.encoder

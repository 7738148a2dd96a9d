"""Scenes with their tokens: the data of the flow decoder and the prior."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from soto_env.models.flextok import fsq
from soto_env.models.flextok.encoder import Encoder
from soto_env.worlds.sprites.codec import LATENT_CELL, join_cells
from soto_env.worlds.sprites.training.loop import Trainer
from soto_env.worlds.sprites.training.scenes import Scenes, sample_scenes

SIZE = 300_000


@dataclass(frozen=True)
class Corpus:
    """Scenes and their ids [B, N]."""

    scenes: Scenes
    tokens: Tensor

    def sample(self, count: int, generator: Generator) -> tuple[Scenes, Tensor]:
        rows = torch.randint(len(self.tokens), (count,), generator=generator, device=generator.device)
        return self.scenes[rows], self.tokens[rows]


def make_corpus(trainer: Trainer, name: str, encoder: Encoder, latents: Tensor) -> Corpus:
    """Tokenize the training scenes, which are the same for every tokenizer. `latents` has a vector for each tile."""
    scenes = sample_scenes(max(256, round(SIZE * min(trainer.effort, 4))), trainer.generator("corpus"))
    levels = encoder.config.levels

    def tokenize() -> Tensor:
        parts = torch.arange(len(scenes.classes), device=trainer.device).split(128)
        maps = (join_cells(scenes[rows].pick(latents), LATENT_CELL) for rows in parts)
        return torch.cat([fsq.to_ids(fsq.quantize(encoder(part), levels), levels) for part in maps])

    return Corpus(scenes, trainer.remember(f"{name}-tokens", tokenize))

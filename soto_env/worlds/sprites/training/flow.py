"""Trains a tokenizer's flow decoder, with its encoder frozen."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from soto_env.models.flextok import fsq
from soto_env.models.flextok.config import FlexTokConfig
from soto_env.models.flextok.decoder import Condition, Decoder, Timing
from soto_env.models.flextok.layers import patchify
from soto_env.worlds.sprites.codec import LATENT_CELL, join_cells
from soto_env.worlds.sprites.training.corpus import Corpus
from soto_env.worlds.sprites.training.encoder import tokenizer_config
from soto_env.worlds.sprites.training.loop import Trainer
from soto_env.worlds.sprites.training.recipes import Recipe
from soto_env.worlds.sprites.training.scenes import Scenes

GROUPS = 3  # Each has one prefix length and one time, so it needs no padding and one set of adaLN vectors.
# How often nested dropout keeps 0, 1, ... 16 tokens, and last the null pass. Search prunes on the short prefixes.
LENGTH_ODDS = (0.5, 6, 8, 8, 16, 7, 6, 5, 12, 3, 2, 1, 2, 1, 1, 1, 12, 8)
GRID_NULL_SHARE = 0.04
GRID_NOISE_SHARE = 0.5  # Of times that are 1: there the codes are the only clue, so reading them is learnt fastest.


class Flow(nn.Module):
    def __init__(self, config: FlexTokConfig) -> None:
        super().__init__()
        self.decoder, self.timing = Decoder(config), Timing(config)
        for rows in self.decoder.parameters(recurse=False):
            nn.init.normal_(rows, std=0.5)
        nn.init.normal_(self.decoder.embed_codes.weight, std=0.7)
        nn.init.zeros_(self.decoder.head.weight)
        for layer in (*self.timing.blocks, self.timing.head):
            assert isinstance(layer, nn.Linear)
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
            if layer is not self.timing.head:  # Open gates: from closed ones, a short run learns attention too late.
                nn.init.ones_(layer.bias.view(config.adaln_sets, 6, -1)[:, :2])


def train_flow(trainer: Trainer, name: str, recipe: Recipe, corpus: Corpus, latents: Tensor) -> Flow:
    """Train on `corpus`, where `latents` is the codec's vector for each tile."""
    config = tokenizer_config(recipe)
    odds = torch.tensor(LENGTH_ODDS, device=trainer.device)
    codes = fsq.to_codes(torch.arange(config.vocab_size, device=trainer.device), config.levels)

    def error(flow: Flow, scenes: Scenes, condition: Condition, t: Tensor, generator: Generator) -> Tensor:
        """The squared error of the velocity, at one time [1] or at a time for each scene [B]."""
        clean = patchify(join_cells(scenes.pick(latents), LATENT_CELL), config)
        noise = torch.randn(clean.shape, generator=generator, device=clean.device)
        velocity = flow.decoder(torch.lerp(clean, noise, t[:, None, None]), condition, flow.timing(t))
        return F.mse_loss(velocity, noise - clean)

    def ordered_losses(flow: Flow, generator: Generator) -> dict[str, Tensor]:
        lengths = torch.multinomial(odds, GROUPS, replacement=True, generator=generator).tolist()
        errors = []
        for length, t in zip(lengths, _times(GROUPS, 0.2, generator).split(1), strict=True):
            scenes, tokens = corpus.sample(recipe.flow_batch // GROUPS, generator)
            null = length > config.length
            condition = flow.decoder.null() if null else flow.decoder.condition(codes[tokens[:, :length]])
            errors.append(error(flow, scenes, condition, t, generator))
        return {"velocity": torch.stack(errors).mean()}

    def grid_losses(flow: Flow, generator: Generator) -> dict[str, Tensor]:
        scenes, tokens = corpus.sample(recipe.flow_batch, generator)
        null = torch.rand(len(tokens), 1, 1, generator=generator, device=tokens.device) < GRID_NULL_SHARE
        rows = torch.where(null, flow.decoder.null().rows, flow.decoder.condition(codes[tokens]).rows)
        times = _times(len(tokens), GRID_NOISE_SHARE, generator)
        return {"velocity": error(flow, scenes, Condition(rows), times, generator)}

    losses = ordered_losses if recipe.ordered else grid_losses
    return trainer.fit(f"{name}-flow", lambda: Flow(config), losses, recipe.flow_steps)


def _times(count: int, at_one: float, generator: Generator) -> Tensor:
    """Draw stratified times that lean towards 1, where a sampler of few steps decides what to draw."""
    device = generator.device
    strata = torch.arange(count, device=device) + torch.rand(count, generator=generator, device=device)
    return (strata / count / (1 - at_one)).clamp(max=1) ** 0.6

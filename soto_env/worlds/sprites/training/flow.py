"""Trains a tokenizer's flow decoder, with its encoder frozen."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from soto_env.models.flextok import fsq
from soto_env.models.flextok.config import FlexTokConfig
from soto_env.models.flextok.decoder import Decoder, Timing
from soto_env.models.flextok.layers import patchify
from soto_env.worlds.sprites.codec import LATENT_CELL, join_cells
from soto_env.worlds.sprites.training.corpus import Corpus
from soto_env.worlds.sprites.training.loop import Trainer

STEPS = 4200
GROUPS = 3  # Each has one prefix length and one time, so it needs no padding and one set of adaLN vectors.
GROUP_SIZE = 64
# How often nested dropout keeps 0, 1, ... 16 tokens, and last the null pass. Search prunes on the short prefixes.
LENGTH_ODDS = (0.5, 6, 8, 8, 16, 7, 6, 5, 12, 3, 2, 1, 2, 1, 1, 1, 12, 8)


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


def train_flow(trainer: Trainer, name: str, config: FlexTokConfig, corpus: Corpus, latents: Tensor) -> Flow:
    """Train on `corpus`, where `latents` is the codec's vector for each tile."""
    odds = torch.tensor(LENGTH_ODDS, device=trainer.device)

    def losses(flow: Flow, generator: Generator) -> dict[str, Tensor]:
        lengths = torch.multinomial(odds, GROUPS, replacement=True, generator=generator).tolist()
        # Times are stratified and lean towards 1, where a sampler of few steps decides what to draw.
        strata = torch.arange(GROUPS, device=odds.device) + torch.rand(GROUPS, generator=generator, device=odds.device)
        times = (1.25 * strata / GROUPS).clamp(max=1) ** 0.6
        errors = []
        for length, t, modulation in zip(lengths, times, flow.timing(times).split(), strict=True):
            scenes, tokens = corpus.sample(GROUP_SIZE, generator)
            clean = patchify(join_cells(scenes.pick(latents), LATENT_CELL), config)
            noise = torch.randn(clean.shape, generator=generator, device=clean.device)
            if length > config.length:
                condition = flow.decoder.null()
            else:
                kept = tokens[:, :length] if config.registers else tokens
                condition = flow.decoder.condition(fsq.to_codes(kept, config.levels))
            errors.append(F.mse_loss(flow.decoder(torch.lerp(clean, noise, t), condition, modulation), noise - clean))
        return {"velocity": torch.stack(errors).mean()}

    return trainer.fit(f"{name}-flow", lambda: Flow(config), losses, STEPS)

"""Semanticist's decoder, under the checkpoint's names: a DiT that reads the slots beside its patches."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from soto_env.errors import SotoError
from soto_env.models.flexar.network import MLP, attend
from soto_env.models.linear import Linear
from soto_env.models.semanticist.config import SLOT_WIDTH, SemanticistConfig
from soto_env.models.semanticist.layers import FinalLayer, Time, modulate, modulation
from soto_env.protocols import Quality
from soto_env.randomness import mix, normal

PATCH = 2
SIGNAL = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))  # The signal's share of the variance at each timestep.


def check_quality(quality: Quality) -> None:
    if quality.apg or quality.steps > len(SIGNAL):
        raise SotoError(f"Semanticist's decoder takes at most {len(SIGNAL)} steps, and quality.apg must be false.")


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads, self.adaLN_modulation = heads, modulation(width, 6)
        self.attn = nn.ModuleDict({"qkv": Linear(width, 3 * width), "proj": Linear(width, width)}).to(dtype)
        self.mlp = MLP((width, 4 * width, width), "gelu_tanh", gated=False, bias=True).to(dtype)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.adaLN_modulation(time).chunk(6, -1)
        q, k, v = self.attn["qkv"](modulate(x, shift1, scale1)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + gate1 * self.attn["proj"](attend(q, k, v).flatten(-2))
        return x + gate2 * self.mlp(modulate(x, shift2, scale2))


class SlotDecoder(nn.Module):
    def __init__(self, config: SemanticistConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, width = config, config.decoder_width
        self.shape = (config.latent_width, config.latent_side, config.latent_side)
        self.x_embedder = nn.ModuleDict({"proj": nn.Conv2d(config.latent_width, width, PATCH, PATCH)})
        self.pos_embed = nn.Parameter(torch.empty(1, (config.latent_side // PATCH) ** 2, width))
        self.null_cond = nn.Parameter(torch.empty(1, config.slots, SLOT_WIDTH))
        self.t_embedder, self.autoenc_cond_embedder = Time(width), Linear(SLOT_WIDTH, width)
        self.blocks = nn.ModuleList(Block(width, config.decoder_heads, dtype) for _ in range(config.decoder_depth))
        self.final_layer = FinalLayer(width, width, 2 * PATCH**2 * config.latent_width)

    def forward(self, x: Tensor, time: Tensor, slots: Tensor) -> Tensor:
        """Return the predicted noise and variance [B, 2C, S, S], given an embedded time and embedded slots."""
        side, patches = x.shape[-1] // PATCH, self.x_embedder["proj"](x).flatten(2).mT + self.pos_embed
        h = torch.cat([patches, slots], dim=1)
        for block in self.blocks:
            h = block(h, time)
        output = self.final_layer(h[:, : side**2], time).reshape(len(x), side, side, PATCH, PATCH, -1)
        return output.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)

    def sample(self, slots: Tensor, keys: Tensor, quality: Quality) -> Tensor:
        """Draw latents for `slots` [B, slots, 16] by DDPM with a learnt variance (Nichol and Dhariwal 2021)."""
        check_quality(quality)
        rows, branches = len(slots), 1 if quality.guidance == 1 else 2
        slots = self.autoenc_cond_embedder(torch.cat([slots, self.null_cond.expand_as(slots)][:branches]))
        timesteps = np.linspace(len(SIGNAL) - 1, 0, quality.steps).round().astype(np.int64)
        signals = [*SIGNAL[timesteps].tolist(), 1.0]
        x = normal(mix(keys, 0), self.shape)
        for step, time in enumerate(self.t_embedder(torch.from_numpy(timesteps).to(x))):
            noise, blend = self(x.repeat(branches, 1, 1, 1), time, slots).chunk(2, dim=1)
            now, after = signals[step : step + 2]
            clean = (x - (1 - now) ** 0.5 * torch.lerp(noise[-rows:], noise[:rows], quality.guidance)) / now**0.5
            if step + 1 < quality.steps:
                beta, shrink = 1 - now / after, (1 - after) / (1 - now)
                mean = beta * after**0.5 / (1 - now) * clean + shrink * (1 - beta) ** 0.5 * x
                log_variance = math.log(beta) + (1 - blend[:rows]) / 2 * math.log(shrink)
                x = mean + (log_variance / 2).exp() * normal(mix(keys, step + 1), self.shape)
        return clean

    def pass_flops(self) -> float:
        """Return the cost of the blocks for one row."""
        width, count = self.config.decoder_width, self.pos_embed.shape[1] + self.config.slots
        return self.config.decoder_depth * count * width * (24.0 * width + 4 * count)

"""Semanticist's prior, under the checkpoint's names: LlamaGen's blocks, and a flow that samples each slot."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from soto_env.models.flexar.decoding import Feed
from soto_env.models.linear import Linear
from soto_env.models.llamagen import network as llamagen
from soto_env.models.semanticist.config import SLOT_WIDTH, SemanticistConfig
from soto_env.models.semanticist.layers import EPS, FinalLayer, Time, modulation, silu_mlp

LAST_STEP = 0.04  # The flow covers this much time at its end in one step, without noise.


class FlowBlock(nn.Module):
    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.in_ln, self.adaLN_modulation = nn.LayerNorm(width, EPS), modulation(width, 3)
        self.mlp = silu_mlp(2 * width, width).to(dtype)

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate = self.adaLN_modulation(time).chunk(3, -1)
        return x + gate * self.mlp(torch.cat([self.in_ln(x) * (scale + 1) + shift, condition], dim=-1))


class Flow(nn.Module):
    def __init__(self, config: SemanticistConfig, dtype: torch.dtype) -> None:
        super().__init__()
        width = config.flow_width
        self.time_embed, self.cond_embed = Time(width), Linear(config.width, width)
        self.input_proj = Linear(SLOT_WIDTH, width)
        self.res_blocks = nn.ModuleList(FlowBlock(width, dtype) for _ in range(config.flow_depth))
        self.final_layer = FinalLayer(width, 2 * width, SLOT_WIDTH)

    def forward(self, hidden: Tensor, noise: Tensor, guidance: Tensor) -> Tensor:
        """Sample slots [B, 16] by Euler-Maruyama (Ma et al. 2024, "SiT"), with a diffusion coefficient of 1 - t.

        `hidden` [B, G, D] has the guidance branches, `noise` [B, steps, 16] sets the steps, and `guidance` is [B, 1].
        """
        steps, condition, x = noise.shape[1], self.cond_embed(hidden), noise[:, 0]
        size = (1 - LAST_STEP) / (steps - 1)
        for step, time in enumerate(self.time_embed(torch.arange(steps, device=x.device) * size)):
            h = self.input_proj(x)[:, None].expand_as(condition)
            for block in self.res_blocks:
                h = block(h, time, condition)
            velocity, t = self.final_layer(h, time, condition), step * size
            drift = (1 + t) * torch.lerp(velocity[:, -1], velocity[:, 0], guidance) - x
            if step + 1 < steps:
                x = x + drift * size + noise[:, step + 1] * (2 * (1 - t) * size) ** 0.5
        return x + drift * LAST_STEP

    def row_layers(self) -> Iterator[nn.Module]:
        """Yield the layers that run for each row at each step. Those that read only the time run once a batch."""
        yield from (self.input_proj, self.final_layer.linear)
        yield from (cast(FlowBlock, block).mlp for block in self.res_blocks)


class SlotPrior(nn.Module):
    def __init__(self, config: SemanticistConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.dtype, width = config, dtype, config.width
        self.cls_embedding = llamagen.Classes(config.num_classes, width)
        self.z_proj, self.z_proj_ln = Linear(SLOT_WIDTH, width), nn.RMSNorm(width, llamagen.EPS)
        self.pos_embed_learned = nn.Parameter(torch.empty(1, config.length + 1, width))
        self.layers = nn.ModuleList(llamagen.Block(width, config.heads, dtype) for _ in range(config.depth))
        self.norm = nn.RMSNorm(width, llamagen.EPS)
        self.diffusion_pos_embed_learned = nn.Parameter(torch.empty(1, config.length, width))
        self.diffloss = nn.ModuleDict({"net": Flow(config, dtype)})

    @property
    def flow(self) -> Flow:
        return cast(Flow, self.diffloss["net"])

    def trunk(self, x: Tensor, feed: Feed) -> Tensor:
        """Run the blocks on one position of each row and branch [B, G, D]."""
        x = self.z_proj_ln(x + self.pos_embed_learned[0, feed.positions, None])
        for layer, block in enumerate(self.layers):
            x = block(x, None, feed, layer)
        return self.norm(x)

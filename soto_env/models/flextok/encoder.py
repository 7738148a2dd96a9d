"""FlexTok's encoder: from latents to one vector per token."""

import torch
from torch import Tensor, nn

from soto_env.models.flextok.config import FlexTokConfig
from soto_env.models.flextok.layers import Block, norm, patchify, table


class Encoder(nn.Module):
    def __init__(self, config: FlexTokConfig) -> None:
        super().__init__()
        self.config = config
        dim = config.encoder.dim
        self.embed = nn.Linear(config.patch_dim, dim)
        self.positions = table(config.patches, dim)
        self.registers = table(config.registers, dim) if config.registers else None
        self.blocks = nn.ModuleList(Block(config.encoder) for _ in range(config.encoder.depth))
        self.head = nn.Linear(dim, len(config.levels))

    def forward(self, latents: Tensor) -> Tensor:
        """Map latents [B, C, H, W] to unquantized tokens [B, length, len(levels)]."""
        dtype = self.embed.weight.dtype
        x = self.embed(patchify(latents, self.config).to(dtype)).float() + self.positions
        mask = None
        if self.registers is not None:
            x = torch.cat([x, self.registers.expand(len(x), -1, -1)], 1)
            if self.config.causal:
                row = torch.arange(x.shape[1], device=x.device)
                mask = (row < self.config.patches) | (row <= row[:, None])
        for block in self.blocks:
            assert isinstance(block, Block)
            x = x + block.attend(norm(x), mask)
            x = x + block.mlp(norm(x))
        return self.head(norm(x[:, -self.config.length :]).to(dtype)).float()

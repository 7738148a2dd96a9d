"""Infinity's transformer, under the checkpoint's names.

Shapes: G guidance branches, T positions of one scale, D width, H heads of size d, M text positions of width E.
Attention and the MLPs run in `dtype`; the residual stream, the modulations and the head are float32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.flexar.network import MLP, attend
from soto_env.models.infinity.config import SIDES, InfinityConfig
from soto_env.models.linear import Linear
from soto_env.models.rotary import grid_turns, rotate
from soto_env.models.vqgan import sequence

EPS = 1e-6
LEVELS = 15  # The rows of the table of scales, not all of them used.


@dataclass(frozen=True, eq=False)
class Condition:
    """A prompt's pooled vector [G, 1, D], and each block's keys and values for it [G, M, 2, H, d]."""

    pooled: Tensor
    text: list[Tensor]


def _modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=EPS), scale + 1)


class SelfAttention(nn.Module):
    """Attention by cosine, with a learnt temperature for each head."""

    def __init__(self, width: int, heads: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.scale_mul_1H11 = nn.Parameter(torch.empty(1, heads, 1, 1))
        self.q_bias, self.zero_k_bias, self.v_bias = (nn.Parameter(torch.empty(width)) for _ in range(3))
        self.mat_qkv, self.proj = Linear(width, 3 * width, bias=False, dtype=dtype), Linear(width, width, dtype=dtype)

    def forward(self, x: Tensor, turns: Tensor, past: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Attend to this whole scale and those in `past`. Also return its keys and values [G, T, 2, H, d]."""
        sharpness, dtype = self.scale_mul_1H11.view(-1, 1).clamp_max(math.log(100)).exp(), self.proj.weight.dtype
        qkv = self.mat_qkv(x) + torch.cat([self.q_bias, self.zero_k_bias, self.v_bias])
        qkv = qkv.unflatten(-1, (3, len(sharpness), -1))
        q, k = rotate(F.normalize(qkv[:, :, :2], dim=-1), turns).unbind(2)
        own = torch.stack([k, qkv[:, :, 2]], dim=2).to(dtype)
        keys, values = torch.cat([*past, own], dim=1).unbind(2)
        return self.proj(attend((q * sharpness).to(dtype), keys, values, scale=1.0).flatten(-2)), own


class TextAttention(nn.Module):
    """Cross-attention. With `pool` it has one learnt query."""

    def __init__(self, width: int, text_width: int, heads: int, dtype: torch.dtype, pool: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.mat_q = nn.Parameter(torch.empty(1, heads, width // heads)) if pool else Linear(width, width)
        self.zero_k_bias, self.v_bias = (nn.Parameter(torch.empty(width)) for _ in range(2))
        self.mat_kv, self.proj = Linear(text_width, 2 * width, bias=False), Linear(width, width)
        self.to(dtype)

    def keys_values(self, text: Tensor) -> Tensor:
        return (self.mat_kv(text) + torch.cat([self.zero_k_bias, self.v_bias])).unflatten(-1, (2, self.heads, -1))

    def forward(self, x: Tensor | None, text: Tensor) -> Tensor:
        if isinstance(self.mat_q, Tensor):
            q = self.mat_q.expand(len(text), 1, -1, -1)
        else:
            q = self.mat_q(x).unflatten(-1, (self.heads, -1))
        return self.proj(attend(q, *text.unbind(2)).flatten(-2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.ada_gss = nn.Parameter(torch.empty(1, 1, 6, width))
        self.sa, self.ca = SelfAttention(width, heads, dtype), TextAttention(width, width, heads, dtype)
        self.ca_norm = nn.LayerNorm(width, EPS)
        hidden = max(round(width / 64), 1) * 256
        self.ffn = MLP((width, hidden, width), "gelu_tanh", gated=False, bias=True).to(dtype)

    def forward(
        self, x: Tensor, modulation: Tensor, text: Tensor, turns: Tensor, past: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        gate1, gate2, scale1, scale2, shift1, shift2 = (self.ada_gss + modulation).unbind(2)
        attended, own = self.sa(_modulate(x, scale1, shift1), turns, past)
        x = x + attended * gate1
        x = x + self.ca(self.ca_norm(x), text)
        return x + self.ffn(_modulate(x, scale2, shift2)) * gate2, own


class Infinity(nn.Module):
    def __init__(self, config: InfinityConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, width, text = config, config.width, config.text_width
        self.cfg_uncond = nn.Parameter(torch.empty(config.text_length, text))
        self.text_norm = nn.RMSNorm(text, EPS)
        pool = TextAttention(width, text, max(text // 128, 1), torch.float32, pool=True)
        self.text_proj_for_sos = nn.ModuleDict({"ca": pool})
        self.text_proj_for_ca = nn.Sequential(Linear(text, width), nn.GELU("tanh"), Linear(width, width))
        self.pos_start = nn.Parameter(torch.empty(1, 1, width))
        self.lvl_embed, self.word_embed = nn.Embedding(LEVELS, width), Linear(config.bits, width)
        self.shared_ada_lin = nn.Sequential(nn.SiLU(), Linear(width, 6 * width))
        size = config.depth // config.chunks
        self.blocks = [Block(width, config.heads, dtype) for _ in range(config.depth)]
        self.block_chunks = sequence((f"{i // size}.module.{i % size}", block) for i, block in enumerate(self.blocks))
        self.head_nm = sequence([("ada_lin.0", nn.SiLU()), ("ada_lin.1", Linear(width, 2 * width))])
        self.head = Linear(width, 2 * config.bits)

    def condition(self, text: Tensor, branches: int) -> Condition:
        """Prepare the text encoder's output [M, E]. The unconditional branch reads as many learnt vectors."""
        text = self.text_norm(torch.stack([text.float(), self.cfg_uncond[: len(text)]][:branches]))
        projected = self.text_proj_for_ca(text)
        pooled = self._pool(None, self._pool.keys_values(text))
        return Condition(pooled, [block.ca.keys_values(projected) for block in self.blocks])

    def forward(
        self, condition: Condition, inputs: Tensor | None, past: Sequence[Sequence[Tensor]]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the log-odds [G, T, bits] that each bit of a scale is 1, and each block's keys and values for it.

        `inputs` [T, bits] is the image so far at this scale's size, or None at the first. `past` holds the keys and
        values of each earlier scale.
        """
        pooled, level, config = condition.pooled, len(past), self.config
        x = pooled + self.pos_start if inputs is None else self.word_embed(inputs).expand(len(pooled), -1, -1)
        x = x + self.lvl_embed.weight[level]
        # Every scale spans the largest grid, also in a model that stops before it.
        places = (torch.arange(SIDES[level], device=x.device) * (SIDES[-1] / SIDES[level])).round()
        turns = grid_turns(places, config.width // config.heads)[:, None, None]
        modulation, kept = self.shared_ada_lin(pooled).unflatten(-1, (6, -1)), []
        for layer, block in enumerate(self.blocks):
            x, own = block(x, modulation, condition.text[layer], turns, [scale[layer] for scale in past])
            kept.append(own)
        logits = self.head(_modulate(x, *self.head_nm(pooled).chunk(2, dim=-1)))
        return logits[..., 1::2] - logits[..., ::2], kept

    @property
    def _pool(self) -> TextAttention:
        return cast(TextAttention, self.text_proj_for_sos["ca"])

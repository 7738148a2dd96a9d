"""FlexTok's rectified-flow decoder: the velocity of noisy patches, given a prefix and the time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.devices import compile_graph
from soto_env.models.flextok.config import FlexTokConfig
from soto_env.models.flextok.layers import Block, norm, table


@dataclass(frozen=True)
class Modulation:
    """The adaLN vectors of T times, where T is 1 or the batch size.

    Attributes:
        blocks: [T, depth, sets, 6, D]: two gates, then a shift and a scale for each branch.
        head: [T, 2, D]: shift and scale.
    """

    blocks: Tensor
    head: Tensor

    def split(self) -> list["Modulation"]:
        """Return one for each time."""
        return list(map(Modulation, self.blocks.split(1), self.head.split(1)))


class Timing(nn.Module):
    """The half of the decoder that depends on time alone. A sampler needs only its outputs, as a small table."""

    def __init__(self, config: FlexTokConfig) -> None:
        super().__init__()
        self.config = config
        dim = config.decoder.dim
        self.mlp = nn.Sequential(nn.Linear(config.time_features, dim), nn.SiLU(), nn.Linear(dim, dim))
        self.blocks = nn.ModuleList(nn.Linear(dim, config.adaln_sets * 6 * dim) for _ in range(config.decoder.depth))
        self.head = nn.Linear(dim, 2 * dim)

    def embed(self, t: Tensor) -> Tensor:
        """Embed times [T] in [0, 1] as [T, D]."""
        half = self.config.time_features // 2
        frequencies = 1000 / self.config.max_timestep * 256 ** (-torch.arange(half, device=t.device) / half)
        angles = t[:, None] * frequencies
        return self.mlp(torch.cat([angles.cos(), angles.sin()], 1))

    def forward(self, t: Tensor) -> Modulation:
        embedding = F.silu(self.embed(t))
        blocks = torch.stack([block(embedding) for block in self.blocks], 1)
        return Modulation(
            blocks.unflatten(-1, (self.config.adaln_sets, 6, -1)), self.head(embedding).unflatten(-1, (2, -1))
        )


@dataclass(frozen=True)
class Condition:
    """The decoder's token rows [B or 1, R, D]. The last one stands for `copies` equal rows.

    Masked rows, and null rows, are equal at the input and stay equal in every block, so one of them is computed.
    """

    rows: Tensor
    copies: int = 1


def run_block(
    block: Any,
    x: Tensor,
    vectors: Tensor,
    sets: Tensor,
    bias: Tensor | None,
    keys: Tensor | None,
    keep: int | None = None,
) -> Tensor:
    """Run a `Block` on `x` [B, R, D], and return its first `keep` rows. `sets` [R] picks each row's `vectors`."""
    gate1, gate2, shift1, scale1, shift2, scale2 = vectors.index_select(1, sets).unbind(2)
    attended = block.attend(torch.addcmul(shift1, norm(x), 1 + scale1), bias, keys, keep)
    x = torch.addcmul(x[:, :keep], gate1[:, :keep], attended)
    return torch.addcmul(x, gate2[:, :keep], block.mlp(torch.addcmul(shift2[:, :keep], norm(x), 1 + scale2[:, :keep])))


def compile_block(**options: Any) -> Callable[..., Tensor]:
    """Return `run_block` as one compiled graph for every block, batch size and prefix length.

    A whole pass also compiles as one graph, but the compiler would then work through each block anew.
    """
    graph = compile_graph(run_block, dynamic=False, **options)

    def run(
        block: Any, x: Tensor, vectors: Tensor, sets: Tensor, bias: Tensor | None, keys: Tensor | None, keep: int | None
    ) -> Tensor:
        images = len(x)
        x = torch.cat([x, x]) if images == 1 else x  # A size of 1 would get a graph of its own.
        torch._dynamo.maybe_mark_dynamic(x, (0, 1))
        torch._dynamo.maybe_mark_dynamic(sets, 0)
        if bias is not None:
            torch._dynamo.maybe_mark_dynamic(bias, 1)
        return graph(block, x, vectors, sets, bias, keys)[:images, :keep]

    return run


def _copies(x: Tensor, copies: int, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """Return the bias on attention's scores, or else the rows of its keys, that count the last row `copies` times."""
    rows = x.shape[1]
    # Half precision would round the logarithm, and the fastest GPU kernels take no bias.
    if dtype != torch.float32 or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return None, torch.arange(rows + copies - 1, device=x.device).clamp(max=rows - 1)
    return (F.pad(x.new_zeros(1, rows - 1), (0, 1), value=math.log(copies)) if copies > 1 else None), None


class Decoder(nn.Module):
    """`dtype` is that of the blocks. The embeddings, the residual stream and the head are float32."""

    def __init__(self, config: FlexTokConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype
        dim = config.decoder.dim
        self.embed = nn.Linear(config.patch_dim, dim)
        self.positions = table(config.patches, dim)
        self.embed_codes = nn.Linear(len(config.levels), dim)
        self.token_positions = None if config.token_positions == "never" else table(config.length, dim)
        self.mask_token = table(dim) if config.registers else None
        self.null_token = None if config.null == "zero" else table(dim)
        self.blocks = nn.ModuleList(Block(config.decoder) for _ in range(config.decoder.depth)).to(dtype)
        self.head = nn.Linear(dim, config.patch_dim)
        self.run_block: Callable[..., Tensor] = run_block

    def condition(self, codes: Tensor) -> Condition:
        """Condition on prefixes of one length, given as codes [B, k, C]. A grid takes all its codes."""
        batch, kept, _ = codes.shape
        masked = self.config.length - kept
        rows = self.embed_codes(codes).float()
        if self.token_positions is not None:
            rows = rows + self.token_positions[:kept]
        if self.mask_token is None or not masked:
            return Condition(rows)
        if self.token_positions is None or self.config.token_positions == "first":
            return Condition(torch.cat([rows, self.mask_token.expand(batch, 1, -1)], 1), masked)
        return Condition(torch.cat([rows, (self.mask_token + self.token_positions[kept:]).expand(batch, -1, -1)], 1))

    def null(self) -> Condition:
        """Return the condition of the null pass."""
        row = torch.zeros_like(self.positions[0]) if self.null_token is None else self.null_token
        count = 1 if self.config.null == "single" else self.config.length
        if self.token_positions is not None and self.config.token_positions == "after_null":
            return Condition((row + self.token_positions[:count])[None])
        return Condition(row[None, None], count if self.config.registers else 1)

    def forward(self, patches: Tensor, condition: Condition, modulation: Modulation) -> Tensor:
        """Return the velocity, noise minus latent, of noisy `patches` [B, P, patch_dim], in their shape."""
        count = self.config.patches
        x = self.embed(patches) + self.positions
        tokens = condition.rows.expand(len(x), -1, -1)
        x = torch.cat([x, tokens], 1) if self.config.registers else x + tokens
        sets = (torch.arange(x.shape[1], device=x.device) >= count) * (self.config.adaln_sets - 1)
        bias, keys = _copies(x, condition.copies, self.dtype)
        for block, vectors in zip(self.blocks, modulation.blocks.unbind(1), strict=True):
            keep = count if block is self.blocks[-1] else None  # Nothing reads the last block's token rows.
            x = self.run_block(block, x, vectors, sets, bias, keys, keep)
        shift, scale = modulation.head[:, None].unbind(2)
        return self.head(torch.addcmul(shift, norm(x), 1 + scale)).float()


def pass_flops(config: FlexTokConfig, length: int | None) -> float:
    """Return the matrix FLOPs of one decoder pass over a prefix of `length` tokens, or of the null pass for None."""
    rows = config.patches
    if config.registers and length is None:
        rows += config.length if config.token_positions == "after_null" and config.null != "single" else 1
    elif config.registers and length is not None:
        rows += min(length + 1, config.length) if config.token_positions in ("first", "never") else config.length
    dim, depth = config.decoder.dim, config.decoder.depth
    projections, rest = 6 * dim**2, 2 * dim**2 + 6 * dim * config.decoder.mlp_dim + 4 * rows * dim
    ends = 4 * config.patches * config.patch_dim * dim
    return depth * rows * (projections + rest) - (rows - config.patches) * rest + ends

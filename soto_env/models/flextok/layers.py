"""The parts that FlexTok's encoder and decoder share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.flextok.config import FlexTokConfig, TrunkConfig
from soto_env.models.linear import Linear

MLP_MULTIPLE = 64  # Hidden widths are padded with zeros to this, which changes no result and suits matrix kernels.
NORM_EPS = 1e-5


def norm(x: Tensor) -> Tensor:
    """LayerNorm without weights. On a CPU, torch's own spends most of its time setting up each short row."""
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return F.layer_norm(x, x.shape[-1:], eps=NORM_EPS)
    x = x - x.mean(-1, keepdim=True)
    variance = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    return x.mul_(variance.add_(NORM_EPS).rsqrt_())


def patchify(latents: Tensor, config: FlexTokConfig) -> Tensor:
    """Cut [B, C, H, W] into rows [B, patches, patch_dim], with the channel running fastest."""
    (rows, columns), (height, width) = config.grid, config.patch
    cut = latents.reshape(-1, config.channels, rows, height, columns, width)
    return cut.permute(0, 2, 4, 3, 5, 1).reshape(-1, config.patches, config.patch_dim)


def unpatchify(patches: Tensor, config: FlexTokConfig) -> Tensor:
    """Undo `patchify`."""
    cut = patches.reshape(-1, *config.grid, *config.patch, config.channels)
    return cut.permute(0, 5, 1, 3, 2, 4).reshape(-1, *config.latent_shape)


def table(*shape: int) -> nn.Parameter:
    """Return learned rows, zero until they are loaded or initialised for training."""
    return nn.Parameter(torch.zeros(shape))


class Block(nn.Module):
    """The two branches of a transformer block. The caller normalises their input and adds their output."""

    def __init__(self, config: TrunkConfig) -> None:
        super().__init__()
        hidden = math.ceil(config.mlp_dim / MLP_MULTIPLE) * MLP_MULTIPLE
        self.head_dim = config.head_dim
        self.qkv = Linear(config.dim, 3 * config.dim, bias=False)
        self.proj = Linear(config.dim, config.dim, bias=False)
        self.up = Linear(config.dim, 2 * hidden, bias=False)
        self.down = Linear(hidden, config.dim, bias=False)

    def attend(
        self, x: Tensor, mask: Tensor | None = None, keys: Tensor | None = None, queries: int | None = None
    ) -> Tensor:
        """Self-attention over `x` [B, R, D].

        Args:
            mask: Which rows each row may see, or what to add to the scores. It broadcasts to [R, R].
            keys: The rows to attend to, which may repeat; by default each row once.
            queries: Return only this many leading rows.
        """
        batch, rows, _ = x.shape
        qkv = self.qkv(x).view(batch, rows, 3, -1, self.head_dim)
        q, k, v = qkv.unbind(2)
        q, k = norm(q[:, :queries]), norm(k)
        if keys is not None:
            k, v = k.index_select(1, keys), v.index_select(1, keys)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        # 8 / d is the muP scale, which equals the usual 1 / sqrt(d) only for heads of 64.
        heads = F.scaled_dot_product_attention(q, k, v, mask, scale=8 / self.head_dim)
        return self.proj(heads.transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * value)

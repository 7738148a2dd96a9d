"""TiTok's networks, under the checkpoint's names. Attention and the MLPs run in `dtype`, and all else in float32."""

import torch
from torch import Tensor, nn

from soto_env.models.flexar.network import attend
from soto_env.models.linear import Linear, linear
from soto_env.models.titok.config import TiTokConfig
from soto_env.models.vqgan import Layers, Residual, Upsample, conv, output_layers, sequence

CODE_WIDTH = 12
PIXEL_CODES, PIXEL_WIDTH = 1024, 256  # The codebook of MaskGIT's VQGAN, through which the image is drawn.


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * width))
        self.out_proj = Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        qkv = linear(x.to(self.in_proj_weight.dtype), self.in_proj_weight, self.in_proj_bias)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        return self.out_proj(attend(q, k, v, mask).flatten(-2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = Attention(width, heads).to(dtype)
        layers = {"c_fc": Linear(width, 4 * width), "gelu": nn.GELU(), "c_proj": Linear(4 * width, width)}
        self.mlp = sequence(layers.items()).to(dtype)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.attn(self.ln_1(x), mask)
        return x + self.mlp(self.ln_2(x))


class _ViT(nn.Module):
    """A transformer over a class vector, a grid of patches and the latent tokens."""

    def __init__(self, config: TiTokConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.side, width = config.side, config.width
        self.class_embedding = nn.Parameter(torch.empty(1, width))
        self.positional_embedding = nn.Parameter(torch.empty(1 + config.side**2, width))
        self.latent_token_positional_embedding = nn.Parameter(torch.empty(config.length, width))
        self.ln_pre, self.ln_post = nn.LayerNorm(width), nn.LayerNorm(width)
        self.transformer = nn.ModuleList(Block(width, config.heads, dtype) for _ in range(config.depth))

    def run(self, patches: Tensor, latents: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the outputs at the patches and at the latents, of which each row reads its first `lengths`."""
        grid = torch.cat([self.class_embedding.expand(len(patches), 1, -1), patches], 1) + self.positional_embedding
        x = self.ln_pre(torch.cat([grid, latents + self.latent_token_positional_embedding[: latents.shape[1]]], 1))
        count = grid.shape[1]
        mask = None if lengths is None else torch.arange(x.shape[1], device=x.device) < count + lengths[:, None]
        for block in self.transformer:
            x = block(x, mask)
        x = self.ln_post(x)
        return x[:, 1:count], x[:, count:]


class Encoder(_ViT):
    def __init__(self, config: TiTokConfig, dtype: torch.dtype) -> None:
        super().__init__(config, dtype)
        patch = 2 ** (len(config.channels) - 1)
        self.patch_embed, self.conv_out = nn.Conv2d(3, config.width, patch, patch), conv(config.width, CODE_WIDTH, 1)

    def forward(self, images: Tensor, queries: Tensor) -> Tensor:
        """Return the latents [B, N, 12] of images, from the learnt `queries` [N, D]."""
        latents = self.run(self.patch_embed(images).flatten(2).mT, queries.expand(len(images), -1, -1))[1]
        # The authors reshape where a transpose would be expected, and the weights were trained that way.
        return self.conv_out(latents.reshape(len(images), -1, len(queries), 1))[..., 0].mT


class Decoder(_ViT):
    def __init__(self, config: TiTokConfig, dtype: torch.dtype) -> None:
        super().__init__(config, dtype)
        width = config.width
        self.decoder_embed, self.mask_token = Linear(CODE_WIDTH, width), nn.Parameter(torch.empty(1, 1, width))
        self.ffn = nn.Sequential(conv(width, 2 * width, 1), nn.Tanh(), conv(2 * width, PIXEL_CODES, 1))

    def forward(self, codes: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the logits [B, 1024, S, S] of the VQGAN's codes."""
        patches = self.run(self.mask_token.expand(len(codes), self.side**2, -1), self.decoder_embed(codes), lengths)[0]
        return self.ffn(patches.mT.unflatten(2, (self.side, self.side)).contiguous())


def pixel_layers(widths: tuple[int, ...]) -> Layers:
    """Yield the decoder of MaskGIT's VQGAN."""
    width = widths[-1]
    yield "conv_in", conv(PIXEL_WIDTH, width)
    yield from ((f"mid.{index}", Residual(width, width, maskgit=True)) for index in range(2))
    for level in reversed(range(len(widths))):
        yield f"up.{level}.block.0", Residual(width, widths[level], maskgit=True)
        width = widths[level]
        yield f"up.{level}.block.1", Residual(width, width, maskgit=True)
        if level:
            yield f"up.{level}.upsample_conv", Upsample(width)
    yield from output_layers(width)

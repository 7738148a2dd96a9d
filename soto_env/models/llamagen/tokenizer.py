"""LlamaGen's VQGAN as a `Detokenizer`."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.llamagen.config import LlamaGenConfig
from soto_env.models.loading import count_flops
from soto_env.models.vqgan import Attention, Downsample, Layers, Residual, Upsample, conv, output_layers, sequence
from soto_env.protocols import Quality

CODE_WIDTH, LATENT_WIDTH = 8, 256


def _middle(width: int) -> Layers:
    return [("mid.0", Residual(width, width)), ("mid.1", Attention(width)), ("mid.2", Residual(width, width))]


def _level(level: int, inputs: int, outputs: int, count: int, attention: bool) -> Layers:
    for index in range(count):
        yield f"conv_blocks.{level}.res.{index}", Residual(outputs if index else inputs, outputs)
        if attention:
            yield f"conv_blocks.{level}.attn.{index}", Attention(outputs)


def _encoder(widths: tuple[int, ...]) -> Layers:
    yield "conv_in", conv(3, widths[0])
    for level, width in enumerate(widths):
        coarsest = level == len(widths) - 1
        yield from _level(level, widths[max(level - 1, 0)], width, 2, attention=coarsest)
        if not coarsest:
            yield f"conv_blocks.{level}.downsample.conv", Downsample(width)
    yield from _middle(widths[-1])
    yield from output_layers(widths[-1], LATENT_WIDTH)


def _decoder(widths: tuple[int, ...]) -> Layers:
    yield "conv_in", conv(LATENT_WIDTH, widths[0])
    yield from _middle(widths[0])
    for level, width in enumerate(widths):
        yield from _level(level, widths[max(level - 1, 0)], width, 3, attention=level == 0)
        if level < len(widths) - 1:
            yield f"conv_blocks.{level}.upsample.conv", Upsample(width)
    yield from output_layers(widths[-1])


class LlamaGenTokenizer(nn.Module):
    """Decodes a grid in one pass, without noise, so `Quality` has no effect. It runs in float32."""

    noise_shape: tuple[int, ...] = (0,)

    def __init__(self, config: LlamaGenConfig) -> None:
        super().__init__()
        self.vocab_size, self.max_length, self.side = config.vocab_size, config.side**2, config.side
        self.encoder, self.decoder = sequence(_encoder(config.channels)), sequence(_decoder(config.channels[::-1]))
        self.quantize = nn.ModuleDict({"embedding": nn.Embedding(config.vocab_size, CODE_WIDTH)})
        self.quant_conv, self.post_quant_conv = conv(LATENT_WIDTH, CODE_WIDTH, 1), conv(CODE_WIDTH, LATENT_WIDTH, 1)

    @torch.no_grad()
    def decode(self, tokens: Tensor, lengths: Tensor, noise: Tensor, noise_index: Tensor, quality: Quality) -> Tensor:
        # As in the SoTo paper, the rest of the grid is id 0, an ordinary code.
        kept = torch.arange(self.max_length, device=tokens.device) < lengths[:, None]
        codes = self.token_features(tokens * kept).mT.unflatten(2, (self.side, self.side)).contiguous()
        return self.decoder(self.post_quant_conv(codes)).add_(1).mul_(0.5).clamp_(0, 1)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Return the ids [B, N] of images [B, 3, H, W] in [0, 1]: the codes of the largest cosine."""
        latents = self.quant_conv(self.encoder(images * 2 - 1)).flatten(2).mT
        return (latents @ self.token_features(torch.arange(self.vocab_size, device=images.device)).T).argmax(-1)

    def flops(self, length: int, quality: Quality) -> float:
        return self._flops

    def token_features(self, tokens: Tensor) -> Tensor:
        """Return the tokens' codebook vectors."""
        return F.normalize(self.quantize["embedding"](tokens), dim=-1)

    @cached_property
    def _flops(self) -> float:
        return count_flops(self.decoder, torch.empty(1, LATENT_WIDTH, self.side, self.side, device="meta"))

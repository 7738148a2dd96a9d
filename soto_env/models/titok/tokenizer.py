"""TiTok and One-D-Piece as a `Detokenizer`."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from soto_env.models.devices import attention_backends
from soto_env.models.loading import count_flops
from soto_env.models.titok.config import TiTokConfig
from soto_env.models.titok.network import CODE_WIDTH, PIXEL_CODES, PIXEL_WIDTH, Decoder, Encoder, pixel_layers
from soto_env.models.vqgan import sequence
from soto_env.protocols import Quality


class TiTok(nn.Module):
    """Decodes in one pass, without noise, so `Quality` has no effect."""

    noise_shape: tuple[int, ...] = (0,)

    def __init__(self, config: TiTokConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.vocab_size, self.max_length = config, config.vocab_size, config.length
        self.encoder, self.decoder = Encoder(config, dtype), Decoder(config, dtype)
        self.latent_tokens = nn.Parameter(torch.empty(config.length, config.width))
        self.quantize = nn.ModuleDict({"embedding": nn.Embedding(config.vocab_size, CODE_WIDTH)})
        self.pixel_quantize = nn.ModuleDict({"embedding": nn.Embedding(PIXEL_CODES, PIXEL_WIDTH)})
        self.pixel_decoder = sequence(pixel_layers(config.channels))

    @torch.no_grad()
    def decode(self, tokens: Tensor, lengths: Tensor, noise: Tensor, noise_index: Tensor, quality: Quality) -> Tensor:
        codes = self.token_features(tokens * (torch.arange(self.max_length, device=tokens.device) < lengths[:, None]))
        with attention_backends(codes):
            logits = (
                self.decoder(codes[:, : int(lengths.max())], lengths) if self.config.ordered else self.decoder(codes)
            )
        latents = torch.einsum("bchw,cd->bdhw", logits.softmax(1), self.pixel_quantize["embedding"].weight)
        return self.pixel_decoder(latents.contiguous()).clamp_(0, 1)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Return the ids [B, N] of images [B, 3, H, W] in [0, 1]: the codes of the largest cosine."""
        codebook = self.token_features(torch.arange(self.vocab_size, device=images.device))
        return (self.encoder(images, self.latent_tokens) @ codebook.T).argmax(-1)

    def flops(self, length: int, quality: Quality) -> float:
        config = self.config
        count = 1 + config.side**2 + (length if config.ordered else self.max_length)
        return self._grid_flops + config.depth * count * config.width * (24.0 * config.width + 4 * count)

    def token_features(self, tokens: Tensor) -> Tensor:
        """Return the tokens' codebook vectors."""
        return F.normalize(self.quantize["embedding"](tokens), dim=-1)

    @cached_property
    def _grid_flops(self) -> float:
        side, parts = self.config.side, ((self.decoder.ffn, self.config.width), (self.pixel_decoder, PIXEL_WIDTH))
        convolutions = sum(count_flops(part, torch.empty(1, width, side, side, device="meta")) for part, width in parts)
        return convolutions + 2 * side**2 * PIXEL_CODES * PIXEL_WIDTH

"""Janus's VQ-VAE as a `Detokenizer`."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from soto_env.models.janus.release import DECODER, ENCODER, Janus
from soto_env.models.loading import count_flops
from soto_env.protocols import Quality


class JanusTokenizer:
    """Decodes a grid in one pass, without noise, so `Quality` has no effect."""

    noise_shape: tuple[int, ...] = (0,)

    def __init__(self, janus: Janus, device: torch.device, dtype: torch.dtype) -> None:
        self.vocab_size, self.max_length = janus.vocab_size, janus.max_length
        self._janus, self._device, self._dtype = janus, device, dtype
        janus.load(DECODER, device, dtype)
        self.network = janus.parts(DECODER)  # What identifies a recording's world. The encoder has no weights yet.
        config = janus.config.vq_config
        latents = torch.empty(1, config.latent_channels, config.num_patches, config.num_patches, device="meta")
        self._flops = count_flops(self._vq.decoder, latents)

    @torch.no_grad()
    def decode(self, tokens: Tensor, lengths: Tensor, noise: Tensor, noise_index: Tensor, quality: Quality) -> Tensor:
        # As in the SoTo paper, the rest of the grid is id 0, an ordinary code.
        kept = torch.arange(self.max_length, device=tokens.device) < lengths[:, None]
        return self._vq.decode(tokens * kept).float().add_(1).mul_(0.5).clamp_(0, 1)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Return the ids [B, N] of images [B, 3, H, W] in [0, 1], which must have the size that `decode` gives."""
        latents = self._vq.quant_conv(self._encoder((images * 2 - 1).to(self._dtype))).flatten(2).mT
        # The decoder reads unit vectors, so the nearest code is that of the largest cosine.
        return (latents.float() @ self.token_features(torch.arange(self.vocab_size, device=images.device)).T).argmax(-1)

    def flops(self, length: int, quality: Quality) -> float:
        return self._flops

    def token_features(self, tokens: Tensor) -> Tensor:
        """Return the tokens' codebook vectors."""
        return F.normalize(self._vq.quantize.embedding(tokens).float(), dim=-1)

    @property
    def _vq(self) -> Any:
        return self._janus.model.vqmodel

    @cached_property
    def _encoder(self) -> Any:
        self._janus.load(ENCODER, self._device, self._dtype)
        return self._vq.encoder

"""FlexTok (Bachmann et al., 2025) as a whole: images to tokens, and any prefix back to an image."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Protocol

import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.models.devices import attention_backends
from soto_env.models.flextok import fsq, guidance
from soto_env.models.flextok.decoder import Condition, Decoder, Modulation, Timing, pass_flops
from soto_env.models.flextok.encoder import Encoder
from soto_env.models.flextok.layers import patchify, unpatchify
from soto_env.protocols import Quality

CPU_PASS_VALUES = 2**20  # Rows times width. Activations of a larger pass leave the cache, and come as fresh pages.


class Codec(Protocol):
    """Between images [B, 3, H, W] in [-1, 1] and the float32 latents that the flow runs on."""

    decode_flops: float

    def encode(self, images: Tensor) -> Tensor: ...

    def decode(self, latents: Tensor) -> Tensor: ...


class FlexTok:
    """A `Detokenizer`, for ordered tokens or a grid.

    Args:
        timing: May stay on the CPU, since it runs once for each number of steps.
        load_encoder: Called on the first `encode`; search never needs it.
    """

    def __init__(self, decoder: Decoder, timing: Timing, codec: Codec, load_encoder: Callable[[], Encoder]) -> None:
        self.decoder, self.timing, self.codec, self._load_encoder = decoder, timing, codec, load_encoder
        self.config = decoder.config
        self.vocab_size, self.max_length = self.config.vocab_size, self.config.length
        self.noise_shape: tuple[int, ...] = self.config.latent_shape
        self._modulations = lru_cache(maxsize=8)(self._tabulate)

    @cached_property
    def encoder(self) -> Encoder:
        return self._load_encoder()

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Return the ids [B, N] of images [B, 3, H, W] in [0, 1], which must have the size that `decode` gives."""
        latents = self.codec.encode(images * 2 - 1)
        if latents.shape[1:] != self.noise_shape:
            raise SotoError(
                f"Images of shape {list(images.shape[1:])} give latents of shape {list(latents.shape[1:])}, "
                f"but this tokenizer takes {list(self.noise_shape)}"
            )
        return fsq.to_ids(fsq.quantize(self.encoder(latents), self.config.levels), self.config.levels)

    @torch.no_grad()
    def decode(self, tokens: Tensor, lengths: Tensor, noise: Tensor, noise_index: Tensor, quality: Quality) -> Tensor:
        pixels = self.codec.decode(self.sample(tokens, lengths, noise, noise_index, quality))
        return pixels.add_(1).mul_(0.5).clamp_(0, 1)

    @torch.no_grad()
    def sample(self, tokens: Tensor, lengths: Tensor, noise: Tensor, noise_index: Tensor, quality: Quality) -> Tensor:
        """Integrate the flow from noise to latents with Euler steps. The arguments are those of `decode`."""
        start = patchify(noise, self.config)
        x = start[noise_index]
        velocity = self.velocity_field(tokens, lengths)
        null, running = self.decoder.null(), torch.zeros_like(x)
        for step, modulation in enumerate(self._modulations(quality.steps)):
            v = velocity(x, modulation)
            if quality.guidance != 1:
                if step == 0 and len(start) < len(x):  # Rows that share their noise share this pass.
                    v_null = self._pass(start, null, modulation)[noise_index]
                else:
                    v_null = self._pass(x, null, modulation)
                if quality.apg:
                    v, running = guidance.apg(v, v_null, quality.guidance, running)
                else:
                    v = guidance.cfg(v, v_null, quality.guidance)
            x = x.sub(v, alpha=1 / quality.steps)
        return unpatchify(x, self.config)

    def velocity_field(self, tokens: Tensor, lengths: Tensor) -> Callable[[Tensor, Modulation], Tensor]:
        """Return the conditional velocity of patches, at one time. Rows run in groups of one length, unpadded."""
        kept = torch.arange(tokens.shape[1], device=tokens.device) < lengths.to(tokens.device)[:, None]
        codes = self.token_features(tokens * kept)  # A grid has no mask token: it is padded with id 0.
        sizes = [self.max_length] * len(tokens) if self.config.registers is None else lengths.tolist()
        groups: dict[int, list[int]] = {}
        for row, size in enumerate(sizes):
            groups.setdefault(size, []).append(row)
        indices = [torch.tensor(rows, device=tokens.device) for rows in groups.values()]
        conditions = [self.decoder.condition(codes[rows, :size]) for size, rows in zip(groups, indices, strict=True)]

        def velocity(x: Tensor, modulation: Modulation) -> Tensor:
            result = torch.empty_like(x)
            for rows, condition in zip(indices, conditions, strict=True):
                result[rows] = self._pass(x[rows], condition, modulation)
            return result

        return velocity

    def flops(self, length: int, quality: Quality) -> float:
        null = pass_flops(self.config, None) if quality.guidance != 1 else 0
        return quality.steps * (pass_flops(self.config, length) + null) + self.codec.decode_flops

    def token_features(self, tokens: Tensor) -> Tensor:
        """Return the tokens' FSQ codes."""
        return fsq.to_codes(tokens, self.config.levels)

    def _pass(self, x: Tensor, condition: Condition, modulation: Modulation) -> Tensor:
        """Run the decoder at one time; on a CPU, a few images at once."""
        size = max(CPU_PASS_VALUES // ((x.shape[1] + condition.rows.shape[1]) * self.config.decoder.dim), 1)
        if not x.is_cpu or len(x) <= size:
            with attention_backends(x):
                return self.decoder(x, condition, modulation)
        parts = zip(x.split(size), condition.rows.expand(len(x), -1, -1).split(size), strict=True)
        return torch.cat([self.decoder(part, Condition(rows, condition.copies), modulation) for part, rows in parts])

    def _tabulate(self, steps: int) -> list[Modulation]:
        table = self.timing(torch.arange(steps, 0, -1, device=self.timing.head.weight.device) / steps)
        device = self.decoder.positions.device
        return Modulation(table.blocks.to(device), table.head.to(device)).split()

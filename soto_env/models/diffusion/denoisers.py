"""diffusers' networks behind one interface: an unconditional model of pixels, and Stable Diffusion."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.models.devices import attention_backends
from soto_env.models.loading import count_flops

CACHED_PROMPTS = 256

Shape = tuple[int, int, int]
"""A sample's channels, height and width."""


class PixelDenoiser:
    """A `UNet2DModel`, which ignores the prompt. Samples are float32 [B, *shape].

    Attributes:
        pass_flops: The cost of one pass of the U-Net.
        render_flops: The cost of turning a clean sample into an image.
    """

    def __init__(self, unet: Any, shape: Shape) -> None:
        self.unet = unet.to(memory_format=torch.channels_last)
        self.shape = shape
        self.pass_flops, self.render_flops = self._count_flops()

    def check_guidance(self, guidance: float) -> None:
        if guidance != 1:
            raise SotoError(f"This diffusion model reads no prompt, so quality.guidance must be 1, got {guidance:g}.")

    def __call__(self, sample: Tensor, timesteps: Tensor, prompts: Sequence[str], guidance: float) -> Tensor:
        """Return the network's output for noisy samples."""
        return self._run(sample, timesteps)

    def to_images(self, clean: Tensor) -> Tensor:
        return (clean / 2 + 0.5).clamp(0, 1).expand(-1, 3, -1, -1)

    def from_images(self, images: Tensor) -> Tensor:
        return (images if self.shape[0] == 3 else images.mean(1, keepdim=True)) * 2 - 1

    def _run(self, sample: Tensor, timesteps: Tensor, *conditions: Tensor) -> Tensor:
        with attention_backends(sample):
            output = self.unet(sample.to(self.unet.dtype, memory_format=torch.channels_last), timesteps, *conditions)
        return output.sample[:, : self.shape[0]].float()  # Any further channels are a learned variance.

    def _count_flops(self) -> tuple[float, float]:
        return count_flops(self.unet, torch.empty(1, *self.shape), torch.zeros(1, dtype=torch.long)), 0.0


class LatentDenoiser(PixelDenoiser):
    """Stable Diffusion: a U-Net that reads the prompt, with classifier-free guidance, over a VAE's latents."""

    def __init__(self, unet: Any, shape: Shape, vae: Any, text_encoder: Any, tokenizer: Any) -> None:
        self.vae, self.text_encoder, self._tokenizer = vae, text_encoder, tokenizer
        self._text = lru_cache(CACHED_PROMPTS)(self._encode_prompt)
        super().__init__(unet, shape)

    def check_guidance(self, guidance: float) -> None:
        """Any guidance will do."""

    def __call__(self, sample: Tensor, timesteps: Tensor, prompts: Sequence[str], guidance: float) -> Tensor:
        prompted = self._run(sample, timesteps, torch.cat([self._text(prompt) for prompt in prompts]))
        if guidance == 1:
            return prompted
        unprompted = self._run(sample, timesteps, self._text("").expand(len(sample), -1, -1))
        return unprompted + guidance * (prompted - unprompted)

    def to_images(self, clean: Tensor) -> Tensor:
        latents = (clean / self.vae.config.scaling_factor).to(self.vae.dtype)
        return super().to_images(self.vae.decode(latents).sample.float())

    def from_images(self, images: Tensor) -> Tensor:
        posterior = self.vae.encode((images * 2 - 1).to(self.vae.dtype)).latent_dist
        return posterior.mean.float() * self.vae.config.scaling_factor

    @torch.no_grad()
    def _encode_prompt(self, prompt: str) -> Tensor:
        length = min(self._tokenizer.model_max_length, self.text_encoder.config.max_position_embeddings)
        ids = self._tokenizer(prompt, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return self.text_encoder(ids.input_ids.to(self.text_encoder.device)).last_hidden_state

    def _count_flops(self) -> tuple[float, float]:
        sample, timestep = torch.empty(1, *self.shape), torch.zeros(1, dtype=torch.long)
        return count_flops(self.unet, sample, timestep, self._text("")), count_flops(self.vae.decoder, sample)

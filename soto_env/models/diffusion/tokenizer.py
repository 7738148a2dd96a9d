"""An ancestral diffusion sampler as a stateful detokenizer. Token i picks the noise of step i from a codebook."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.models.diffusion.codebook import Codebook
from soto_env.models.diffusion.denoisers import PixelDenoiser
from soto_env.models.diffusion.schedule import Schedule
from soto_env.protocols import Quality

ENCODING_CHOICES = 4096  # The entries that encoding compares at each step.
CHUNK_VALUES = 2**19  # How many of their values it builds at once, so that they stay in a CPU's cache.


@dataclass(frozen=True, eq=False)
class DiffusionCache:
    """B unfinished samples.

    Attributes:
        sample: [B, C, H, W], the noisy sample that the network saw last.
        clean: [B, C, H, W], the clean sample that it predicted from that, or zeros before the first step.
        lengths: [B], the steps taken.
        prompts: [B] strings.
    """

    sample: Tensor
    clean: Tensor
    lengths: Tensor
    prompts: np.ndarray
    guidance: float

    def __getitem__(self, rows: Tensor) -> Self:
        prompts = self.prompts[rows.cpu().numpy()]
        return type(self)(self.sample[rows], self.clean[rows], self.lengths[rows], prompts, self.guidance)


class DiffusionTokenizer:
    """A prefix decodes to the model's prediction of the clean image, and a child costs one step from its parent.

    The tokens pick all the noise, so an image depends on its tokens and prompt, and not on the seed.
    """

    def __init__(self, denoiser: PixelDenoiser, schedule: Schedule, vocab_size: int, feature_size: int) -> None:
        self.denoiser, self.schedule = denoiser, schedule
        self.unet = denoiser.unet  # What stored policies recognise the world by.
        self.codebook = Codebook(denoiser.shape, feature_size)
        self.vocab_size, self.max_length = vocab_size, len(schedule.timesteps)

    def start(self, prompts: Sequence[str], keys: Tensor, quality: Quality) -> DiffusionCache:
        if quality.steps != 1 or quality.apg:
            raise SotoError(
                "In a diffusion world each token is one denoising step, so quality.steps must be 1 and quality.apg "
                "false. The number of tokens is `options.steps` in the world's file."
            )
        self.denoiser.check_guidance(quality.guidance)
        zeros = torch.zeros(len(prompts), *self.denoiser.shape, device=keys.device)
        return DiffusionCache(zeros, zeros, torch.zeros_like(keys), np.array(prompts, object), quality.guidance)

    def prepare(self, cache: DiffusionCache) -> DiffusionCache:
        return cache  # The parent's own pass already gave the mean of the next step.

    def extend(self, cache: DiffusionCache, tokens: Tensor) -> DiffusionCache:
        schedule, positions = self.schedule, cache.lengths
        sample = schedule.step(positions, cache.clean, cache.sample, self.codebook[tokens])
        output = self.denoiser(sample, schedule.timesteps[positions], cache.prompts.tolist(), cache.guidance)
        return replace(cache, sample=sample, clean=schedule.clean(positions, sample, output), lengths=positions + 1)

    def render(self, cache: DiffusionCache, quality: Quality) -> Tensor:
        return self.denoiser.to_images(cache.clean).contiguous()

    def join(self, caches: Sequence[DiffusionCache]) -> DiffusionCache:
        if len(scales := {cache.guidance for cache in caches}) != 1:
            raise SotoError(f"Joined states need one guidance scale, got {sorted(scales)}.")
        return DiffusionCache(
            torch.cat([cache.sample for cache in caches]),
            torch.cat([cache.clean for cache in caches]),
            torch.cat([cache.lengths for cache in caches]),
            np.concatenate([cache.prompts for cache in caches]),
            scales.pop(),
        )

    def step_flops(self, position: int, quality: Quality) -> tuple[float, float]:
        return 0.0, self.denoiser.pass_flops * (1 if quality.guidance == 1 else 2)

    def flops(self, length: int, quality: Quality) -> float:
        return self.denoiser.render_flops

    def token_features(self, tokens: Tensor) -> Tensor:
        return self.codebook.features(tokens)

    def state_features(self, cache: DiffusionCache) -> Tensor:
        """Return what the next token adds its noise to, and the predicted clean sample, as [B, 2C, H, W]."""
        return torch.cat([self.schedule.step(cache.lengths, cache.clean, cache.sample, 0.0), cache.clean], 1)

    def encode(self, images: Tensor, roots: DiffusionCache) -> Tensor:
        """At each step, pick the noise that points furthest from the current prediction towards the image.

        Each step chooses within its own part of the codebook, since a noise that came twice would not be Gaussian.
        """
        targets, cache, chosen = self.denoiser.from_images(images), roots, []
        count = min(self.vocab_size // self.max_length, ENCODING_CHOICES)
        for position in range(self.max_length):
            ids = torch.arange(count, device=images.device) + position * count
            wanted = (targets - cache.clean).flatten(1)
            chunks = ids.split(max(CHUNK_VALUES // wanted.shape[1], 1))
            products = torch.cat([self.codebook[chunk].flatten(1) @ wanted.T for chunk in chunks])
            chosen.append(ids[products.argmax(0)])
            cache = self.extend(cache, chosen[-1])
        return torch.stack(chosen, 1)

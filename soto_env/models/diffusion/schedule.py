"""The noise levels that a sampler visits, and the arithmetic of an ancestral step (Ho et al., 2020)."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, nn

Prediction = Literal["epsilon", "v_prediction", "sample"]


def spaced_timesteps(steps: int, first: int, power: float) -> list[int]:
    """Return `first * (1 - i / steps) ** power` for each step i, raised where needed so that no two are equal."""
    rising = (round(first * (left / steps) ** power) for left in range(1, steps + 1))
    return list(accumulate(rising, lambda below, timestep: max(timestep, below + 1)))[::-1]


class Schedule:
    """Steps between falling `timesteps` of a model whose share of signal at timestep t is `alphas_cumprod[t]`.

    Rows of one batch may stand at different `positions` [B]. `clip` bounds the predicted clean sample.

    Attributes:
        noise_levels: [N, 3]. For each step, the weights of the clean sample and of unit noise in its noisy sample, and
            the standard deviation of the noise that the step itself adds.
    """

    def __init__(
        self, alphas_cumprod: Tensor, timesteps: Sequence[int], prediction: Prediction, clip: float | None
    ) -> None:
        self.timesteps, self._clip = torch.tensor(timesteps, device=alphas_cumprod.device), clip
        now = alphas_cumprod[self.timesteps].cpu().double()
        signal, noise = now.sqrt(), (1 - now).sqrt()
        clean = {
            "epsilon": (1 / signal, -noise / signal),
            "v_prediction": (signal, -noise),
            "sample": (torch.zeros_like(now), torch.ones_like(now)),
        }[prediction]
        # The posterior of each step, given the one before. The first step is pure noise, and none follows the last.
        before, after = now[:-1], now[1:]
        beta = 1 - before / after
        posterior = (
            after.sqrt() * beta / (1 - before),
            (1 - beta).sqrt() * (1 - after) / (1 - before),
            (beta * (1 - after) / (1 - before)).sqrt(),
        )
        step = torch.cat([now.new_tensor([[0, 0, 1]]), torch.stack(posterior, 1), now.new_tensor([[1, 0, 0]])])
        self._clean, self._step = (table.to(alphas_cumprod) for table in (torch.stack(clean, 1), step))
        self.noise_levels = torch.stack([signal, noise, step[:-1, 2]], 1).to(alphas_cumprod)
        # A run fingerprints modules, so this stops it from resuming under an edited scheduler config. The values are
        # rounded, so that all processors agree on them.
        self.summary = nn.Module()
        self.summary.register_buffer("values", torch.cat([signal, *clean, now.new_tensor([clip or 0])]).bfloat16())

    def is_finite(self) -> bool:
        """Whether every step can be computed. From a sample with no signal, predicted noise gives no image."""
        return bool(self._clean.isfinite().all() and self._step.isfinite().all())

    def step(self, positions: Tensor, clean: Tensor, sample: Tensor, noise: Tensor | float) -> Tensor:
        """Return the noisy sample at each position, from the previous position's sample and prediction."""
        of_clean, of_sample, of_noise = self._step[positions, :, None, None, None].unbind(1)
        return of_clean * clean + of_sample * sample + of_noise * noise

    def clean(self, positions: Tensor, sample: Tensor, output: Tensor) -> Tensor:
        """Return the clean sample that the network's `output` predicts."""
        of_sample, of_output = self._clean[positions, :, None, None, None].unbind(1)
        clean = of_sample * sample + of_output * output
        return clean if self._clip is None else clean.clamp(-self._clip, self._clip)

"""A fixed codebook of Gaussian noises, computed from the token ids and never stored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from soto_env.randomness import mix, normal


class Codebook:
    """Maps each token id to one standard normal tensor of `shape` (C, H, W).

    An entry is built from coarse to fine, doubling its sides at each level. Every level is itself standard normal, and
    is the next level's 2 x 2 sums, halved. So an entry's coarse features cost only as many random numbers as they have.
    """

    def __init__(self, shape: tuple[int, int, int], feature_size: int) -> None:
        self.shape = shape
        channels, height, width = shape
        self._levels = [shape]
        while height % 2 == width % 2 == 0:
            height, width = height // 2, width // 2
            self._levels.insert(0, (channels, height, width))
        self._feature_levels = max(sum(max(level[1:]) <= feature_size for level in self._levels), 1)

    def __getitem__(self, tokens: Tensor) -> Tensor:
        """Return the entries [B, C, H, W] of `tokens` [B]."""
        return self._build(tokens, len(self._levels))

    def features(self, tokens: Tensor) -> Tensor:
        """Return the entries of `tokens` [...], pooled to at most `feature_size` cells a side and flattened."""
        return self._build(tokens.flatten(), self._feature_levels).flatten(1).unflatten(0, tokens.shape)

    def _build(self, tokens: Tensor, levels: int) -> Tensor:
        keys = mix(torch.zeros_like(tokens), tokens)
        noise = normal(mix(keys, 0), self._levels[0])
        for level in range(1, levels):
            fine = normal(mix(keys, level), self._levels[level])
            noise = fine + F.interpolate(noise / 2 - F.avg_pool2d(fine, 2), scale_factor=2)
        return noise

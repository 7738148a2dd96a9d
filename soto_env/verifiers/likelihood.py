"""The prior's own opinion of a prefix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from soto_env.verifiers.spec import VerifierOptions


@dataclass
class Likelihood:
    """The log-probability of the whole prefix. It needs no image, and the search has already paid for it."""

    per_token: bool
    flops: float = 0.0

    def score_prefixes(self, logprobs: Tensor, lengths: Tensor) -> Tensor:
        return logprobs.float() / lengths.clamp(min=1) if self.per_token else logprobs.float()


class Options(VerifierOptions):
    """`per_token` divides by the length, so that prefixes of different lengths compare."""

    per_token: bool = True

    def load(self, device: torch.device, dtype: torch.dtype) -> Likelihood:
        return Likelihood(self.per_token)

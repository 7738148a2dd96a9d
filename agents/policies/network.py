"""What the policy networks of both envs share."""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

Inputs = Mapping[str, Tensor]
"""A batch of observations. Every entry is float32, as stable-baselines3 hands them over."""


class PolicyNetwork(nn.Module):
    """An actor and a critic over one trunk."""

    @abstractmethod
    def forward(self, seen: Inputs, critic: bool = True) -> Tensor:
        """Return each action's logit and, with `critic`, the state's value in one more column."""

    @abstractmethod
    def flops(self, length: int, choices: int) -> float:
        """Return the cost of one row's logits, given its prefix's length and the number of candidates or slots."""

    @torch.no_grad()
    def act(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the likeliest legal action for each row of a batch of observations."""
        device = next(self.parameters()).device
        seen = {name: torch.as_tensor(values, device=device).float() for name, values in observation.items()}
        return self(seen, critic=False).masked_fill(seen["action_mask"] == 0, -torch.inf).argmax(1).cpu().numpy()


def silent(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer that starts at zero."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def squash(values: Tensor) -> Tensor:
    """Shrink large values logarithmically, so that no verifier's or prior's scale swamps a layer."""
    return values.sign() * values.abs().log1p()

"""Combines a conditional and a null velocity."""

import torch
import torch.nn.functional as F
from torch import Tensor

# FlexTok fixes these in its code, not in a checkpoint.
MOMENTUM = -0.5
MAX_NORM = 2.5


def cfg(conditional: Tensor, null: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance."""
    return torch.lerp(null, conditional, scale)


def apg(conditional: Tensor, null: Tensor, scale: float, running: Tensor) -> tuple[Tensor, Tensor]:
    """Adaptive projected guidance (Sadat et al., 2024) on velocities [B, ...].

    Returns:
        The guided velocity, and the `running` difference to pass at the next step. It starts at zero.
    """
    running = conditional - null + MOMENTUM * running
    update = running.flatten(1)
    update = update * (MAX_NORM / update.norm(dim=1, keepdim=True)).clamp(max=1)
    direction = F.normalize(conditional.flatten(1), dim=1)
    update = update - (update * direction).sum(1, keepdim=True) * direction
    return conditional + (scale - 1) * update.view_as(conditional), running

"""Muon (Jordan et al. 2024) in float32. Torch's own works in bfloat16, which is 25 times slower on most CPUs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.95
WEIGHT_DECAY = 0.02


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised Nesterov momentum, scaled to the size of AdamW's steps."""

    def __init__(self, matrices: Iterable[Tensor]) -> None:
        super().__init__(matrices, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape: dict[torch.Size, list[Tensor]] = {}  # Matrices of one shape step together, in a few large kernels.
        for weight in group["params"]:
            by_shape.setdefault(weight.shape, []).append(weight)
        for shape, weights in by_shape.items():
            gradients = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
            state = self.state[weights[0]]
            if "momenta" not in state:
                state["momenta"] = torch.zeros_like(gradients)
            directions = _orthogonalise(gradients.lerp(state["momenta"].lerp_(gradients, 1 - MOMENTUM), MOMENTUM))
            for weight, direction in zip(weights, directions, strict=True):
                weight.mul_(1 - group["lr"] * WEIGHT_DECAY)
                weight.add_(direction, alpha=-0.2 * group["lr"] * max(shape) ** 0.5)


def _orthogonalise(x: Tensor) -> Tensor:
    """Bring all singular values of matrices [B, M, N] near 1, by five Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x

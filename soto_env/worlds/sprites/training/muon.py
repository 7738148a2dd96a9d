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
        for weight in group["params"]:
            if weight.grad is None:
                continue
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            direction = _orthogonalise(weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM))
            weight.mul_(1 - group["lr"] * WEIGHT_DECAY)
            weight.add_(direction, alpha=-0.2 * group["lr"] * max(weight.shape) ** 0.5)


def _orthogonalise(x: Tensor) -> Tensor:
    """Bring all singular values near 1, by five Newton-Schulz steps."""
    if len(x) > x.shape[1]:
        return _orthogonalise(x.T).T
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x

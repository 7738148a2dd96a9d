"""The linear layer that every loaded network uses, with the fastest float32 kernel of the CPU at hand."""

import platform
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

MIN_PRODUCTS = 2**21  # Below this many multiplications, a call to oneDNN costs more than it saves.


@cache
def prefers_onednn() -> bool:
    """On AMD's CPUs with AVX-512, `F.linear` runs at under half the speed of oneDNN."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    info = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. The weights are not repacked, since that would keep a second copy of them."""
    if (
        x.is_cpu
        and not torch.compiler.is_compiling()
        and x.numel() * weight.shape[0] >= MIN_PRODUCTS
        and x.dtype == weight.dtype == torch.float32
        and prefers_onednn()
        # The operator is unknown to autograd, autocast and FLOP counters.
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or is_in_torch_dispatch_mode())
    ):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    """An `nn.Linear` that calls `linear`, on its input in the precision of its weights."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.to(self.weight.dtype), self.weight, self.bias)


def freeze(module: nn.Module) -> None:
    """Prepare a network for inference: no gradients, no dropout, and each plain `nn.Linear` made a `Linear`."""
    module.requires_grad_(False).eval()
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear

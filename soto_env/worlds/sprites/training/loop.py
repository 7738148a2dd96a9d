"""The resumable training loop that every stage shares."""

import logging
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Generator, Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from soto_env.files import replacing
from soto_env.worlds.sprites.training.muon import Muon

M = TypeVar("M", bound=nn.Module)
SAVE_SECONDS = 30
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trainer:
    """Trains modules, keeping a checkpoint for each in `folder`. A finished one is loaded instead of trained.

    Attributes:
        effort: Scales the steps of every stage.
        bf16: Multiply matrices in bfloat16.
    """

    folder: Path
    device: str = "cpu"
    effort: float = 1.0
    bf16: bool = False

    def generator(self, *purpose: object) -> Generator:
        """Return a random stream that depends on `purpose` alone, so that a resumed run repeats a straight one."""
        return Generator(self.device).manual_seed(zlib.crc32(repr(purpose).encode()))

    def remember(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Compute a tensor, unless an earlier run has."""
        path = self.folder / f"{name}.pt"
        if not path.exists():
            with self._precision():
                _save(path, compute())
        return torch.load(path, map_location=self.device, weights_only=True)

    def _precision(self) -> torch.autocast:
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, self.bf16)

    def fit(
        self,
        name: str,
        build: Callable[[], M],
        losses: Callable[[M, Generator], dict[str, Tensor]],
        steps: int,
        rate: float = 3e-3,
    ) -> M:
        """Minimise the sum of `losses`, and return the frozen module."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(name.encode()))
            module = build().to(self.device)
        optimizers = _optimizers(module)
        steps = max(1, round(steps * self.effort))
        path = self.folder / f"{name}.pt"
        done = _restore(path, module, optimizers, self.device) if path.exists() else 0
        saved = time.monotonic()
        for step in range(done, steps):
            # The fused attention kernel's backward pass is ten times slower on a CPU at these lengths.
            with self._precision(), sdpa_kernel(SDPBackend.MATH):
                terms = losses(module, self.generator(name, step))
            module.zero_grad()
            torch.stack(list(terms.values())).sum().backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 50, 1, (1 - step / steps) / 0.7)
                optimizer.step()
            if step + 1 == steps or time.monotonic() - saved > SAVE_SECONDS:
                states = [optimizer.state_dict() for optimizer in optimizers]
                _save(path, {"step": step + 1, "module": module.state_dict(), "optimizers": states})
                saved = time.monotonic()
                shown = "  ".join(f"{key} {value.item():.4f}" for key, value in terms.items())
                log.info("%s %d/%d  %s", name, step + 1, steps, shown)
        return module.requires_grad_(False).eval()


def _optimizers(module: nn.Module) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices, and AdamW for tables, biases, and thin or very wide layers."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    hidden = [layer.weight for layer in layers if min(layer.weight.shape) >= 64 and max(layer.weight.shape) <= 700]
    rest = [parameter for parameter in module.parameters() if all(parameter is not weight for weight in hidden)]
    return [
        Muon(hidden),
        torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def _save(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        torch.save(value, draft)


def _restore(path: Path, module: nn.Module, optimizers: list[torch.optim.Optimizer], device: str) -> int:
    saved = torch.load(path, map_location=device, weights_only=True)
    module.load_state_dict(saved["module"])
    for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    return saved["step"]

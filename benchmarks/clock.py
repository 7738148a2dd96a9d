"""How both sides are timed. The reference's environment imports this too, so it needs only torch."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Clock:
    """One CPU thread is timed by the process's CPU clock, which other programs do not advance; all else by the wall."""

    device: str
    threads: int

    @property
    def counts_cpu(self) -> bool:
        return self.device == "cpu" and self.threads == 1

    def now(self) -> float:
        if self.device.startswith("cuda"):
            torch.cuda.synchronize(self.device)
        return time.process_time() if self.counts_cpu else time.perf_counter()

    def time(self, work: Callable[[], T]) -> tuple[float, T]:
        """Return the seconds that `work` takes without gradients, and its result."""
        with torch.no_grad():
            start = self.now()
            result = work()
            seconds = self.now() - start
        torch.cuda.empty_cache()  # The other side shares the device.
        return seconds, result

    def matmul_rate(self, dtype: torch.dtype) -> float:
        """Return the FLOPs a second of a large square product with the best kernel that we have, at best."""
        from soto_env.models.linear import linear  # Only our side calls this.

        size = 1536 if self.device == "cpu" else 8192
        a, b = torch.randn(2, size, size, device=self.device, dtype=dtype)
        return 2 * size**3 / min(self.time(lambda: linear(a, b))[0] for _ in range(8))

"""Whether a run fits its device, judged from configs alone.

The figures are floors: they leave out the verifier and activations. So a refused run could not have fitted.
"""

import math
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from soto_env.errors import SotoError
from soto_env.hub import describe_size

CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Footprint:
    """What a world takes on its device. The empty one refuses nothing.

    Attributes:
        weights: The bytes of each model.
        row_bytes: The bytes of the prior's cache for one prefix, given its length and the guidance.
        max_length: The length of a whole sequence.
    """

    weights: Mapping[str, int] = field(default_factory=dict)
    row_bytes: Callable[[int, float], int] = lambda length, guidance: 0
    max_length: int = 0


class Memory:
    """A device's memory, for runs at one guidance."""

    def __init__(self, footprint: Footprint, guidance: float, device: torch.device) -> None:
        self._footprint, self._guidance, self._device = footprint, guidance, device
        self._weights = sum(footprint.weights.values())
        self._available = available_bytes(device) if self._weights else math.inf

    def check_models(self) -> None:
        """Refuse models that leave no room for a single sequence."""
        if (needed := self._weights + self.row_bytes()) > self._available:
            parts = ", ".join(f"{name} {describe_size(size)}" for name, size in self._footprint.weights.items())
            smaller = "a smaller world, prior=uniform," if len(self._footprint.weights) > 1 else "a smaller world"
            raise SotoError(
                f"The models need {describe_size(needed)} ({parts}), but {self._device} has "
                f"{describe_size(self._available)}. Choose {smaller} or another device."
            )

    def check(self, rows: int, setting: str, length: int | None = None) -> None:
        """Refuse to hold `rows` prefixes of `length` tokens, by default whole ones, naming the `setting` to lower."""
        self.check_models()
        each = self.row_bytes(length)
        if (needed := self._weights + rows * each) > self._available:
            raise SotoError(
                f"This run needs {describe_size(needed)}: {describe_size(self._weights)} of models and "
                f"{describe_size(each)} of cache for each of {rows:,} prefixes. {self._device} has "
                f"{describe_size(self._available)}, enough for {int((self._available - self._weights) // each):,}. "
                f"Lower {setting}."
            )

    def batch(self, most: int) -> int:
        """Return how many whole prefixes to hold at once, up to `most`, leaving half the room for other work."""
        return max(int(min(most, (self._available - self._weights) / max(2 * self.row_bytes(), 1))), 1)

    def row_bytes(self, length: int | None = None) -> int:
        """Return the size of the cache for one prefix, by default a whole one."""
        return self._footprint.row_bytes(max((length or self._footprint.max_length) - 1, 0), self._guidance)


def available_bytes(device: torch.device) -> float:
    """Return what this process can hold on a device in all, or infinity if that is unknown."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits())
    return math.inf


def free_bytes(device: torch.device) -> float:
    """Return what this process can add to what it already holds on a device, or infinity if that is unknown."""
    free = available_bytes(device)
    if device.type == "cuda":
        free -= torch.cuda.memory_allocated(device)
    elif device.type == "cpu" and sys.platform == "linux":
        import resource

        pages = Path("/proc/self/statm").read_text().split()[:2]
        mapped, resident = (int(count) * resource.getpagesize() for count in pages)
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]  # `ulimit -v`
        free = min(free - resident, math.inf if limit == resource.RLIM_INFINITY else limit - mapped)
    return max(free, 0)


def _cgroup_limits() -> list[float]:
    """Return the memory limits that a container or a job scheduler has set through cgroups version 2, and infinity."""
    limits = [math.inf]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # A group without a limit has no such file, or says "max".
                limits.append(int((CGROUPS / group / "memory.max").read_text()))
    return limits


def weight_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    """Return the size of a module's weights in `dtype`. It may be on the meta device."""
    return sum(weight.numel() for weight in module.parameters()) * dtype.itemsize

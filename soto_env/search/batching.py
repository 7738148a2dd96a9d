"""Splitting work into micro-batches that fit the device."""

from collections.abc import Callable
from typing import TypeVar

import torch

from soto_env.errors import SotoError

T = TypeVar("T")


class MicroBatches:
    """Halves the micro-batch when the device runs out of memory, and keeps to that size afterwards."""

    def __init__(self) -> None:
        self._limit: int | None = None

    def map(self, work: Callable[[slice], T], rows: int, size: int) -> list[T]:
        """Call `work` on slices of up to `size` rows, in order. A call that fails must have changed nothing."""
        results, start = [], 0
        while start < rows:
            count = min(size, self._limit or size, rows - start)
            try:
                results.append(work(slice(start, start + count)))
                start += count
            except torch.OutOfMemoryError as error:
                if count == 1:
                    raise SotoError(
                        "The device ran out of memory on a single image. Lower the budget, num_envs or cache_mb, "
                        "or choose a smaller world or verifier."
                    ) from error
                self._limit = count // 2
        return results

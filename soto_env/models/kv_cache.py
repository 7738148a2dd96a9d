"""A key-value cache that behaves as a value.

Keys and values live in stores, whose rows only ever get longer. A cache row is a store row and a length, so forking
and joining move pointers, and a later write never changes what an earlier cache sees. A row is copied only when it is
extended and another has already taken its next position.

The pointers are NumPy arrays, so that deciding what to copy never waits for the device. G is the number of guidance
branches; a store folds them into the heads.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from soto_env.errors import SotoError

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class CacheShape:
    """What a cache needs to know of a transformer. `max_length` counts all positions, those of a prompt included."""

    depth: int
    heads: int
    head_size: int
    max_length: int


def to_device(array: NDArray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def capacity(shape: CacheShape, positions: int) -> int:
    """Return how many positions a store sets aside in order to hold `positions`. It grows at most 16 times."""
    block = max(4, -(-shape.max_length // 16))
    return min(shape.max_length, -(-positions // block) * block)


class Store:
    """Self-attention's keys and values.

    Attributes:
        layers: For each block, [rows, 2, G * H, capacity, d]. Unwritten entries are zero, as a mask cannot hide NaN.
        filled: How many positions of each row are taken.
        used: How many rows have been handed out; none is handed out twice.
    """

    def __init__(self, shape: CacheShape, rows: int, branches: int, like: Tensor) -> None:
        self.shape, self.branches = shape, branches
        size = (rows, 2, branches * shape.heads, 0, shape.head_size)
        self.layers = [like.new_zeros(size) for _ in range(shape.depth)]
        self.filled = np.zeros(rows, np.int64)
        self.used = 0

    def take_rows(self, count: int) -> Indices:
        self.used += count
        return np.arange(self.used - count, self.used)

    def reserve(self, positions: int) -> None:
        for index, old in enumerate(self.layers):
            if old.shape[3] < positions:
                more = capacity(self.shape, positions) - old.shape[3]
                self.layers[index] = torch.nn.functional.pad(old, (0, 0, 0, more))

    def copy_rows(self, rows: Indices, source: "Store", source_rows: Indices, positions: int) -> None:
        to, origin = (to_device(array, self.layers[0].device) for array in (rows, source_rows))
        for layer, source_layer in zip(self.layers, source.layers, strict=True):
            layer[:, :, :, :positions].index_copy_(0, to, source_layer[:, :, :, :positions].index_select(0, origin))


@dataclass(frozen=True, eq=False)
class FlexARCache:
    """B prefixes.

    Attributes:
        hidden: What the head reads for each row's next token, already guided [B, D].
        prompts: What the prior keeps of each row's prompt [B], shared by reference.
        stores: Each row's `Store` [B], which is freed with the last row that points to it.
        slots: Each row's row in its store [B].
        positions: How many positions each row has, counting the start [B].
    """

    guidance: float
    hidden: Tensor
    prompts: NDArray[np.object_]
    stores: NDArray[np.object_]
    slots: Indices
    positions: Indices

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, rows: Tensor) -> Self:
        index = rows.cpu().numpy()
        pointers = [array[index] for array in self._pointers]
        return type(self)(self.guidance, self.hidden[rows], *pointers)

    @classmethod
    def join(cls, caches: Sequence[Self]) -> Self:
        scales = sorted({cache.guidance for cache in caches})
        if len(scales) != 1:
            raise SotoError(f"Joined caches need one guidance scale, got {scales}")
        pointers = map(np.concatenate, zip(*(cache._pointers for cache in caches), strict=True))
        return cls(scales[0], torch.cat([cache.hidden for cache in caches]), *pointers)

    def extended(self, hidden: Tensor, store: Store, slots: Indices, count: int) -> Self:
        """Return these rows once the `count` positions that they claimed are written."""
        return type(self)(self.guidance, hidden, self.prompts, np.full(len(self), store), slots, self.positions + count)

    @property
    def _pointers(self) -> tuple[NDArray, ...]:
        return self.prompts, self.stores, self.slots, self.positions

    def claim(self, count: int = 1) -> tuple[Store, Indices]:
        """Return one store, and for each row a slot that holds the row and whose next `count` positions are its own."""
        sources = Counter(self.stores.tolist())
        store = sources.most_common(1)[0][0]
        at_tip = np.flatnonzero(self.stores == store)
        at_tip = at_tip[store.filled[self.slots[at_tip]] == self.positions[at_tip]]
        moves = np.ones(len(self), bool)
        moves[at_tip[np.unique(self.slots[at_tip], return_index=True)[1]]] = False

        # Attention also runs over a store's abandoned rows, so start afresh before they pass a quarter of the batch.
        limit = len(self) + len(self) // 4
        if store.used + moves.sum() > min(limit, len(store.filled)):
            # A batch that was joined tends to be joined again, as episodes restart: leave room for the newcomers.
            store = Store(store.shape, limit if len(sources) > 1 else len(self), store.branches, store.layers[0])
            moves[:] = True

        slots = self.slots.copy()
        slots[moves] = store.take_rows(int(moves.sum()))
        store.reserve(int(self.positions.max()) + count)
        for source in sources:
            rows = moves & (self.stores == source)
            if rows.any():
                store.copy_rows(slots[rows], source, self.slots[rows], int(self.positions[rows].max()))
        store.filled[slots] = self.positions + count
        return store, slots

"""Attention for the new positions of cached rows.

The network sees [B, G, D]: the G guidance branches stand where a sequence's positions would.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from soto_env.models.flexar.network import attend
from soto_env.models.flexar.text import EncodedPrompt, distinct
from soto_env.models.kv_cache import Indices, Store, to_device


class _Seats:
    """Moves B rows to given seats among `count`, and back. Empty seats repeat row 0."""

    def __init__(self, seats: Indices, count: int, device: torch.device) -> None:
        self.in_order = np.array_equal(seats, np.arange(count))
        rows = np.zeros(count, np.int64)
        rows[seats] = np.arange(len(seats))
        self.seats, self.rows = to_device(seats, device), to_device(rows, device)

    def spread(self, x: Tensor) -> Tensor:
        return x if self.in_order else x.index_select(0, self.rows)

    def collect(self, x: Tensor) -> Tensor:
        return x if self.in_order else x.index_select(0, self.seats)


class TextAttention:
    """Cross-attention for one branch. Rows that share a prompt form one sequence of queries over its keys."""

    def __init__(self, prompts: Sequence[EncodedPrompt]) -> None:
        unique, which = distinct(prompts)
        device = unique[0].keys_values.device

        # Cutting at the mean size gives at most two groups a prompt, however unevenly the rows are spread.
        counts = np.bincount(which)
        self.size = -(-len(prompts) // len(unique))
        groups = -(-counts // self.size)
        empty = groups * self.size - counts
        seats = np.empty_like(which)
        seats[np.argsort(which, kind="stable")] = np.arange(len(which)) + np.repeat(empty.cumsum() - empty, counts)
        self.seats = _Seats(seats, int(groups.sum()) * self.size, device)

        tables = [unique[index].keys_values for index in np.repeat(np.arange(len(unique)), groups).tolist()]
        table = tables[0][None] if len(tables) == 1 else pad_sequence(tables, batch_first=True)
        self.keys, self.values = table[:, :, :, 0].unbind(2), table[:, :, :, 1].unbind(2)
        lengths = np.array([part.shape[0] for part in tables])
        self.mask = _mask(lengths, table)

    def __call__(self, layer: int, q: Tensor) -> Tensor:
        """Attend from [B, H, d]."""
        q = self.seats.spread(q).unflatten(0, (-1, self.size))
        return self.seats.collect(attend(q, self.keys[layer], self.values[layer], self.mask).flatten(0, 1))


class Feed(ABC):
    """A `Context` over a store. Input row b is at `positions[b]` of its sequence."""

    store: Store
    positions: Tensor
    text: Sequence[TextAttention]

    @abstractmethod
    def attend_tokens(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """Store the keys and values, and attend causally."""

    def attend_text(self, layer: int, q: Tensor) -> Tensor:
        return torch.stack([branch(layer, part) for branch, part in zip(self.text, q.unbind(1), strict=True)], dim=1)


class Chunk(Feed):
    """Writes `count` positions of store row `slots[b]` from `starts[b]` on. Its inputs are [B * count, G, D]."""

    def __init__(
        self, store: Store, slots: Indices, starts: Indices, count: int, text: Sequence[TextAttention] = ()
    ) -> None:
        device = store.layers[0].device
        self.store, self.text, self.slots = store, text, to_device(slots, device)
        self.grid = to_device(starts[:, None] + np.arange(count), device)
        self.positions = self.grid.flatten()
        self.mask = torch.arange(int(starts.max()) + count, device=device) <= self.grid[..., None]

    def attend_tokens(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        stored, shape = self.store.layers[layer], self.grid.shape
        stored[self.slots[:, None], :, :, self.grid] = torch.stack([k, v], dim=1).flatten(2, 3).unflatten(0, shape)
        keys, values = stored[self.slots, :, :, : self.mask.shape[-1]].transpose(2, 3).unbind(1)
        return attend(q.flatten(1, 2).unflatten(0, shape), keys, values, self.mask, scale=scale).reshape(q.shape)


class Step(Feed):
    """Writes position `positions[b]` of store row `slots[b]`, and attends where the keys lie.

    A `fixed` step attends over the store's whole capacity under a mask, so its shapes serve later positions too.
    """

    def __init__(
        self, store: Store, slots: Indices, positions: Indices, text: Sequence[TextAttention], fixed: bool = False
    ) -> None:
        like = store.layers[0]
        self.store, self.slots, self.text = store, slots, text
        self.span = like.shape[3] if fixed else int(positions.max()) + 1
        self.seats = _Seats(slots, store.used, like.device)
        self.used = store.used
        self.positions = to_device(positions.copy(), like.device)
        self.mask = _mask(self._lengths(positions), like, self.span if fixed else None)

    def move_to(self, store: Store, slots: Indices, positions: Indices) -> bool:
        """Point a fixed step at other positions, in place. Return False if the rows have moved or outgrown it."""
        if store is not self.store or store.layers[0].shape[3] != self.span or not np.array_equal(slots, self.slots):
            return False
        assert self.mask is not None
        self.positions.copy_(to_device(positions, self.mask.device))
        self.mask.copy_(_bias(self._lengths(positions), self.mask, self.span))
        return True

    def attend_tokens(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        stored = self.store.layers[layer]
        stored[self.seats.seats, :, :, self.positions] = torch.stack([k, v], dim=1).flatten(2, 3)
        keys, values = stored[: self.used, :, :, : self.span].transpose(2, 3).unbind(1)
        queries = self.seats.spread(q).flatten(1, 2)[:, None]
        return self.seats.collect(attend(queries, keys, values, self.mask, scale=scale)).reshape(q.shape)

    def _lengths(self, positions: Indices) -> Indices:
        lengths = np.full(self.used, self.span)
        lengths[self.slots] = positions + 1
        return lengths


def _mask(lengths: Indices, like: Tensor, span: int | None = None) -> Tensor | None:
    """Without a `span`, equal lengths need no mask, which allows the fastest kernels."""
    if span is None and lengths.min() == lengths.max():
        return None
    return _bias(lengths, like, span or int(lengths.max()))


def _bias(lengths: Indices, like: Tensor, span: int) -> Tensor:
    """Return what hides all but the first `lengths[b]` positions when added to attention's scores [B, span]."""
    hidden = np.where(np.arange(span) < lengths[:, None], np.float32(0), np.float32(-np.inf))
    return to_device(hidden, like.device).to(like.dtype)

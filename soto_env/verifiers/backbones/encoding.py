"""Encoding each prompt or reference image once."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)


class EncodingCache(Generic[Key]):
    """Remembers the encodings of the last `size` keys, such as prompts.

    `encode` takes up to `batch` distinct keys and returns a row for each. All rows that it ever returns have one shape.
    """

    def __init__(self, encode: Callable[[list[Key]], Tensor], size: int = 4096, batch: int = 64) -> None:
        self._encode = encode
        self._size = size
        self._batch = batch
        self._rows: OrderedDict[Key, Tensor] = OrderedDict()

    def __call__(self, keys: Sequence[Key]) -> Tensor:
        """Return the encoding of each key, as [B, ...]."""
        distinct = dict.fromkeys(keys)
        new = [key for key in distinct if key not in self._rows]
        for start in range(0, len(new), self._batch):
            chunk = new[start : start + self._batch]
            # A view would keep its whole batch alive.
            self._rows.update(zip(chunk, map(torch.clone, self._encode(chunk)), strict=True))
        rows = torch.stack([self._rows[key] for key in keys])
        for key in distinct:
            self._rows.move_to_end(key)
        while len(self._rows) > self._size:
            self._rows.popitem(last=False)
        return rows


class CutNotice:
    """Tells the user, once, that the verifier called `name` reads only `limit` tokens of a prompt."""

    def __init__(self, name: str, limit: int) -> None:
        self._message = f"{name} reads only the first {limit} tokens of a prompt, so it cuts"
        self._limit = limit
        self._told = False

    def __call__(self, prompts: Sequence[str], lengths: Sequence[int]) -> None:
        """Take prompts with their uncut lengths, special tokens included."""
        for prompt, length in zip(prompts, lengths, strict=True):
            if length > self._limit and not self._told:
                self._told = True
                print(f"{self._message} {prompt[:40] + '...'!r} and any other that is longer.", file=sys.stderr)

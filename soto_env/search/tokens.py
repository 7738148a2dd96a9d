"""Checking the tokens that a caller builds a state from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from soto_env.errors import SotoError

Rows2D = Tensor | np.ndarray | Sequence[Sequence[int]]


def check_tokens(
    roots: np.ndarray, starts: np.ndarray, vocab_size: int, tokens: Rows2D, lengths: Any, redraw: Rows2D | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens [B, N], with -1 where one is to be drawn, and their lengths [B], or raise `SotoError`.

    `roots` [B, N] and `starts` [B] are the prefixes that they continue. The rest is as in `Simulator.from_tokens`.
    """
    given, ends = _pad(tokens, roots.shape, "tokens", "iu")
    if lengths is not None:
        wanted = np.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
        if wanted.shape not in ((), ends.shape) or wanted.dtype.kind not in "iu" or (wanted > ends).any():
            raise SotoError(f"Expected {len(ends)} lengths, none above its row's number of tokens.")
        ends = np.broadcast_to(wanted, ends.shape).astype(np.int64)
    positions = np.arange(roots.shape[1])
    counts = positions < ends[:, None]
    if (wrong := given[counts & ((given < 0) | (given >= vocab_size))]).size:
        raise SotoError(f"Tokens go from 0 to {vocab_size - 1}, got {wrong[0]}.")
    if redraw is not None:
        given = np.where(_pad(redraw, roots.shape, "booleans for redraw", "b")[0], -1, given)
    if (ends < starts).any() or (given != roots)[positions < starts[:, None]].any():
        raise SotoError("The tokens must begin with those of the prefix that they continue, which cannot be redrawn.")
    return given * counts, ends


def _pad(values: Rows2D, shape: tuple[int, ...], name: str, kinds: str) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of any lengths as one array of `shape`, padded with 0, and their lengths."""
    rows = [np.asarray(row.cpu() if isinstance(row, Tensor) else row) for row in values]
    if len(rows) != shape[0] or any(
        row.ndim != 1 or len(row) > shape[1] or (row.size and row.dtype.kind not in kinds) for row in rows
    ):
        raise SotoError(
            f"Expected {shape[0]} rows of up to {shape[1]} {name}, one for each row of the state; got {values!r:.80}."
        )
    padded = np.zeros(shape, np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded, np.array([len(row) for row in rows], np.int64)

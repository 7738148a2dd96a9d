"""The state of a search: a batch of prefixes, as a value that can be forked and joined."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from soto_env.protocols import DecoderCache, Prior, PriorCache, StatefulDetokenizer
from soto_env.tasks import Task

Rows = Tensor | np.ndarray | Sequence[int] | slice | int
CacheOwners = Mapping[str, Prior | StatefulDetokenizer | None]
"""For each field of `State` that holds a cache, the model that can join such caches."""

NO_REPLAY = -2


@dataclass(frozen=True)
class Rules:
    """The settings that a state depends on, by which a simulator knows a state of one of its variants.

    Attributes:
        models: Those behind the models' caches. A simulator refuses to continue a state that differs in them.
        sampling: Those behind the candidates. A simulator draws its own for a state that differs in them.
    """

    models: tuple[Any, ...]
    sampling: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Batch:
    """Fields that all have one entry a row, apart from any `Rules`."""

    tokens: Tensor

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Rows) -> Self:
        """Fork: select rows by indices, with repeats allowed, or by a mask or a slice."""
        everything = np.arange(len(self))
        picked = np.atleast_1d(everything[rows.cpu().numpy() if isinstance(rows, Tensor) else rows])
        if np.array_equal(picked, everything):
            return self
        on_device = torch.as_tensor(picked, device=self.tokens.device)
        values = [getattr(self, field.name) for field in fields(self)]
        forked: list[Any] = [
            value
            if value is None or isinstance(value, Rules)
            else value[picked if isinstance(value, np.ndarray | Batch) else on_device]
            for value in values
        ]
        return type(self)(*forked)


@dataclass(frozen=True, eq=False)
class State(Batch):
    """B prefixes of up to N tokens. `state[rows]` forks them, with the models' caches.

    Attributes:
        tokens: [B, N], with 0 past each length.
        lengths: [B].
        logprobs: [B], the sum of the tokens' log-probabilities.
        done: [B], whether the schedule has ended or the row has stopped.
        actions: [B, N], the action of each step so far, then -1. A row that `step` cannot replay has only `NO_REPLAY`.
        seeds: [B], the seed of each row's episode.
        root_keys: [B], the hash of seed and prompt, which fixes the decoder's noise.
        keys: [B], the hash of those and the prefix, which fixes the next tokens drawn.
        accounts: [B], each row's `Account`.
        ahead: [B], how many of the tokens are lookahead.
        rules: The settings of the simulator that made the rows.
        cache: What the prior has computed, or None if it is uniform. A prefix's last token is fed only when its
            successor is wanted, so candidates that get pruned cost the prior nothing.
        proposal: The candidates, once `propose` has drawn them, so that no fork pays for them again. This memo is
            the one field that is set in place.
        decoder_cache: The decode so far, if the detokenizer is stateful. It has taken a step for every token.
    """

    lengths: Tensor
    logprobs: Tensor
    done: Tensor
    actions: Tensor
    seeds: Tensor
    root_keys: Tensor
    keys: Tensor
    accounts: np.ndarray
    ahead: np.ndarray
    rules: Rules
    cache: PriorCache | None
    proposal: "Proposal | None" = None
    decoder_cache: DecoderCache | None = None

    @property
    def tasks(self) -> list[Task]:
        """Each row's task."""
        return [account.task for account in self.accounts]


@dataclass(frozen=True, eq=False)
class Proposal(Batch):
    """The K candidates of each row. A masked candidate repeats the first, which is what its action plays.

    Attributes:
        tokens: [B, K], in the order drawn.
        logprobs: [B, K], under the guided, tempered and filtered prior.
        mask: [B, K], or [B, K + 1] with the stop action: which actions are legal. Action 0 always is.
        stem: What the chosen token is appended to, with every token fed to the prior.
    """

    logprobs: Tensor
    mask: Tensor
    stem: State


B = TypeVar("B", bound=Batch)


def join(batches: Sequence[B], owners: CacheOwners) -> B:
    """Concatenate rows. Proposals survive only if every state has one."""
    if len(batches) == 1:
        return batches[0]

    def concatenate(name: str, values: list[Any]) -> Any:
        if any(value is None for value in values):
            return None
        if isinstance(values[0], Rules):
            return values[0]
        if isinstance(values[0], Tensor):
            return torch.cat(values)
        if isinstance(values[0], np.ndarray):
            return np.concatenate(values)
        if isinstance(values[0], Batch):
            return join(values, owners)
        return owner.join(values) if (owner := owners[name]) else None

    names = [field.name for field in fields(batches[0])]
    return type(batches[0])(*(concatenate(name, [getattr(batch, name) for batch in batches]) for name in names))


def merge(parts: Sequence[tuple[np.ndarray, B]], owners: CacheOwners) -> B:
    """Put a split batch back together. Each part comes with its rows' places in the whole."""
    places = np.concatenate([rows for rows, _ in parts])
    return join([part for _, part in parts], owners)[places.argsort()]

"""What a search costs: the price of each call, and the one ledger that they are charged to."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from torch import Tensor

from soto_env.protocols import AnyDetokenizer, Prior, Quality, StatefulDetokenizer
from soto_env.search.budgets import Account, Search, check_simulator
from soto_env.search.scoring import Scores
from soto_env.search.state import State


@dataclass
class Ledger:
    """Totals since the env was made.

    Work is charged as requested, even if the cache spares it, so a task's cost never depends on what ran before it.

    Attributes:
        prior_tokens: Tokens that the prior gave a distribution for.
        decoder_passes: Flow or denoising steps, counted twice under guidance.
        verifier_images: Images scored.
        seconds: Wall time inside the simulator.
        listener: Called with the total FLOPs after each charge, to show progress.
        on_scored: Called for each micro-batch that is scored, with its rows, any images and its scores.
        search: The innermost search that is running, whose budget each charge must fit.
    """

    prior_tokens: int = 0
    decoder_passes: int = 0
    verifier_images: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    listener: Callable[[float], object] | None = field(default=None, repr=False, compare=False)
    on_scored: Callable[[State, Tensor | None, Scores], object] | None = field(default=None, repr=False, compare=False)
    search: Search | None = field(default=None, repr=False, compare=False)

    def charge(self, accounts: np.ndarray, flops: np.ndarray | float) -> None:
        """Charge `flops`, one figure or one a row, to each of `accounts` [B]. Call it before doing the work.

        During a search it raises `BudgetExceeded`, and charges nothing, if an account cannot pay.
        """
        self.approve(accounts, flops)
        self.book(accounts, flops)

    def approve(self, accounts: np.ndarray, flops: np.ndarray | float) -> None:
        """The first half of `charge`: raise if the work must not be done."""
        check_simulator(self.search)
        if self.search is not None:
            self.search.approve(_by_account(accounts, flops))

    def book(self, accounts: np.ndarray, flops: np.ndarray | float) -> None:
        """The second half of `charge`, for approved work."""
        for account, amount in _by_account(accounts, flops).items():
            account.pay(amount)
            self.flops += amount
        if self.listener:
            self.listener(self.flops)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Count the seconds of a block."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start


def _by_account(accounts: np.ndarray, flops: np.ndarray | float) -> dict[Account, float]:
    totals: dict[Account, float] = {}
    # Whole numbers add up exactly, in whatever order the rows come.
    for account, amount in zip(accounts, np.broadcast_to(np.round(flops), len(accounts)).tolist(), strict=True):
        totals[account] = totals.get(account, 0.0) + amount
    return totals


@dataclass(frozen=True)
class Price:
    """The FLOPs of one step from a prefix. Each field is a number, or an array if several lengths were priced.

    Attributes:
        propose: Drawing the candidates, which is paid once for all children.
        advance: Taking the step, for each child.
        score: Scoring one child, with any lookahead.
        finish: Completing the prefix itself and scoring it at full quality: what to keep back for an answer.
    """

    propose: np.ndarray
    advance: np.ndarray
    score: np.ndarray
    finish: np.ndarray

    def total(self, parents: np.ndarray | int, children: np.ndarray | int, scored: bool = True) -> np.ndarray:
        """Expanding `parents` prefixes into `children` in all, and scoring those."""
        return parents * self.propose + children * (self.advance + scored * self.score)


class Costs:
    """The FLOPs that the ledger charges for one row, which agents use to size themselves.

    Attributes:
        unit: One unit of budget: a plain sample of full length, with its full-quality decode and its scoring.
        verify: The verifier's work on one image.
    """

    def __init__(
        self,
        detokenizer: AnyDetokenizer,
        prior: Prior | None,
        guidance: float,
        quality: Quality,
        verifier_flops: float,
        scores_images: bool,
    ) -> None:
        self._detokenizer, self._quality, self._scores_images = detokenizer, quality, scores_images
        self._decodes: dict[Quality, np.ndarray] = {}
        length = detokenizer.max_length
        positions = [round(prior.flops(position, guidance)) if prior else 0 for position in range(length)]
        self._prior = np.cumsum([0, *positions], dtype=np.float64)
        steps = np.zeros((length + 1, 2))
        if isinstance(detokenizer, StatefulDetokenizer):
            steps[1:] = np.round([detokenizer.step_flops(position, quality) for position in range(length)])
        self._drawing, self._appending = self._prior + steps[:, 0].cumsum(), steps[:, 1].cumsum()
        self._image = float(self.grow(0, length) + self.decode(length))
        self._set_verify(verifier_flops)

    def with_verify(self, flops: float) -> Self:
        """Return these costs with another price for the verifier's work on one image."""
        if flops == self.verify:
            return self
        other = copy.copy(self)
        other._set_verify(flops)
        return other

    def _set_verify(self, flops: float) -> None:
        self.verify = float(round(flops))
        self.unit = max(self._image + self.verify, 1.0)

    def prior(self, start: np.ndarray | int, end: np.ndarray | int) -> np.ndarray:
        """The prior's share of `grow`."""
        return self._prior[end] - self._prior[start]

    def grow(self, start: np.ndarray | int, end: np.ndarray | int) -> np.ndarray:
        """Taking one prefix from length `start` to `end`: the prior's work, and a stateful decoder's steps."""
        return self.drawing(start, end) + self.appending(start, end)

    def drawing(self, start: np.ndarray | int, end: np.ndarray | int) -> np.ndarray:
        """The part of `grow` that is done before each token is chosen, and that siblings share."""
        return self._drawing[end] - self._drawing[start]

    def appending(self, start: np.ndarray | int, end: np.ndarray | int) -> np.ndarray:
        """The part of `grow` that is done after each token is chosen. Only a stateful decoder has any."""
        return self._appending[end] - self._appending[start]

    def decode(self, length: np.ndarray | int, quality: Quality | None = None) -> np.ndarray:
        """Turning a prefix into its image. A stateful decoder only renders here: `grow` pays for its steps."""
        quality = quality or self._quality
        if quality not in self._decodes:
            lengths = range(self._detokenizer.max_length + 1)
            self._decodes[quality] = np.round([float(self._detokenizer.flops(n, quality)) for n in lengths])
        return self._decodes[quality][length]

    def score(self, length: np.ndarray | int, quality: Quality | None = None) -> np.ndarray:
        """Scoring a prefix, with its decode if the verifier looks at images."""
        return self.decode(length, quality) * self._scores_images + self.verify

    def in_units(self, flops: float) -> float:
        """Convert the FLOPs spent on one task to units of budget."""
        return float(flops) / self.unit

"""What a search costs: the price of each call, and the one ledger that they are charged to."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from soto_env.protocols import Detokenizer, Prior, Quality
from soto_env.tasks import Task


@dataclass(eq=False)
class Account:
    """A task being searched, and the FLOPs spent on it by all the prefixes that descend from its root."""

    task: Task
    flops: float = 0.0


@dataclass
class Ledger:
    """Totals since the env was made.

    Work is charged as requested, even if the cache spares it, so a task's cost never depends on what ran before it.

    Attributes:
        prior_tokens: Tokens that the prior gave a distribution for.
        decoder_passes: Flow steps, counted twice under guidance.
        verifier_images: Images scored.
        seconds: Wall time inside the simulator.
        listener: Called with the total FLOPs after each charge, to show progress.
    """

    prior_tokens: int = 0
    decoder_passes: int = 0
    verifier_images: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    listener: Callable[[float], object] | None = field(default=None, repr=False, compare=False)

    def charge(self, accounts: np.ndarray, flops: np.ndarray | float) -> None:
        """Charge `flops`, one figure or one a row, to each of `accounts` [B]."""
        # Whole numbers add up exactly, in whatever order the rows come.
        amounts = np.broadcast_to(np.round(flops), len(accounts))
        for account, amount in zip(accounts, amounts.tolist(), strict=True):
            account.flops += amount
        self.flops += float(amounts.sum())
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


class Costs:
    """The FLOPs that the ledger charges for one row, which agents use to size themselves.

    Attributes:
        unit: One unit of budget: a full-length, full-quality decode with its scoring.
        allowance: The prior's work for one sequence. It comes with every budget, so a plain sample costs exactly 1.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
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
        self.verify = float(round(verifier_flops))
        self.unit = max(float(self.decode(length)) + self.verify, 1.0)
        self.allowance = float(self._prior[-1])

    def prior(self, start: np.ndarray | int, end: np.ndarray | int) -> np.ndarray:
        """Drawing the tokens that take a prefix from length `start` to `end`."""
        return self._prior[end] - self._prior[start]

    def decode(self, length: np.ndarray | int, quality: Quality | None = None) -> np.ndarray:
        """Decoding a prefix."""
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
        return max(float(flops) - self.allowance, 0.0) / self.unit

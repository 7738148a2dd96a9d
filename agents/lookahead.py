"""Lookahead search, as in the SoTo paper (EPFL-VILAB/search-over-tokens)."""

from typing import Literal

from pydantic import PositiveInt

from soto_agents.beam import Beam
from soto_env.search import Simulator, State


class Lookahead(Beam):
    """Beam search that extends each candidate before scoring it, and then discards the extension.

    Attributes:
        lookahead: The tokens added; None completes the sequence.
        rollout: Whether those are the likeliest tokens or are sampled.
    """

    name = "lookahead"

    lookahead: PositiveInt | None = 8
    rollout: Literal["greedy", "sampled"] = "greedy"

    def _ahead(self, left: int) -> int:
        return min(self.lookahead or left, left)

    def _look(self, simulator: Simulator, beams: State, count: int) -> State:
        return simulator.extend(beams, count, greedy=self.rollout == "greedy")

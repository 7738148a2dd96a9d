"""Lookahead search, as in the SoTo paper (EPFL-VILAB/search-over-tokens)."""

from pydantic import PositiveInt

from soto_agents.beam import Beam


class Lookahead(Beam):
    """Beam search that extends each candidate greedily before scoring it, and then discards the extension.

    Attributes:
        lookahead: The tokens added; None completes the sequence.
    """

    name = "lookahead"

    lookahead: PositiveInt | None = 8

    def _ahead(self, left: int) -> int:
        return min(self.lookahead or left, left)

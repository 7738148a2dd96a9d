"""The calls that let an agent use an env as its simulator."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from soto_env.search import Proposal, Simulator, State
from soto_env.search.ledger import Ledger, Price
from soto_env.search.scoring import Scores
from soto_env.search.simulator import Actions, Lengths, Preview, Rows2D


class Planning:
    """The calls that `step` is made of. They leave the episode as it is; `simulator` has the rest of them."""

    simulator: Simulator

    @property
    def ledger(self) -> Ledger:
        """What the env's steps and these calls have cost."""
        return self.simulator.ledger

    def propose(self, state: State) -> Proposal:
        """Return each row's candidates."""
        return self.simulator.propose(state)

    def advance(self, state: State, actions: Actions) -> State:
        """Return the state that one action a row leads to."""
        return self.simulator.advance(state, actions)

    def score(self, state: State, quality: Preview = None) -> Tensor:
        """Decode and score each prefix."""
        return self.simulator.score(state, quality)

    def evaluate(self, state: State, quality: Preview = None, pixels: bool = False, feedback: bool = False) -> Scores:
        """Like `score`, with each ensemble member's score and, if asked for, the pictures and the feedback."""
        return self.simulator.evaluate(state, quality, pixels, feedback)

    def expand(self, state: State) -> State:
        """Return all children of all rows."""
        return self.simulator.expand(state)

    def complete(self, state: State) -> State:
        """Sample each row to its end."""
        return self.simulator.complete(state)

    def keep_best(self, state: State, count: int = 1, quality: Preview = None) -> State:
        """Score the rows and return the `count` best of each task."""
        return self.simulator.keep_best(state, count, quality)

    def from_tokens(
        self, roots: State, tokens: Rows2D, lengths: Lengths | None = None, redraw: Rows2D | None = None
    ) -> State:
        """Return the states of any tokens that continue `roots`. The prior draws those marked in `redraw` anew."""
        return self.simulator.from_tokens(roots, tokens, lengths, redraw)

    def rekey(self, state: State, salts: Tensor | Iterable[int] | int) -> State:
        """Give each row fresh randomness for the tokens that follow, under the same decoder noise."""
        return self.simulator.rekey(state, salts)

    def price(self, lengths: Lengths, quality: Preview = None, ahead: np.ndarray | int = 0) -> Price:
        """Return the FLOPs of the next step from prefixes of these lengths."""
        return self.simulator.price(lengths, quality, ahead)

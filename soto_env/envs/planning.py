"""The calls that let an agent use an env as its simulator."""

from torch import Tensor

from soto_env.protocols import Quality
from soto_env.search import Proposal, Simulator, State
from soto_env.search.ledger import Ledger
from soto_env.search.simulator import Actions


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

    def score(self, state: State, quality: Quality | None = None) -> Tensor:
        """Decode and score each prefix."""
        return self.simulator.score(state, quality)

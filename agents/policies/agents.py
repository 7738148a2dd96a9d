"""The agents that run saved policies of the two envs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from soto_agents.best_of_n import affordable, best_drawn
from soto_agents.policies.saved import SavedAgent
from soto_agents.policies.search import SearchPolicy, SearchShape
from soto_agents.policies.tokens import TokenPolicy, TokenShape
from soto_agents.policy_files import load_network
from soto_env.envs.observations import observe_prefixes, observe_prompts, observe_trees
from soto_env.errors import SotoError
from soto_env.search import Answer, Simulator, State
from soto_env.search.frontier import Frontier, FrontierSettings
from soto_env.tasks import Task


class TokenPolicyAgent(SavedAgent):
    """Let a policy choose the tokens, with no call of the verifier, and decode the result once.

    A budget that buys several such samples keeps the best, as best-of-N does.

    Attributes:
        samples: The most samples to draw.
    """

    name = "token-policy"

    samples: PositiveInt | None = None

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> None:
        self.check_world(simulator, tasks[0].prompt)
        shape, simulator = TokenShape.parse(self.info.network), simulator.variant(observe=())
        network = load_network(Path(self.policy), lambda: TokenPolicy(self.info.world, shape), simulator.device)
        each = sample_flops(simulator, network)
        if (needed := simulator.costs.in_units(each)) > budget:
            raise SotoError(
                f"One sample of the policy {self.policy} costs {needed:.3f} with its network; the budget is {budget:g}."
            )

        def draw(simulator: Simulator, state: State) -> State:
            prompts = {"prompt_embedding": observe_prompts(simulator, state.tasks)}
            for length in (0, *simulator.schedule[:-1]):
                live = ~state.done.cpu().numpy()
                simulator.ledger.charge(state.accounts[live], network.flops(length, simulator.settings.num_candidates))
                state = simulator.advance(state, network.act(observe_prefixes(simulator, state) | prompts))
            return state

        best_drawn(affordable(simulator, each, budget, self.samples), draw, 1, simulator, tasks, seed)


class SearchPolicyAgent(SavedAgent):
    """Let a policy steer the search, as in `SoTo/Search-v0`. It does best near the budget that it was trained at."""

    name = "search-policy"

    def solve(self, simulator: Simulator, tasks: Sequence[Task], budget: float, seed: int) -> list[Answer]:
        self.check_world(simulator, tasks[0].prompt)
        shape, settings = SearchShape.parse(self.info.network), FrontierSettings.parse(self.info.search)
        network = load_network(Path(self.policy), lambda: SearchPolicy(self.info.world, shape), simulator.device)
        costs = {"budget": budget, "step_flops": network.flops(0, settings.frontier_size)}
        simulator.memory.check(len(tasks) * settings.frontier_size, "the number of prompts searched at once")
        frontier = Frontier(simulator, settings.model_copy(update=costs))
        trees, prompts = np.array(frontier.start(tasks, seed)), observe_prompts(simulator, tasks)
        while (live := np.array([not tree.done for tree in trees])).any():
            seen = observe_trees(frontier, trees[live].tolist()) | {"prompt_embedding": prompts[live]}
            trees[live] = frontier.step(trees[live].tolist(), network.act(seen))
        return [frontier.answer(tree, task) for tree, task in zip(trees, tasks, strict=True)]


def sample_flops(simulator: Simulator, network: TokenPolicy) -> float:
    """Return the most that one sample of a token policy costs, with its scoring."""
    *starts, end = (0, *simulator.schedule)
    thinking = sum(network.flops(length, simulator.settings.num_candidates) for length in starts)
    return float(thinking + simulator.costs.prior(0, end) + simulator.costs.score(end))

"""An agent in a few lines: at each step, score as many children as the budget allows, and keep the best one."""

import torch

from soto_agents import SearchAgent
from soto_agents.base import Trace, largest
from soto_env import Simulator


class Greedy(SearchAgent):
    name = "greedy"

    def solve(self, simulator, tasks, budget, seed):
        costs, schedule = simulator.costs, simulator.schedule
        # At most, one child at every step costs the growth of a whole sequence and a scoring of each length.
        each = costs.grow(0, schedule[-1]) + sum(costs.score(length) for length in schedule)
        count = largest(lambda n: costs.in_units(n * each) <= budget, 1, 1024)
        simulator = simulator.variant(num_candidates=count)

        state, trace = simulator.start(tasks, seed), Trace(tasks)
        nodes = torch.full_like(state.lengths, -1)
        for length in schedule:
            owners, actions = simulator.propose(state).mask[:, :count].nonzero(as_tuple=True)
            state = simulator.advance(state[owners], actions)
            if count > 1 or length == schedule[-1]:  # An only child needs no score until it is the answer.
                scores = simulator.evaluate(state)
                order, places = simulator.order(scores.members, owners)
                best = order[places == 0]
                nodes = trace.add(state, state.lengths, scores.total, owners, nodes[owners], best)[best]
                state = state[best]
        return trace.answers(simulator, state, nodes)


def main(world="sprites", budget=32):
    (answer,) = Greedy().search(Simulator(world), ["a photo of a red car and a blue dog"], budget)
    print(f"Score {answer.score:.3f} for {answer.spent:.1f} of {budget}, with tokens {answer.tokens}")
    return answer


if __name__ == "__main__":
    main()

"""An agent in a few lines: at each step, score as many children as the budget allows, and keep the best one."""

from soto_agents import SearchAgent
from soto_env import Simulator


class Greedy(SearchAgent):
    def solve(self, simulator, tasks, budget, seed):
        price = simulator.price([0, *simulator.schedule[:-1]])  # The FLOPs of each step.
        count = int((budget * simulator.costs.unit - price.propose.sum()) / price.total(0, 1).sum())
        simulator = simulator.variant(num_candidates=min(max(count, 1), 1024))
        state = simulator.start(tasks, seed)
        while count > 1 and not state.done.all():
            state = simulator.keep_best(simulator.expand(state))
        if count <= 1:  # The budget leaves nothing to choose between.
            simulator.score(simulator.complete(state))
        # The simulator has recorded every score, and answers with the best finished image.


def main(world="sprites", budget=32):
    (answer,) = Greedy().search(Simulator(world), ["a photo of a red car and a blue dog"], budget)
    print(f"Score {answer.score:.3f} for {answer.spent:.1f} of {budget}, with tokens {answer.tokens}")
    return answer


if __name__ == "__main__":
    main()

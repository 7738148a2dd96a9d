"""Give each of the paper's algorithms the same prompts and the same budget."""

from statistics import fmean

from soto_agents import make_agent
from soto_env import Simulator

PROMPTS = ["a photo of a red car and a blue dog", "a photo of a cat left of a kite", "a photo of three apples"]


def main(world="sprites", budget=16):
    simulator, scores = Simulator(world), {}
    for name in ("direct", "best-of-n", "beam", "lookahead"):
        answers = make_agent(name).search(simulator, PROMPTS, budget, seed=0)
        scores[name] = fmean(answer.score for answer in answers)
        print(f"{name:10} score {scores[name]:.3f}, spent {fmean(answer.spent for answer in answers):4.1f}")
    return scores


if __name__ == "__main__":
    main()

"""A verifier is any object with `flops` and `score`. This one steers the search towards dark pictures."""

from soto_agents import Beam, Direct
from soto_env import Simulator


class Darkness:
    flops = 3 * 96 * 96  # What scoring one image costs, for the ledger.

    def score(self, images, tasks):
        """Score images [B, 3, H, W] in [0, 1] against their tasks, as [B]. Higher is better."""
        return 1 - images.mean((1, 2, 3))


def main(world="sprites"):
    simulator, prompts = Simulator(world, verifier=Darkness()), ["a photo of two cats"]
    (plain,), (searched,) = Direct().search(simulator, prompts), Beam().search(simulator, prompts, budget=32)
    print(f"Darkness {plain.score:.3f} without search, and {searched.score:.3f} with it")
    return plain.score, searched.score


if __name__ == "__main__":
    main()

"""Best-of-N and beam search as policies of `SoTo/Search-v0`. They give the same answers as the built-in agents."""

import gymnasium as gym
import numpy as np

from soto_env.search.frontier import EXPAND, RESTART, SCORE, STOP


class Player:
    """Plays actions by name, and skips those that are masked."""

    def __init__(self, env, seed):
        self.env, self.done = env, False
        self.seen, _ = env.reset(seed=seed)

    def play(self, kind, slot=None):
        """Return whether the action was played."""
        action = kind % self.env.action_space.n if slot is None else kind * len(self.seen["node_mask"]) + slot
        if self.done or not self.seen["action_mask"][action]:
            return False
        self.seen, _, self.done, _, _ = self.env.step(action)
        return True

    def newest(self):
        return int(np.flatnonzero(self.seen["node_mask"] & (self.seen["node_ages"] == 0))[0])


def best_of_n(player):
    """Grow one line to its end, score it, and start again for as long as the budget lasts."""
    while True:
        while player.play(EXPAND, player.newest()):
            pass
        if not (player.play(SCORE, player.newest()) and player.play(RESTART)):
            break
    player.play(STOP)


def beam(player, width, children):
    """Score the children of every beam, and keep the best. The frontier has to hold two such generations."""
    beams = [0]
    while beams:
        pool = []
        for parent in beams:
            for _ in range(children):
                if player.play(EXPAND, parent) and player.play(SCORE, player.newest()):
                    pool.append(player.newest())
        beams = sorted(pool, key=lambda slot: -player.seen["node_scores"][slot])[:width]
    player.play(STOP)


def main(world="sprites", prompt="a photo of a red car and a blue dog", budget=32, seed=0):
    env, answers = gym.make("SoTo/Search-v0", world=world, prompts=[prompt], budget=budget), {}
    for name, script in {"best-of-n": best_of_n, "beam": lambda player: beam(player, width=2, children=3)}.items():
        script(Player(env, seed))
        answers[name] = answer = env.unwrapped.answer()
        print(f"{name:10} score {answer.score:.3f}, spent {answer.spent:.1f}")
    return answers


if __name__ == "__main__":
    main()

"""Step `SoTo/Tokens-v0` by hand: try every candidate, and play the one that scores best."""

import gymnasium as gym

import soto_env  # noqa: F401 (registers the envs)


def main(world="sprites", prompt="a photo of a red car left of a blue dog"):
    env = gym.make("SoTo/Tokens-v0", world=world, prompts=[prompt], observe=["candidate_scores"])
    observation, info = env.reset(seed=0)
    terminated = False
    while not terminated:
        action = observation["candidate_scores"].argmax()
        observation, reward, terminated, _, info = env.step(action)
        print(f"{observation['length'][0]:3} tokens: score {info['score']:.3f} ({reward:+.3f})")
    print(env.unwrapped.ledger)
    return info["score"]


if __name__ == "__main__":
    main()

"""Train stock `MaskablePPO` for a moment. `soto train` uses a network that suits the task, and learns far faster."""

from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy

import soto_env


def main(world="sprites", steps=2048):
    env = soto_env.make_sb3_env(num_envs=32, world=world, reward="final")
    # The rewards add up to the final score only if they are not discounted.
    model = MaskablePPO("MultiInputPolicy", env, n_steps=8, n_epochs=4, gamma=1.0, seed=0)
    model.learn(steps)
    # This version of evaluate_policy applies the masks; the one in stable_baselines3 does not.
    score, spread = evaluate_policy(model, env, n_eval_episodes=32)
    print(f"Score {score:.3f} ± {spread:.3f} after {model.num_timesteps} steps")
    return score


if __name__ == "__main__":
    main()

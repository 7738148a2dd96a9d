import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_world import PROMPTS, toy_world

from soto_agents import PolicyAgent
from soto_env import Simulator, SotoError, make_sb3_env

KEYWORDS = st.fixed_dictionaries(
    {
        "reward": st.sampled_from(["delta", "final"]),
        "observe": st.lists(st.sampled_from(["pixels", "candidate_scores"]), unique=True),
        "stop_action": st.booleans(),
        "top_k": st.sampled_from([0, 2]),
        "num_candidates": st.just(3),
    }
)


def cycle(obs):
    """Plays masked actions and stops too."""
    return (obs["tokens"].sum(1) + 1) % obs["action_mask"].shape[1]


@given(KEYWORDS, st.sampled_from(["SoTo/Tokens-v0", "SoTo/Search-v0"]), st.integers(0, 9))
def test_a_policy_sees_and_gets_what_the_env_gives_it(keywords, env_id, seed):
    world, shown, extra = toy_world(), [], {}
    if env_id == "SoTo/Search-v0":
        keywords, extra = keywords | {"observe": []}, {"budget": 3}

    def policy(obs):
        shown.append(obs)
        return (obs["action_mask"].cumsum(1) == min(2, obs["action_mask"].sum())).argmax(1) if extra else cycle(obs)

    agent = PolicyAgent(policy, env_id=env_id, env=keywords, samples=1, flops=0)
    (answer,) = agent.search(Simulator(world), PROMPTS[:1], extra.get("budget", 30), seed)
    env = gym.make_vec(env_id, 1, world=world, prompts=PROMPTS[:1], **keywords, **extra)
    obs, _ = env.reset(seed=seed)
    for seen in [*shown]:
        assert seen.keys() == obs.keys()
        for name, values in obs.items():
            np.testing.assert_array_equal(seen[name], values, strict=True)
        obs, _, terminated, _, info = env.step(policy(obs))
    assert terminated[0]
    # With `candidate_scores`, a last step's siblings are scored too, and the best of them is the answer.
    assert answer.score >= info["score"][0] - 1e-6
    assert "candidate_scores" in keywords["observe"] or answer.score == pytest.approx(info["score"][0])


@given(KEYWORDS, st.floats(20, 60))
def test_a_policy_stays_within_any_budget(keywords, budget):
    (answer,) = PolicyAgent(cycle, env=keywords, flops=50).search(Simulator(toy_world()), PROMPTS[:1], budget)
    assert (0 if keywords["stop_action"] else budget / 3) < answer.spent <= budget


def test_a_sampling_network_is_charged_and_repeats_in_any_batch():
    network, simulator = torch.nn.Linear(10, 10), Simulator(toy_world(), reward="final")

    def sample(obs):
        return torch.distributions.Categorical(logits=network(torch.as_tensor(obs["candidate_logprobs"]))).sample()

    before = torch.get_rng_state()
    together = PolicyAgent(sample, samples=2).search(simulator, PROMPTS, 8)[2]
    assert torch.equal(before, torch.get_rng_state())
    assert PolicyAgent(sample, samples=2).search(simulator, PROMPTS[2:3], 8)[0].trace == together.trace
    assert together.spent == pytest.approx(2 + 2 * len(simulator.schedule) * 200 / simulator.costs.unit)


@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [("SoTo/Tokens-v0", {"stop_action": True}), ("SoTo/Search-v0", {"frontier_size": 4})],
)
def test_an_sb3_model_brings_its_envs_settings(env_id, keywords):
    from sb3_contrib import MaskablePPO

    env = make_sb3_env(1, env_id, world=toy_world(), num_candidates=4, **keywords)
    model = MaskablePPO("MultiInputPolicy", env, n_steps=64, seed=0, policy_kwargs={"net_arch": [2]})
    (answer,) = PolicyAgent(model, env={"on_masked": "raise"}).search(Simulator(toy_world()), PROMPTS[:1], 10)
    assert answer.settings["num_candidates"] == 4
    assert 0 < answer.spent <= 10


@pytest.mark.parametrize(
    ("policy", "budget", "message"),
    [("beam", 8, "A policy is a function"), (lambda obs: 0.5, 8, "integer actions"), (cycle, 1, "One episode")],
)
def test_a_mistake_is_named(policy, budget, message):
    with pytest.raises(SotoError, match=message):
        PolicyAgent(policy).search(Simulator(toy_world()), PROMPTS, budget)

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv
from toy_world import toy_world

from soto_env import SotoError, make_sb3_env

ENVS = {"SoTo/Tokens-v0": {"stop_action": True, "top_k": 3}, "SoTo/Search-v0": {"budget": 3, "frontier_size": 3}}


@pytest.mark.parametrize("env_id", ENVS)
def test_it_behaves_like_the_stock_vectorizer(env_id):
    keywords = ENVS[env_id] | {"world": toy_world()}
    ours = make_sb3_env(3, env_id, **keywords).unwrapped
    stock = DummyVecEnv([lambda: gym.make(env_id, **keywords)] * 3)
    for env in (ours, stock):
        env.seed(4)
        env.set_options([{"prompt_id": row} for row in range(3)])
    assert data_equivalence(ours.reset(), dict(stock.reset()))
    rng, ended = np.random.default_rng(0), 0
    for _ in range(20):
        assert np.array_equal(ours.env_method("action_masks", indices=[2, 0]), stock.env_method("action_masks")[::-2])
        actions = rng.integers(ours.action_space.n, size=3)
        (seen, rewards, dones, infos), expected = ours.step(actions), stock.step(actions)
        assert data_equivalence((seen, rewards, dones), (dict(expected[0]), *expected[1:3]))
        for info, other in zip(infos, expected[3], strict=True):
            assert not other.pop("TimeLimit.truncated") and not info.pop("TimeLimit.truncated", False)
            assert data_equivalence(info, other)
        assert ours.reset_infos == stock.reset_infos
        ended += dones.sum()
    assert ended > 2


@pytest.mark.parametrize("env_id", ENVS)
def test_stock_maskable_ppo_trains_with_one_load_and_whole_batches(env_id):
    world = toy_world()
    env = make_sb3_env(8, env_id, world=world, on_masked="raise", **ENVS[env_id])
    model = MaskablePPO("MultiInputPolicy", env, n_steps=16, n_epochs=1, seed=0).learn(128)
    assert 0.5 < np.mean([episode["r"] for episode in model.ep_info_buffer]) < 1
    assert world.calls["loads"] == world.calls["prior loads"] == 1
    assert world.calls["largest batch"] == 8 if "Tokens" in env_id else world.calls["largest batch"] > 1


def test_what_one_shared_env_cannot_do_is_refused():
    env = make_sb3_env(2, world=toy_world(), render_mode="rgb_array")
    env.reset()
    assert len(env.get_images()) == 2 and not env.has_attr("nothing")
    with pytest.raises(SotoError, match="only some"):
        env.set_attr("note", 1, indices=0)
    with pytest.raises(SotoError, match="env_id must be"):
        make_sb3_env(2, "CartPole-v1")
    with pytest.raises(SotoError, match="autoreset_mode"):
        make_sb3_env(2, autoreset_mode="NextStep")

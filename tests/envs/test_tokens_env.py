import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from toy_world import PROMPTS, ToyVerifier, toy_world

from soto_env import SotoError

ID = "SoTo/Tokens-v0"
EVERYTHING = {"num_candidates": 3, "stop_action": True, "top_k": 2, "observe": ["pixels", "candidate_scores"]}


def assert_same(ours, theirs):
    """Equal in structure and type, and in value up to rounding."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in ours], [theirs[key] for key in ours]
    if isinstance(ours, list | tuple) or (isinstance(ours, np.ndarray) and ours.dtype == object):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif ours is not None:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours * 1.0, theirs * 1.0, atol=1 if ours.dtype == np.uint8 else 1e-3)


@pytest.mark.parametrize(
    "keywords", [{}, EVERYTHING, {"prior": "uniform", "reward": "final"}, {"prior": "unconditional"}]
)
def test_check_env_passes_without_warnings(world, keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(ID, world=world, **keywords).unwrapped)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("keywords", [{"branch_at": "last", "reward": "final"}, EVERYTHING])
def test_native_rows_equal_sync_vector_env_rows(world, prompts, mode, keywords):
    keywords = keywords | {"world": world, "prompts": prompts, "render_mode": "rgb_array", "schedule": [1, 2, 4]}
    native = gym.make_vec(ID, num_envs=3, autoreset_mode=mode, **keywords)
    stock = SyncVectorEnv([lambda: gym.make(ID, **keywords)] * 3, autoreset_mode=mode)
    assert (native.observation_space, native.action_space) == (stock.observation_space, stock.action_space)
    assert_same(native.reset(seed=5), stock.reset(seed=5))
    native.action_space.seed(0)
    for step in range(8):
        actions = native.action_space.sample()
        result = native.step(actions)
        assert_same(result, stock.step(actions))
        assert result[0] in native.observation_space
        mask = (result[2] & (mode is AutoresetMode.DISABLED)) | [False, step == 1, False]
        if mask.any():
            options = {"reset_mask": mask}
            assert_same(native.reset(options=options), stock.reset(options=dict(options)))
            assert "reset_mask" in options
    assert_same(native.render(), stock.render())


@pytest.mark.parametrize("reward", ["delta", "final"])
@pytest.mark.parametrize("keywords", [{}, EVERYTHING, {"observe": ["pixels"], "stop_action": True}])
def test_rewards_sum_to_the_final_score(world, prompts, reward, keywords):
    envs = gym.make_vec(ID, num_envs=3, world=world, prompts=prompts, reward=reward, **keywords)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    totals, episodes = np.zeros(3), 0
    while episodes < 4:
        _, rewards, terminated, truncated, info = envs.step(envs.action_space.sample())
        totals += rewards
        assert not truncated.any()
        assert totals == pytest.approx(info["score"])
        assert totals[terminated] == pytest.approx(envs.score(envs.state[terminated]).numpy(), abs=1e-4)
        episodes += terminated.sum()
        totals[terminated] = 0


def test_final_reward_decodes_once_and_extras_are_charged():
    def images_scored(**keywords):
        env = gym.make(ID, world=toy_world(), num_candidates=3, **keywords)
        env.reset(seed=0)
        while not env.step(0)[2]:
            pass
        return env.unwrapped.ledger.verifier_images, env.unwrapped.ledger.decoder_passes // 2

    assert images_scored() == images_scored(observe=["pixels"]) == (4, 4)
    assert images_scored(reward="final") == (1, 1)
    assert images_scored(reward="final", observe=["pixels"]) == (1, 4)
    assert images_scored(observe=["candidate_scores"]) == (12, 12)


def test_extras_show_what_a_step_gives():
    env = gym.make(ID, world=toy_world(), observe=["pixels", "candidate_scores"], render_mode="rgb_array")
    before, _ = env.reset(seed=0)
    planned = env.unwrapped.score(env.unwrapped.advance(env.unwrapped.state, [2]))
    after, reward, *_ = env.step(2)
    assert reward == before["candidate_scores"][2] == pytest.approx(planned.item())
    assert after["tokens"][0] == before["candidates"][2]
    assert (after["pixels"] == env.render()).all()


def test_a_masked_action_plays_the_first_and_is_flagged():
    envs = gym.make_vec(ID, num_envs=2, world=toy_world(), top_k=2)
    envs.reset(seed=[3, 3])
    assert envs.action_masks().sum(1).tolist() == [2, 2]
    observation, *_, info = envs.step([0, 9])
    assert info["masked_action"].tolist() == [False, True]
    assert (observation["tokens"][0] == observation["tokens"][1]).all()
    strict = gym.make(ID, world=toy_world(), top_k=2, on_masked="raise")
    strict.reset()
    with pytest.raises(SotoError, match="Action 9 is masked"):
        strict.step(9)


def test_stopping_keeps_the_prefix():
    env = gym.make(ID, world=toy_world(), stop_action=True, branch_at="last", schedule=[2, 8])
    assert not env.reset(seed=0)[0]["action_mask"][10]
    before, *_ = env.step(1)
    after, reward, terminated, *_ = env.step(10)
    assert (reward, terminated, after["tokens"].tolist()) == (0, True, before["tokens"].tolist())
    with pytest.raises(ResetNeeded):
        env.step(0)


def test_prompts_are_drawn_by_seed_or_picked():
    envs = gym.make_vec(ID, num_envs=40, world=toy_world())
    first, second = envs.reset(seed=2**64 - 5)[1]["prompt_id"], envs.reset()[1]["prompt_id"]
    assert set(first) == {0, 1, 2, 3}
    assert (first != second).any()
    envs.reset(options={"prompt_id": 2})
    assert {task.prompt for task in envs.state.tasks} == {PROMPTS[2]}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_candidate": 3}, "Nearest: 'num_candidates'"),
        ({"num_candidates": 0}, "Bad num_candidates 0"),
        ({"temperature": float("nan")}, "Bad temperature nan"),
        ({"schedule": [2, 2]}, "positive and rising"),
        ({"schedule": "geometrical"}, "Bad schedule 'geometrical'"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": ["a cat", " "]}, "not empty"),
        ({"prompts": ["a cat", "a dragon"]}, "dragon"),
        ({"prompts": "a cat"}, "Prompts must be"),
        ({"autoreset_mode": "never"}, "autoreset_mode must be"),
    ],
)
def test_bad_keywords_fail_before_a_model_loads(keywords, message):
    world = toy_world()
    with pytest.raises(SotoError, match=message):
        gym.make_vec(ID, num_envs=2, world=world, **keywords)
    assert not world.calls


def test_errors_leave_the_env_as_it_was():
    class Flaky(ToyVerifier):
        fault = None

        def score(self, images, tasks):
            return super().score(images, tasks) if self.fault is None else self.fault

    verifier = Flaky()
    envs, untouched = (gym.make_vec(ID, num_envs=2, world=toy_world(), verifier=v) for v in (verifier, None))
    with pytest.raises(ResetNeeded):
        envs.step([0, 0])
    envs.reset(seed=0)
    untouched.reset(seed=0)
    for actions, message in (([0, 10], "got 10"), ([-1, 0], "got -1"), ([0], r"shape \[2\]"), ([0.5, 1], "integer")):
        with pytest.raises(SotoError, match=message):
            envs.step(actions)
    with pytest.raises(SotoError, match="seed"):
        envs.reset(seed=-1)
    for verifier.fault, message in ((torch.full((2,), torch.nan), "returned nan"), (torch.ones(2, 1), r"\[2, 1\]")):
        with pytest.raises(SotoError, match=f"Flaky .*{message}"):
            envs.step([1, 1])
    verifier.fault = None
    assert data_equivalence(envs.step([1, 1]), untouched.step([1, 1]))


def test_global_state_is_left_alone():
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1:3]
    env = gym.make(ID, world=toy_world())
    env.reset()
    env.step(0)
    assert torch.get_rng_state().equal(torch_state)
    assert data_equivalence(np.random.get_state()[1:3], numpy_state)
    assert torch.is_grad_enabled()


def test_importing_the_packages_and_the_cli_does_not_import_torch():
    code = "import sys, soto_env, soto_agents.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 2), min_size=3, max_size=3)), max_size=9))
def test_any_mix_of_steps_and_partial_resets_equals_a_fresh_replay(moves):
    keywords = {"world": toy_world(), "num_candidates": 3}
    envs = gym.make_vec("SoTo/Tokens-v0", num_envs=3, **keywords)
    observation, _ = envs.reset(seed=0)
    for is_reset, values in moves:
        if is_reset and any(values):
            observation, _ = envs.reset(options={"reset_mask": np.array(values) > 0})
        else:
            observation, *_ = envs.step(np.array(values))
    state = envs.unwrapped.state
    for row, task in enumerate(state.tasks):
        env = gym.make("SoTo/Tokens-v0", prompts=[task], **keywords)
        replayed, _ = env.reset(seed=int(state.seeds[row]))
        for action in state.actions[row][state.actions[row] >= 0].tolist():
            replayed, *_ = env.step(action)
        for key, value in replayed.items():
            np.testing.assert_allclose(observation[key][row], value, atol=1e-6, err_msg=key)

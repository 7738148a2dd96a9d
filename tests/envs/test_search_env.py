import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from toy_world import toy_world

from soto_env import SotoError
from soto_env.search.frontier import EXPAND, PREVIEW, SCORE

ID = "SoTo/Search-v0"


def make(**keywords):
    env = gym.make(ID, **{"world": toy_world(), "frontier_size": 4, "schedule": [2, 8]} | keywords)
    env.reset(seed=0)
    return env


def test_check_env_passes_without_warnings(world):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(ID, world=world, budget=4, frontier_size=5).unwrapped)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_native_rows_equal_sync_vector_env_rows(mode):
    keywords = {"world": toy_world(), "budget": 3, "frontier_size": 3, "price": 0.1, "render_mode": "rgb_array"}
    native = gym.make_vec(ID, num_envs=3, autoreset_mode=mode, **keywords)
    stock = SyncVectorEnv([lambda: gym.make(ID, **keywords)] * 3, autoreset_mode=mode)
    assert data_equivalence(native.reset(seed=5), stock.reset(seed=5))
    native.action_space.seed(0)
    ended = 0
    for _ in range(25):
        actions = native.action_space.sample()
        result = native.step(actions)
        assert data_equivalence(result, stock.step(actions))
        assert result[0] in native.observation_space
        ended += result[2].sum()
        if mode is AutoresetMode.DISABLED and result[2].any():
            assert data_equivalence(*(env.reset(options={"reset_mask": result[2]}) for env in (native, stock)))
    assert ended > 2 and data_equivalence(native.render(), stock.render())


@given(
    seed=st.integers(0, 2**32),
    budget=st.floats(1, 6),
    own=st.fixed_dictionaries(
        {"price": st.sampled_from([0, 0.05]), "step_flops": st.sampled_from([0, 70])},
        optional={"max_steps": st.integers(1, 9)},
    ),
    shared=st.fixed_dictionaries(
        {
            "branch_at": st.sampled_from(["first", "last"]),
            "reward": st.sampled_from(["delta", "final"]),
            "prior": st.sampled_from(["conditional", "uniform"]),
            "stop_action": st.booleans(),
            "top_k": st.sampled_from([0, 2]),
        }
    ),
)
def test_any_policy_gets_an_answer_within_budget_that_replays(seed, budget, own, shared):
    env, rng = make(budget=budget, on_masked="raise", **own, **shared), np.random.default_rng(seed)
    (seen, _), total, done = env.reset(seed=seed), 0, False
    before = env.unwrapped.ledger.flops
    while not done:
        odds = seen["action_mask"] * np.r_[np.ones(12), 0.2, 0.02]
        seen, reward, done, _, info = env.step(rng.choice(14, p=odds / odds.sum()))
        total += reward
    answer = env.unwrapped.answer()
    assert answer.spent == env.unwrapped.simulator.costs.in_units(env.unwrapped.ledger.flops - before) <= budget
    assert total == pytest.approx(info["score"] - own["price"] * answer.spent, abs=1e-6)
    assert all(node.parent < index for index, node in enumerate(answer.trace))

    replay = gym.make("SoTo/Tokens-v0", prompts=[answer.task], **answer.settings)
    replay.reset(seed=answer.seed)
    *_, (last, _, terminated, _, replayed) = map(replay.step, answer.actions)
    assert terminated and tuple(last["tokens"][: last["length"][0]]) == answer.tokens
    assert replayed["score"] == pytest.approx(answer.score)


def test_previews_are_cheaper_and_scores_reach_the_children():
    env = make()
    left = env.step(4 * EXPAND)[0]["budget_left"]
    env.step(4 * EXPAND + 1)
    previewed, *_ = env.step(4 * PREVIEW + 1)
    scored, reward, *_ = env.step(4 * SCORE + 1)
    assert 0 < left - previewed["budget_left"] < previewed["budget_left"] - scored["budget_left"]
    assert scored["node_lengths"].tolist() == [0, 2, 8, 0]
    assert scored["node_features"][1, 0] == pytest.approx(scored["node_tokens"][1, 0] / 23)
    assert scored["parent_scored"].tolist() == [0, 0, 1, 0] and scored["parent_scores"][2] == scored["node_scores"][1]
    assert scored["action_mask"][:12].reshape(3, 4).tolist() == [[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0]]
    assert reward == 0 and env.unwrapped.answer() is None  # An unfinished prefix is no answer.
    seen, reward, *_ = env.step(4 * SCORE + 2)
    assert reward == pytest.approx(seen["node_scores"][2]) and seen["answered"]


def test_a_full_frontier_drops_the_node_used_longest_ago():
    env = make()
    for action in (0, 0, 0, 4 * SCORE + 1):
        before, *_ = env.step(action)
    after, *_ = env.step(0)
    assert (before["node_tokens"] != after["node_tokens"]).any(1).tolist() == [False, False, True, False]
    assert after["node_children"][0] == 4


def test_at_budget_one_the_only_move_gives_a_plain_sample():
    env = make(budget=1, step_flops=500)
    assert env.unwrapped.action_masks().nonzero()[0].tolist() == [13]
    *_, terminated, _, info = env.step(0)
    assert terminated and info["masked_action"]
    assert (env.unwrapped.answer().actions, env.unwrapped.answer().spent) == ((0, 0), 1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budget": 0.5}, "Bad budget"),
        ({"frontier_size": 10**6}, "Bad frontier_size"),
        ({"price": -1}, "Bad price"),
        ({"preview": {"steps": 0}}, "at least one flow step"),
        ({"observe": ["pixels"]}, "nothing extra"),
    ],
)
def test_bad_keywords_are_refused(keywords, message):
    with pytest.raises(SotoError, match=message):
        make(**keywords)

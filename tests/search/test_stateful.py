"""Worlds whose decoder has a state: two tiny diffusion models, and a toy whose siblings share work."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_diffusion import write_ddpm, write_stable_diffusion, write_world
from tiny_worlds import Brightness
from torch.utils.flop_counter import FlopCounterMode

from soto_agents import make_agent
from soto_agents.registry import AGENTS
from soto_env import Simulator, SotoError, World, WorldConfig, load_world
from soto_env.protocols import Quality

PROMPTS = ["a red car", "two dogs", "a blue kite"]
UNTRAINED = [name for name in AGENTS if name != "learned"]


class Scales:
    """Like Infinity, it runs its network before a token is drawn. Its cache is [B, 3]: total, length and prediction."""

    vocab_size, max_length = 50, 6

    def __init__(self):
        self.calls = Counter()

    def start(self, prompts, keys, quality):
        return torch.stack([keys % 97 / 97, torch.zeros(len(keys)), torch.full((len(keys),), torch.nan)], 1)

    def prepare(self, cache):
        self.calls["prepare"] += len(cache)
        return torch.stack([cache[:, 0], cache[:, 1], (7 * cache[:, 0]).sin()], 1)

    def extend(self, cache, tokens):
        self.calls["extend"] += len(cache)
        total = cache[:, 0] + cache[:, 2] * tokens / 50 / (1 + cache[:, 1])
        return torch.stack([total, cache[:, 1] + 1, torch.full_like(total, torch.nan)], 1)

    def render(self, cache, quality):
        self.calls["render"] += len(cache)
        return cache[:, 0].sigmoid()[:, None, None, None].expand(-1, 3, 2, 2)

    def join(self, caches):
        return torch.cat(list(caches))

    def step_flops(self, position, quality):
        return 1000.0, 10.0

    def flops(self, length, quality):
        return 300.0

    def token_features(self, tokens):
        return tokens[..., None] / 50

    def state_features(self, cache):
        return cache[:, :1]


class ScalesWorld(World):
    def load_detokenizer(self):
        return Scales()


def scales_world():
    return ScalesWorld(WorldConfig(env={"prior": "uniform"}, micro_batch=4))


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    def pipeline(write):
        return load_world(write_world(tmp_path_factory.mktemp("world"), write), "cpu")

    return {"ddpm": pipeline(write_ddpm), "sd": pipeline(write_stable_diffusion), "scales": scales_world()}


def simulate(world, **keywords):
    return Simulator(world, Brightness(), **{"cache_mb": 0, "schedule": [2, 3, 6], "num_candidates": 3} | keywords)


def from_scratch(simulator, state):
    prefixes = [row[:length] for row, length in zip(state.tokens.tolist(), state.lengths.tolist(), strict=True)]
    return simulator.draw(state.tasks, state.seeds.tolist(), prefixes).mean((1, 2, 3))


@pytest.mark.parametrize("name", ["ddpm", "sd", "scales"])
@settings(max_examples=4)
@given(random=st.randoms(use_true_random=True), branch_at=st.sampled_from(["first", "last"]))
def test_resumed_decodes_equal_decodes_from_scratch_whatever_the_forks(worlds, name, random, branch_at):
    simulator = simulate(worlds[name], branch_at=branch_at)
    state = simulator.start(PROMPTS, 3)
    for _ in range(3):
        rows = random.choices(range(len(state)), k=5)
        children = simulator.advance(state[rows], random.choices(range(3), k=5))
        state = simulator.join([children, state[rows[:1]]])  # Parents stay valid, and lengths mix in one batch.
    scores = simulator.score(state)
    torch.testing.assert_close(scores, from_scratch(simulator, state), atol=1e-4, rtol=0)
    row = random.randrange(len(state))
    torch.testing.assert_close(scores[row : row + 1], from_scratch(simulator, state[row]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("agent", UNTRAINED)
@pytest.mark.parametrize("name", ["ddpm", "scales"])
def test_answers_keep_the_budget_ignore_their_neighbours_and_decode_to_their_score(worlds, name, agent):
    simulator = simulate(worlds[name], num_candidates=8)
    answers = make_agent(agent).search(simulator, PROMPTS[:2], 5, seed=1)
    (alone,) = make_agent(agent).search(simulator, PROMPTS[1:2], 5, seed=1)
    assert (alone.tokens, alone.spent) == (answers[1].tokens, answers[1].spent)
    assert 1 <= alone.spent <= 5
    assert simulator.draw([alone.task], [alone.seed], [alone.tokens]).mean() == pytest.approx(alone.score, abs=1e-4)


@pytest.mark.parametrize("name", ["ddpm", "sd"])
def test_an_answer_replays_through_the_env(worlds, name):
    (answer,) = make_agent("beam").search(simulate(worlds[name]), PROMPTS[:1], 4, seed=2)
    env = gym.make("SoTo/Tokens-v0", prompts=[answer.task], **answer.settings)
    env.reset(seed=answer.seed)
    steps = [env.step(action) for action in answer.actions]
    assert tuple(steps[-1][0]["tokens"]) == answer.tokens
    assert sum(step[1] for step in steps) == pytest.approx(answer.score, abs=1e-4)


@pytest.mark.parametrize("agent", ["best-of-n", "beam", "lookahead"])
@pytest.mark.parametrize("name", ["ddpm", "sd"])
def test_spent_is_within_two_percent_of_torchs_count(worlds, name, agent):
    simulator = simulate(worlds[name])
    make_agent("direct").search(simulator, PROMPTS[:1], 1)  # Loading, and encoding the prompt, are not charged.
    # The counter does not know the CPU's fused attention.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        (answer,) = make_agent(agent).search(simulator, PROMPTS[:1], 3.5)
    assert answer.spent == pytest.approx(counter.get_total_flops() / simulator.costs.unit, rel=0.02)


@pytest.mark.parametrize(("branch_at", "prepared", "extended"), [("first", 1 + 3, 3 + 3), ("last", 2, 1 + 3)])
def test_siblings_share_their_parents_work_and_the_ledger_charges_only_new_steps(branch_at, prepared, extended):
    world = scales_world()
    simulator = simulate(world, branch_at=branch_at)
    root = simulator.start(PROMPTS[:1])
    simulator.propose(root)
    simulator.score(simulator.advance(root[[0, 0, 0]], [0, 1, 2]))
    assert world.detokenizer.calls == {"prepare": prepared, "extend": extended, "render": 3}
    price = simulator.price(0)
    assert simulator.ledger.flops == 1000 * prepared + 10 * extended + 3 * 301
    assert simulator.ledger.flops == price.propose + 3 * (price.advance + price.score)
    assert simulator.costs.unit == 6 * 1010 + 301


def test_drawing_from_scratch_takes_shared_steps_once():
    world = scales_world()
    simulator = simulate(world)
    simulator.draw(simulator.prepare(PROMPTS[:1] * 3), [0] * 3, [[4, 5, 6], [4, 5, 7], [4]])
    assert world.detokenizer.calls == {"prepare": 3, "extend": 4, "render": 3}


def test_images_are_kept_by_the_exact_prompt_and_guidance(worlds):
    simulator = simulate(worlds["sd"], cache_mb=8)
    tasks = simulator.prepare(["a car", "a car."])  # These two share their seeds' randomness.
    plain, dotted = simulator.draw(tasks, [0, 0], [[1, 2]] * 2)
    unguided = simulator.variant(quality=Quality(1, 1.0, False)).draw(tasks[:1], [0], [[1, 2]])[0]
    assert not torch.allclose(plain, dotted) and not torch.allclose(plain, unguided)


@pytest.mark.parametrize("env_id", ["SoTo/Tokens-v0", "SoTo/Search-v0"])
def test_both_envs_pass_the_checker_and_their_rewards_add_up(worlds, env_id):
    keywords = {"world": worlds["ddpm"], "verifier": Brightness(), "prompts": PROMPTS, "schedule": [2, 3, 6]}
    keywords |= {"budget": 2} if "Search" in env_id else {"observe": ["pixels", "candidate_scores"]}
    check_env(gym.make(env_id, num_candidates=2, **keywords).unwrapped, skip_render_check=True)
    envs, random = gym.make_vec(env_id, num_envs=3, num_candidates=2, **keywords), np.random.default_rng(0)
    obs, _ = envs.reset(seed=0)
    returns, ended = np.zeros(3), np.zeros(3, bool)
    while not ended.all():
        obs, reward, terminated, _, info = envs.step(
            (obs["action_mask"] * random.uniform(1, 2, obs["action_mask"].shape)).argmax(1)
        )
        returns += reward * ~ended
        assert returns[terminated & ~ended] == pytest.approx(info["score"][terminated & ~ended], abs=1e-5)
        ended |= terminated
    assert (returns > 0).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"quality": {"steps": 4}}, "quality.steps must be 1"),
        ({"quality": {"guidance": 3}}, "reads no prompt"),
        ({"prior": "conditional"}, "has no prior"),
    ],
)
def test_settings_that_would_change_nothing_are_refused(worlds, keywords, message):
    with pytest.raises(SotoError, match=message):
        simulate(worlds["ddpm"], **keywords).start(PROMPTS)

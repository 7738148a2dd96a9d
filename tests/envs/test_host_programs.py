"""The envs inside other people's programs: their torch settings, copies, processes and wrappers."""

import copy
import pickle
import subprocess
import sys
from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from tiny_diffusion import write_world
from tiny_worlds import Brightness
from toy_world import toy_world

from soto_agents import Beam
from soto_env import Simulator, SotoError, load_world, make_sb3_env
from soto_env.worlds import memory, registry

TOKENS, SEARCH = "SoTo/Tokens-v0", "SoTo/Search-v0"
ENVS = {TOKENS: {"num_candidates": 3}, SEARCH: {"budget": 3, "frontier_size": 3, "max_steps": 6}}
PROMPT = "a photo of a red car"


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def default_device(device):
    with torch.device(device):  # In torch 2.9, undoing `set_default_device` breaks `get_default_device` for good.
        yield
        assert torch.empty(0).device.type == device


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "default device": lambda: default_device("meta"),
    "inference mode": torch.inference_mode,
}


def play(env, steps):
    return [env.step(np.zeros(env.num_envs, int) if hasattr(env, "num_envs") else 0) for _ in range(steps)]


def everything(world):
    """What both envs, a bare simulator and an agent give."""
    results = []
    for env_id, keywords in ENVS.items():
        env = gym.make_vec(
            env_id, 2, world=world, prompts=[PROMPT], schedule=[1, 2], render_mode="rgb_array", **keywords
        )
        results += [env.reset(seed=0), play(env, 4), env.render()]
    simulator = Simulator(world, schedule=[1, 2])
    state = simulator.advance(simulator.reseed(simulator.start([PROMPT]), 3), [1])
    scores = simulator.score(simulator.join([state, state[[0, 0]]]))
    assert not scores.is_inference() and not scores.requires_grad
    (answer,) = Beam().search(simulator, [PROMPT], budget=4)
    return [*results, scores.cpu().numpy(), answer.tokens, answer.score]


@pytest.fixture(scope="module")
def plain_results():
    registry.forget_worlds()  # Freshly loaded models on both sides, since the comparison is bit for bit.
    return everything("sprites")


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_callers_torch_settings_change_nothing(setting, plain_results):
    registry.forget_worlds()  # The models must load under the setting too.
    with SETTINGS[setting]():
        results = everything("sprites")
    assert data_equivalence(results, plain_results, exact=True)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpus_autocast_and_default_device_change_nothing(plain_results):
    registry.forget_worlds()
    with torch.autocast("cuda"), default_device("cuda"):
        results = everything("sprites")
    assert data_equivalence(results, plain_results)


def test_an_episode_begun_in_inference_mode_goes_on_outside_it(world):
    with torch.inference_mode():
        env, other = (gym.make_vec(TOKENS, 2, world=world, prompts=[PROMPT]) for _ in range(2))
        env.reset(seed=0)
        first = play(env, 1)
    other.reset(seed=0)
    assert data_equivalence(first + play(env, 2), play(other, 3), exact=True)


@pytest.fixture(params=["toy", "sprites", "janus", "diffusion"])
def family(request, tmp_path):
    """The keywords of a world with each kind of cache."""
    if request.param == "diffusion":
        return {"world": write_world(tmp_path / "world"), "verifier": Brightness(), "prompts": ["a cat"]}
    if request.param == "janus":
        return {"world": request.getfixturevalue("downloads") / "janus", "verifier": Brightness(), "prompts": ["a cat"]}
    return {"world": toy_world() if request.param == "toy" else "sprites", "prompts": [PROMPT]}


@pytest.mark.parametrize("env_id", ENVS)
def test_a_copy_or_a_pickle_goes_on_from_the_same_place(family, env_id):
    keywords = family | ENVS[env_id] | {"schedule": [1, 2, 3]}
    for env in (gym.make(env_id, **keywords), gym.make_vec(env_id, 2, **keywords)):
        env.reset(seed=0)
        play(env, 1)
        copies = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
        expected = play(env, 2)
        for other in copies:
            assert data_equivalence(play(other, 2), expected, exact=True)
            assert other.unwrapped.ledger.flops == env.unwrapped.ledger.flops
        assert copies[0].unwrapped.simulator.world is env.unwrapped.simulator.world


def test_a_pickle_holds_no_models():
    simulator = Simulator()
    simulator.score(simulator.start([PROMPT]))
    assert len(data := pickle.dumps(simulator)) < 10_000
    assert pickle.loads(data).world is load_world()


ASYNC = """
import gymnasium as gym, soto_env, torch
from gymnasium.utils.env_checker import data_equivalence

torch.set_num_threads(2)
(torch.ones(512, 512) @ torch.ones(512, 512)).exp()
results = []
for mode in ("sync", "async"):
    envs = gym.make_vec("SoTo/Tokens-v0", 2, mode, prompts=["a photo of a cat"], device="cpu")
    results.append((envs.reset(seed=0)[0]["candidates"], envs.step([0, 1])[0]["tokens"]))
    envs.close()
assert data_equivalence(*results) and torch.get_num_threads() == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_forked_rows_run_after_torch_has_used_threads():
    # `timeout` ends the workers too, should they hang.
    assert subprocess.run(["timeout", "120", sys.executable, "-c", ASYNC]).returncode == 0


@pytest.mark.parametrize("env_id", ENVS)
@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("limit", [2, 4])
def test_a_step_limit_truncates_as_gymnasiums_does(env_id, mode, limit):
    keywords = ENVS[env_id] | {"world": toy_world(), "max_episode_steps": limit, "disable_env_checker": True}
    native = gym.make_vec(env_id, 3, autoreset_mode=mode, **keywords)
    stock = gym.make_vec(env_id, 3, "sync", vector_kwargs={"autoreset_mode": mode}, **keywords)
    assert data_equivalence(native.reset(seed=1), stock.reset(seed=1))
    truncations = 0
    for step in range(9):
        (result,), (expected,) = play(native, 1), play(stock, 1)
        assert data_equivalence(result, expected)
        truncations += result[3].sum()
        mask = ((result[2] | result[3]) & (mode is AutoresetMode.DISABLED)) | [step == 0, False, False]
        if mask.any():
            assert data_equivalence(*(env.reset(options={"reset_mask": mask}) for env in (native, stock)))
    assert truncations >= 3


@pytest.mark.parametrize(("limit", "cut_short"), [(2, True), (4, False)])
def test_sb3_is_told_of_a_truncation_only_if_the_episode_had_not_ended(limit, cut_short):
    env = make_sb3_env(2, world=toy_world(), max_episode_steps=limit)
    env.reset()
    *_, dones, infos = play(env, limit)[-1]
    assert dones.all() and [info["TimeLimit.truncated"] for info in infos] == [cut_short] * 2


def test_what_would_be_ignored_is_refused():
    world = toy_world()
    for env in (gym.make(TOKENS, world=world), gym.make_vec(TOKENS, 2, world=world)):
        with pytest.raises(SotoError, match=r"Unknown reset option 'prompt'.*'prompt_id'"):
            env.reset(options={"prompt": "a cat"})
        for bad in (4, -1, True, 1.0, "0", [0, 1, 2], [[0], [1, 2]]):
            with pytest.raises(SotoError, match="prompt_id must be"):
                env.reset(options={"prompt_id": bad})
    adapter = make_sb3_env(2, world=world)
    adapter.set_options({"promptid": 1})
    with pytest.raises(SotoError, match="Unknown reset option"):
        adapter.reset()
    with pytest.raises(SotoError, match=r"vector_kwargs=\{'autoreset_mode': 'SameStep'\}"):
        gym.make_vec(TOKENS, 2, "sync", world=world, autoreset_mode="SameStep")
    with pytest.raises(SotoError, match="max_episode_steps"):
        gym.make_vec(TOKENS, 2, world=world, max_episode_steps=0)
    with pytest.raises(SotoError, match="vectorization_mode"):
        make_sb3_env(2, vectorization_mode="sync")


def test_a_prompt_can_be_picked_for_some_rows_only():
    env = gym.make_vec(TOKENS, 2, world=toy_world())
    drawn = env.reset(seed=0)[1]["prompt_id"]
    picked = env.reset(seed=0, options={"prompt_id": [None, 3 - drawn[1]]})[1]["prompt_id"]
    assert picked.tolist() == [drawn[0], 3 - drawn[1]]


@pytest.mark.parametrize("env_id", ENVS)
@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO])
def test_ppo_trains_on_exactly_what_normalising_and_stacking_gave(env_id, algorithm):
    env = vec_env.VecCheckNan(make_sb3_env(4, env_id, world=toy_world(), **ENVS[env_id]), raise_exception=True)
    env = vec_env.VecNormalize(vec_env.VecFrameStack(env, 2))
    model = algorithm("MultiInputPolicy", env, n_steps=8, batch_size=32, n_epochs=1, seed=0).learn(32)
    stored = model.rollout_buffer.observations
    assert all((stored[key] % 1 != 0).any() for key in stored if key in ("tokens", "node_tokens", "node_mask"))


def test_normalising_pixels_leaves_the_env_below_as_it_was():
    inner = make_sb3_env(2, world=toy_world(), observe=["pixels"])
    env = vec_env.VecNormalize(inner)
    env.reset()
    assert play(env, 5)[-1][0]["pixels"].dtype == np.float32
    assert env.get_original_obs()["pixels"].dtype == np.uint8


@pytest.mark.parametrize("env_id", ENVS)
def test_gymnasiums_wrappers_take_both_envs(env_id):
    keywords = ENVS[env_id] | {"world": toy_world()}
    for env, kinds in (
        (gym.make(env_id, **keywords), wrappers),
        (gym.make_vec(env_id, 2, **keywords), wrappers.vector),
    ):
        if kinds is wrappers:
            env = wrappers.FrameStackObservation(
                wrappers.TimeAwareObservation(wrappers.TimeLimit(wrappers.Autoreset(env), 99), flatten=False), 2
            )
        for kind in ("FlattenObservation", "NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics"):
            env = getattr(kinds, kind)(env)
        env.reset(seed=0)
        results = play(env, 20)
        assert all(np.isfinite(seen).all() and seen.shape == env.observation_space.shape for seen, *_ in results)
        assert any("episode" in info for *_, info in results)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    gym.make_vec(TOKENS, 2, world=toy_world())
    (tmp_path / "memory.max").write_text("1000000\n")
    with pytest.raises(SotoError, match=r"2 rows need .* Lower num_envs"):
        gym.make_vec(TOKENS, 2, world=toy_world())

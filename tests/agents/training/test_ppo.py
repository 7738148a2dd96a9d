import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from soto_agents import make_agent
from soto_agents.cli import main
from soto_agents.policy_files import read_policy_info
from soto_agents.training import parse_training, read_training
from soto_env import Simulator, SotoError
from soto_env.prompts.sets import load_tasks
from soto_env.search.config import EnvSettings, schedule_lengths
from soto_env.search.frontier import FrontierSettings
from soto_env.settings import find_config
from soto_env.worlds.registry import read_world_config

PROMPTS = [f"a {color} {thing}" for color in ("red", "blue", "green") for thing in ("car", "dog", "cat")]
SMALL = {
    "method": "ppo",
    "prompts": PROMPTS,
    "held_out": 3,
    "network": {"width": 8},
    "grounding": 16,
    "num_envs": 4,
    "steps": 64,
    "checkpoint_every": 32,
    "ppo": {"n_steps": 4, "batch_size": 16, "n_epochs": 1},
}
SEARCH = {"env_id": "SoTo/Search-v0", "env": {"budget": 3, "frontier_size": 4, "quality": {"steps": 200}}}


def config(world, **changes):
    return parse_training(SMALL | {"world": str(world)} | changes)


def test_a_token_policy_learns(toy_yaml, tmp_path):
    # The held-out prompts repeat the others: the toy verifier's wishes cannot be guessed for new ones.
    ppo = {"n_steps": 4, "batch_size": 64, "learning_rate": 0.01, "gamma": 0.0}
    changes = {"prompts": PROMPTS[:2] * 8, "env": {"schedule": [1, 2], "num_candidates": 23}, "network": {"width": 16}}
    config(toy_yaml, **changes, ppo=ppo, num_envs=32, steps=1536, checkpoint_every=1536).run(tmp_path / "run")
    first, last = read_policy_info(tmp_path / "run").training["curve"]
    assert last["score"] > first["score"] + 0.02


@pytest.mark.parametrize("changes", [{}, SEARCH])
def test_an_interrupted_run_resumes_to_the_same_weights(toy_yaml, tmp_path, changes):
    def interrupt(done, total, note):
        if done > 40:
            raise KeyboardInterrupt

    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    whole, cut, training = tmp_path / "whole", tmp_path / "cut", config(toy_yaml, **changes)
    training.run(whole)
    assert torch.get_rng_state().equal(torch_state) and (np.random.get_state()[1] == numpy_state).all()
    with pytest.raises(KeyboardInterrupt):
        training.run(cut, interrupt)
    assert [point["steps"] for point in read_policy_info(cut).training["curve"]] == [0, 32]
    assert (whole / "policy.safetensors").read_bytes() != (cut / "policy.safetensors").read_bytes()
    training.run(cut)
    assert (whole / "policy.safetensors").read_bytes() == (cut / "policy.safetensors").read_bytes()

    assert config(toy_yaml, **changes, steps=80).run(cut)["steps"] == 80
    with pytest.raises(SotoError, match="seed 0, not 1"):
        config(toy_yaml, **changes, seed=1).run(cut)
    (cut / "checkpoint.safetensors").write_bytes(b"damaged")
    with pytest.raises(SotoError, match="Cannot resume"):
        training.run(cut)


@pytest.mark.parametrize("method", ["ppo", "value"])
def test_the_callers_torch_settings_change_no_weight(toy_yaml, tmp_path, request, method):
    value = {"method": "value", "world": str(toy_yaml), "prompts": PROMPTS, "rounds": [{"tasks": 6, "budget": 4}]}
    value |= {"fitting": {"steps": 2}, "comparison": {"prompts": 2, "budget": 2}}
    training = config(toy_yaml, steps=16) if method == "ppo" else parse_training(value)
    training.run(tmp_path / "plain")
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    with torch.autocast("cpu"), torch.inference_mode():
        training.run(tmp_path / "other")
    assert (tmp_path / "plain/policy.safetensors").read_bytes() == (tmp_path / "other/policy.safetensors").read_bytes()


def test_a_deleted_checkpoint_loses_no_training(toy_yaml, tmp_path):
    out = tmp_path / "run"
    result = config(toy_yaml).run(out)
    weights = (out / "policy.safetensors").read_bytes()
    (out / "checkpoint.safetensors").unlink()
    assert config(toy_yaml).run(out) == result and (out / "policy.safetensors").read_bytes() == weights
    config(toy_yaml, steps=96).run(out)
    assert [point["steps"] for point in read_policy_info(out).training["curve"]] == [0, 32, 64, 96]


def test_a_changed_prompt_file_is_refused(toy_yaml, tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_text("\n".join(PROMPTS))
    training = config(toy_yaml, prompts=str(file), steps=16)
    training.run(tmp_path / "run")
    file.write_text("\n".join(PROMPTS[1:]))
    with pytest.raises(SotoError, match="The prompts changed"):
        training.run(tmp_path / "run")


def test_divergence_is_named_and_keeps_the_last_policy(toy_yaml, tmp_path):
    with pytest.raises(SotoError, match=r"PPO diverged .* keeps the policy of step 0"):
        config(toy_yaml, ppo=SMALL["ppo"] | {"vf_coef": 1e300}).run(tmp_path / "run")
    assert make_agent(str(tmp_path / "run"), samples=1).search(Simulator(toy_yaml), PROMPTS[:1], 1000)


@pytest.mark.parametrize("limit", [100, 3000, 40_000])
def test_a_full_disk_exits_2_and_the_run_resumes(toy_yaml, tmp_path, capsys, limit):
    resource = pytest.importorskip("resource")
    file = tmp_path / "small.yaml"
    file.write_text(json.dumps(SMALL | {"world": str(toy_yaml), "steps": 16}))
    command, limits = (
        ["train", "--config", str(file), "--out", str(tmp_path / "run")],
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        status = main(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "too large" in capsys.readouterr().err
    assert main(command) == 0


def test_the_command_writes_a_policy_that_other_commands_run(toy_yaml, tmp_path, capsys):
    file, out = tmp_path / "small.yaml", tmp_path / "policy"
    file.write_text(json.dumps(SMALL))
    world = ["--world", str(toy_yaml), "--json"]
    assert main(["train", "--config", str(file), "--set", "steps=32", "env.top_k=4", "--out", str(out), *world]) == 0
    trained = json.loads(capsys.readouterr().out)
    assert trained["steps"] == 32 and 0 <= trained["accuracy"] <= 1 and trained["training_spent"] > 16
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("held_out/score")] == [0, 32]
    assert "train/value_loss" in events.Tags()["scalars"]
    assert {path.suffix for path in out.glob("*.*") if path.name != ".lock"} == {".json", ".safetensors"}

    assert main(["search", "a red car", "--agent", str(out), "--budget", "200", "--out", str(tmp_path), *world]) == 0
    assert json.loads(capsys.readouterr().out)["settings"]["top_k"] == 4


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("method=dqn", "needs a 'method'"),
        ("stepz=3", "Nearest: 'steps'"),
        ("steps", "KEY=VALUE"),
        ("method.name=x", "needs a 'method'"),
        ("ppo.gamma=2", "Bad ppo.gamma"),
        ("network.depth=2", "Unknown setting 'depth'"),
        ("env.budget=4", "Unknown setting 'budget'"),
        ("env.observe=[pixels]", "leave 'observe' out"),
        ("prompts=[a cat]", "Lower 'held_out'"),
    ],
)
def test_mistakes_exit_2_and_leave_nothing(toy_yaml, tmp_path, capsys, assignment, message):
    assert main(["train", "--world", str(toy_yaml), "--set", assignment, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["ppo-tokens", "ppo-search"])
@pytest.mark.parametrize(("world", "end"), [("sprites", 8), ("sprites-grid", 16), ("ddpm-cifar", 16)])
def test_the_shipped_configs_check_out(name, world, end):
    training, config = read_training(find_config("training", name), {"world": world}), read_world_config(world)
    settings = EnvSettings.resolve(config, FrontierSettings.split(training.env)[1])
    assert schedule_lengths(settings.schedule, 16)[-1] == end
    assert training.held_out <= len(load_tasks(config.prompts)) / 4
    assert training.checkpoint_every % (training.num_envs * training.ppo.n_steps) == 0

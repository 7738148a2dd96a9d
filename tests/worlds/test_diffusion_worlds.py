import numpy as np
import pytest
import torch
from PIL import Image
from tiny_diffusion import edit_json, write_stable_diffusion, write_world
from tiny_worlds import Brightness

from soto_agents.policy_files import WorldStamp
from soto_agents.registry import make_agent
from soto_env import Simulator, SotoError, Task
from soto_env.reporting.explore import encode_image
from soto_env.worlds import memory
from soto_env.worlds.registry import forget_worlds, load_world, read_world_config


@pytest.mark.parametrize("steps", [3, 16, 50])
def test_inherited_schedules_end_at_the_last_step(tmp_path, steps):
    (tmp_path / "world.yaml").write_text(f"base: ddpm-cifar\noptions: {{steps: {steps}}}")
    config, shipped = read_world_config(tmp_path), read_world_config("ddpm-cifar")
    for env in (config.env, config.agents["lookahead"]["env"], config.agents["halving"]["env"]):
        assert env["schedule"] == sorted(set(env["schedule"])) and env["schedule"][-1] == steps
    assert ((config.env, config.agents) == (shipped.env, shipped.agents)) == (steps == shipped.options["steps"])


def test_a_world_files_own_schedule_is_kept(tmp_path):
    (tmp_path / "world.yaml").write_text("base: ddpm-cifar\noptions: {steps: 50}\nenv: {schedule: [4, 9]}")
    assert read_world_config(tmp_path).env["schedule"] == [4, 9]


@pytest.mark.parametrize("change", [{"spacing": 3}, {"first_timestep": 20}])
def test_a_policy_is_refused_once_the_steps_have_moved(tmp_path, change):
    config = read_world_config(write_world(tmp_path))
    moved = config.model_copy(update={"options": config.options | change})
    before, after = (WorldStamp.of(Simulator(load_world(each), Brightness()), "a car") for each in (config, moved))
    before.check(before, "The policy")
    with pytest.raises(SotoError, match="other noise levels"):
        before.check(after, "The policy")


def test_a_pipeline_is_found_from_the_world_file_or_from_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write_world(tmp_path)))
    for world in (tmp_path, tmp_path / "pipeline", "diffusers:~/pipeline", "diffusers: ~/pipeline/"):
        assert read_world_config(world).options["model"] == str((tmp_path / "pipeline").resolve())
    for source in ("", tmp_path / "pipeline/model_index.json"):
        with pytest.raises(SotoError, match="A pipeline is a repository, or a folder"):
            read_world_config(f"diffusers:{source}")


def test_memory_is_judged_from_configs_alone(tmp_path, monkeypatch):
    world = load_world(write_world(tmp_path, write_stable_diffusion), "cpu")
    denoiser, state = world.detokenizer.denoiser, Simulator(world, Brightness()).start(["a car"]).decoder_cache
    weights = sum(p.nbytes for part in (denoiser.unet, denoiser.vae, denoiser.text_encoder) for p in part.parameters())
    row = state.sample.nbytes + state.clean.nbytes
    for path in list(tmp_path.glob("pipeline/*/*.safetensors")):
        path.unlink()
    forget_worlds()

    monkeypatch.setattr(memory, "available_bytes", lambda device: weights + 10 * row)
    room = Simulator(tmp_path, Brightness(), "cpu").memory
    assert room.batch(1000) == 5
    with pytest.raises(SotoError, match=r"enough for 10\. Lower num_envs"):
        room.check(11, "num_envs")
    monkeypatch.setattr(memory, "available_bytes", lambda device: weights)
    with pytest.raises(SotoError, match="The models need"):
        Simulator(tmp_path, Brightness(), "cpu").start(["a car"])


def test_a_grey_model_that_is_not_square_encodes_an_images_centre(tmp_path):
    from diffusers import UNet2DModel

    unet = write_world(tmp_path) / "pipeline/unet"
    with torch.random.fork_rng():
        changes = {"in_channels": 1, "out_channels": 1, "sample_size": (8, 12)}
        UNet2DModel.from_config(UNet2DModel.load_config(unet), **changes).save_pretrained(unet)
    picture = Image.new("RGB", (30, 60), "black")
    picture.paste("white", (0, 20, 30, 40))
    picture.save(tmp_path / "stripe.png")
    tokens, seen = encode_image(Simulator(tmp_path, Brightness(), "cpu"), tmp_path / "stripe.png")
    assert len(tokens) == 6 and seen.size == (12, 8) and np.asarray(seen).min() == 255


@pytest.mark.parametrize("change", [{"beta_end": 0.05}, {"prediction_type": "v_prediction"}, {"clip_sample": False}])
def test_a_run_does_not_resume_under_another_scheduler(soto, tmp_path, change):
    write_world(tmp_path / "mine", steps=3)
    (tmp_path / "prompts.txt").write_text("a car")
    command = [
        "eval",
        "--world",
        "mine",
        "--agent",
        "direct",
        "--verifier",
        "likelihood",
        "--prompts",
        "prompts.txt",
        "--out",
        "run",
    ]
    assert soto(*command)[0] == soto(*command)[0] == 0
    edit_json(tmp_path / "mine/pipeline/scheduler/scheduler_config.json", **change)
    forget_worlds()
    status, _, error = soto(*command)
    assert status == 2 and "detokenizer.schedule" in error


@pytest.mark.parametrize("flags", [("--world", "ddpm-cifar"), ("--prior", "uniform")])
def test_a_search_by_a_constant_likelihood_is_refused(soto, flags):
    status, _, error = soto("search", "a photo of a red car", "--verifier", "likelihood", *flags)
    assert status == 2 and "equally likely" in error


def test_a_beam_needs_room_for_the_decoder_state_of_every_child(tmp_path, monkeypatch):
    world = load_world(write_world(tmp_path), "cpu")
    footprint = world.footprint(False)
    room = footprint.weights["detokenizer"] + 5 * footprint.row_bytes(0, 1)
    monkeypatch.setattr(memory, "available_bytes", lambda device: room)
    with pytest.raises(SotoError, match="Lower the budget"):
        make_agent("beam", width=1, children=20).search(Simulator(world, Brightness()), ["a car"], 30)


def test_tokens_stored_under_more_steps_are_refused(tmp_path):
    with pytest.raises(SotoError, match="have 3 tokens, got 4"):
        Simulator(write_world(tmp_path, steps=3), Brightness()).draw([Task("a car")], [0], [[1, 2, 3, 4]])

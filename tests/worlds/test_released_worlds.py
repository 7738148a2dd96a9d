"""The released worlds, from tiny folders in their layouts and through the loader that users run."""

import json
import shutil
from functools import partial

import gymnasium as gym
import pytest
import torch
import yaml
from pretend_cuda import PretendCuda, StrayTensor
from safetensors.torch import load_file, save_file
from tiny_worlds import GOLDEN, VOCAB_SIZE, Brightness, write_prior

from soto_agents import MCTS, SMC, Beam, Lookahead, Revise
from soto_agents.best_of_n import BestOfN
from soto_agents.cli import main
from soto_agents.cli.options import RunOptions
from soto_env import Simulator, SotoError, load_world
from soto_env.models.flexar import FlexARConfig
from soto_env.models.flexar.writer import describe_network
from soto_env.protocols import Quality
from soto_env.worlds import memory
from soto_env.worlds.registry import read_world_config

FOLDERS = {
    **dict.fromkeys(["flexar-113m", "flexar-382m", "flexar-1b", "flexar-3b"], "flexar"),
    **{"flexar-c2i": "c2i", "gridar-3b": "gridar", "janus-pro-1b": "janus", "janus-pro-7b": "janus"},
}
KINDS = ["flexar-3b", "flexar-c2i", "gridar-3b", "janus-pro-1b"]
PROMPT = "a photo of a red car"


def world_file(folder, base, source, **more):
    """A shipped world with other files, and decodes of one step."""
    values = {"base": base, "options": {"model" if "janus" in base else "prior": str(source)}, "quality": {"steps": 1}}
    values |= {"env": {"schedule": [3, 6, 9]}} if "janus" in base else {}
    (folder / "world.yaml").write_text(yaml.safe_dump(values | more))
    return folder


@pytest.fixture
def tiny(downloads, tmp_path):
    return lambda name, **more: world_file(tmp_path, name, downloads / FOLDERS[name], **more)


@pytest.fixture
def copied(downloads, tmp_path):
    return shutil.copytree(downloads, tmp_path / "copy")


@pytest.mark.parametrize(
    ("name", "guidance", "quality"),
    [
        ("flexar-3b", 3, Quality(20, 7.5, True)),
        ("flexar-c2i", 1.5, Quality(20, 7.5, True)),
        ("gridar-3b", 3, Quality(20, 5, True)),
        ("janus-pro-7b", 5, Quality(1, 1, False)),
    ],
)
def test_defaults_are_the_papers(name, guidance, quality):
    simulator = Simulator(name, device="cpu")
    assert (simulator.settings.guidance, simulator.quality) == (guidance, quality)
    assert simulator.settings.branch_at == ("first" if "janus" in name else "last")
    assert simulator.world.config.verifier == "image-reward"


@pytest.mark.parametrize("config", ["paper-beam", "paper-lookahead"])
@pytest.mark.parametrize(
    ("name", "schedule", "branch_at", "ahead"),
    [
        ("flexar-3b", "geometric", "last", (8, "greedy")),
        ("upstream:flexar-3b", "geometric", "last", (8, "greedy")),
        ("gridar-3b", "linear", "last", (8, "greedy")),
        ("janus-pro-7b", tuple(range(64, 577, 64)), "first", (None, "sampled")),
        ("sprites", "geometric", "last", (8, "greedy")),
        ("sprites-grid", "linear", "last", (8, "greedy")),
    ],
)
def test_a_paper_config_means_the_papers_setting_for_its_world(config, name, schedule, branch_at, ahead):
    agent, simulator = RunOptions(world=name, config=config, device="cpu").resolve().build()
    agent, simulator = agent.resolve(simulator)
    settings = simulator.settings
    assert (agent.width, agent.children, settings.temperature) == (5, 10, 1)
    assert (settings.schedule, settings.branch_at) == (schedule, branch_at)
    assert config == "paper-beam" or (agent.lookahead, agent.rollout) == ahead


def test_janus_siblings_sample_the_whole_step_apart(tiny):
    simulator = Simulator(tiny("janus-pro-1b"), Brightness(), "cpu", coverage=1)  # The tiny prior is sure of token 1.
    (answer,) = Beam().search(simulator, [PROMPT], budget=12)
    siblings = [node.tokens for node in answer.trace if node.length == 3]
    assert all(len(set(column)) > 1 for column in zip(*siblings, strict=True)) and len(siblings) > 2


@pytest.mark.parametrize("name", KINDS)
def test_a_whole_search_replays_through_the_env(name, tiny):
    prompt, world = "207" if "c2i" in name else PROMPT, tiny(name)
    (answer,) = Beam().search(Simulator(world, Brightness(), "cpu"), [prompt], budget=8)
    assert len(answer.tokens) == (16 if "flexar" in name else 9) and 4 < answer.spent <= 8
    simulator = Simulator(**answer.settings)
    state = simulator.start([prompt], answer.seed)
    for action in answer.actions:
        state = simulator.advance(state, [action])
    assert tuple(state.tokens[0].tolist()) == answer.tokens
    assert simulator.score(state).item() == pytest.approx(answer.score, abs=1e-5)
    assert state.tasks[0].prompt == ("golden retriever" if "c2i" in name else PROMPT)


def test_the_command_line_runs_a_checkpoints_folder(downloads, tmp_path, capsys):
    flags = ["--verifier", "likelihood", "--agent", "direct", "--out", str(tmp_path), "--json"]
    assert main(["search", PROMPT, "--world", str(downloads / "gridar"), *flags]) == 0
    settings = json.loads(capsys.readouterr().out)["settings"]
    assert (settings["guidance"], settings["schedule"]) == (2, "linear")  # The file's own, and GridAR's.
    assert (tmp_path / "best.png").is_file()


@pytest.mark.hub
def test_a_search_with_flan_t5_from_the_hub(downloads, tmp_path):
    write_prior(tmp_path / "prior", str(downloads / "flextok"), (16, 1), "google/flan-t5-small", text_width=512)
    simulator = Simulator(world_file(tmp_path, "flexar-113m", "prior"), Brightness(), "cpu")
    assert [len(answer.tokens) for answer in Beam().search(simulator, [PROMPT, "two dogs"], 6)] == [16, 16]
    assert simulator.embed_prompts([PROMPT]).shape == (1, 512)


def test_the_text_encoder_is_transformers_own(downloads):
    from transformers import T5EncoderModel

    from soto_env.models.flexar import T5Encoder

    ours = T5Encoder(downloads / "flan-t5-xl", 16, "cpu", torch.float32)
    batch = ours.tokenizer([PROMPT, ""], padding=True, return_tensors="pt")
    expected = T5EncoderModel.from_pretrained(downloads / "flan-t5-xl")(batch.input_ids, batch.attention_mask)
    torch.testing.assert_close(ours.encode([PROMPT, ""])[0], expected.last_hidden_state)


def test_the_uniform_prior_needs_only_the_tokenizer(copied):
    (copied / "flexar" / "model.safetensors").unlink()
    shutil.rmtree(copied / "flan-t5-xl")
    simulator = Simulator(world_file(copied, "flexar-3b", "flexar"), Brightness(), "cpu", prior="uniform")
    assert Beam().defaults(simulator) == {"width": 5, "children": 5, "env": {"schedule": [*range(1, 17)]}}
    assert "detokenizer" not in vars(simulator.world)
    (answer,) = Beam().search(simulator, [PROMPT], budget=24)
    assert len(answer.tokens) == len(answer.actions) == 16 and simulator.ledger.prior_tokens == 0
    assert Simulator(copied / "flextok").settings.prior == "uniform"


@pytest.mark.parametrize("name", KINDS)
def test_no_tensor_strays_from_a_cuda_device(name, tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**9, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    prompts = ["1", "207"] if "c2i" in name else [PROMPT, "two dog"]
    with PretendCuda():
        keywords = {"world": tiny(name), "verifier": [Brightness(), "likelihood"], "device": "cuda", "top_p": 0.9}
        envs = gym.make_vec("SoTo/Tokens-v0", 2, prompts=prompts, num_candidates=2, observe=["pixels"], **keywords)
        envs.reset(seed=0)
        envs.step([0, 1])
        assert envs.state.tokens.is_cuda and envs.simulator.world.dtype == torch.bfloat16
        for agent in (Lookahead(lookahead=2, env={"schedule": [1, 3]}), BestOfN()):
            assert len(agent.search(envs, prompts, budget=3)) == 2
        for kind in (Beam, SMC, MCTS, Revise):
            answers = kind(env={"schedule": [2, 4]}).search(envs, prompts, budget=5)
            assert all(len(answer.tokens) == 4 < len(answer.trace) for answer in answers)


@pytest.mark.parametrize(
    "mistake",
    [lambda x: x + torch.ones(2), lambda x: x.numpy(), lambda x: torch.ones(2)[x.long()], lambda x: x * x.cpu()],
)
def test_the_pretended_device_refuses_what_cuda_would(mistake):
    with PretendCuda(), pytest.raises(StrayTensor):
        mistake(torch.ones(2, device="cuda"))


@pytest.mark.parametrize("name", FOLDERS)
def test_offline_a_world_exits_2_and_names_its_repository(name, capsys):
    (repository,) = read_world_config(name).options.values()
    assert main(["search", "207", "--world", name]) == 2
    message = capsys.readouterr().err
    assert message.startswith(f"soto: Cannot download {repository}: ") and len(message) < 200


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"vocab_size": 100}, f"vocabulary size is {VOCAB_SIZE}, not 100"),
        ({"text_width": 8}, "text width is 24, not 8"),
        ({"tokenizer": "owner/gridtok"}, r"token layout is \(3, 3\), not ordered"),
        ({"grid": (8, 1)}, "sequence length is 16, not 8"),
    ],
)
def test_companions_that_do_not_suit_the_prior_are_refused(copied, sizes, message):
    write_prior(copied / "flexar", **{"tokenizer": "owner/flextok", "grid": (16, 1), "text_width": 24} | sizes)
    with pytest.raises(SotoError, match=message):
        Simulator(copied / "flexar", "likelihood").prepare([PROMPT])


def test_a_refused_checkpoint_names_the_field_and_points_to_upstream(copied):
    path = copied / "flexar" / "config.yaml"
    path.write_text(path.read_text().replace("is_causal: true", "is_causal: false"))
    with pytest.raises(SotoError, match=r"is_causal is False.*'upstream:'"):
        Simulator(copied / "flexar", "likelihood").prepare([PROMPT])


def test_a_text_encoder_that_lacks_a_tensor_is_refused(copied):
    name = "encoder.final_layer_norm.weight"
    index = json.loads((copied / "flan-t5-xl" / "model.safetensors.index.json").read_text())
    shard = copied / "flan-t5-xl" / index["weight_map"][name]
    save_file({key: value.clone() for key, value in load_file(shard).items() if key != name}, shard)
    with pytest.raises(SotoError, match=f"{name} is missing"):
        load_world(copied / "flexar", "cpu").load_prior()


def test_bad_folders_and_bases(tmp_path):
    with pytest.raises(SotoError, match=r"holds no world\.yaml"):
        load_world(tmp_path)
    with pytest.raises(SotoError, match="Nearest: 'flexar-3b'"):
        load_world(world_file(tmp_path, "flexar3b", "."))


def test_a_folder_does_not_shadow_a_shipped_world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flexar-3b").mkdir()
    assert read_world_config("flexar-3b").options == {"prior": "EPFL-VILAB/FlexAR-3B-T2I"}


@pytest.fixture
def full_size(tmp_path):
    """The configs of FlexAR-3B, FlexTok d18-d28 and Flan-T5-XL, without weights."""
    sizes = {"vocab_size": 64_000, "max_length": 256, "width": 2304, "depth": 36, "heads": 36, "mlp_width": 6144}
    models = describe_network(FlexARConfig(**sizes, text_width=2048), "google/flan-t5-xl", 128)
    tokenizer = json.loads((GOLDEN / "flextok-tiny" / "config.json").read_text())
    for stack, dim, depth in [("encoder", 1152, 18), ("decoder", 1792, 28)]:
        for name, module in tokenizer[stack]["module_dict"].items():
            sizes = {"dim": dim, "depth": depth, "head_dim": 64, "n_max": 256, "frequency_embedding_size": 256}
            sizes["max_sizes"] = [256] if "registers" in name else [16, 16]
            module.update({key: size for key, size in sizes.items() if key in module})
    t5 = {"model_type": "t5", "d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32}
    files = {
        "3b/config.yaml": {"model": {"meta_model": {"models": models}}},
        "flextok_d18_d28_dfn/config.json": tokenizer,
        "flan-t5-xl/config.json": t5 | {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1},
    }
    for name, values in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(json.dumps(values))
    return tmp_path / "3b"


def test_the_largest_world_is_measured_and_refused_from_its_configs_alone(full_size, monkeypatch):
    world = load_world(full_size, "cpu")
    assert world.config.published == read_world_config("flexar-3b").published
    parameters = {name: size / 4e9 for name, size in world.footprint(True).weights.items()}
    assert parameters == pytest.approx({"detokenizer": 2.17, "prior": 3.36, "text encoder": 1.22}, abs=0.01)

    monkeypatch.setattr(memory, "available_bytes", lambda device: 16e9)
    with pytest.raises(SotoError, match=r"need 27\.4 GB \(.*prior 13\.4 GB.*cpu has 16\.0 GB.*prior=uniform"):
        Simulator(world).prepare([PROMPT])
    Simulator(world, "likelihood", prior="uniform").prepare([PROMPT])
    monkeypatch.setattr(memory, "available_bytes", lambda device: 32e9)
    with pytest.raises(SotoError, match=r"339\.7 MB of cache for each of 64 prefixes.*enough for 14\. Lower num_envs"):
        gym.make_vec("SoTo/Tokens-v0", 64, world=world)


def test_in_little_memory_beam_is_refused_and_best_of_n_takes_turns(tiny, monkeypatch):
    world = load_world(tiny("flexar-3b"), "cpu")
    make = partial(Simulator, world, Brightness(), branch_at="first")
    (expected,) = BestOfN().search(make(), [PROMPT], 5)
    footprint = world.footprint(True)
    room = sum(footprint.weights.values()) + 4 * footprint.row_bytes(15, 3)
    monkeypatch.setattr(memory, "available_bytes", lambda device: room)
    simulator = make()
    with pytest.raises(SotoError, match="Lower the budget"):
        Beam().search(simulator, [PROMPT], 64)
    assert simulator.ledger.prior_tokens == 0 and simulator.memory.batch(64) == 2
    assert BestOfN().search(simulator, [PROMPT], 5)[0].tokens == expected.tokens

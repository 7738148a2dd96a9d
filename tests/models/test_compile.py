"""Compiled graphs, CUDA graphs and the few shapes that they need. The compiler's front end runs on the CPU too."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_worlds import GOLDEN, Brightness

from soto_agents import Beam
from soto_env import Simulator
from soto_env.models import devices
from soto_env.models.flexar import stepping
from soto_env.models.flextok import load_flextok, vae
from soto_env.models.flextok.decoder import compile_block
from soto_env.protocols import Quality
from soto_env.worlds.flexar import FlexARWorld
from soto_env.worlds.janus import JanusWorld
from soto_env.worlds.registry import read_world_config

PROMPTS = ["a photo of a red car", "two dog"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
priors = pytest.mark.parametrize("name", ["flexar", "c2i", "janus"])
pytestmark = pytest.mark.usefixtures("offline")


class Backend:
    """Counts the graphs that it is given, refuses any that would wait for the device, and runs them as they are."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        assert not {"item", "tolist", "nonzero", "cpu"} & {str(node.target) for node in graph.graph.nodes}
        return graph.forward


class Rerun:
    """In place of a `GraphRecorder`: it too keeps the tensors that it first saw."""

    def record(self, work, example):
        return work


@pytest.fixture(autouse=True)
def _small_runs(monkeypatch):
    monkeypatch.setattr(stepping, "FIXED_POSITIONS", 4)


def fresh_world(downloads, name, device="cpu", dtype="bfloat16", **options):
    """A world that no other test shares."""
    config = read_world_config(downloads / name)
    config = config.model_copy(update={"options": config.options | options, "cuda_dtype": dtype})
    return (JanusWorld if name == "janus" else FlexARWorld)(config, device)


def logits_of_runs(world, name):
    """Runs of tokens before and after a fork. The cache from before it is extended again at the end."""
    prior, device = world.prior, world.device
    early = cache = prior.start(["1", "207"] if name == "c2i" else PROMPTS, 3)
    logits = []
    for step in range(8):
        if step == 4:
            early, cache = cache, cache[torch.tensor([1, 0, 1], device=device)]
        cache = prior.extend(cache, torch.arange(len(cache), device=device) + step)
        logits.append(prior.logits(cache))
    for _ in range(4):
        early = prior.extend(early, torch.arange(2, device=device))
    return torch.cat([*logits, prior.logits(early)])


def flow(model, lengths):
    device, generator = model.decoder.positions.device, torch.Generator().manual_seed(0)
    tokens = torch.arange(len(lengths) * model.max_length).view(len(lengths), -1)
    noise = torch.randn(1, *model.noise_shape, generator=generator)
    arguments = tokens, torch.tensor(lengths), noise, tokens[:, 0] * 0
    return model.sample(*(argument.to(device) for argument in arguments), Quality(2, 3.0, False))


@priors
def test_fixed_steps_change_no_logits(downloads, name):
    world = fresh_world(downloads, name)
    plain = logits_of_runs(world, name)
    world.prior.stepper.accelerate(Rerun())
    torch.testing.assert_close(logits_of_runs(world, name), plain, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error:Running without torch.compile")
@pytest.mark.parametrize(("name", "schedule"), [("flexar", [1, 6, 11, 16]), ("janus", [1, 5, 9])])
def test_the_token_step_is_one_graph_for_a_whole_search(downloads, name, schedule):
    world, backend = fresh_world(downloads, name), Backend()

    def search(width):
        simulator = Simulator(world, Brightness(), schedule=schedule, quality={"steps": 1}, coverage=1.0)
        return Beam(width=width, children=3).search(simulator, PROMPTS[:1], 100)[0].tokens

    plain = search(2), search(3)
    world.prior.stepper.accelerate(None, compile=True, backend=backend)
    assert (search(2), search(3)) == plain
    assert backend.graphs == 1


@pytest.mark.filterwarnings("error:Running without torch.compile")
@pytest.mark.parametrize("name", ["flextok-tiny", "gridtok-tiny"])
def test_the_decoders_block_is_one_graph_for_any_batch_and_length(name):
    model, backend = load_flextok(GOLDEN / name, dtype=torch.bfloat16, codec=object()), Backend()
    batches = [[model.max_length] * 2, [1], [3, 3, 3, 8], [model.max_length - 1] * 5]
    plain = [flow(model, lengths) for lengths in batches]
    model.decoder.run_block = compile_block(backend=backend)
    for lengths, expected in zip(batches, plain, strict=True):
        assert (flow(model, lengths) - expected).norm() < 0.02 * expected.norm()
    assert backend.graphs == 1


def test_a_whole_decoder_pass_is_one_graph():
    model, backend = load_flextok(GOLDEN / "flextok-tiny", dtype=torch.bfloat16, codec=object()), Backend()
    decoder, config = model.decoder, model.config
    condition = decoder.condition(torch.zeros(2, 3, len(config.levels)))
    arguments = torch.ones(2, config.patches, config.patch_dim), condition, model.timing(torch.ones(1))
    with torch.no_grad():
        assert torch.equal(torch.compile(decoder, fullgraph=True, backend=backend)(*arguments), decoder(*arguments))
    assert backend.graphs == 1


def test_without_a_compiler_the_function_runs_as_it_is():
    def broken(graph, inputs):
        raise RuntimeError("no Triton")

    double = devices.compile_graph(lambda x: 2 * x, backend=broken)
    with pytest.warns(UserWarning, match="no Triton") as warned:
        assert [double(torch.tensor(value)).item() for value in (1, 2)] == [2, 4]
    assert len(warned) == 1


@given(st.integers(1, 200))
def test_the_vae_sees_five_batch_sizes(count):
    sizes = vae.batch_sizes(count)
    assert sum(sizes) == count and set(sizes) <= {1, 2, 4, 8, 16} and len(sizes) <= count // 16 + 4


@pytest.mark.cuda
@needs_cuda
@priors
@pytest.mark.parametrize(
    ("dtype", "compiled", "error"), [("float32", False, 1e-4), ("bfloat16", False, 0.03), ("float32", True, 1e-4)]
)
@pytest.mark.filterwarnings("error:Running without torch.compile")
def test_cuda_graphs_change_no_logits(downloads, name, dtype, compiled, error):
    torch.compiler.reset()
    plain = logits_of_runs(fresh_world(downloads, name, "cuda", dtype, cuda_graphs=False), name)
    fast = logits_of_runs(fresh_world(downloads, name, "cuda", dtype, cuda_graphs=True, compile_prior=compiled), name)
    assert (fast - plain).norm() < error * plain.norm()


@pytest.mark.cuda
@needs_cuda
@pytest.mark.filterwarnings("error:Running without torch.compile")
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-3), ("bfloat16", 0.03)])
def test_the_compiled_decoder_agrees_with_the_cpu(downloads, dtype, error):
    torch.compiler.reset()
    expected = flow(fresh_world(downloads, "flexar").detokenizer, [1, 3, 3, 16])
    model = fresh_world(downloads, "flexar", "cuda", dtype, compile_decoder=True).detokenizer
    assert (flow(model, [1, 3, 3, 16]).cpu() - expected).norm() < error * expected.norm()

"""The benchmarks at toy size, and a whole search on a GPU against the CPU. No test looks at a time."""

from dataclasses import asdict, replace
from functools import partial

import pytest
import torch
from pretend_cuda import PretendCuda, on_cuda
from toy_world import toy_world

from benchmarks import __main__ as cli
from benchmarks import reference
from benchmarks.clock import Clock
from benchmarks.comparison import Comparison, Row
from benchmarks.estimate import count_work, estimate
from benchmarks.interfaces import Interfaces
from benchmarks.ours import Ours
from benchmarks.presets import PAPER, PRESETS, Search
from benchmarks.weights import write_weights
from soto_env.search import Simulator

TINY = PRESETS["tiny"]
CPU = Clock("cpu", 1)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights").resolve() / "tiny"
    write_weights(TINY.shapes, folder)
    return folder


@pytest.fixture(scope="module")
def ours(weights):
    return Ours(weights, "cpu")


def stand_in(side, change=lambda values: values):
    """`side` in the reference's place."""

    def call(method, *arguments):
        moved = [value.to(side.world.device) if isinstance(value, torch.Tensor) else value for value in arguments]
        return 1.0, {name: change(values.cpu()) for name, values in getattr(side, method)(*moved).items()}

    return call


def test_without_the_reference_its_column_is_empty(weights, capsys, monkeypatch):
    monkeypatch.setattr(reference, "PACKAGES", ("json", "no_such_package"))
    monkeypatch.setattr(Clock, "matmul_rate", lambda *_: 1e9)
    arguments = ["--preset", "tiny", "--device", "cpu", "--threads", str(torch.get_num_threads())]
    assert cli.main([*arguments, "--tables", "searches", "--weights", str(weights.parent)]) == 0
    printed = capsys.readouterr().out
    assert "finds no no_such_package." in printed
    for search in TINY.searches:
        (line,) = (line for line in printed.splitlines() if line.startswith(f"| {search} |"))
        assert line.endswith("|  |  |  |")


@pytest.mark.parametrize("arguments", [["--threads", "0"], ["--reference-python", "missing"], ["--device", "abacus"]])
def test_a_bad_flag_is_a_short_error(arguments, capsys):
    assert cli.main(arguments) == 2
    assert arguments[1] in capsys.readouterr().err


@pytest.mark.parametrize("error", [0, 1])
def test_every_row_notices_a_wrong_output(ours, error):
    comparison = Comparison(replace(TINY, probes=0), ours, stand_in(ours, lambda values: values + error), CPU)
    rows = [*comparison.parts().values(), comparison.search(TINY.searches[0])]
    assert [row.agrees for row in rows] == [not error] * 7


@pytest.mark.parametrize("search", [Search("lookahead", 2, 3, 2, (1, 4, 48), 1), *TINY.searches[::2]], ids=str)
def test_the_work_and_noise_that_are_counted_are_the_agents(ours, search, monkeypatch):
    noise, made, seen, sample = ours.noise_of(search), [], [], ours.tokenizer.sample

    def spy(tokens, lengths, start, index, quality):
        seen.extend(zip(lengths.tolist(), start[index], strict=True))
        return sample(tokens, lengths, start, index, quality)

    build = ours.simulator
    monkeypatch.setattr(ours.tokenizer, "sample", spy)
    monkeypatch.setattr(ours, "simulator", lambda **keywords: made.append(build(**keywords)) or made[0])
    ours.search(asdict(search), noise)
    work = count_work(search)
    assert ([length for length, _ in seen], made[0].ledger.prior_tokens) == (work.images, len(work.tokens))
    assert torch.equal(torch.stack([start for _, start in seen]), noise.expand(len(seen), -1, -1, -1))


def test_an_estimate_adds_up_the_parts():
    flow, pair = Row("", 4.0, 16.0, flops=2.0), Row("", 2.0, 4.0)
    parts = {"short flow": flow, "flow": flow, "vae": pair, "verifier": pair, "prior": Row("", 3.0, 70.0)}
    row = estimate(PAPER[2], replace(PRESETS["cpu"], scored=2), parts, lambda length: length / 256)
    # 50 images of 20 steps, a VAE and a verifier, and ten times the prior's 5 rows. A step takes 2 s and 32 / 8 s.
    assert (row.ours, row.theirs) == (50 * (20 * 2 + 1 + 1) + 30, 50 * (20 * 4 + 2 + 2) + 700)
    assert [len(count_work(search).images) for search in PAPER] == [410, 410, 50]


def test_the_interfaces_are_measured_and_left_as_they_were():
    world = toy_world()
    lines = dict(Interfaces(world, CPU, scale=1 / 256).lines())
    assert 0 < float(lines["Time outside the models: beam"].rstrip("%")) < 100
    assert len(lines) == 10
    assert not isinstance(world.detokenizer.decode, partial)


class CountReads(PretendCuda):
    reads = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        waits = ("cpu", "item", "tolist", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__")
        self.reads += getattr(func, "__name__", "") in waits and on_cuda(args[0])
        return super().__torch_function__(func, types, args, kwargs)


def test_on_a_device_no_token_or_flow_step_waits_for_it(weights, monkeypatch):
    monkeypatch.setattr(Simulator, "memory", Simulator(toy_world()).memory)
    with CountReads() as mode:
        side, reads = Ours(weights, "cuda"), []
        for length, steps in [(3, 1), (3, 1), (9, 3)]:
            search, before = Search("lookahead", 1, 2, length, (length, 2 * length), steps), mode.reads
            side.search(asdict(search), side.noise_of(search))
            reads.append(mode.reads - before)
    assert reads[1] == reads[2] > 0


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(weights, ours, monkeypatch):
    side = Ours(weights, "cuda")
    parts = Comparison(replace(TINY, probes=0), ours, stand_in(side), CPU).parts()
    for name, bound in {"short flow": 0.5, "flow": 0.5, "vae": 0.02, "verifier": 0.1}.items():  # In bfloat16.
        assert parts[name].differences[0][1] < bound

    # A whole search picks the same tokens only at full precision.
    exact = side.world.config.model_copy(update={"cuda_dtype": "float32"})
    monkeypatch.setattr("benchmarks.ours.load_world", lambda _, device: type(side.world)(exact, device))
    comparison = Comparison(TINY, ours, stand_in(Ours(weights, "cuda")), CPU)
    assert all(comparison.search(search).agrees for search in TINY.searches)

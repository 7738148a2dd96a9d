"""`make gpu`: the CUDA tests, `sprites` against the CPU, and full-size timings on random weights, as one table."""

import gc
import statistics
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, get_args

import torch
import tyro

from benchmarks.clock import Clock
from benchmarks.ours import quality
from benchmarks.presets import PRESETS, PROMPT
from benchmarks.random_worlds import JANUS_1B, JANUS_7B, RandomFlexAR, random_janus
from benchmarks.weights import write_verifier
from soto_agents import Beam, BestOfN
from soto_agents.base import MAX_BUDGET
from soto_env import Simulator, SotoError, Task
from soto_env.worlds.acceleration import Acceleration
from soto_env.worlds.registry import pick_device

Part = Literal["tests", "sprites", "flextok", "flexar", "verifier", "searches", "janus"]
Line = tuple[str, str]

ROOT = Path(__file__).resolve().parent.parent
PLAIN = Acceleration(cuda_graphs=False, compile_decoder=False)
FAST = Acceleration(cuda_graphs=True, compile_decoder=True)
TINY_JANUS = {"hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 48, "num_attention_heads": 2}
TINY_VQ = {"num_embeddings": 64, "latent_channels": 32, "base_channels": 32, "channel_multiplier": [1]}


class Parts:
    """A method for each `Part`, which yields its lines of the table."""

    def __init__(self, device: str, tiny: bool, folder: Path) -> None:
        self.clock, self.tiny, self.folder = Clock(device, torch.get_num_threads()), tiny, folder
        self.shapes = PRESETS["tiny" if tiny else "full"].shapes
        self.steps, self.width, self.children = (1, 2, 2) if tiny else (20, 5, 10)

    @cached_property
    def world(self) -> Any:
        return RandomFlexAR(self.shapes, self.clock.device)

    @cached_property
    def image_reward(self) -> Any:
        write_verifier(self.shapes, self.folder)
        return self.world.verifier({"name": "image-reward", "model": str(self.folder)})

    def tests(self) -> Iterator[Line]:
        command = [sys.executable, "-m", "pytest", "--quiet", "-m", "cuda"]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stdout + result.stderr)
        yield "CUDA tests", result.stdout.splitlines()[-1]

    def sprites(self) -> Iterator[Line]:
        prompts = [f"a photo of a {color} {thing}" for color in ("red", "blue") for thing in ("car", "dog", "kite")]
        seconds, answers = [], []
        for device in ("cpu", self.clock.device):
            search = partial(lambda on: Beam().search(Simulator(device=on), prompts, 4 if self.tiny else 64), device)
            answers.append(search())
            seconds.append(self.clock.time(search)[0])
        same = [abs(a.score - b.score) for a, b in zip(*answers, strict=True) if a.tokens == b.tokens]
        agreement = f"{len(same)} of {len(prompts)} answers equal, their scores within {max(same, default=0):.0e}"
        yield "`sprites` beam against the CPU", f"{agreement}; {seconds[1]:.2f} s against {seconds[0]:.2f} s"

    def flextok(self) -> Iterator[Line]:
        model, rows, device = self.world.detokenizer, self.world.config.micro_batch, self.clock.device
        rate = self.clock.matmul_rate(self.world.dtype)
        yield f"A large matrix product in {self.world.dtype}", f"{rate / 1e12:.0f} TFLOP/s"
        tokens = torch.randint(model.vocab_size, (rows, model.max_length), device=device)
        noise, own = torch.randn(rows, *model.noise_shape, device=device), torch.arange(rows, device=device)
        flow = partial(model.sample, tokens, noise=noise, noise_index=own, quality=quality(self.steps))
        for mode, options in [("plain", PLAIN), ("compiled", FAST)]:
            options.accelerate_decoder(model.decoder, self.world.device)
            first = self.clock.time(partial(flow, own * 0 + 1, quality=quality(1)))[0]
            yield f"FlexTok, {mode}: the first flow step", f"{first:.1f} s"
            for length in (8, model.max_length):
                self.clock.time(partial(flow, own * 0 + length, quality=quality(1)))
                seconds = self.clock.time(partial(flow, own * 0 + length))[0] / rows
                speed = (model.flops(length, quality(self.steps)) - model.codec.decode_flops) / seconds
                shown = (
                    f"{seconds * 1e3:.1f} ms an image; {speed / 1e12:.0f} TFLOP/s, {speed / rate:.0%} of that product"
                )
                yield f"FlexTok, {mode}: {self.steps} flow steps, {rows} prefixes of {length} tokens", shown
        yield "FlexTok: VAE", f"{self._median(partial(model.codec.decode, noise)) / rows * 1e3:.1f} ms an image"

    def flexar(self) -> Iterator[Line]:
        yield from self._token_steps("FlexAR-3B", self.world)

    def verifier(self) -> Iterator[Line]:
        images = torch.rand(self.world.config.micro_batch, 3, 256, 256, device=self.clock.device)
        seconds = self._median(partial(self.image_reward.score, images, [Task(PROMPT)] * len(images)))
        yield "ImageReward", f"{seconds / len(images) * 1e3:.1f} ms an image"

    def searches(self) -> Iterator[Line]:
        FAST.accelerate_decoder(self.world.detokenizer.decoder, self.world.device)
        yield from self._searches("FlexAR-3B", self.world, quality=quality(self.steps))

    def janus(self) -> Iterator[Line]:
        sizes = {"Janus": TINY_JANUS} if self.tiny else {"Janus-Pro-1B": JANUS_1B, "Janus-Pro-7B": JANUS_7B}
        for name, text in sizes.items():
            world = random_janus(text, TINY_VQ if self.tiny else {}, self.folder / name, self.clock.device)
            yield from self._token_steps(name, world)
            if text is not JANUS_7B:
                yield from self._searches(name, world)

    def _median(self, work: Callable[[], object]) -> float:
        """Time `work` three times, after a first run that is not counted."""
        self.clock.time(work)
        return statistics.median(self.clock.time(work)[0] for _ in range(3))

    def _token_steps(self, name: str, world: Any) -> Iterator[Line]:
        simulator, count = Simulator(world, self.image_reward), 4 if self.tiny else 128
        for rows in (self.width, self.width * self.children):
            roots, times = simulator.start([PROMPT] * rows), []
            for options in (PLAIN, FAST):
                options.accelerate_prior(world.prior.stepper, world.device)
                simulator.extend(roots, 4)
                times.append(self.clock.time(partial(simulator.extend, roots, count))[0] / count * 1e3)
            shown = f"{times[0]:.1f} ms a token; {times[1]:.1f} ms with CUDA graphs"
            yield f"{name}: {count} tokens for {rows} rows, with guidance", shown

    def _searches(self, name: str, world: Any, **keywords: Any) -> Iterator[Line]:
        """The paper's searches, with `FAST`, after a small one that is not timed."""
        FAST.accelerate_prior(world.prior.stepper, world.device)
        BestOfN(samples=2).search(Simulator(world, self.image_reward, **keywords), [PROMPT], MAX_BUDGET)
        pool = self.width * self.children
        agents = {
            f"beam {self.width} x {self.children}": Beam(width=self.width, children=self.children),
            f"best-of-{pool}": BestOfN(samples=pool),
        }
        for title, agent in agents.items():
            simulator = Simulator(world, self.image_reward, coverage=1.0, **keywords)
            seconds = self.clock.time(partial(agent.search, simulator, [PROMPT], MAX_BUDGET))[0]
            images = simulator.ledger.verifier_images
            yield f"{name}: {title}", f"{seconds:.1f} s; {seconds / images:.3f} s for each of {images} candidates"


@dataclass(frozen=True)
class Gpu:
    """Check and time this package on a GPU. Exits 1 if a part fails; the others still run.

    Attributes:
        parts: What to run.
        device: The GPU.
        tiny: Use toy sizes, only to try the set-up.
    """

    parts: tuple[Part, ...] = get_args(Part)
    device: str = "cuda"
    tiny: bool = False

    def run(self) -> int:
        device, failed = pick_device(self.device), False
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
        print(f"| {hardware}, torch {torch.__version__} | Measured |\n|---|---|")
        with TemporaryDirectory() as folder:
            parts = Parts(str(device), self.tiny, Path(folder))
            for part in self.parts:
                try:
                    for line in getattr(parts, part)():
                        print(f"| {' | '.join(line)} |", flush=True)
                except Exception:
                    traceback.print_exc()
                    print(f"| {part} | Failed |", flush=True)
                    failed = True
                gc.collect()
        return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(tyro.cli(Gpu, prog="python -m benchmarks.gpu").run())
    except SotoError as error:
        print(f"benchmarks: {error}", file=sys.stderr)
        sys.exit(2)

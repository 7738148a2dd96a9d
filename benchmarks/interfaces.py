"""The speed and memory of the envs, the SB3 adapter and the agents."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import gymnasium
import numpy as np

import soto_env
from benchmarks.clock import Clock
from soto_agents import Beam, BestOfN
from soto_env.protocols import Quality

ROWS, MANY_ROWS, SYNC_ROWS = 256, 4096, 16
ENV_ID = "SoTo/Tokens-v0"

Line = tuple[str, str]


class Interfaces:
    """`scale` shrinks the counts of rows and of calls, to try the set-up."""

    def __init__(self, world: Any, clock: Clock, scale: float = 1) -> None:
        self.world, self.clock, self.scale = soto_env.load_world(world, clock.device), clock, scale
        self.rows = self._scaled(ROWS)

    def lines(self) -> Iterator[Line]:
        """Peaks of memory are the process's, so the runs come in the order of their need."""
        yield self._long_run(self._scaled(1_000_000 * self.scale))
        native, single = self._rate(self.rows, 2), self._rate(self._scaled(SYNC_ROWS), 2, vectorization_mode="sync")
        yield f"Native vector env, {self.rows} rows, a decode every step", f"{native:,.0f} steps/s"
        yield "`SyncVectorEnv`", f"{single:,.0f} steps/s; native is {native / single:.1f}x"
        yield from self._overheads()
        many = self._scaled(MANY_ROWS)
        yield f"Native vector env, {many:,} rows", f"{self._rate(many, 1):,.0f} steps/s; peak {_peak():.2f} GB"
        yield "`import soto_env`", self._start_up("import soto_env")
        yield "`soto --help`", self._start_up("from soto_agents.cli import main; main(['--help'])")

    def _scaled(self, count: float) -> int:
        return max(round(count * self.scale), 1)

    def _env(self, rows: int, **keywords: Any) -> Any:
        env = gymnasium.make_vec(ENV_ID, rows, world=self.world, **keywords)
        env.reset(seed=0)
        env.action_space.seed(0)
        return env

    def _rate(self, rows: int, episodes: int, **keywords: Any) -> float:
        """Whole episodes with their resets, in which every step counted is a move."""
        same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        env = self._env(rows, **keywords, **({"vector_kwargs": same_step} if keywords else same_step))
        steps = episodes * len(soto_env.Simulator(self.world).schedule)
        return rows * steps / self.clock.time(partial(_play, env, steps))[0]

    def _long_run(self, steps: int) -> Line:
        """To be quick, each step adds one token, and each episode has one decode of one flow step."""
        env = self._env(self.rows, schedule="single", reward="final", quality=Quality(1, 1.0, False))
        calls, peaks = -(-steps // (4 * self.rows)), []
        for _ in range(4):
            _play(env, calls)
            peaks.append(f"{_peak():.2f}")
        return f"Peak memory after each quarter of {steps:,} steps", f"{', '.join(peaks)} GB"

    def _overheads(self) -> Iterator[Line]:
        env, adapter = self._env(self.rows), soto_env.make_sb3_env(self.rows, seed=0, world=self.world)
        adapter.reset()
        steps, tasks = len(env.schedule), env.tasks[: self._scaled(16)]
        runs: dict[str, Callable[[], Any]] = {
            "vector env": partial(_play, env, steps + 1),
            "SB3 adapter": lambda: [adapter.step(np.zeros(self.rows, int)) for _ in range(steps)],
            "beam": lambda: Beam().search(soto_env.Simulator(self.world), tasks, 64),
            "best-of-N": lambda: BestOfN().search(soto_env.Simulator(self.world), tasks, 64),
        }
        for name, run in runs.items():
            yield f"Time outside the models: {name}", f"{self._outside_models(run):.1%}"

    def _outside_models(self, run: Callable[[], Any]) -> float:
        inside = []

        def timed(method: Callable[..., Any], *arguments: Any) -> Any:
            start = self.clock.now()
            result = method(*arguments)
            inside.append(self.clock.now() - start)
            return result

        world = self.world
        methods = [(world.detokenizer, "decode"), (world.verifier(), "score")]
        with ExitStack() as stack:
            for model, name in [*methods, *((world.prior, name) for name in ("start", "extend", "logits"))]:
                stack.enter_context(mock.patch.object(model, name, partial(timed, getattr(model, name))))
            seconds = self.clock.time(run)[0]
        return 1 - sum(inside) / seconds

    def _start_up(self, code: str) -> str:
        def now() -> float:
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) if self.clock.counts_cpu else time.time()

        times = []
        for _ in range(self._scaled(3)):
            start = now()
            subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
            times.append(now() - start)
        return f"{min(times):.2f} s"


def _play(env: Any, steps: int) -> None:
    for _ in range(steps):
        env.step(env.action_space.sample())


def _peak() -> float:
    """Return the most memory that this process has held, in GB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9

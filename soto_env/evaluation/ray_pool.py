"""Run batches on Ray actors, each of which loads the models once. Only the caller writes the run's folder."""

import math
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from soto_env.errors import SotoError
from soto_env.evaluation.ray_cluster import connected
from soto_env.evaluation.run_writer import Finished, changed_model
from soto_env.evaluation.runner import Batch, Evaluator, Loaded
from soto_env.tasks import Task

MAX_DEATHS = 3
MAX_WORKERS = 1024

MakeEvaluator = Callable[[str], Evaluator]
"""Builds an evaluator on a device. It is sent to the workers, so it holds settings and no model."""


class Worker:
    """The actor."""

    def load(self, make: MakeEvaluator, device: str, folder: Path, tasks: Sequence[Task]) -> Loaded:
        with suppress(OSError):  # Relative paths in the settings work wherever the caller's folder is shared.
            os.chdir(folder)
        self._evaluator = make(device)
        return self._evaluator.load(tasks)

    def run(self, batch: Batch) -> list[Finished]:
        return self._evaluator.run(batch)


class RayPool:
    """Gives each worker one batch at a time, so that a dead one's batch goes to the next that is free.

    Ray's own retries would wait for that very actor, which never returns if its machine is gone.
    """

    def __init__(self, make: MakeEvaluator, device: str | None, workers: int | None, local: bool) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._device, self._size, resources = plan_workers(nodes, device, workers, local)
        self._make, self._actor = make, ray.remote(**resources)(Worker)
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, int | None]] = {}  # A worker, and its batch's number or None while it loads.
        self._queue: deque[int] = deque()
        self._deaths: Counter[int | None] = Counter()
        self._loaded: Loaded | None = None

    def load(self, tasks: Sequence[Task]) -> Loaded:
        """Start the workers, and wait for the first. The others join in when they are ready."""
        self._tasks = ray.put(tasks)
        for _ in range(self._size):
            self._hire()
        while self._loaded is None:
            self._collect()
        return self._loaded

    def map(self, batches: Sequence[Batch]) -> Iterator[list[Finished]]:
        self._queue.extend(range(len(batches)))
        remaining = len(batches)
        while remaining:
            while self._queue and self._idle:
                worker, number = self._idle.pop(), self._queue.popleft()
                self._busy[worker.run.remote(batches[number])] = worker, number
            if finished := self._collect():
                remaining -= 1
                yield finished

    def close(self) -> None:
        for worker in self._idle + [worker for worker, _ in self._busy.values()]:
            ray.kill(worker)

    def _hire(self) -> None:
        worker: Any = self._actor.remote()
        self._busy[worker.load.remote(self._make, self._device, Path.cwd(), self._tasks)] = worker, None

    def _collect(self) -> list[Finished]:
        """Wait for one worker to load, to finish its batch or to die."""
        (reference,), _ = ray.wait(list(self._busy))
        worker, number = self._busy.pop(reference)
        try:
            value = ray.get(reference)
        except RayTaskError as error:
            ray.kill(worker)
            if isinstance(error.cause, SotoError | OSError):
                raise error.cause from None
            raise
        except RayError as error:
            self._replace(worker, number, error)
            return []
        self._idle.append(worker)
        if number is not None:
            return value
        self._loaded = self._loaded or value
        if name := changed_model(self._loaded.models, value.models):
            raise SotoError(f"The workers have different weights or precision in their {name}.")
        return []

    def _replace(self, worker: Any, number: int | None, error: RayError) -> None:
        ray.kill(worker)
        self._deaths[number] += 1
        if self._deaths[number] >= MAX_DEATHS * (self._size if number is None else 1):
            raise SotoError(
                f"{self._deaths[number]} workers died {'while loading' if number is None else 'on the same tasks'} "
                f"({type(error).__name__}), perhaps for lack of memory. Finished tasks are kept."
            ) from error
        print("A worker died. Another takes over its tasks.", file=sys.stderr)
        if number is not None:
            self._queue.appendleft(number)
        self._hire()


@contextmanager
def ray_pool(make: MakeEvaluator, device: str | None, workers: int | None, address: str | None) -> Iterator[RayPool]:
    """Yield a pool on the cluster at `address`, or else on a Ray of its own."""
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise SotoError(f"The number of workers must be from 1 to {MAX_WORKERS:,}, got {workers}.")
    if device and device.startswith("cuda:"):
        raise SotoError("Each worker gets a GPU of its own. Use the device 'cuda', and CUDA_VISIBLE_DEVICES to choose.")
    with connected(address, workers):
        pool = RayPool(make, device, workers, local=address is None)
        try:
            yield pool
        finally:
            pool.close()


def plan_workers(
    nodes: Sequence[dict[str, float]], device: str | None, workers: int | None, local: bool
) -> tuple[str, int, dict[str, Any]]:
    """Return the workers' device, number and resources: by default one for each GPU, or else for each node."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    device = device or ("cuda" if gpus else "cpu")
    if device == "cuda":
        if not gpus or (local and (workers or 1) > gpus):  # A cluster may still grow.
            raise SotoError(f"Each worker needs a GPU, and Ray has {gpus}. Use fewer workers, or the device 'cpu'.")
        return device, workers or gpus, {"num_cpus": 1, "num_gpus": 1}
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    workers = workers or len(cores)
    # Ray gives an actor as many threads as it has CPUs.
    return device, workers, {"num_cpus": max(min(cores) // math.ceil(workers / len(cores)), 1)}

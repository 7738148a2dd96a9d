"""Share batches among workers, each of which loads the models once. Only the caller writes the run's folder."""

import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from soto_env.errors import SotoError
from soto_env.evaluation.batches import Batch
from soto_env.evaluation.run_writer import Finished, changed_model
from soto_env.evaluation.runner import Evaluator, Loaded
from soto_env.tasks import Task

MAX_DEATHS = 3

MakeEvaluator = Callable[[str | None], Evaluator]
"""Builds an evaluator on a device. It is sent to the workers, so it holds settings and no model."""


class WorkerDiedError(Exception):
    """A worker's process ended, or its machine is gone."""


class Host:
    """What runs inside a worker."""

    def load(self, make: MakeEvaluator, device: str, folder: Path, tasks: Sequence[Task]) -> Loaded:
        with suppress(OSError):  # Relative paths in the settings work wherever the caller's folder is shared.
            os.chdir(folder)
        self._evaluator = make(device)
        return self._evaluator.load(tasks)

    def run(self, batch: Batch) -> list[Finished]:
        return self._evaluator.run(batch)


class Worker(Protocol):
    """A `Host` in another process."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Call one of the host's methods and wait for the result, or raise `WorkerDiedError`."""

    def stop(self) -> None:
        """End the process, and with it any call under way."""


class _Call(NamedTuple):
    """A call under way. `batch` is a batch's number, or None while the worker loads the evaluator of `run`."""

    slot: int
    run: int
    batch: int | None


class WorkerPool:
    """Gives each worker one batch at a time, so that a dead one's batch goes to the next that is free.

    `start_worker` is called with a slot from 0 to `size` - 1. A dead worker's replacement takes its slot. The pool
    can do one run after another, and its workers keep their models in between.
    """

    def __init__(self, device: str, size: int, start_worker: Callable[[int], Worker]) -> None:
        self._device, self._size, self._start_worker = device, size, start_worker
        self._threads = ThreadPoolExecutor(size)
        self._workers: dict[int, Worker] = {}
        self._idle: list[int] = []
        self._busy: dict[Future, _Call] = {}
        self._queue: deque[int] = deque()
        self._deaths: Counter[int | None] = Counter()
        self._loaded: Loaded | None = None
        self._run = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._workers.values():
            worker.stop()
        self._threads.shutdown()

    def load(self, make: MakeEvaluator, tasks: Sequence[Task], batches: int) -> Loaded:
        """Start a worker for each of `batches` at most, and wait for the first. The others join in when ready."""
        self._make, self._tasks, self._loaded, self._deaths = make, tasks, None, Counter()
        self._run += 1
        while self._idle:
            self._load(self._idle.pop())
        for slot in range(len(self._workers), min(self._size, max(batches, 1))):
            self._start(slot)
        while self._loaded is None:
            self._collect()
        return self._loaded

    def map(self, batches: Sequence[Batch]) -> Iterator[list[Finished]]:
        self._queue.extend(range(len(batches)))
        remaining = len(batches)
        while remaining:
            while self._queue and self._idle:
                slot, number = self._idle.pop(), self._queue.popleft()
                self._submit(slot, number, "run", batches[number])
            if finished := self._collect():
                remaining -= 1
                yield finished

    def _start(self, slot: int) -> None:
        self._workers[slot] = self._start_worker(slot)
        self._load(slot)

    def _load(self, slot: int) -> None:
        self._submit(slot, None, "load", self._make, self._device, Path.cwd(), self._tasks)

    def _submit(self, slot: int, number: int | None, method: str, *arguments: Any) -> None:
        self._busy[self._threads.submit(self._workers[slot].call, method, *arguments)] = _Call(slot, self._run, number)

    def _collect(self) -> list[Finished]:
        """Wait for one worker to load, to finish its batch or to die."""
        future = wait(self._busy, return_when=FIRST_COMPLETED).done.pop()
        slot, run, number = self._busy.pop(future)
        try:
            value = future.result()
        except WorkerDiedError as error:
            self._replace(slot, number, error)
            return []
        if run < self._run:  # It was still loading when the others finished that run.
            self._load(slot)
            return []
        self._idle.append(slot)
        if number is not None:
            return value
        self._loaded = self._loaded or value
        if name := changed_model(self._loaded.models, value.models):
            raise SotoError(f"The workers have different weights or precision in their {name}.")
        return []

    def _replace(self, slot: int, number: int | None, error: WorkerDiedError) -> None:
        self._workers[slot].stop()
        self._deaths[number] += 1
        if self._deaths[number] >= MAX_DEATHS * (len(self._workers) if number is None else 1):
            raise SotoError(
                f"{self._deaths[number]} workers died {'while loading' if number is None else 'on the same tasks'} "
                f"({error}), perhaps for lack of memory. Finished tasks are kept."
            ) from error
        print("A worker died. Another takes over its tasks.", file=sys.stderr)
        if number is not None:
            self._queue.appendleft(number)
        self._start(slot)

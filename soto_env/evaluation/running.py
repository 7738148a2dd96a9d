"""Run or resume an evaluation into a folder, in this process or on a pool of workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from soto_env.errors import SotoError
from soto_env.evaluation.batches import Batch
from soto_env.evaluation.local_pool import local_pool
from soto_env.evaluation.pool import MakeEvaluator
from soto_env.evaluation.run_folder import Manifest, Run
from soto_env.evaluation.run_writer import Finished, RunWriter
from soto_env.evaluation.runner import Loaded
from soto_env.tasks import Task

MAX_WORKERS = 1024

Progress = Callable[[int, int], object]
"""Called with the number of finished searches and of all searches: at the start, and after each batch."""


class Pool(Protocol):
    """Where batches run."""

    def load(self, make: MakeEvaluator, tasks: Sequence[Task], batches: int) -> Loaded:
        """Check the tasks and load the models, for a run of so many batches."""

    def map(self, batches: Sequence[Batch]) -> Iterator[list[Finished]]:
        """Yield each batch's results as it finishes, in any order."""


class InProcess:
    """The pool of a run without workers."""

    def __init__(self, device: str | None) -> None:
        self._device = device

    def load(self, make: MakeEvaluator, tasks: Sequence[Task], batches: int) -> Loaded:
        self._evaluator = make(self._device)
        return self._evaluator.load(tasks)

    def map(self, batches: Sequence[Batch]) -> Iterator[list[Finished]]:
        return map(self._evaluator.run, batches)


def open_pool(device: str | None, workers: int | None, ray: str | None) -> AbstractContextManager[Pool]:
    """Return the Ray cluster at the address `ray`, or else local `workers`, or else this process."""
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise SotoError(f"The number of workers must be from 1 to {MAX_WORKERS:,}, got {workers}.")
    if ray is None:
        return nullcontext(InProcess(device)) if workers is None else local_pool(device, workers)
    if find_spec("ray") is None:
        raise SotoError("A cluster needs Ray: pip install 'soto-env[ray]'. On one machine, --workers needs nothing.")
    from soto_env.evaluation.ray_pool import ray_pool

    return ray_pool(device, workers, ray)


def complete_run(
    folder: Path,
    manifest: Manifest,
    batches: Sequence[Batch],
    make: MakeEvaluator,
    pool: Pool,
    progress: Progress | None = None,
) -> Run:
    """Do the batches that the folder lacks. One that was cut short is done again whole, and its new tasks added."""
    report = progress or (lambda done, total: None)
    tasks = [task for batch in batches if batch.sample == 0 for task in batch.tasks.values()]
    with RunWriter(folder, manifest) as writer:
        loaded = pool.load(make, tasks, len(batches))
        writer.start(loaded.judge, loaded.models)
        report(len(writer.done), manifest.tasks)
        for finished in pool.map([batch for batch in batches if not writer.done.issuperset(batch.keys)]):
            writer.add(finished)
            report(len(writer.done), manifest.tasks)
        return writer.finish()

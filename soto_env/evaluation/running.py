"""Run or resume an evaluation into a folder, in this process or on a pool of workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from soto_env.evaluation.run_folder import Manifest, Run
from soto_env.evaluation.run_writer import Finished, RunWriter
from soto_env.evaluation.runner import Batch, Evaluator, Loaded
from soto_env.tasks import Task

Progress = Callable[[int, int], object]
"""Called with the number of finished tasks and of all tasks: at the start, and after each batch."""


class Pool(Protocol):
    """Where batches run."""

    def load(self, tasks: Sequence[Task]) -> Loaded:
        """Check the tasks and load the models."""

    def map(self, batches: Sequence[Batch]) -> Iterator[list[Finished]]:
        """Yield each batch's results as it finishes, in any order."""


class InProcess:
    """The pool of a run without workers."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def load(self, tasks: Sequence[Task]) -> Loaded:
        return self._evaluator.load(tasks)

    def map(self, batches: Sequence[Batch]) -> Iterator[list[Finished]]:
        return map(self._evaluator.run, batches)


def complete_run(
    folder: Path,
    manifest: Manifest,
    batches: Sequence[Batch],
    pool: AbstractContextManager[Pool],
    progress: Progress | None = None,
) -> Run:
    """Do the batches that the folder lacks. One that was cut short is done again whole, and its new tasks added."""
    report = progress or (lambda done, total: None)
    with RunWriter(folder, manifest) as writer:
        with pool as workers:
            loaded = workers.load([task for batch in batches for task in batch.values()])
            writer.start(loaded.judge, loaded.models)
            report(len(writer.done), manifest.tasks)
            for finished in workers.map([batch for batch in batches if not writer.done.issuperset(batch)]):
                writer.add(finished)
                report(len(writer.done), manifest.tasks)
        return writer.finish()

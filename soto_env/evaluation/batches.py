"""Which searches of a run go together, and under which seed."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from soto_env.randomness import prompt_key
from soto_env.tasks import Task

MAX_BATCH = 64  # Larger batches would gain little, leave workers idle, and lose more to a crash.

Key = tuple[int, int]
"""A task's position in the prompt list, and the number of one of its samples."""


@dataclass(frozen=True)
class Batch:
    """One sample of some tasks, which are given by their position in the prompt list."""

    tasks: Mapping[int, Task]
    seed: int
    sample: int = 0

    @property
    def keys(self) -> list[Key]:
        return [(index, self.sample) for index in self.tasks]


def plan_batches(
    tasks: Sequence[Task], chosen: Collection[int], seed: int, samples: int, max_rows: int, budget: float
) -> list[Batch]:
    """Return the batches of the `chosen` tasks, for each sample in turn.

    Each repeat of a prompt gets a seed of its own, since one seed and prompt always give one image.
    """
    seen: Counter[int] = Counter()
    by_repeat: dict[int, dict[int, Task]] = defaultdict(dict)
    for index, task in enumerate(tasks):
        key = prompt_key(task.prompt)
        if index in chosen:
            by_repeat[seen[key]][index] = task
        seen[key] += 1
    parts = [(repeat, part) for repeat, alike in by_repeat.items() for part in split_batches(alike, max_rows, budget)]
    return [
        Batch(part, _repeat_seed(sample_seed(seed, samples, sample), repeat), sample)
        for sample in range(samples)
        for repeat, part in parts
    ]


def split_batches(tasks: Mapping[int, Task], max_rows: int, budget: float) -> list[dict[int, Task]]:
    """Split tasks by the settings alone, so that no resume or worker changes how a float is rounded."""
    size, items = max(min(int(max_rows / budget), MAX_BATCH), 1), list(tasks.items())
    return [dict(items[start : start + size]) for start in range(0, len(items), size)]


def sample_seed(seed: int, samples: int, sample: int) -> int:
    """Return a sample's seed. Four samples take the seeds 0 to 3 in a run of seed 0, and 4 to 7 in one of seed 1."""
    return seed * samples + sample


def _repeat_seed(seed: int, repeat: int) -> int:
    if not repeat:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {repeat}".encode(), digest_size=6).digest())

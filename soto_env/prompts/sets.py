"""Tasks from a list, a file or a named set."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from pathlib import Path
from random import Random

from soto_env.errors import SotoError, suggest
from soto_env.files import user_path
from soto_env.prompts import benchmarks, cifar
from soto_env.prompts.files import READERS, gather, read_folder
from soto_env.tasks import Task

SPRITES_SETS = ("sprites-train", "sprites-test", "sprites-hard", "sprites-novel")

Prompts = str | Path | Sequence[str | Task]


def load_tasks(prompts: Prompts) -> Sequence[Task]:
    """Return the tasks of a list, a named set, a prompt file or folder, or a local copy of a benchmark."""
    if not isinstance(prompts, str | Path | Iterable):
        raise SotoError(f"Prompts must be a list, a file or a named set, got {prompts!r:.80}.")
    if not isinstance(prompts, str | Path):
        return [task if isinstance(task, Task) else Task(task) for task in prompts]
    if prompts in cifar.SETS:
        return cifar.prompt_set(str(prompts))
    if prompts in SPRITES_SETS:
        from soto_env.worlds.sprites.prompt_sets import prompt_set

        return prompt_set(str(prompts))
    path = benchmarks.fetch(benchmarks.NAMES[str(prompts)]) if prompts in benchmarks.NAMES else user_path(prompts)
    if prompts and path.is_dir():
        root = benchmarks.find_dreambench(path)
        return gather(path, benchmarks.read_dreambench(root) if root else read_folder(path))
    read = benchmarks.read_coco if benchmarks.is_coco(path) else READERS.get(path.suffix.lower())
    if read is None:
        nearest = suggest(path.name.lower(), [*SPRITES_SETS, *cifar.SETS, *benchmarks.NAMES])
        raise SotoError(
            "Prompts must be a .txt, .csv, .tsv, .json or .jsonl file, a folder or a named set, "
            f"got {str(prompts)!r:.80}. Nearest sets: {nearest}."
        )
    tasks = gather(path, read(path))
    return tasks[: benchmarks.COCO_PROMPTS] if path.name in benchmarks.COCO_FILES and prompts != "coco-all" else tasks


def tag_of(task: Task) -> str | None:
    """Return a task's GenEval tag or other category."""
    return task.tag or (task.record.tag if task.record else None)


def limit_tasks(tasks: Sequence[Task], limit: int | None) -> dict[int, Task]:
    """Return a fair sample of at most `limit` tasks, by position.

    Each tag gets its share of the sample, and so does each reference image within a tag. The choice is random
    otherwise, but the same in every run, and a smaller limit gives a subset of a larger one.
    """
    rng = Random(0)  # Only `random()` is promised to give the same numbers in every version of Python.
    order = sorted(range(len(tasks)), key=lambda _: rng.random())
    order = _spread(order, [(tag_of(task), task.reference) for task in tasks], rng)
    order = _spread(order, [tag_of(task) for task in tasks], rng)
    return {index: tasks[index] for index in sorted(order[:limit])}


def _spread(indices: Iterable[int], groups: Sequence[Hashable], rng: Random) -> list[int]:
    """Reorder indices so that each group's members lie at even steps, from a random start."""
    sizes, places = Counter(groups), {}
    steps = {group: count(rng.random()) for group in sizes}
    for index in indices:
        places[index] = next(steps[groups[index]]) / sizes[groups[index]]
    return sorted(places, key=places.__getitem__)

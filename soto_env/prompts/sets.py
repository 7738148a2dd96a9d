"""Tasks from a list, a file or a named set."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from soto_env.errors import SotoError, suggest
from soto_env.prompts import benchmarks
from soto_env.prompts.files import READERS, gather
from soto_env.tasks import Task

SPRITES_SETS = ("sprites-train", "sprites-test", "sprites-hard")

Prompts = str | Path | Sequence[str | Task]


def load_tasks(prompts: Prompts) -> Sequence[Task]:
    """Return the tasks of a list, a named set, a prompt file, or a local copy of a benchmark."""
    if not isinstance(prompts, str | Path | Iterable):
        raise SotoError(f"Prompts must be a list, a file or a named set, got {prompts!r:.80}.")
    if not isinstance(prompts, str | Path):
        return [task if isinstance(task, Task) else Task(task) for task in prompts]
    if prompts in SPRITES_SETS:
        from soto_env.worlds.sprites.prompt_sets import prompt_set

        return prompt_set(str(prompts))
    path = benchmarks.fetch(str(prompts)) if prompts in benchmarks.SOURCES else Path(prompts).expanduser()
    readers = READERS | {".json": benchmarks.read_coco, ".zip": benchmarks.read_coco}
    read = benchmarks.read_dreambench if prompts and path.is_dir() else readers.get(path.suffix.lower())
    if read is None:
        raise SotoError(
            f"Prompts must be a .txt, .csv, .tsv or .jsonl file, or a named set, got {str(prompts)!r:.80}. "
            f"Nearest sets: {suggest(path.name.lower(), [*SPRITES_SETS, *benchmarks.SOURCES])}."
        )
    return gather(path, read(path))


def tag_of(task: Task) -> str | None:
    """Return a task's GenEval tag or other category."""
    return task.tag or (task.record.tag if task.record else None)


def limit_tasks(tasks: Sequence[Task], limit: int | None) -> dict[int, Task]:
    """Keep at most `limit` tasks, by position. Tags take turns, and so do the reference images within a tag."""
    order = _take_turns(range(len(tasks)), [(tag_of(task), task.reference) for task in tasks])
    order = _take_turns(order, [tag_of(task) for task in tasks])
    return {index: tasks[index] for index in sorted(order[:limit])}


def _take_turns(indices: Iterable[int], groups: Sequence[Hashable]) -> list[int]:
    """Reorder indices: the first of each group, then the second, and so on."""
    seen: Counter[Hashable] = Counter()
    turns = {}
    for index in indices:
        turns[index] = seen[groups[index]]
        seen[groups[index]] += 1
    return sorted(turns, key=turns.__getitem__)

"""Tasks from a list, a file or a named set."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from soto_env.errors import SotoError, suggest
from soto_env.tasks import Task

NAMED_SETS = ("sprites-train", "sprites-test", "sprites-hard")

Prompts = str | Path | Sequence[str | Task]


def load_tasks(prompts: Prompts) -> Sequence[Task]:
    """Return the tasks of a named set, a .txt file of one prompt a line, a GenEval .jsonl file, or a list."""
    if not isinstance(prompts, str | Path):
        return [task if isinstance(task, Task) else Task(task) for task in prompts]
    if prompts in NAMED_SETS:
        from soto_env.worlds.sprites.prompt_sets import prompt_set

        return prompt_set(str(prompts))
    path = Path(prompts)
    if path.suffix.lower() not in (".txt", ".jsonl"):
        raise SotoError(
            f"Prompts must be a list, a .txt or .jsonl file, or a named set, got {str(prompts)!r:.80}. "
            f"The sets are {suggest(path.name, NAMED_SETS)}."
        )
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise SotoError(f"Cannot read {path} as UTF-8 text: {error}") from error
    tasks = [_parse(line.strip(), path, number) for number, line in enumerate(lines, 1) if line.strip()]
    if not tasks:
        raise SotoError(f"{path} holds no prompts.")
    return tasks


def tag_of(task: Task) -> str | None:
    """Return a task's GenEval tag or other category."""
    return task.record.tag if task.record else None


def limit_tasks(tasks: Sequence[Task], limit: int | None) -> dict[int, Task]:
    """Keep at most `limit` tasks, by position: the first of each tag, then the second, and so on."""
    seen: dict[str | None, int] = defaultdict(int)
    turns = []
    for task in tasks:
        turns.append(seen[tag_of(task)])
        seen[tag_of(task)] += 1
    return {index: tasks[index] for index in sorted(sorted(range(len(tasks)), key=turns.__getitem__)[:limit])}


def _parse(line: str, path: Path, number: int) -> Task:
    if path.suffix.lower() == ".txt":
        return Task(line)
    from soto_env.evaluation.geneval import record_from_json

    try:
        entry = json.loads(line)
        if not isinstance(entry, dict) or not isinstance(entry.get("prompt"), str):
            raise SotoError('Expected an object with a "prompt".')
        return Task(entry["prompt"], record_from_json(entry) if "include" in entry else None)
    except ValueError as error:
        raise SotoError(f"{path}, line {number}: {error}") from error

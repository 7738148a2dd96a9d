"""Copy a run's images into the folder layout that GenEval's official evaluator reads."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from soto_env.errors import SotoError
from soto_env.evaluation.batches import Key, sample_seed
from soto_env.evaluation.run_folder import Run, image_path
from soto_env.files import user_path, write_whole
from soto_env.geneval import record_to_json
from soto_env.tasks import Task

Export = tuple[Path, bytes | Path]
"""A file of the export, with its contents or the run's image that it copies."""


def export_geneval(run: Run, folder: str | Path) -> None:
    """Write `INDEX/metadata.jsonl` and `INDEX/samples/SEED.png`, so that runs with other seeds can join them.

    Nothing is written if the folder holds other prompts, or other images for these seeds.
    """
    files = [file for result in run.results() for file in _files(run, user_path(folder), result.key, result.task)]
    _check(files)
    for path, source in files:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, [_contents(source)])


def check_export(run: Run, tasks: Mapping[int, Task], folder: Path) -> None:
    """Refuse, before a run has begun or finished, an export of its prepared `tasks` that would fail."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SotoError(f"Cannot export to {folder}: {error.strerror}.") from error
    for sample in range(run.samples):
        _check(file for index, task in tasks.items() for file in _files(run, folder, (index, sample), task))


def _files(run: Run, folder: Path, key: Key, task: Task) -> Iterator[Export]:
    if task.record is None:
        raise SotoError(f"Only tasks with a GenEval record can be exported, and {task.prompt!r:.60} has none.")
    index, sample = key
    metadata = record_to_json(task.record) | {"prompt": task.prompt}
    place, seed = folder / f"{index:05d}", sample_seed(run.manifest.config["seed"], run.samples, sample)
    yield place / "metadata.jsonl", json.dumps(metadata).encode() + b"\n"
    yield place / "samples" / f"{seed:04d}.png", run.folder / image_path(key)


def _check(files: Iterable[Export]) -> None:
    for path, source in files:
        if any(parent.is_file() for parent in path.parents[:2]):
            raise SotoError(f"Cannot export {path}: a file stands in the place of its folder.")
        unmade = isinstance(source, Path) and not source.exists()
        if path.exists() and (unmade or path.read_bytes() != _contents(source)):
            raise SotoError(f"{path} is from another run, so nothing was exported. Choose another folder.")


def _contents(source: bytes | Path) -> bytes:
    return source.read_bytes() if isinstance(source, Path) else source

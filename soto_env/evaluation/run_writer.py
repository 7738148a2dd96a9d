"""Write a run's folder so that no crash loses a finished task, and no second command disturbs it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from soto_env.errors import SotoError
from soto_env.evaluation.batches import Key
from soto_env.evaluation.run_folder import (
    FORMAT_VERSION,
    IMAGES,
    MANIFEST,
    RESULTS,
    SUMMARY,
    TREES,
    Manifest,
    Result,
    Run,
    tree_path,
)
from soto_env.files import write_whole

LOCK = ".lock"
ELSEWHERE = "Nothing was changed. Choose another folder, or remove this one."


@dataclass(frozen=True)
class Finished:
    """A task's result, with the contents of its two files."""

    result: Result
    png: bytes
    tree: bytes


class RunWriter:
    """The one writer of a folder, for the length of a `with` block. It creates nothing before `start`.

    Attributes:
        done: The keys of the finished searches.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.run = Run(folder, manifest)
        self.done: set[Key] = set()
        self._lock = FileLock(folder / LOCK, timeout=0)  # The system frees it when its holder dies.

    def __enter__(self) -> Self:
        """Refuse a folder that is in use or holds something else, before any model is loaded."""
        self._check(self.run.manifest)
        if (self.run.folder / LOCK).exists():
            self._acquire()
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.release(force=True)

    def start(self, judge: str | None, models: Mapping[str, str]) -> None:
        """Begin the run with these models, or take it up where it stopped."""
        folder = self.run.folder
        manifest = self.run.manifest.model_copy(update={"judge": judge, "models": dict(models)})
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            self._acquire()
            self._check(manifest)
            if self._is_empty():
                write_whole(folder / MANIFEST, [manifest.model_dump_json(indent=2).encode(), b"\n"])
            self.run = Run.open(folder)
            if (stored := self.run.manifest.judge) != judge:
                raise SotoError(f"{folder} holds a run with another judge ({stored or 'none'}). {ELSEWHERE}")
            for name in (IMAGES, TREES):
                (folder / name).mkdir(exist_ok=True)
            self._tidy()

    def add(self, batch: Iterable[Finished]) -> None:
        """Store the tasks that are new. A task counts as finished once its line is whole, so that comes last."""
        folder = self.run.folder
        with self._writing(), (folder / RESULTS).open("ab") as lines:
            for finished in batch:
                result = finished.result
                if result.key not in self.done:
                    (folder / result.image).write_bytes(finished.png)
                    (folder / tree_path(result.key)).write_bytes(finished.tree)
                    lines.write(result.model_dump_json().encode() + b"\n")
                    lines.flush()
                    self.done.add(result.key)
            os.fsync(lines.fileno())

    def finish(self) -> Run:
        """Put the results in order, and write the summary."""
        with self._writing():
            self._tidy()
            summary = {"format_version": FORMAT_VERSION, **asdict(self.run.summary()), "judge": self.run.manifest.judge}
            write_whole(self.run.folder / SUMMARY, [json.dumps(summary, indent=2).encode(), b"\n"])
        return self.run

    def _tidy(self) -> None:
        """Find the finished tasks, and leave one line for each, in order. A line whose files are gone is dropped."""
        folder, starts, count, end = self.run.folder, {}, 0, 0
        for line, result in self.run.lines():
            if _has_content(folder / result.image) and _has_content(folder / tree_path(result.key)):
                starts[result.key] = end
            count, end = count + 1, end + len(line)
        self.done = set(starts)
        with (folder / RESULTS).open("a+b") as file:
            if file.tell() > end:
                file.truncate(end)
        if len(starts) < count or list(starts) != sorted(starts):
            write_whole(folder / RESULTS, _lines_at(folder / RESULTS, [starts[key] for key in sorted(starts)]))

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise SotoError(f"Another command is writing to {self.run.folder}. Wait, or choose another.") from None

    def _check(self, wanted: Manifest) -> None:
        folder = self.run.folder
        if not (folder / MANIFEST).exists():
            for name in (RESULTS, SUMMARY, IMAGES, TREES):
                if (folder / name).exists():
                    raise SotoError(f"{folder} holds {name}, but is not a run. Choose another folder.")
            return
        stored = Run.open(folder).manifest
        if self._is_empty():  # As after an agent's crash. The mended agent may take the folder over.
            return
        if stored.format_version < FORMAT_VERSION:
            raise SotoError(
                f"{folder} holds a run of an earlier release, which counted budgets differently, so it cannot be "
                "continued. `soto report` and `soto compare` still read it. Nothing was changed. Choose another folder."
            )
        if changes := list(islice(_differences(identity(stored), identity(wanted)), 3)):
            raise SotoError(f"{folder} holds a run with different settings: {'; '.join(changes)}. {ELSEWHERE}")
        if network := changed_model(stored.models, wanted.models):
            raise SotoError(f"{folder} holds a run with other weights or precision in its {network}. {ELSEWHERE}")

    def _is_empty(self) -> bool:
        """Whether the folder holds no result and no image, so that a new run loses nothing there."""
        return not _has_content(self.run.folder / RESULTS) and not any((self.run.folder / IMAGES).glob("*"))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = " Finished tasks are kept, and the same command resumes." if self.done else ""
            raise SotoError(f"Cannot write to {self.run.folder}: {error.strerror or error}.{kept}") from error


def identity(manifest: Manifest) -> dict[str, Any]:
    """Return what must stay the same for a run to go on. Files may move, and the device may change."""
    config = {key: value for key, value in manifest.config.items() if key not in ("world", "prompts", "device")}
    # The resolved settings cover these, so naming a default is the same as leaving it out.
    config = {key: value for key, value in config.items() if key not in ("verifier", "settings", "env")}
    resolved = {f"{key} settings": value for key, value in manifest.resolved.items()}
    return config | resolved | {"number of results": manifest.tasks, "digest of the prompts": manifest.tasks_sha256}


def changed_model(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Name a network whose fingerprint differs. One that loads on first use may be missing from either side."""
    return next((name for name in before if now.get(name, before[name]) != before[name]), None)


def _differences(before: Any, now: Any, name: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from _differences(before.get(key), now.get(key), f"{name}.{key}" if name else key)
    elif before != now:
        yield f"{name} was {before!r:.40}, and is now {now!r:.40}"


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _lines_at(path: Path, starts: Sequence[int]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for start in starts:
            file.seek(start)
            yield file.readline()

"""Copy a run's images into the folder layout that GenEval's official evaluator reads."""

import json
from collections.abc import Iterator
from pathlib import Path

from soto_env.errors import SotoError
from soto_env.evaluation.run_folder import Run
from soto_env.files import write_whole


def export_geneval(run: Run, folder: str | Path) -> None:
    """Write `INDEX/metadata.jsonl` and `INDEX/samples/SEED.png`, so that runs with other seeds can join them.

    Nothing is written if the folder holds other prompts, or other images for this seed.
    """
    for path, contents in _files(run, Path(folder)):
        if path.exists() and path.read_bytes() != contents:
            raise SotoError(f"{path} is from another run, so nothing was exported. Choose another folder.")
    for path, contents in _files(run, Path(folder)):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, [contents])


def _files(run: Run, folder: Path) -> Iterator[tuple[Path, bytes]]:
    seed = int(run.manifest.config["seed"])
    for result in run.results():
        if result.record is None:
            raise SotoError(
                f"Only tasks with a GenEval record can be exported, and {result.prompt!r:.60} has none. "
                f"The results are in {run.folder}."
            )
        place = folder / f"{result.index:05d}"
        yield place / "metadata.jsonl", json.dumps(result.record | {"prompt": result.prompt}).encode() + b"\n"
        yield place / "samples" / f"{seed:04d}.png", (run.folder / result.image).read_bytes()

"""Runs as one HTML page that needs no other file, no network and no script."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from soto_env.errors import SotoError
from soto_env.evaluation.measurements import simulator_of
from soto_env.evaluation.run_folder import Result
from soto_env.evaluation.study_folder import INDEX, LabelledRun, StudyIndex, by_series, gather_runs
from soto_env.files import write_whole
from soto_env.reporting.comparison import Comparison, compare, pair_series
from soto_env.reporting.plots import draw_plots
from soto_env.reporting.search_tree import lay_out
from soto_env.reporting.series import foresight_curves, scaling_curves
from soto_env.reporting.tables import COMPARISON_NOTE, comparison_table, curve_table, skipped_notes

MARK = b'<meta name="generator" content="soto report">'
BUNDLED_WORLDS = ("sprites", "sprites-grid")
MAX_RUNS_SHOWN = 6  # With more, each series shows one.
CARD_PIXELS, NODE_PIXELS = 256, 128
REDRAW_TOLERANCE = 4  # In levels of 255, on average. Another device or precision moves pixels a little.


@dataclass(frozen=True)
class ReportOptions:
    """What a page shows.

    Attributes:
        task: The index of the task whose searches are drawn. Without one, only the bundled worlds draw a search,
            since any other may have gigabytes to load.
        images: The most images in a run's gallery, and among its failures.
        world: Replaces the runs' own world, as when its files have moved.
    """

    task: int | None = None
    images: int = 24
    world: str | None = None
    device: str | None = None


def write_report(
    path: Path, folders: Sequence[Path], options: ReportOptions, comparisons: Sequence[Comparison] | None = None
) -> None:
    """Write the page of `render_report`. It replaces no file but an earlier report."""
    if path.exists():
        with path.open("rb") as file:
            if MARK not in file.read(1024):
                raise SotoError(f"{path} exists and is not a report. Move it, or choose another place with --out.")
    page = render_report(folders, options, comparisons)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, [page.encode(errors="replace")])


def render_report(
    folders: Sequence[Path], options: ReportOptions, comparisons: Sequence[Comparison] | None = None
) -> str:
    """Return the page for the runs and studies in some folders. By default it compares each series with the first."""
    runs = gather_runs(folders)
    shown = runs
    if len(runs) > MAX_RUNS_SHOWN:
        shown = [max(series, key=lambda run: run.budget) for series in by_series(runs)]
    indices = sorted({result.index for run in shown for result in run.results})
    if options.task is not None and options.task not in indices:
        some = ", ".join(map(str, indices[:8])) + ", ..." * (len(indices) > 8)
        raise SotoError(f"No run has finished task {options.task}. The finished tasks are {some}")
    study = StudyIndex.read(folders[0] / INDEX) if len(folders) == 1 and (folders[0] / INDEX).is_file() else None
    scaling, foresight = scaling_curves(runs), foresight_curves(runs)
    comparisons = comparisons or compare(pair_series(runs))
    compared = [comparison for comparison in comparisons if comparison.differences]

    pages = Environment(loader=PackageLoader(__package__, "page"), autoescape=True, undefined=StrictUndefined)
    pages.trim_blocks = pages.lstrip_blocks = True
    pages.filters |= {"card": _card_uri, "node": lambda image: _image_uri(image, NODE_PIXELS)}
    return pages.get_template("report.html").render(
        title=study.title if study else ", ".join(folder.resolve().name for folder in folders),
        description=study.description if study else "",
        runs=runs,
        judges=list(dict.fromkeys(run.run.manifest.judge for run in runs if run.run.manifest.judge)),
        unfinished=sum(len(run.results) < run.run.manifest.tasks for run in runs),
        tables=[curve_table(curves) for curves in (foresight, scaling) if curves],
        comparison=comparison_table(compared) if compared else None,
        comparison_notes=[COMPARISON_NOTE, *skipped_notes(comparisons)],
        plots={name: _uri("png", png) for name, png in draw_plots(scaling, foresight).items()},
        sections=[_section(run, options) for run in shown],
    )


def _section(run: LabelledRun, options: ReportOptions) -> dict[str, Any]:
    failures = [result for result in run.results if result.correct is False]
    chosen = next((result for result in run.results if result.index == options.task), None)
    world = options.world or run.run.manifest.config["world"]
    if options.task is None and world in BUNDLED_WORLDS:
        chosen = run.results[0]
    return {
        "run": run,
        "summary": run.run.summary(),
        "gallery": _spread(run.results, options.images),
        "failures": _spread(failures, options.images),
        "failed": len(failures),
        "search": chosen and _search(run, chosen, world, options.device),
    }


def _search(run: LabelledRun, result: Result, world: str, device: str | None) -> dict[str, Any]:
    answer = run.run.answer(result)
    if not answer.line():
        return {"result": result, "tree": None}
    # Nothing is scored, and this verifier loads no model.
    tree = lay_out(simulator_of(answer, world, device, "likelihood"), answer)
    stored = _open(run.run.folder / result.image)
    faithful = (
        stored is not None
        and stored.size == tree.answer.size
        and np.abs(np.asarray(stored, float) - np.asarray(tree.answer)).mean() <= REDRAW_TOLERANCE
    )
    return {"result": result, "tree": tree, "faithful": faithful}


def _spread(results: Sequence[Result], count: int) -> list[Result]:
    """Take up to `count` at even steps, since benchmarks list their prompts tag by tag."""
    count = min(count, len(results))
    return [results[place * len(results) // count] for place in range(count)]


def _open(path: Path) -> Image.Image | None:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.convert("RGB")
    except (OSError, Image.DecompressionBombError):
        return None  # The page shows a gap in its place.


def _card_uri(result: Result, run: LabelledRun) -> str | None:
    image = _open(run.run.folder / result.image)
    return None if image is None else _image_uri(image, CARD_PIXELS)


def _image_uri(image: Image.Image, side: int) -> str:
    small, encoded = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(encoded, "jpeg", quality=88, subsampling=0)
    return _uri("jpeg", encoded.getvalue())


def _uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"

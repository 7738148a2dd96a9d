"""`soto eval`."""

import json
import sys
import time
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from soto_agents.cli.options import RunOptions, flag, progress_bar
from soto_env.errors import SotoError

if TYPE_CHECKING:
    from soto_env.evaluation.run_folder import Run
    from soto_env.evaluation.summary import Interval, Means, Summary


@dataclass(frozen=True)
class Eval(RunOptions):
    """Run an agent on many prompts, and write its results and images. The same command resumes."""

    prompts: Annotated[str, flag("NAME|FILE")]
    """geneval, coco, dreambench++, sprites-test or sprites-hard, or a .txt, .csv or .jsonl file."""
    limit: Annotated[int | None, flag("N")] = None
    """Take this many prompts, evenly across the benchmark's tasks."""
    workers: Annotated[int | None, flag("N")] = None
    """Share the prompts among this many Ray workers, each with a GPU if there are any."""
    ray: Annotated[str | None, flag("ADDRESS")] = None
    """Use the Ray cluster at HOST:PORT, or auto. Default workers: one for each GPU, or else for each node."""
    export_geneval: Annotated[Path | None, flag("DIR")] = None
    """Also copy the images into the layout that GenEval's official evaluator reads."""

    def run(self) -> None:
        from soto_env.evaluation.export import export_geneval

        started = time.perf_counter()
        run = self._complete()
        if self.export_geneval is not None:
            export_geneval(run, self.export_geneval)
        summary, seconds = run.summary(), time.perf_counter() - started
        if self.json:
            extras = {"judge": run.manifest.judge, "wall_seconds": seconds, "out": str(run.folder)}
            print(json.dumps(asdict(summary) | extras))
            return
        print(_table(summary))
        print(f"Brackets hold 95% bootstrap intervals. Judge: {run.manifest.judge or 'none'}.")
        print(f"Wrote {' and '.join(str(f) for f in (run.folder, self.export_geneval) if f)} in {seconds:.1f} s.")

    def _complete(self) -> "Run":
        from soto_agents.run_config import EvalConfig

        if self.limit is not None and self.limit < 1:
            raise SotoError(f"--limit must be at least 1, got {self.limit}.")
        config = EvalConfig.parse(self.resolve().model_dump() | {"prompts": self.prompts, "limit": self.limit})
        display = progress_bar()
        # Ray prints its notices and the workers' output to stdout, which is for the result alone.
        with redirect_stdout(sys.stderr), ExitStack() as stack:

            def show(done: int, total: int) -> None:
                if not display.task_ids:  # Only now, so that a mistake in the input is the only thing printed.
                    if done:
                        print(f"Resuming: {done} of {total} tasks are finished.")
                    stack.enter_context(display).add_task("Evaluating", total=total, completed=done)
                display.update(display.task_ids[0], completed=done)

            try:
                return config.run(self.out, workers=self.workers, ray=self.ray, progress=show)
            except KeyboardInterrupt:
                stack.close()
                print("Stopped. Finished tasks are kept, and the same command resumes.")
                raise


def _table(summary: "Summary") -> str:
    rows = [["task", "prompts", "accuracy", "score", "spent", "seconds"]]
    rows += [_row(tag, means) for tag, means in summary.by_tag.items()]
    rows.append(_row("all prompts", summary))
    if summary.overall is not None and len(summary.by_tag) > 1:
        rows.append(["mean of tasks", "", _estimate(summary.overall, summary.overall_interval), "", "", ""])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows)


def _row(name: str, means: "Means") -> list[str]:
    return [
        name if name.isprintable() else repr(name),  # A tag must not steer the terminal.
        str(means.prompts),
        _estimate(means.accuracy, means.accuracy_interval),
        _estimate(means.score, means.score_interval),
        f"{means.spent:.1f}",
        f"{means.seconds:.1f}",
    ]


def _estimate(mean: float | None, interval: "Interval | None") -> str:
    return "-" if interval is None else f"{mean:.3f} [{interval[0]:.3f}, {interval[1]:.3f}]"

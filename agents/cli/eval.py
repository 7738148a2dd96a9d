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
    from soto_env.evaluation.summary import Means, Summary


@dataclass(frozen=True)
class Eval(RunOptions):
    """Run an agent on many prompts, and write its results and images. The same command resumes."""

    prompts: Annotated[str, flag("NAME|FILE")]
    """A named set such as sprites-test, sprites-hard, geneval or coco, or a .txt, .csv or .jsonl file."""
    limit: Annotated[int | None, flag("N")] = None
    """Take a fair sample of this many prompts."""
    samples: Annotated[int | None, flag("N")] = None
    """Search each prompt this many times, each with the whole budget. GenEval's protocol has 4. Default: 1."""
    workers: Annotated[int | None, flag("N")] = None
    """Share the prompts among this many processes, which take the GPUs in turn."""
    ray: Annotated[str | None, flag("ADDRESS")] = None
    """Use the Ray cluster at HOST:PORT, or auto. Default workers: one for each GPU, or else for each node."""
    export_geneval: Annotated[Path | None, flag("DIR")] = None
    """Also copy the images into the layout that GenEval's official evaluator reads."""

    def run(self) -> None:
        started = time.perf_counter()
        run = self._complete()
        summary, seconds = run.summary(), time.perf_counter() - started
        if summary.rescored:
            print(
                f"{summary.rescored} of {summary.images} answers did not have the score that the agent claimed. "
                "The results hold the evaluator's scores, and the agent's as claimed_score.",
                file=sys.stderr,
            )
        if self.json:
            extras = {"judge": run.manifest.judge, "wall_seconds": seconds, "out": str(run.folder)}
            print(json.dumps(asdict(summary) | extras))
            return
        print(_table(summary))
        config = run.manifest.config
        verifier = f" Verifier: {config['verifier']}." if isinstance(config["verifier"], str) else ""
        print(f"Brackets hold 95% intervals.{verifier} Judge: {run.manifest.judge or 'none'}.")
        if summary.lenient_accuracy is not None:
            print("Lenient accuracy follows GenEval's own rules, where the judge is stricter.")
        print(f"Wrote {' and '.join(str(f) for f in (run.folder, self.export_geneval) if f)} in {seconds:.1f} s.")

    def _complete(self) -> "Run":
        from soto_agents.run_config import EvalConfig

        if self.limit is not None and self.limit < 1:
            raise SotoError(f"--limit must be at least 1, got {self.limit}.")
        config = self.resolve(EvalConfig, prompts=self.prompts, limit=self.limit, samples=self.samples)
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
                return config.run(
                    self.out, workers=self.workers, ray=self.ray, export_geneval=self.export_geneval, progress=show
                )
            except KeyboardInterrupt:
                stack.close()
                print("Stopped. Finished tasks are kept, and the same command resumes.")
                raise


def _table(summary: "Summary") -> str:
    from soto_env.reporting.tables import Table

    optional = {"lenient accuracy": "lenient_accuracy", "judge score": "judge_score"}
    fields = {"accuracy": "accuracy"} | {k: v for k, v in optional.items() if getattr(summary, v) is not None}
    fields["score"] = "score"
    rows = []
    for name, means in [*summary.by_tag.items(), ("all prompts", summary)]:
        cells = (_estimate(means, field) for field in fields.values())
        rows.append([name, str(means.prompts), *cells, f"{means.spent:.1f}", f"{means.seconds:.1f}"])
    if summary.overall is not None and len(summary.by_tag) > 1:
        overall = {"accuracy": "overall", "lenient_accuracy": "lenient_overall"}
        cells = (_estimate(summary, overall[field]) if field in overall else "" for field in fields.values())
        rows.append(["mean of tasks", "", *cells, "", ""])
    return Table(["task", "prompts", *fields, "spent", "seconds"], rows).text()


def _estimate(means: "Means", field: str) -> str:
    mean, interval = getattr(means, field), getattr(means, f"{field}_interval")
    if mean is None:
        return "-"
    return f"{mean:.3f}" + (f" [{interval[0]:.3f}, {interval[1]:.3f}]" if interval else "")

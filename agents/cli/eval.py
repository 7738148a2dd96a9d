"""`soto eval`."""

import json
import re
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from soto_agents.cli.options import RunOptions, flag, progress_bar
from soto_env.errors import SotoError

if TYPE_CHECKING:
    from soto_agents.eval_plan import Plan
    from soto_env.evaluation.run_folder import Run
    from soto_env.evaluation.summary import Means, Summary
    from soto_env.reporting.comparison import Comparison

REPORT = "report.html"


@dataclass(frozen=True)
class Eval(RunOptions):
    """Run an agent on many prompts, and write its results and images. The same command resumes."""

    prompts: Annotated[str, flag("NAME|FILE")]
    """A named set such as sprites-test, sprites-hard, geneval or coco, or a .txt, .csv or .jsonl file."""
    limit: Annotated[int | None, flag("N")] = None
    """Take a fair sample of this many prompts."""
    samples: Annotated[int | None, flag("N")] = None
    """Search each prompt this many times, each with the whole budget. GenEval's protocol has 4. Default: 1."""
    against: Annotated[tuple[str, ...], flag("AGENT [AGENT ...]")] = ()
    """Also run these agents on the same prompts and budget, test the differences, and write a report."""
    workers: Annotated[int | None, flag("N")] = None
    """Share the prompts among this many processes, which take the GPUs in turn."""
    ray: Annotated[str | None, flag("ADDRESS")] = None
    """Use the Ray cluster at HOST:PORT, or auto. Default workers: one for each GPU, or else for each node."""
    export_geneval: Annotated[Path | None, flag("DIR")] = None
    """Also copy the images into the layout that GenEval's official evaluator reads."""

    def run(self) -> None:
        from soto_agents.run_config import EvalConfig
        from soto_env.reporting.tables import COMPARISON_NOTE, comparison_records, comparison_table

        started = time.perf_counter()
        if self.limit is not None and self.limit < 1:
            raise SotoError(f"--limit must be at least 1, got {self.limit}.")
        config = self.resolve(EvalConfig, prompts=self.prompts, limit=self.limit, samples=self.samples)
        plan = config.plan()
        # All are planned before any runs, so that a misspelt name costs nothing.
        rivals = {
            name: EvalConfig.parse(dict(config) | {"agent": name, "settings": {}}).plan() for name in self.against
        }
        run = self._complete(plan, self.out, self.export_geneval)
        others = {name: self._complete(rival, self._folder_of(name)) for name, rival in rivals.items()}
        comparisons = _compare_and_report(config.agent_name, run, others, config.device) if others else []

        summary, seconds = run.summary(), time.perf_counter() - started
        if summary.rescored:
            print(
                f"{summary.rescored} of {summary.images} answers did not have the score that the agent claimed. "
                "The results hold the evaluator's scores, and the agent's as claimed_score.",
                file=sys.stderr,
            )
        report = run.folder / REPORT if others else None
        if self.json:
            extras: dict[str, object] = {"judge": run.manifest.judge, "wall_seconds": seconds, "out": str(run.folder)}
            extras |= {"comparisons": comparison_records(comparisons), "report": str(report)} if others else {}
            print(json.dumps(asdict(summary) | extras))
            return
        print(_table(summary))
        verifier = run.manifest.config["verifier"]
        verifier = f" Verifier: {verifier}." if isinstance(verifier, str) else ""
        print(f"Brackets hold 95% intervals.{verifier} Judge: {run.manifest.judge or 'none'}.")
        if summary.lenient_accuracy is not None:
            print("Lenient accuracy follows GenEval's own rules, where the judge is stricter.")
        if others:
            print("", comparison_table(comparisons).text(), COMPARISON_NOTE, sep="\n")
        written = " and ".join(str(path) for path in (run.folder, report, self.export_geneval) if path)
        print(f"Wrote {written} in {seconds:.1f} s.")

    def _folder_of(self, rival: str) -> Path | None:
        return self.out and self.out / "against" / re.sub(r"\W+", "-", rival)

    def _complete(self, plan: "Plan", folder: Path | None, export: Path | None = None) -> "Run":
        from rich.markup import escape

        display, title = progress_bar(), escape(f"Evaluating {plan.config.agent_name}")
        # Ray prints its notices and the workers' output to stdout, which is for the result alone.
        with redirect_stdout(sys.stderr), ExitStack() as stack:

            def show(done: int, total: int) -> None:
                if not display.task_ids:  # Only now, so that a mistake in the input is the only thing printed.
                    if done:
                        print(f"Resuming: {done} of {total} tasks are finished.")
                    stack.enter_context(display).add_task(title, total=total, completed=done)
                display.update(display.task_ids[0], completed=done)

            try:
                return plan.run(folder, self.workers, self.ray, export, show)
            except KeyboardInterrupt:
                stack.close()
                print("Stopped. Finished tasks are kept, and the same command resumes.")
                raise


def _compare_and_report(name: str, run: "Run", others: Mapping[str, "Run"], device: str | None) -> list["Comparison"]:
    """Compare a run with each of the others, and write the report of them all into its folder."""
    from soto_env.evaluation.study_folder import gather_runs
    from soto_env.reporting.comparison import Group, compare
    from soto_env.reporting.report import ReportOptions, write_report

    own = Group(name, gather_runs([run.folder]))
    comparisons = compare([(own, Group(rival, gather_runs([other.folder]))) for rival, other in others.items()])
    folders = [each.folder for each in (run, *others.values())]
    write_report(run.folder / REPORT, folders, ReportOptions(device=device), comparisons)
    return comparisons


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

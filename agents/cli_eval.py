"""`soto eval`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from soto_agents.cli_options import RunOptions, flag, progress_bar
from soto_env.errors import SotoError


@dataclass(frozen=True)
class Eval(RunOptions):
    """Run an agent on many prompts, and write results.jsonl, summary.json and the images."""

    prompts: Annotated[str, flag("NAME|FILE")]
    """A named set such as sprites-test, a .txt file of one prompt a line, or a GenEval .jsonl file."""
    limit: Annotated[int | None, flag("N")] = None
    """Take this many prompts, evenly across GenEval's tags."""

    def run(self) -> None:
        from soto_env.evaluation.prompts import limit_tasks, load_tasks
        from soto_env.evaluation.run_folder import check_unused, write_run
        from soto_env.evaluation.runner import evaluate

        if self.limit is not None and self.limit < 1:
            raise SotoError(f"--limit must be at least 1, got {self.limit}.")
        if self.out is not None:
            check_unused(self.out)
        config = self.resolve()
        agent, simulator = config.build()
        tasks = limit_tasks(load_tasks(self.prompts), self.limit)
        results = evaluate(agent, simulator, tasks, config.budget, config.seed)

        folder = self.make_folder(f"eval {Path(self.prompts).stem} {config.agent}")
        described = config.model_dump() | {"prompts": self.prompts, "limit": self.limit}
        with progress_bar() as progress:
            summary = write_run(folder, progress.track(results, len(tasks), description="Evaluating"), described)

        if self.json:
            print(json.dumps(summary | {"out": str(folder)}))
            return
        accuracy = "not judged" if summary["accuracy"] is None else f"accuracy {summary['accuracy']:.1%}"
        print(
            f"{summary['prompts']} prompts: score {summary['score']:.3f}, {accuracy}, "
            f"spent {summary['spent']:.1f} of {config.budget:g} each, {summary['seconds']:.1f} s."
        )
        for tag, share in summary["accuracy_by_tag"].items():
            print(f"  {tag:<16}{share:>7.1%}")
        print(f"Wrote {folder}")

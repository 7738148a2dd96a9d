"""`soto eval`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from soto_agents.cli_options import RunOptions, flag


@dataclass(frozen=True)
class Eval(RunOptions):
    """Run an agent on many prompts, and write results.jsonl, summary.json and the images."""

    prompts: Annotated[str, flag("NAME|FILE")]
    """A named set such as sprites-test, a .txt file of one prompt a line, or a GenEval .jsonl file."""
    limit: Annotated[int | None, flag("N")] = None
    """Take this many prompts, evenly across GenEval's tags."""

    def run(self) -> None:
        from soto_agents.run_config import EvalConfig

        config = EvalConfig.parse(self.resolve().model_dump() | {"prompts": self.prompts, "limit": self.limit})
        run = config.run(self.out or Path("runs", "eval"))
        print(json.dumps(asdict(run.summary()) | {"out": str(run.folder)}))

"""The `soto` command. Each subcommand is a dataclass of flags with a `run` method, which imports what it needs."""

import sys
from collections.abc import Sequence
from typing import Any

import tyro

from soto_agents.cli.check import Check
from soto_agents.cli.eval import Eval
from soto_agents.cli.explore import Explore
from soto_agents.cli.report import Report
from soto_agents.cli.search import Search
from soto_agents.cli.study import RunStudy
from soto_agents.cli.train import Train
from soto_env.errors import SotoError

COMMANDS: dict[str, Any] = {
    "search": Search,
    "eval": Eval,
    "train": Train,
    "study": RunStudy,
    "report": Report,
    "explore": Explore,
    "check": Check,
}


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a user's mistake."""
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="soto",
        description="Test-time search over image tokens.",
        args=args,
        config=(tyro.conf.DisallowNone,),
    )
    try:
        command.run()
    except (SotoError, OSError) as error:
        print(f"soto: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0

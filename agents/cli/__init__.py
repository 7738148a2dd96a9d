"""The `soto` command. Each subcommand is a dataclass of flags with a `run` method, which imports what it needs."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tyro

from soto_agents.cli.check import Check
from soto_agents.cli.compare import Compare
from soto_agents.cli.eval import Eval
from soto_agents.cli.explore import Explore
from soto_agents.cli.report import Report
from soto_agents.cli.search import Search
from soto_agents.cli.study import RunStudy
from soto_agents.cli.train import Train
from soto_env.errors import SotoError
from soto_env.files import user_path

COMMANDS: dict[str, Any] = {
    "search": Search,
    "eval": Eval,
    "compare": Compare,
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
        args=_repeat_set(sys.argv[1:] if args is None else args),
        config=(tyro.conf.DisallowNone,),
    )
    command = replace(command, **{name: _expand(value) for name, value in vars(command).items()})
    try:
        _load_plugins(getattr(command, "plugin", ()))
        command.run()
    except (SotoError, OSError) as error:
        print(f"soto: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _repeat_set(args: Sequence[str]) -> list[str]:
    """Turn `--set a=1 b=2` into `--set a=1 --set b=2`. A flag of many values would swallow a prompt after it."""
    spread: list[str] = []
    for arg in args:
        follows = spread[-2:-1] == ["--set"] and re.match(r"\w[\w.-]*=", arg)
        spread += ["--set", arg] if follows else [arg]
    return spread


def _expand(value: Any) -> Any:
    """Expand the `~` of a flag's paths, which a shell leaves in `--out=~/runs`."""
    if isinstance(value, tuple):
        return tuple(map(_expand, value))
    return user_path(value) if isinstance(value, Path) else value


def _load_plugins(paths: Sequence[Path]) -> None:
    from soto_env.plugins import load_plugin

    for path in paths:
        load_plugin(path)

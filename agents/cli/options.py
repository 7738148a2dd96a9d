"""The flags and output that `soto search` and `soto eval` share."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, cast

import tyro

from soto_env.files import user_path

if TYPE_CHECKING:
    from rich.progress import Progress

    from soto_agents.run_config import RunConfig

C = TypeVar("C", bound="RunConfig")


def flag(metavar: str | None = None) -> Any:
    """Name a flag's value in the help, which then leaves the default to the flag's own description."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="")


def _repeated(metavar: str, text: str) -> Any:
    return tyro.conf.arg(metavar=metavar, help=text, help_behavior_hint="(repeatable)")


Plugins = Annotated[
    tuple[Path, ...],
    tyro.conf.UseAppendAction,
    _repeated("FILE.py", "Run this file, and register the agents, verifiers and worlds that it defines."),
]
"""The type of a command's field `plugin`. `main` loads the files before the command runs."""

Assignments = Annotated[
    tuple[str, ...],
    tyro.conf.UseAppendAction,
    _repeated("KEY=VALUE", "Override any setting of the config, as in --set env.temperature=0.7."),
]
"""The type of a command's field `set`, for `parse_assignments`."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """`--set` overrides the other flags, which override `--config`, which overrides the world's defaults."""

    world: Annotated[str | None, flag("NAME|PATH")] = None
    """A world's name, folder or YAML file. Default: sprites."""
    prior: Annotated[Literal["conditional", "unconditional", "uniform"] | None, flag()] = None
    """What proposes tokens. Default: the world's, conditional in most."""
    verifier: Annotated[str | None, flag("SPEC")] = None
    """What scores images. Default: the world's."""
    agent: Annotated[str | None, flag("NAME|PATH")] = None
    """A built-in agent such as best-of-n, beam or halving, a plugin's, or a policy's folder. Default: the world's."""
    budget: Annotated[float | None, flag("B")] = None
    """The compute for each prompt, in plain samples with their scoring. Default: the world's, 64 in most."""
    until: Annotated[float | None, flag("SCORE")] = None
    """Stop a prompt's search once an image has this score."""
    seconds: Annotated[float | None, flag("S")] = None
    """Stop a prompt's search after this long, with the best image so far."""
    seed: Annotated[int | None, flag("N")] = None
    """Default: 0."""
    device: Annotated[str | None, flag("DEVICE")] = None
    """Such as cpu or cuda:1. Default: the best one present."""
    config: Annotated[str | None, flag("NAME|FILE")] = None
    """A YAML file of settings, or a shipped one such as paper-beam."""
    set: Assignments = ()
    plugin: Plugins = ()
    out: Annotated[Path | None, flag("DIR")] = None
    """The folder to write to. Default: one under runs/."""
    record: Annotated[str | None, flag("DIR")] = None
    """Add the scored nodes to this recording, for a critic to learn from."""
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff, flag()] = False
    """Print the result as one JSON object."""

    def resolve(self, kind: type[C] | None = None, **more: Any) -> C:
        """Combine the config file, the flags and `--set`. `more` holds a command's own flags, None if not given."""
        from soto_agents.layers import assign
        from soto_agents.run_config import RunConfig
        from soto_env.settings import parse_assignments

        kind = kind or cast(type[C], RunConfig)
        names = ("config", "world", "verifier", "agent", "budget", "until", "seconds", "seed", "device")
        flags = {name: getattr(self, name) for name in names} | more
        flags |= {"env.prior": self.prior, "settings.record": self.record and str(user_path(self.record).absolute())}
        given = {name: value for name, value in flags.items() if value is not None}
        return kind.parse(assign(kind, given, parse_assignments(self.set)))

    def make_folder(self, title: str) -> Path:
        """Create `--out`, or else a folder under runs/ that did not exist."""
        if self.out is not None:
            self.out.mkdir(parents=True, exist_ok=True)
            return self.out
        stem = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:60].strip("-")
        for attempt in itertools.count(1):
            folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                continue
            break
        return folder


def progress_bar() -> "Progress":
    """Return a progress display on stderr."""
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False)

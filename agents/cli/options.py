"""The flags and output that `soto search` and `soto eval` share."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

if TYPE_CHECKING:
    from rich.progress import Progress

    from soto_agents.run_config import RunConfig


def flag(metavar: str | None = None) -> Any:
    """Name a flag's value in the help, which then leaves the default to the flag's own description."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """A flag that is given overrides `--config`, which overrides the defaults."""

    world: Annotated[str | None, flag("NAME|PATH")] = None
    """A world's name, folder or YAML file. Default: sprites."""
    prior: Annotated[Literal["conditional", "unconditional", "uniform"] | None, flag()] = None
    """What proposes tokens. Default: conditional."""
    verifier: Annotated[str | None, flag("SPEC")] = None
    """What scores images. Default: the world's."""
    agent: Annotated[str | None, flag("NAME|PATH")] = None
    """direct, best-of-n, beam, lookahead, halving, learned, or a policy's folder. Default: learned in sprites with its
    own prior and verifier, otherwise beam."""
    budget: Annotated[float | None, flag("B")] = None
    """The compute for each prompt, in full decodes with their scoring. Default: 64."""
    seed: Annotated[int | None, flag("N")] = None
    """Default: 0."""
    device: Annotated[str | None, flag("DEVICE")] = None
    """Such as cpu or cuda:1. Default: the best one present."""
    config: Annotated[str | None, flag("NAME|FILE")] = None
    """A YAML file of settings, or a shipped one such as paper-beam."""
    out: Annotated[Path | None, flag("DIR")] = None
    """The folder to write to. Default: one under runs/."""
    record: Annotated[str | None, flag("DIR")] = None
    """Add the scored nodes to this recording, for a value network to learn from."""
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff, flag()] = False
    """Print the result as one JSON object."""

    def resolve(self) -> "RunConfig":
        """Combine the flags with the config file."""
        from soto_agents.run_config import RunConfig
        from soto_env.settings import find_config, read_yaml

        base = RunConfig.parse(read_yaml(find_config("agents", self.config)) if self.config is not None else {})
        names = ("world", "verifier", "agent", "budget", "seed", "device")
        flags = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.prior:
            flags["env"] = base.env | {"prior": self.prior}
        if self.record:
            flags["settings"] = base.settings | {"record": str(Path(self.record).absolute())}
        return RunConfig.parse(base.model_dump(exclude_unset=True) | flags)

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

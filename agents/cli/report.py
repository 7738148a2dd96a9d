"""`soto report`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from soto_agents.cli.options import Plugins, flag
from soto_env.errors import SotoError

MAX_IMAGES = 10_000


@dataclass(frozen=True)
class Report:
    """Write one self-contained HTML page of runs: scaling curves, a gallery, the failures and a search tree."""

    folders: Annotated[tuple[Path, ...], tyro.conf.Positional, flag("DIR [DIR ...]")]
    """Folders of runs or studies, or folders above them."""
    task: Annotated[int | None, flag("N")] = None
    """Draw this task's search, which loads the detokenizer. Default: the first task, in the sprites worlds only."""
    images: Annotated[int, flag("N")] = 24
    """The most images in a run's gallery, and among its failures. Default: 24."""
    world: Annotated[str | None, flag("NAME|PATH")] = None
    """The runs' world, if its files have moved."""
    device: Annotated[str | None, flag("DEVICE")] = None
    """Such as cpu or cuda:1. Default: the best one present."""
    plugin: Plugins = ()
    out: Annotated[Path | None, flag("FILE")] = None
    """The page, or a folder for it. Default: report.html in the first DIR."""

    def run(self) -> None:
        from soto_env.reporting.report import ReportOptions, write_report

        if not self.folders:
            raise SotoError("Name at least one folder of runs.")
        if not 0 <= self.images <= MAX_IMAGES:
            raise SotoError(f"--images goes from 0 to {MAX_IMAGES:,}, got {self.images}.")
        path = self.out or self.folders[0]
        if self.out is None or path.is_dir() or not path.suffix:
            path /= "report.html"
        write_report(path, self.folders, ReportOptions(self.task, self.images, self.world, self.device))
        print(f"Wrote {path}")

"""`soto check`."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from soto_agents.cli.options import Plugins, flag
from soto_env.errors import CheckpointError, SotoError


@dataclass(frozen=True, kw_only=True)
class Check:
    """Test whether a world's models and a verifier loaded rightly. The exit code is 1 if a check fails."""

    world: Annotated[str, flag("NAME|PATH")] = "sprites"
    """A world's name, folder or YAML file. Default: sprites."""
    verifier: Annotated[str | None, flag("SPEC")] = None
    """Each member of an ensemble is checked apart. Default: the world's."""
    prior: Annotated[Literal["conditional", "uniform"] | None, flag()] = None
    """With uniform, no prior is loaded or checked. Default: conditional."""
    device: Annotated[str | None, flag("DEVICE")] = None
    """Such as cpu or cuda:1. Default: the best one present."""
    out: Annotated[Path | None, flag("DIR")] = None
    """A folder for check.png, which shows the pictures. A refused checkpoint is described there, or else here."""
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff, flag()] = False
    """Print the result as one JSON object."""
    plugin: Plugins = ()

    def run(self) -> None:
        try:
            self._check()
        except CheckpointError as error:
            from soto_env.reporting.refusal import write_refusal

            folder = self.out or Path()
            try:
                folder.mkdir(parents=True, exist_ok=True)
                note = f"Wrote its config and tensor shapes to {write_refusal(error, folder)}, for a bug report."
            except OSError as reason:
                note = f"Its config and tensor shapes could not be written to {folder}: {reason.strerror}."
            raise SotoError(f"{error}\n{note}") from error

    def _check(self) -> None:
        from soto_agents.cli.pictures import check_replaceable, save_pictures
        from soto_env.reporting.check_pictures import contact_sheet
        from soto_env.reporting.checks import Checker
        from soto_env.worlds import load_world

        checker, findings = Checker(load_world(self.world, self.device), self.verifier, self.prior), []
        if self.out is not None:
            self.out.mkdir(parents=True, exist_ok=True)
            check_replaceable([self.out / "check.png"])
        for finding in checker.run():
            findings.append(finding)
            line = f"{finding.status.upper()}  {finding.name}: {finding.detail}"
            print(line, file=sys.stderr if self.json else sys.stdout, flush=True)
        if self.out is not None:
            save_pictures({self.out / "check.png": contact_sheet(checker.shown.values())})
            print(f"Wrote {self.out / 'check.png'}. Its rows: {', '.join(checker.shown)}.", file=sys.stderr)
        passed = all(finding.status != "fail" for finding in findings)
        if self.json:
            print(json.dumps({"passed": passed, "checks": [asdict(finding) for finding in findings]}))
        if not passed:
            sys.exit(1)

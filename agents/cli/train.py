"""`soto train`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from soto_agents.cli.options import Assignments, Plugins, flag, progress_bar


@dataclass(frozen=True)
class Train:
    """Train a policy into a folder that --agent accepts. The same command resumes a run that was cut short."""

    config: Annotated[str, flag("NAME|FILE")] = "ppo-tokens"
    """A YAML file of settings, or a shipped one such as ppo-search. Default: ppo-tokens."""
    set: Assignments = ()
    plugin: Plugins = ()
    world: Annotated[str | None, flag("NAME|PATH")] = None
    """A world's name, folder or YAML file. Default: the config's."""
    seed: Annotated[int | None, flag("N")] = None
    """Default: the config's."""
    device: Annotated[str | None, flag("DEVICE")] = None
    """Such as cpu or cuda:1. Default: the best one present."""
    out: Annotated[Path | None, flag("DIR")] = None
    """The folder to write to, or to resume. Default: runs/ and the config's name."""
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff, flag()] = False
    """Print the result as one JSON object."""

    def run(self) -> None:
        from soto_agents.training import read_training
        from soto_env.settings import find_config, merge, parse_assignments

        path = find_config("training", self.config)
        flags = {name: getattr(self, name) for name in ("world", "seed", "device") if getattr(self, name) is not None}
        config = read_training(path, merge(flags, parse_assignments(self.set)))
        folder = self.out or Path("runs", path.stem)

        with progress_bar() as progress:
            bar = progress.add_task("Training", total=None)

            def show(done: int, total: int, note: str) -> None:
                progress.update(bar, completed=done, total=total, description=f"Training: {note}")

            result = config.run(folder, show)
        if self.json:
            print(json.dumps(result | {"out": str(folder)}))
        else:
            for name, value in result.items():
                print(f"{name}: {_show(value)}")
            print(f"Wrote the policy to {folder}. Pass that folder as --agent to run it.")


def _show(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_show(part)}" for name, part in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)

"""`soto train`: each method is a config class with a `run` method."""

import json
import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import NonNegativeInt

from soto_agents.policy_files import Objective
from soto_env.errors import SotoError, suggest
from soto_env.evaluation.provenance import digest_tasks
from soto_env.files import write_whole
from soto_env.hub import read_json
from soto_env.search import Simulator
from soto_env.settings import Settings, merge, read_yaml
from soto_env.tasks import Task
from soto_env.worlds.registry import DEFAULT_WORLD, read_world_config

METHODS = {
    "value": "soto_agents.value.training:ValueConfig",
    "ppo": "soto_agents.training.ppo:PPOConfig",
}

MACHINE_SETTINGS = ("micro_batch", "cache_mb")  # Env keywords that suit a machine, and change no result.

Progress = Callable[[int, int, str], object]
"""Called with the work done, all the work, and a few words on how it is going."""


class TrainConfig(Settings):
    """What the configs of all methods hold.

    Attributes:
        method: A key of `METHODS`.
        prompts: The training prompts, by default the world's.
        env: The env's other keywords, such as `schedule`.
    """

    method: str
    world: str = DEFAULT_WORLD
    verifier: str | dict[str, Any] | list[Any] | None = None
    device: str | None = None
    seed: NonNegativeInt = 0
    prompts: str | tuple[str, ...] | None = None
    env: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)

    @abstractmethod
    def run(self, folder: Path, progress: Progress | None = None) -> dict[str, Any]:
        """Train into `folder`, or resume there, so that it holds a policy. Return the final figures, as plain data."""

    @contextmanager
    def claim(self, folder: Path, inputs: Mapping[str, Any], may_change: Collection[str] = ()) -> Iterator[None]:
        """Hold `folder` for this run. Refuse one that is in use, or that holds anything but this run.

        `inputs` describe what the settings only name, such as a file's prompts, and must not have changed either.
        The settings that `may_change` need not be those that the run began with.
        """
        path, settings = folder / "config.json", self.model_dump(mode="json", exclude={"device"})
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise SotoError(f"Another command is training in {folder}.") from None
        with lock:
            if path.exists():
                earlier = read_json(path)
                for key in (key for key in settings if key not in may_change and settings[key] != earlier.get(key)):
                    raise SotoError(
                        f"{folder} holds a run with {key} {earlier.get(key)}, not {settings[key]}. Choose another."
                    )
                for key in (key for key, value in earlier.get("inputs", {}).items() if inputs.get(key) != value):
                    raise SotoError(f"The {key} changed since the run in {folder} began. Choose another folder.")
            elif any(folder.glob("[!.]*")):
                raise SotoError(f"{folder} holds files that are not a training run. Choose another folder.")
            write_whole(path, [json.dumps(settings | {"inputs": inputs}, indent=2).encode()])
            try:
                yield
            finally:
                if list(folder.glob("[!.]*")) == [path]:  # A run that never began does not bind the folder.
                    path.unlink()


class _ByWorld(Settings):
    worlds: dict[str, dict[str, Any]]


def describe_inputs(simulator: Simulator, tasks: Sequence[Task]) -> dict[str, Any]:
    """Describe what a run reads from other files, for `TrainConfig.claim`."""
    world = simulator.world
    return {
        "prompts": digest_tasks(dict(enumerate(tasks))),
        "verifier": [Objective.of(simulator).verifier, world.verifier_code(simulator.keywords["verifier"])],
        "world's settings": world.config.model_dump(mode="json", include={"family", "options", "quality", "env"}),
    }


def policy_env(env: Mapping[str, Any]) -> dict[str, Any]:
    """Return the training's env keywords that become its policy's defaults."""
    return {key: value for key, value in env.items() if key not in MACHINE_SETTINGS}


def read_training(path: Path, overrides: Mapping[str, Any]) -> TrainConfig:
    """Return the config in a YAML file. On top come its entries under `worlds` for the world's family and name."""
    values = read_yaml(path)
    worlds = _ByWorld.parse({"worlds": values.pop("worlds", {})}).worlds
    if worlds:
        world = read_world_config({**values, **overrides}.get("world", DEFAULT_WORLD))
        values = merge(values, worlds.get(world.family, {}), worlds.get(world.name, {}))
    return parse_training(merge(values, overrides))


def parse_training(values: Mapping[str, Any]) -> TrainConfig:
    """Return the config of the method that `values` name."""
    method = values.get("method")
    if not isinstance(method, str) or method not in METHODS:
        raise SotoError(f"A training config needs a 'method' among {suggest(str(method), METHODS)}, got {method!r}.")
    return pkgutil.resolve_name(METHODS[method]).parse(values)

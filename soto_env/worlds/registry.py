"""From a world's name, folder or YAML file to the one `World` that all envs on a device share."""

import pkgutil
from functools import lru_cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch

from soto_env.errors import SotoError, suggest
from soto_env.isolation import is_forked
from soto_env.settings import find_config, read_yaml, shipped_configs
from soto_env.worlds.world import World, WorldConfig

# Each value names a `World` subclass. Other packages add theirs as entry points in the group below, so that a
# YAML file only ever picks among installed loaders.
FAMILIES = {
    "diffusers": "soto_env.worlds.diffusion:DiffusionWorld",
    "flexar": "soto_env.worlds.flexar:FlexARWorld",
    "janus": "soto_env.worlds.janus:JanusWorld",
    "sprites": "soto_env.worlds.sprites.loader:SpritesWorld",
    "upstream": "soto_env.worlds.upstream:UpstreamWorld",
}
ENTRY_POINT_GROUP = "soto_env.worlds"
UPSTREAM, DIFFUSERS = "upstream:", "diffusers:"


def load_world(world: str | Path | WorldConfig | World = "sprites", device: str | torch.device | None = None) -> World:
    """Return a world by name, YAML file, or folder holding `world.yaml` or a checkpoint. Models load when first used.

    `upstream:` before any of these has the authors' own packages run a FlexAR or FlexTok. `diffusers:` comes
    before the repository or folder of a diffusion pipeline.
    """
    if isinstance(world, World):
        if device is not None and pick_device(device) != pick_device(world.device):
            raise SotoError(f"This world is on {world.device}, but device is {str(device)!r}.")
        return world
    config = world if isinstance(world, WorldConfig) else read_world_config(world)
    return _build(config.model_dump_json(), pick_device(device))


def forget_worlds() -> None:
    """Let go of the shared worlds, so that the models of those which no env uses leave memory."""
    _build.cache_clear()


def read_world_config(world: str | Path) -> WorldConfig:
    """Read a world's description, loading nothing."""
    if isinstance(world, str) and world.startswith(UPSTREAM):
        return as_upstream(read_world_config(world.removeprefix(UPSTREAM)))
    if isinstance(world, str) and world.startswith(DIFFUSERS):
        return WorldConfig.parse({"name": world, **_with_base({"base": world}, Path())})
    path = _find(world)
    if path.is_dir():
        from soto_env.worlds.folders import describe_folder

        return WorldConfig.parse({"name": path.name, "folder": path, **_with_base(describe_folder(path), path)})
    name = path.parent.name if path.name == "world.yaml" else path.stem
    return WorldConfig.parse({"name": name, "folder": path.parent, **_with_base(read_yaml(path), path.parent)})


def as_upstream(config: WorldConfig) -> WorldConfig:
    """Return the same world, run by the authors' own packages."""
    if config.family != "flexar":
        raise SotoError(f"The upstream backend runs only FlexAR and FlexTok; {config.name!r} is of {config.family!r}.")
    return config.model_copy(update={"name": UPSTREAM + config.name, "family": "upstream"})


def pick_device(device: str | torch.device | None) -> torch.device:
    """Return the named device if it is present, or by default the best one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # Each backend fails in its own way.
        if is_forked() and str(device).startswith("cuda") and torch.cuda.device_count():
            raise SotoError(
                "CUDA does not work in a forked process. Leave out vectorization_mode to run all rows as one batch, "
                "or pass vector_kwargs={'context': 'spawn'}."
            ) from error
        raise SotoError(f"The device {str(device)!r} is not available here. Try 'cpu'.") from error
    if found.type == "meta":
        raise SotoError("The device 'meta' computes nothing. Try 'cpu'.")
    return found


def _find(world: str | Path) -> Path:
    """Return a world's YAML file, or else its checkpoint's folder."""
    folder = Path(world).expanduser()
    if (folder / "world.yaml").is_file():
        return (folder / "world.yaml").resolve()
    if folder.is_dir() and world not in shipped_configs("worlds"):
        return folder.resolve()
    return find_config("worlds", world).resolve()


def _with_base(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Complete a world file from its `base`, a shipped world or a pipeline, merging mappings at any depth."""
    if "base" not in values:
        return values
    base, shipped = str(values.pop("base")), shipped_configs("worlds")
    if base.startswith(DIFFUSERS):
        from soto_env.worlds.diffusion import describe_pipeline
        from soto_env.worlds.folders import locate

        return _merge(describe_pipeline(locate(base.removeprefix(DIFFUSERS), folder)), values)
    if base not in shipped:
        raise SotoError(f"The base {base!r:.80} is not a shipped world. Nearest: {suggest(base, shipped)}.")
    return _merge(_with_base(read_yaml(shipped[base]), folder), values)


def _merge(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merge(base.get(key), value) for key, value in over.items()}


@lru_cache(maxsize=4)
def _build(config_json: str, device: torch.device) -> World:
    config = WorldConfig.model_validate_json(config_json)
    families = FAMILIES
    if config.family not in families:
        families = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)} | FAMILIES
    if config.family not in families:
        raise SotoError(f"Unknown world family {config.family!r}. Nearest: {suggest(config.family, families)}.")
    world = pkgutil.resolve_name(families[config.family])(config, device)
    world._lookup = (load_world, (config, device))
    return world

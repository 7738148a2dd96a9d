"""From a world's name, folder or YAML file to the one `World` that all envs on a device share."""

import pkgutil
from functools import lru_cache
from importlib.metadata import entry_points
from pathlib import Path

import torch

from soto_env.errors import SotoError, suggest
from soto_env.settings import find_config, read_yaml
from soto_env.worlds.world import World, WorldConfig

# Each value names a `World` subclass. Other packages add theirs as entry points in the group below, so that a
# YAML file only ever picks among installed loaders.
FAMILIES = {
    "sprites": "soto_env.worlds.sprites.loader:SpritesWorld",
}
ENTRY_POINT_GROUP = "soto_env.worlds"


def load_world(world: str | Path | World = "sprites", device: str | torch.device | None = None) -> World:
    """Return a world by name, YAML file, or folder holding `world.yaml`. Its models load when first used."""
    if isinstance(world, World):
        if device is not None and pick_device(device) != pick_device(world.device):
            raise SotoError(f"This world is on {world.device}, but device is {str(device)!r}.")
        return world
    return _build(read_world_config(world).model_dump_json(), pick_device(device))


def read_world_config(world: str | Path) -> WorldConfig:
    """Read a world's description, loading nothing."""
    in_folder = Path(world) / "world.yaml"
    path = find_config("worlds", in_folder if in_folder.is_file() else world).resolve()
    name = path.parent.name if path.name == "world.yaml" else path.stem
    return WorldConfig.parse({"name": name, "folder": path.parent, **read_yaml(path)})


def pick_device(device: str | torch.device | None) -> torch.device:
    """Return the named device if it is present, or by default the best one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # Each backend fails in its own way.
        raise SotoError(f"The device {str(device)!r} is not available here. Try 'cpu'.") from error


@lru_cache(maxsize=4)
def _build(config_json: str, device: torch.device) -> World:
    config = WorldConfig.model_validate_json(config_json)
    families = FAMILIES
    if config.family not in families:
        families = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)} | FAMILIES
    if config.family not in families:
        raise SotoError(f"Unknown world family {config.family!r}. Nearest: {suggest(config.family, families)}.")
    return pkgutil.resolve_name(families[config.family])(config, device)

"""From a world's name, folder or YAML file to the one `World` that all envs on a device share."""

import pkgutil
from dataclasses import fields
from functools import lru_cache
from inspect import isabstract
from pathlib import Path
from typing import Any

import torch

from soto_env.errors import SotoError, suggest
from soto_env.files import user_path
from soto_env.isolation import is_forked
from soto_env.plugins import Extensions
from soto_env.protocols import Quality
from soto_env.settings import find_config, merge, read_yaml, shipped_configs
from soto_env.worlds.world import World, WorldConfig

# Each value names a `World` subclass. Plugins and entry points add others, so that a YAML file only ever picks among
# loaders that the user has chosen.
FAMILIES = {
    "diffusers": "soto_env.worlds.diffusion:DiffusionWorld",
    "flexar": "soto_env.worlds.flexar:FlexARWorld",
    "infinity": "soto_env.worlds.infinity:InfinityWorld",
    "janus": "soto_env.worlds.janus:JanusWorld",
    "llamagen": "soto_env.worlds.llamagen:LlamaGenWorld",
    "semanticist": "soto_env.worlds.semanticist:SemanticistWorld",
    "sprites": "soto_env.worlds.sprites.loader:SpritesWorld",
    "titok": "soto_env.worlds.titok:TiTokWorld",
    "upstream": "soto_env.worlds.upstream:UpstreamWorld",
}
USERS_WORLDS = Extensions(
    "soto_env.worlds",
    "world",
    lambda kind: isinstance(kind, type) and issubclass(kind, World) and not isabstract(kind),
    "a World subclass",
)
DEFAULT_WORLD = "sprites"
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
    config = read_world_config(world)
    return _build(_family(config.family), config.model_dump_json(), pick_device(device))


def forget_worlds() -> None:
    """Let go of the shared worlds, so that the models of those which no env uses leave memory."""
    _build.cache_clear()


def read_world_config(world: str | Path | WorldConfig | World) -> WorldConfig:
    """Read a world's description, loading nothing."""
    if isinstance(world, WorldConfig | World):
        return world if isinstance(world, WorldConfig) else world.config
    if not isinstance(world, str | Path) or not str(world).strip():
        raise SotoError(f"world must be a name, a folder, a YAML file or a World, got {world!r:.80}.")
    if isinstance(world, str) and world.startswith(UPSTREAM):
        return as_upstream(read_world_config(world.removeprefix(UPSTREAM)))
    if isinstance(world, str) and world.startswith(DIFFUSERS):
        return WorldConfig.parse({"name": world, **_with_base({"base": world}, Path())})
    is_name = isinstance(world, str) and not any(path.is_file() for path in (Path(world), Path(world, "world.yaml")))
    if is_name and (kind := USERS_WORLDS.find(str(world), built_in=world in shipped_configs("worlds"))):
        return WorldConfig.parse({"name": world, **_with_base({**kind.defaults, "family": world}, Path())})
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
    folder = user_path(world)
    if (folder / "world.yaml").is_file():
        return (folder / "world.yaml").resolve()
    if folder.is_dir() and world not in shipped_configs("worlds"):
        return folder.resolve()
    return find_config("worlds", world).resolve()


def _with_base(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Complete a world file from its `base`, a shipped world or a pipeline, merging mappings at any depth."""
    if "base" not in values:
        return merge(_family_quality(values), values)
    base, shipped = str(values.pop("base")), shipped_configs("worlds")
    if base.startswith(DIFFUSERS):
        from soto_env.worlds.diffusion import describe_pipeline
        from soto_env.worlds.folders import locate

        return merge(describe_pipeline(locate(base.removeprefix(DIFFUSERS).strip(), folder)), values)
    if base not in shipped:
        raise SotoError(f"The base {base!r:.80} is not a shipped world. Nearest: {suggest(base, shipped)}.")
    inherited = _with_base(read_yaml(shipped[base]), folder)
    if inherited["family"] == "diffusers":
        from soto_env.worlds.diffusion import fit_schedules

        inherited = fit_schedules(inherited, values)
    return merge(inherited, values)


def _family_quality(values: dict[str, Any]) -> dict[str, Any]:
    """Return the `quality` of the family's first shipped world, if a world file leaves out some of its own."""
    if isinstance(quality := values.get("quality"), dict) and len(quality) == len(fields(Quality)):
        return {}
    relatives = (read_yaml(path) for _, path in sorted(shipped_configs("worlds").items()))
    first = next((world for world in relatives if world.get("family") == values.get("family", "custom")), {})
    return {"quality": first.get("quality", {})}


def _family(name: str) -> type[World]:
    if kind := USERS_WORLDS.find(name, built_in=name in FAMILIES):
        return kind
    if name not in FAMILIES:
        raise SotoError(f"Unknown world family {name!r}. Nearest: {suggest(name, [*FAMILIES, *USERS_WORLDS.names()])}.")
    return pkgutil.resolve_name(FAMILIES[name])


@lru_cache(maxsize=4)
def _build(kind: type[World], config_json: str, device: torch.device) -> World:
    config = WorldConfig.model_validate_json(config_json)
    world = kind(config, device)
    world._lookup = (load_world, (config, device))
    return world

"""How the layers of a run's settings combine: a `--config` file, a study's variants, and flags."""

from collections.abc import Iterator, Mapping
from typing import Any

from soto_agents.registry import setting_names
from soto_agents.run_config import RunConfig
from soto_env.errors import SotoError
from soto_env.search.config import EnvSettings
from soto_env.settings import check_names, find_config, merge, nest, read_yaml
from soto_env.verifiers import describe_verifier
from soto_env.worlds.registry import DEFAULT_WORLD, read_world_config

Layer = dict[str, Any]


def combine(*layers: Mapping[str, Any]) -> Layer:
    """Merge layers of a run's settings key by key at every depth, later ones winning. A key may be dotted.

    The last `config` that they name is a file, which lies beneath them all. Between the two come the file's entries
    under `worlds` for the run's world: first for its family, then for its name.
    """
    parts = [part for layer in layers for part in _split(layer)]
    if (name := merge(*parts).get("config")) is not None:
        file = read_yaml(find_config("agents", str(name)))
        by_world = file.pop("worlds", {})
        if not isinstance(by_world, dict) or not all(isinstance(entry, dict) for entry in by_world.values()):
            raise SotoError(f"In {name}, 'worlds' must give settings for each family or world, got {by_world!r:.80}.")
        below = [*_split(file)]
        if by_world:
            world = read_world_config(_world(merge(*below, *parts)))
            below += [part for key in (world.family, world.name) for part in _split(by_world.get(key, {}))]
        parts = [*below, *({key: value for key, value in part.items() if key != "config"} for part in parts)]

    merged = merge(*parts)
    if "verifier" in merged:
        merged["verifier"] = _verifier([part["verifier"] for part in parts if "verifier" in part], _world(merged))
    if isinstance(merged.get("extra_verifiers"), dict):
        groups = [part["extra_verifiers"] for part in parts if isinstance(part.get("extra_verifiers"), dict)]
        merged["extra_verifiers"] = {
            name: _verifier([group[name] for group in groups if name in group], _world(merged))
            for name in merged["extra_verifiers"]
        }
    return merged


def assign(kind: type[RunConfig], below: Mapping[str, Any], assigned: Mapping[str, Any]) -> Layer:
    """Combine a layer with that of `--set`, where `env.` and `settings.` may be left out unless it is ambiguous."""
    values = dict(assigned)
    if isinstance(values.get("world"), Mapping):
        raise SotoError("To change a world's own settings, write a world file with 'base: NAME'.")
    if isinstance(values.get("agent"), Mapping):
        values = merge({"settings": values.pop("agent")}, values)
    paths = {key: f"env.{key}" for key in EnvSettings.model_fields} | {key: key for key in kind.model_fields}
    known = {paths[key]: value for key, value in values.items() if key in paths}
    if values:
        own = set(setting_names(kind.parse(combine(below, known)).agent)) - {"env"}
        check_names(values, [*paths, *own])
        for key in sorted(own & paths.keys() & values.keys()):
            other = f"--{key}" if paths[key] == key else paths[key]
            raise SotoError(f"The agent has a setting {key!r} of its own. Write settings.{key} for that, or {other}.")
    return combine(below, known, {f"settings.{key}": value for key, value in values.items() if key not in paths})


def _split(layer: Mapping[str, Any]) -> Iterator[Layer]:
    """Yield a layer as plain nested ones, weakest first. The agent's `env` joins the env's, beneath it."""
    parts = [nest(str(key), value) for key, value in layer.items()]
    for part in parts:
        if isinstance(settings := part.get("settings"), Mapping) and "env" in settings:
            part["settings"] = {key: value for key, value in settings.items() if key != "env"}
            yield {"env": settings["env"]}
    yield from parts


def _world(values: Layer) -> Any:
    return values.get("world", DEFAULT_WORLD)


def _verifier(specs: list[Any], world: Any) -> Any:
    """Merge verifiers' specs. One that names a verifier starts afresh; options alone change the one beneath."""
    merged = None
    for spec in specs:
        if isinstance(spec, Mapping) and not spec.keys() & {"name", "members"}:
            spec = merge(describe_verifier(merged or read_world_config(world).verifier), spec)
        merged = spec
    return merged

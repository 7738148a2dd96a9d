"""Frozen, typed settings that reject unknown keys, how layers of them merge, and the YAML files that hold them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Self, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from soto_env.errors import SotoError, suggest
from soto_env.files import user_path

MAX_YAML_BYTES = 1_000_000
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 100_000


class Settings(BaseModel):
    """The base of all settings. Build them from a user's input with `parse`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise a `SotoError` that names the first setting at fault."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise cls._refusal(error) from None

    @classmethod
    def _refusal(cls, error: ValidationError) -> SotoError:
        fault = error.errors()[0]
        name = ".".join(part for part in fault["loc"] if isinstance(part, str) and part.isidentifier())
        if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            *parents, key = fault["loc"]
            return _unknown(str(key), _names(cls, parents), name.rpartition(".")[0] if parents else "")
        if fault["type"] == "missing":
            return SotoError(f"The setting {name!r} is missing.")
        reason = fault["msg"].removeprefix("Value error, ").removesuffix(".")
        return SotoError(f"Bad {name or 'settings'} {fault['input']!r:.80}: {reason[0].lower()}{reason[1:]}.")


def merge(*layers: Any) -> dict[str, Any]:
    """Merge layers of settings key by key at every depth. Later layers win, and a list is replaced whole.

    A layer, or a value within it, may be a mapping, a dataclass, or `Settings`, of which the fields given count.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in as_layer(layer).items():
            below, value = merged.get(key), as_layer(value) if is_partial(value) else value
            # An object replaces another object whole, so that it keeps its class.
            nested = any(isinstance(v, Mapping) for v in (below, value)) and _is_layer(below) and _is_layer(value)
            merged[key] = merge(below, value) if nested else value
    return merged


def as_layer(values: Any) -> dict[str, Any]:
    """Return the keys and values that a layer of `merge` sets."""
    if is_partial(values):
        return {**values.partial_layer}
    if isinstance(values, BaseModel):
        return {name: value for name, value in values if name in values.model_fields_set}
    return {field.name: getattr(values, field.name) for field in fields(values)} if is_dataclass(values) else {**values}


def is_partial(value: Any) -> bool:
    """Return whether a dataclass was given only some of its fields, which it then holds in `partial_layer`."""
    return is_dataclass(value) and getattr(value, "partial_layer", None) is not None


def _is_layer(value: Any) -> bool:
    return isinstance(value, Mapping | BaseModel) or is_dataclass(value)


def nest(key: str, value: Any) -> dict[str, Any]:
    """Turn `a.b` and a value into `{"a": {"b": value}}`."""
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Return the layer that `--set a.b=VALUE` flags stand for. Each value is YAML."""
    layers = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not all(key.strip().split(".")) or key.count(".") > MAX_YAML_DEPTH:
            raise SotoError(f"--set takes KEY=VALUE, got {assignment!r:.80}.")
        layers.append(nest(key.strip(), parse_yaml(text, f"the value of {key}")))
    return merge(*layers)


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a misspelt keyword, where the known ones belong to several takers."""
    for key in given:
        if key not in known:
            raise _unknown(key, known)


def _unknown(key: str, known: Iterable[str], parent: str = "") -> SotoError:
    place = f" under {parent!r}" if parent else ""
    return SotoError(f"Unknown setting {key!r:.80}{place}. Nearest: {suggest(key, known) or 'none'}.")


def _names(kind: Any, path: Sequence[str | int]) -> list[str]:
    """Return the settings that a type takes at a fault's location. Indices and keys of mappings are passed over."""
    if is_dataclass(kind):
        kinds: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    elif hasattr(kind, "model_fields"):
        kinds = {name: field.annotation for name, field in kind.model_fields.items()}
    else:
        return [name for part in get_args(kind) for name in _names(part, path)]
    for place, part in enumerate(path):
        if part in kinds:
            return _names(kinds[str(part)], path[place + 1 :])
    return list(kinds)


def shipped_configs(kind: str) -> dict[str, Path]:
    """Return the files in `configs/KIND` by name."""
    return {path.stem: path for path in Path(str(files("soto_configs") / kind)).glob("*.yaml")}


def find_config(kind: str, name: str | Path) -> Path:
    """Return the shipped file `configs/KIND/NAME.yaml`, or else the user's own file."""
    shipped = shipped_configs(kind)
    if isinstance(name, str) and name in shipped:
        return shipped[name]
    if (path := user_path(name)).is_file():
        return path
    raise SotoError(
        f"{str(name)!r} is neither a file nor a name among the shipped {kind}. Nearest: {suggest(str(name), shipped)}."
    )


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file of settings."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise SotoError(f"Cannot read {path}: {error}") from error
    values = parse_yaml(data, str(path))
    if not isinstance(values, dict):
        raise SotoError(f"{path} must hold lines of 'setting: value'.")
    return values


def parse_yaml(data: str | bytes, name: str) -> Any:
    """Parse a user's YAML within the limits. A repeated key is refused, since one of its values would be lost."""
    if len(data) > MAX_YAML_BYTES:
        raise SotoError(f"Cannot read {name}: it is over the limit of {MAX_YAML_BYTES:,} bytes.")
    try:
        pending, count = [(yaml.compose(data, yaml.SafeLoader), 0)], 0
        while pending:  # Aliases count each time that they are used.
            (node, depth), count = pending.pop(), count + 1
            if depth > MAX_YAML_DEPTH:
                raise RecursionError
            if count > MAX_YAML_VALUES:
                raise yaml.YAMLError(f"it holds over {MAX_YAML_VALUES:,} values.")
            if isinstance(node, yaml.SequenceNode):
                pending += [(item, depth + 1) for item in node.value]
            elif isinstance(node, yaml.MappingNode):
                keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
                for key in (key for key, times in keys.items() if times > 1):
                    raise yaml.YAMLError(f"the key {key!r:.80} stands twice.")
                pending += [(item, depth + 1) for pair in node.value for item in pair]
        return yaml.safe_load(data)
    except RecursionError:
        raise SotoError(f"Cannot read {name}: it is nested over {MAX_YAML_DEPTH} deep.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SotoError(f"Cannot read {name}: {error}") from error

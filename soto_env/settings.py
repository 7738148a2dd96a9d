"""Frozen, typed settings that reject unknown keys, and the YAML files that hold them."""

from collections import Counter
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from soto_env.errors import SotoError, suggest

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
            fault = error.errors()[0]
        name = ".".join(part for part in fault["loc"] if isinstance(part, str) and part.isidentifier())
        if fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1:
            key = str(fault["loc"][0])
            raise SotoError(f"Unknown setting {key!r}. Nearest: {suggest(key, cls.model_fields) or 'none'}.")
        if fault["type"] == "missing":
            raise SotoError(f"The setting {name!r} is missing.")
        reason = fault["msg"].removeprefix("Value error, ")
        raise SotoError(f"Bad {name or 'settings'} {fault['input']!r:.80}: {reason[0].lower()}{reason[1:]}.")


def shipped_configs(kind: str) -> dict[str, Path]:
    """Return the files in `configs/KIND` by name."""
    return {path.stem: path for path in Path(str(files("soto_configs") / kind)).glob("*.yaml")}


def find_config(kind: str, name: str | Path) -> Path:
    """Return the shipped file `configs/KIND/NAME.yaml`, or else the user's own file."""
    shipped = shipped_configs(kind)
    if isinstance(name, str) and name in shipped:
        return shipped[name]
    if Path(name).is_file():
        return Path(name)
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

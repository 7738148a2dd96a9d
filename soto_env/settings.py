"""Frozen, typed settings that reject unknown keys, and the YAML files that hold them."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from soto_env.errors import SotoError, suggest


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
        values = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise SotoError(f"Cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise SotoError(f"{path} must hold lines of 'setting: value'.")
    return values

"""Strict reading of a Hydra config. `_target_` is only a label: nothing is imported and no resolver runs."""

import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn, Self

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from soto_env.errors import CheckpointError, SotoError

REQUIRED: Any = object()

# Wiring, dropout and initialisation, none of which changes what a trained network computes.
_IGNORED = re.compile(
    r"_target_|_partial_|_recursive_|_convert_|\w+_key|(\w+_)?drop\w*|(weight_)?init_style|init_std"
    r"|decoder_seqlen|encoder_num_blocks|gpt_proj_rescale"
)


class Node:
    """A mapping in the config that remembers which fields were read, so that `refuse_unread` can name the rest."""

    def __init__(self, values: DictConfig, file: Path, path: str = "") -> None:
        self._values, self._file, self._path = values, file, path
        self._read: set[str] = set()
        self._children: list[Node] = []

    @classmethod
    def load(cls, file: Path) -> Self:
        try:
            values = OmegaConf.create(_without_resolvers(OmegaConf.to_container(OmegaConf.load(file))))
        except (OSError, UnicodeDecodeError, yaml.YAMLError, OmegaConfBaseException) as error:
            raise SotoError(f"Cannot read {file}: {error}") from error
        if not isinstance(values, DictConfig):
            raise SotoError(f"{file} must hold a mapping")
        return cls(values, file)

    def fields(self) -> list[str]:
        return list(map(str, self._values))

    def ignore(self, *fields: str) -> None:
        self._read.update(fields)

    def refuse(self, field: str, reason: str) -> NoReturn:
        raise CheckpointError(f"{self._file}: {self._path}{field} {reason}", self._file)

    def value(self, field: str, default: Any = REQUIRED) -> Any:
        """Return a field with its references resolved."""
        self._read.add(field)
        if field not in list(self._values):
            if default is REQUIRED:
                self.refuse(field, "is missing")
            return default
        try:
            value = self._values[field]
            return list(value) if isinstance(value, ListConfig) else value
        except MissingMandatoryValue:
            self.refuse(field, "has no value, or needs a ${name:...} resolver")
        except (OmegaConfBaseException, RecursionError):
            self.refuse(field, "refers to a value that is missing or needs a ${name:...} resolver")

    def get(self, field: str, kind: type, default: Any = REQUIRED) -> Any:
        """Return a bool, a str, or a positive int or float. Null is allowed where the default is None."""
        value = self.value(field, default)
        if value is None and default is None:
            return None
        if type(value) not in ((int, float) if kind is float else (kind,)):
            self.refuse(field, f"is {value!r}, expected a value of type {kind.__name__}")
        if kind in (int, float) and not 0 < value < math.inf:
            self.refuse(field, f"is {value!r}, expected a positive number")
        return value

    def expect(self, field: str, *allowed: Any, default: Any = REQUIRED) -> Any:
        """Return a field that must have one of the `allowed` values."""
        value = self.value(field, default)
        if value not in allowed:
            self.refuse(field, f"is {value!r}, expected {' or '.join(map(repr, allowed))}")
        return value

    def child(self, field: str, *, strict: bool = True) -> "Node":
        """Return a nested mapping. Unless `strict`, it may have fields that are never read."""
        values = self.value(field)
        if not isinstance(values, DictConfig):
            self.refuse(field, f"is {values!r}, expected a mapping")
        node = Node(values, self._file, f"{self._path}{field}.")
        if not strict:
            node.ignore(*node.fields())
        self._children.append(node)
        return node

    def optional(self, field: str, *, strict: bool = True) -> "Node | None":
        return None if self.value(field, None) is None else self.child(field, strict=strict)

    def target(self, known: Collection[str]) -> str:
        """Return the name of this node's class, which must be among `known`."""
        target = self.get("_target_", str)
        name = target.rpartition(".")[2]
        if name not in known:
            self.refuse("_target_", f"is {target!r}, expected {' or '.join(known)}")
        return name

    def refuse_unread(self) -> None:
        """Refuse any field of this node or its children that was not read and might change the output."""
        for field in self.fields():
            if field not in self._read and not _IGNORED.fullmatch(field):
                self.refuse(field, "is not a known field")
        for child in self._children:
            child.refuse_unread()


def _without_resolvers(value: Any) -> Any:
    """Turn each `${name:...}` into a missing value, which is an error only in a field that is read."""
    if isinstance(value, dict):
        return {key: _without_resolvers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_resolvers(item) for item in value]
    return "???" if isinstance(value, str) and re.search(r"\$\{.*:", value, re.DOTALL) else value

"""Users' own agents, verifiers and worlds, from Python files and from the entry points of installed packages.

Only `load_plugin` runs a file, and only `--plugin` or the user's own code calls it. A YAML file picks among names.
"""

import hashlib
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import entry_points
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from soto_env.errors import SotoError
from soto_env.files import user_path


@dataclass(frozen=True)
class Plugin:
    """A Python file as it was read. Workers run this text, so an edit during a run changes nothing."""

    path: Path
    source: bytes

    @property
    def module_name(self) -> str:
        """A name that follows from the text, so that a class's name tells which version of the file defined it."""
        return f"plugin_{hashlib.sha256(self.source).hexdigest()[:16]}"

    def load(self) -> None:
        """Run the file, unless this version has run. It replaces any earlier version."""
        if self.module_name not in _INITIAL:
            self._run()
        _LOADED[self.path] = self

    def members(self) -> Iterator[tuple[str, Any]]:
        """Yield the public classes that the file defines and the objects that it holds, each with its name."""
        for variable, value in _INITIAL[self.module_name].items():
            if variable.startswith("_"):
                continue
            if not isinstance(value, type):
                yield _hyphenate(variable), value
            elif value.__module__ == self.module_name:
                yield class_name(value), value

    def _run(self) -> None:
        module = sys.modules[self.module_name] = ModuleType(self.module_name)
        module.__file__ = str(self.path)
        if (folder := str(self.path.parent)) not in sys.path:
            sys.path.append(folder)  # Like a script, it may import the files beside it.
        try:
            with redirect_stdout(sys.stderr):  # Stdout is for a command's result.
                exec(compile(self.source, self.path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[self.module_name]
            lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == module.__file__]
            place = f" at line {lines[-1]}" if lines else ""
            raise SotoError(f"The plugin {self.path} failed{place}: {type(error).__name__}: {error}") from error
        _INITIAL[self.module_name] = dict(vars(module))


_LOADED: dict[Path, Plugin] = {}
_INITIAL: dict[str, dict[str, Any]] = {}


def load_plugin(path: str | Path) -> None:
    """Run a Python file, and register the agents, verifiers and worlds that it defines."""
    path = user_path(path)
    if path.suffix != ".py" or not path.is_file():
        raise SotoError(f"A plugin must be a .py file that exists, got {str(path)!r}.")
    Plugin(path.resolve(), path.read_bytes()).load()


def loaded_plugins() -> tuple[Plugin, ...]:
    """Return the plugins of this process."""
    return tuple(_LOADED.values())


def initial_globals(module_name: str) -> dict[str, Any] | None:
    """Return a plugin's globals as they were when it had loaded, or None if the module is no plugin."""
    return _INITIAL.get(module_name)


@dataclass(frozen=True)
class Extensions:
    """One kind of thing that users can add.

    Attributes:
        group: The group of its entry points.
        noun: What messages call it.
        accepts: Whether a class or object is of this kind.
        expected: The same in words.
    """

    group: str
    noun: str
    accepts: Callable[[Any], bool]
    expected: str

    def names(self) -> set[str]:
        """Return the names that plugins and installed packages add."""
        return {name for name, _ in self._in_plugins()} | entry_points(group=self.group).names

    def names_of(self, kind: type) -> list[str]:
        """Return the names under which a class was added, importing nothing."""
        installed = (entry for entry in entry_points(group=self.group) if entry.module in sys.modules)
        members = chain(self._in_plugins(), ((entry.name, entry.load()) for entry in installed))
        return [name for name, value in members if value is kind]

    def find(self, name: str, built_in: bool = False) -> Any:
        """Return what a plugin or else an entry point calls `name`, or None. A built-in name cannot be taken over."""
        found = {id(value): value for known, value in self._in_plugins() if known == name}
        if len(found) + built_in > 1:
            other = "a built-in one" if built_in else "another plugin's"
            raise SotoError(f"A plugin's {self.noun} {name!r} has the same name as {other}. Rename it.")
        if found or built_in:
            return next(iter(found.values()), None)
        for entry in entry_points(group=self.group, name=name):
            try:
                value = entry.load()
            except (ImportError, AttributeError) as error:
                raise SotoError(f"Cannot load the entry point of the {self.noun} {name!r}: {error}") from error
            if not self.accepts(value):
                raise SotoError(f"The entry point of the {self.noun} {name!r}, {entry.value}, must be {self.expected}.")
            return value
        return None

    def _in_plugins(self) -> Iterator[tuple[str, Any]]:
        for plugin in _LOADED.values():  # Within a file, the last definition of a name counts.
            yield from {name: value for name, value in plugin.members() if self.accepts(value)}.items()


def class_name(kind: type) -> str:
    """Return the `name` that a class sets itself, or else one made from its own: `MyGreedyAgent` is `my-greedy`."""
    if isinstance(name := vars(kind).get("name"), str) and name:
        return name
    return _hyphenate(re.sub(r"(?<=.)(Agent|Verifier|Options|World)$", "", kind.__name__))


def _hyphenate(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_", "-", name).lower()

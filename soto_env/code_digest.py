"""A digest of a user's own code and weights, so that no run is resumed after they have changed."""

import hashlib
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from soto_env.plugins import initial_globals

OUR_PACKAGES = ("soto_env", "soto_agents")
PLAIN = (str, bytes, int, float, complex, PurePath, np.generic, type(None))
LIBRARY_DEPTH = 2


def digest_code(value: Any) -> str | None:
    """Hash a class, function or object with all the user's code that it reaches, or return None if there is none.

    It follows base classes, attributes, closures and the globals that functions name, and reads the weights of the
    networks that it meets. A plugin counts by its whole text, and other code by its bytecode, since a notebook's has
    no file. A library's classes and functions count by name alone.
    """
    walk = _Walk(value)
    walk.add(value)
    return walk.hash.hexdigest()[:16] if walk.found_code else None


class _Walk:
    def __init__(self, root: Any) -> None:
        self.hash, self.found_code = hashlib.sha256(), False
        self._seen: dict[int, Any] = {}  # It holds the objects, so that no id is used twice.
        # An agent from an entry point is the user's, although it lies among the libraries.
        self._package = _package((root if isinstance(root, type) else type(root)).__module__)

    def add(self, value: Any) -> None:
        pending = [value]
        while pending:
            value = pending.pop()
            if isinstance(value, PLAIN):
                self.hash.update(repr(value).encode())
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._parts(value)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor):
            self.hash.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray):
            yield value.tolist() if value.dtype == object else value.tobytes()
        elif isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, set | frozenset):
            yield sorted(repr(item) for item in value if isinstance(item, PLAIN))
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property | cached_property | classmethod | staticmethod):
            yield from (getattr(value, name, None) for name in ("fget", "func", "__func__"))
        elif isinstance(value, type | FunctionType):
            yield from self._definition(value)
        elif not isinstance(value, ModuleType):
            yield from self._instance(value)

    def _definition(self, value: type | FunctionType) -> Iterator[Any]:
        yield value.__qualname__
        if not self._is_users(value.__module__):
            yield getattr(value, "__wrapped__", None)  # A library's decorator may hold the user's function.
            return
        self.found_code, plugin = True, initial_globals(value.__module__)
        yield value.__module__ if plugin else None
        # A plugin's text covers what its containers start with, and some of them are caches that fill as it runs.
        skipped = (dict, list, set) if plugin else ()
        if isinstance(value, type):
            yield value.__bases__
            for name, member in vars(value).items():
                internal = name.startswith(("__", "_abc_")) and not isinstance(member, FunctionType)
                if not (internal or isinstance(member, skipped)):
                    yield name, member
            return
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
        yield [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
        names = list(_names(value.__code__))
        scope = plugin or value.__globals__  # A plugin may load a model into a global on first use.
        for used in (scope[name] for name in names if name in scope):
            if isinstance(used, ModuleType) and self._is_users(used.__name__):
                yield [vars(used).get(name) for name in names]
            elif not isinstance(used, skipped):
                yield used

    def _instance(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        yield kind
        if isinstance(value, nn.Module):
            yield value.state_dict()
            for module in value.modules():
                yield type(module), [part for part in vars(module).values() if isinstance(part, PLAIN)]
        elif isinstance(value, BaseModel):
            yield [getattr(value, name) for name in type(value).model_fields]
        elif isinstance(value, Namespace | SimpleNamespace) or self._is_users(kind.__module__):
            yield getattr(value, "__dict__", None)
        elif _package(kind.__module__) in OUR_PACKAGES:  # An env or a world is recorded by its settings.
            return
        else:
            yield getattr(value, "__dict__", {}).get("__wrapped__")
            yield from _networks(value, LIBRARY_DEPTH)

    def _is_users(self, module: str | None) -> bool:
        package = _package(module)
        if package in OUR_PACKAGES or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None)
        installed = file and any(Path(file).is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "platlib"))
        return package == self._package or not (installed or "site-packages" in Path(file or "").parts)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_filled(cell: Any) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _networks(value: Any, depth: int) -> Iterator[nn.Module]:
    """Yield the networks in a library's object, such as an SB3 model. The rest holds clocks and counters."""
    if isinstance(value, nn.Module):
        yield value
    elif depth and not isinstance(value, type | ModuleType):
        for member in getattr(value, "__dict__", {}).values():
            yield from _networks(member, depth - 1)

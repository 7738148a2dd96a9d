"""Parts of a model in transformers' layout. Only the shards that hold a part are fetched, and only its tensors read."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from soto_env import hub
from soto_env.errors import CheckpointError
from soto_env.models.checkpoint import check_shapes
from soto_env.models.linear import freeze
from soto_env.models.loading import reading

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class Pretrained:
    """A repository or folder with `config.json` and safetensors weights, in one file or in shards."""

    def __init__(self, source: str | Path, licence: str | None = None) -> None:
        self.source, self.licence = source, licence

    def fetch(self, *files: hub.File) -> Path:
        """Return a folder that holds the config and `files`."""
        return hub.fetch(self.source, [CONFIG_FILE, *files], optional=[INDEX_FILE], licence=self.licence)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        return hub.read_json(self.fetch() / CONFIG_FILE)

    def config(self, kind: Any) -> Any:
        """Return the settings as `kind`, one of transformers' config classes."""
        if (found := self.settings.get("model_type")) != kind.model_type:
            raise self.refusal(f"model_type is {found!r}, expected {kind.model_type!r}")
        with reading(self.fetch()):
            return kind.from_dict(self.settings)

    def refusal(self, reason: str) -> CheckpointError:
        """Return the error for a config that cannot be run."""
        return CheckpointError(f"{self.source}: {reason}.", self.fetch())

    def load(
        self,
        module: nn.Module,
        name: Callable[[str], str],
        device: torch.device | str,
        dtype: torch.dtype,
        copies: tuple[str, ...] = (),
    ) -> None:
        """Fill a module on the meta device and freeze it. `name` maps its keys to the file's.

        Under the names of its children, the file may hold nothing else but the tied tensors `copies`.
        """
        state = module.state_dict()
        keys = {name(key): key for key in state}
        owned = tuple(name(f"{child}.") for child, _ in module.named_children())
        paths, found = self._shards(lambda stored: stored in keys or stored.startswith(owned)), {}
        for path in paths:
            with reading(path), safe_open(path, framework="pt") as file:
                for stored in file.keys():  # noqa: SIM118
                    if stored in keys or (stored.startswith(owned) and stored not in copies):
                        found[stored] = file.get_slice(stored).get_shape()
        check_shapes(self.fetch(), {stored: list(state[key].shape) for stored, key in keys.items()}, found)
        for path in paths:
            with reading(path), safe_open(path, framework="pt") as file:
                for stored in keys.keys() & file.keys():
                    state[keys[stored]] = file.get_tensor(stored).to(device, dtype, copy=True)
        module.load_state_dict(state, assign=True)
        freeze(module)

    def _shards(self, wanted: Callable[[str], bool]) -> list[Path]:
        folder = self.fetch()
        if not (folder / INDEX_FILE).is_file():
            folder = self.fetch((WEIGHTS_FILE, INDEX_FILE))
        if (folder / WEIGHTS_FILE).is_file():
            return [folder / WEIGHTS_FILE]
        places = hub.read_json(folder / INDEX_FILE).get("weight_map", {})
        names = sorted({shard for stored, shard in places.items() if wanted(stored)})
        folder = self.fetch(*names)
        return [folder / name for name in names]

"""What a run records about its tasks, models and packages, so that it is never resumed with others."""

import hashlib
import json
import platform
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from soto_env.prompts.sets import tag_of
from soto_env.tasks import Task

PACKAGES = ("soto-env", "torch", "numpy", "transformers", "diffusers", "open_clip_torch", "gymnasium", "pillow")
SAMPLED_VALUES = 1024
MAX_DEPTH = 6


def package_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def digest_tasks(tasks: Mapping[int, Task]) -> str:
    """Hash tasks by what they ask for, not by where their files lie."""

    @cache
    def contents(path: Path) -> str:
        return hashlib.sha256(path.read_bytes()).hexdigest()

    digest = hashlib.sha256()
    for index, task in tasks.items():
        record, reference = task.record and asdict(task.record), task.reference and contents(task.reference)
        questions = map(asdict, task.questions)
        digest.update(json.dumps([index, task.prompt, tag_of(task), record, reference, *questions]).encode())
    return digest.hexdigest()


def fingerprints(parts: Mapping[str, Any]) -> dict[str, str]:
    """Fingerprint each network that the named parts hold, from evenly spaced values of every tensor.

    Reading all of a large model would take longer than many runs.
    """
    found = {}
    for name, network in _networks(parts, "", MAX_DEPTH):
        digest, size = hashlib.sha256(), 0
        for tensor in network.state_dict().values():
            sample = tensor.flatten()[:: tensor.numel() // SAMPLED_VALUES + 1]
            digest.update(sample.to("cpu", torch.float32).numpy().tobytes())
            size += tensor.numel()
        if size:
            found[name] = f"{size} weights, {digest.hexdigest()[:16]}"
    return found


def _networks(part: Any, name: str, depth: int) -> Iterator[tuple[str, nn.Module]]:
    """Yield the loaded networks. Of one that loads in parts, as Janus does, each loaded part counts on its own."""
    if isinstance(part, nn.Module):
        if not any(tensor.is_meta for tensor in part.state_dict().values()):
            yield name, part
        else:
            for child_name, child in part.named_children():
                yield from _networks(child, f"{name}.{child_name}", depth)
    elif depth and not isinstance(part, type | ModuleType):
        members = dict(enumerate(part)) if isinstance(part, list | tuple) else getattr(part, "__dict__", part)
        for key, member in members.items() if isinstance(members, Mapping) else ():
            yield from _networks(member, f"{name}.{key}" if name else str(key), depth - 1)

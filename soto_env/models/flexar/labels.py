"""Prompts of a class-conditional prior: an index, an ImageNet class name, or nothing."""

import json
from functools import cache
from pathlib import Path

from soto_env.errors import SotoError, suggest

NO_CLASS = -1
IMAGENET_CLASSES = 1000
NAMES_REPOSITORY = "microsoft/resnet-50"  # Only its config is read, for the ImageNet-1k names in their usual order.


def class_label(prompt: str, num_classes: int) -> int:
    """Return the class that a prompt such as "207" or "golden retriever" names, or `NO_CLASS` for an empty one."""
    name = " ".join(prompt.lower().split())
    if not name:
        return NO_CLASS
    if name.isdecimal() and int(name) < num_classes:
        return int(name)
    if name.lstrip("-").isdecimal() or num_classes != IMAGENET_CLASSES:
        raise SotoError(f"This prior takes a class index from 0 to {num_classes - 1} as its prompt, got {prompt!r}")
    names = _imagenet_names()
    if name not in names:
        raise SotoError(f"{prompt!r} is not an ImageNet class name or index. Nearest: {suggest(name, names)}")
    if len(names[name]) > 1:
        raise SotoError(f"{prompt!r} names the ImageNet classes {sorted(names[name])}: give one index as the prompt")
    return min(names[name])


@cache
def _imagenet_names() -> dict[str, set[int]]:
    """Map each class's full name, and each of the synonyms in it, to the classes that bear it."""
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(NAMES_REPOSITORY, "config.json")
    except OSError as error:
        raise SotoError(f"Cannot download class names from {NAMES_REPOSITORY}: give a class index instead") from error
    names: dict[str, set[int]] = {}
    for index, full in json.loads(Path(path).read_bytes())["id2label"].items():
        for name in [full, *full.split(",")]:
            names.setdefault(name.strip().lower(), set()).add(int(index))
    return names

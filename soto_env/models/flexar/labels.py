"""Prompts of a class-conditional prior: an index, an ImageNet class name, or nothing."""

import re
import warnings
from functools import cache

from soto_env import hub
from soto_env.errors import SotoError, suggest

NO_CLASS = -1
IMAGENET_CLASSES = 1000
NAMES_REPOSITORY = "microsoft/resnet-50"  # Only its config is read, for the ImageNet-1k names in their usual order.


def class_label(prompt: str, num_classes: int) -> int:
    """Return the class that a prompt such as "207" or "golden retriever" names, or `NO_CLASS` for an empty one."""
    name = " ".join(prompt.lower().split())
    if numbered := re.fullmatch(r".* \((\d+)\)", name):  # As in "crane (134)".
        name = numbered[1]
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


def class_prompt(prompt: str, num_classes: int) -> str:
    """Check a prompt, and put an ImageNet index into words that a verifier can read and `class_label` takes back."""
    label = class_label(prompt, num_classes)
    if num_classes != IMAGENET_CLASSES or not prompt.strip().isdecimal():
        return prompt
    try:
        names = _imagenet_names()
    except SotoError as error:
        warnings.warn(f"The verifier reads the class index as its prompt. {error}", stacklevel=1)
        return prompt
    name = next(name for name, labels in names.items() if label in labels)
    return name if len(names[name]) == 1 else f"{name} ({label})"


@cache
def _imagenet_names() -> dict[str, set[int]]:
    """Map each synonym of a class, and then its full name, to the classes that bear it."""
    try:
        path = hub.fetch_file(NAMES_REPOSITORY, "config.json", licence="Apache-2.0")
    except SotoError as error:
        raise SotoError(f"Only class indices work, as the class names are missing. {error}") from error
    names: dict[str, set[int]] = {}
    for index, full in hub.read_json(path)["id2label"].items():
        for name in [*full.split(","), full]:
            names.setdefault(name.strip().lower(), set()).add(int(index))
    return names

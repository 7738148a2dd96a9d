"""The error for a user's mistake, and help in wording it."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class SotoError(ValueError):
    """Bad input: a prompt, setting or file. The command line prints the message and exits 2."""


class ModelError(SotoError):
    """A model cannot be downloaded or read. The prompt that happened to need it is not at fault."""


class CheckpointError(ModelError):
    """A model's config or tensors are not what its loader knows. `paths` are the files or folders at fault."""

    def __init__(self, message: str, *paths: Path) -> None:
        super().__init__(message)
        self.paths = paths


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the nearest known words, quoted and joined for an error message."""
    return ", ".join(repr(match) for match in difflib.get_close_matches(word, list(known), n=3, cutoff=0))

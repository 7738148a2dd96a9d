"""The error for a user's mistake, and help in wording it."""

import difflib
from collections.abc import Iterable


class SotoError(ValueError):
    """Bad input: a prompt, setting or file. The command line prints the message and exits 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the nearest known words, quoted and joined for an error message."""
    return ", ".join(repr(match) for match in difflib.get_close_matches(word, list(known), n=3, cutoff=0))

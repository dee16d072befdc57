"""What a misspelt name may have meant."""

from collections.abc import Iterable
from difflib import get_close_matches

_LISTED = 12


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A message with the nearest known name or, if none is near, a list of them."""
    names = {each.casefold(): each for each in known}
    if nearest := get_close_matches(name.casefold(), names, n=1, cutoff=0.5):
        return f"unknown {kind} {name!r}; did you mean {names[nearest[0]]!r}?"
    if not names:
        return f"unknown {kind} {name!r}; there is no {kind} here"
    listed = ", ".join(map(repr, list(names.values())[:_LISTED])) + ", ..." * (len(names) > _LISTED)
    return f"unknown {kind} {name!r}; the {kind}s are {listed}"

"""What every file that users type has in common: its encoding, its sections, and names that are nearly right."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from fipsdask.errors import InputError

MOST_CHOICES = 20


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start:,}). Save it as UTF-8.") from None


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or else a list of them."""
    folded = {choice.casefold(): choice for choice in known}
    if close := get_close_matches(name.casefold(), folded, n=1):
        return f"Did you mean {folded[close[0]]!r}?"
    listed = ", ".join(map(repr, list(folded.values())[:MOST_CHOICES]))
    return f"Choose from {listed}{', ..' if len(folded) > MOST_CHOICES else ''}."


@contextmanager
def within(section: str) -> Iterator[None]:
    """Say in which section of the run file a fault lies."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In [{section}]: {error}") from None

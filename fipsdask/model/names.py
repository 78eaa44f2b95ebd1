"""Names that users type nearly right."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

MOST_CHOICES = 20


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or else a list of them."""
    folded = {choice.casefold(): choice for choice in known}
    if close := get_close_matches(name.casefold(), folded, n=1):
        return f"Did you mean {folded[close[0]]!r}?"
    listed = ", ".join(map(repr, list(folded.values())[:MOST_CHOICES]))
    return f"Choose from {listed}{', ..' if len(folded) > MOST_CHOICES else ''}."


def match(name: str, known: Collection[str]) -> str | None:
    """Return the known name that equals `name`, or else the only one that does but for case and spaces."""
    alike = [choice for choice in known if _folded(choice) == _folded(name)]
    return name if name in known else alike[0] if len(alike) == 1 else None


def _folded(name: str) -> str:
    return "_".join(name.casefold().split())

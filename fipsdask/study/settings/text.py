"""Faults that name their place in the run file."""

from collections.abc import Iterator
from contextlib import contextmanager

from fipsdask.errors import InputError


@contextmanager
def within(section: str) -> Iterator[None]:
    """Say in which section of the run file a fault lies."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In [{section}]: {error}") from None

"""The encoding of every text file that users give."""

from collections.abc import Iterator
from pathlib import Path

from fipsdask.errors import InputError


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError as error:
        place = error.object[max(error.start - 20, 0) : error.end]
        raise InputError(f"{path} is not UTF-8 text (see the end of {place!r}). Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    return "".join(read_lines(path))

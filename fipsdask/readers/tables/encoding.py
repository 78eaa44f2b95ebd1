"""The encoding of every text file that users give."""

from pathlib import Path

from fipsdask.errors import InputError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start:,}). Save it as UTF-8.") from None

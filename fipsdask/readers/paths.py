"""The files that paths, folders and patterns stand for."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from fipsdask.errors import InputError

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def expand(paths: Paths, suffixes: tuple[str, ...] = ()) -> list[Path]:
    """Return each file once, in sorted order. A folder stands for the files below it that have one of `suffixes`."""
    found: set[str] = set()
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser().absolute()
        if path.is_file():
            own = [str(path)]
        elif path.is_dir():
            own = [name for name in _matches(path / "**/*") if name.lower().endswith(suffixes or "")]
        else:
            own = _matches(path)
        if not own:
            raise InputError(f"No file is found at {path}. Check the path.")
        found.update(own)
    if not found:
        raise InputError("The list of files is empty.")
    return [Path(name) for name in sorted(found)]


def _matches(pattern: Path) -> list[str]:
    """Brackets in the name of a folder that exists are no pattern. A broken link is kept, so that it is reported."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [path for name in names if not os.path.isdir(path := f"{root}{os.sep}{name}")]  # noqa: PTH112

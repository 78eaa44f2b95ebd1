"""The files that paths, folders and patterns stand for, and the stamps that tell whether they have changed."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from fipsdask.errors import InputError

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
PRECISIONS = ".precisions.C"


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


def precisions_of(path: Path) -> Path:
    """Return the file that is read with a GCWerks table, though no run file names it."""
    return path.parent / (path.stem + PRECISIONS)


def stamp(path: Path) -> list[object]:
    """The time of the last change of status moves even when a copy keeps the size and the modification time."""
    status = path.stat()
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def stamps_below(paths: Iterable[Path]) -> list[list[object]]:
    """Return the stamps of files, and of the files in folders. A broken link is left for a reader to report."""
    files = (file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
    return [stamp(file) if file.exists() else [str(file)] for file in sorted(files) if not file.is_dir()]

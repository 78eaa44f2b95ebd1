"""The files that paths, folders and patterns stand for, and the stamps that tell whether they have changed."""

import glob
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import cast

from fipsdask.errors import InputError
from fipsdask.readers.bucket import BucketFile
from fipsdask.runtime.places import Location, Store, is_url, locate
from fipsdask.runtime.s3 import S3Path

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
NETCDF = (".nc", ".nc4")
PRECISIONS = ".precisions.C"


def as_path(given: Location | BucketFile) -> Path:
    """Return a path, or for an s3:// URL what readers take in place of one."""
    if isinstance(given, str) and is_url(given):
        given = locate(given)
    if isinstance(given, S3Path):
        given = BucketFile(given)
    return cast(Path, given) if isinstance(given, BucketFile) else Path(given).expanduser()


def on_disk(path: Path | BucketFile) -> AbstractContextManager[Path]:
    """Give a file on this machine with the content of `path`."""
    return path.copy() if isinstance(path, BucketFile) else nullcontext(path)


def is_within(path: Store, folder: Store) -> bool:
    """Return whether a path or a URL is `folder`, or lies below it."""
    if isinstance(path, Path) and isinstance(folder, Path):
        return path.is_relative_to(folder)
    return f"{path}/".startswith(f"{folder}/")


def expand(paths: Paths, suffixes: tuple[str, ...] = ()) -> list[Path]:
    """Return each file once, in sorted order. A folder stands for the files below it that have one of `suffixes`."""
    found: dict[str, Path] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = as_path(given).absolute()
        if path.is_file():
            own = [path]
        elif path.is_dir():
            own = [file for file in _matches(path / "**/*") if file.name.lower().endswith(suffixes or "")]
        else:
            own = _matches(path)
        if not own:
            raise InputError(f"No file is found at {path}. Check the path.")
        found.update((str(file), file) for file in own)
    if not found:
        raise InputError("The list of files is empty.")
    return [found[name] for name in sorted(found)]


def netcdf_files(paths: Paths) -> list[Path]:
    return expand(paths, NETCDF)


def _matches(pattern: Path) -> list[Path]:
    """Brackets in the name of a folder that exists are no pattern. A broken link is kept, so that it is reported."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    if isinstance(root, BucketFile):
        return [file for file in root.glob(str(pattern.relative_to(root))) if file.listed]
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [Path(path) for name in names if not os.path.isdir(path := f"{root}{os.sep}{name}")]  # noqa: PTH112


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

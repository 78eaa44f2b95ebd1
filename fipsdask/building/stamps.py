"""Tell whether a file has changed without reading it."""

from collections.abc import Iterable
from pathlib import Path


def stamp(path: Path) -> list[object]:
    """The time of the last change of status moves even when a copy keeps the size and the modification time."""
    status = path.stat()
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def stamps_below(paths: Iterable[Path]) -> list[list[object]]:
    """Return the stamps of files, and of the files in folders. A broken link is left for a reader to report."""
    files = (file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]))
    return [stamp(file) if file.exists() else [str(file)] for file in sorted(files) if not file.is_dir()]

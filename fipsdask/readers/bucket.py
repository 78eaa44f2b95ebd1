"""Objects in S3 buckets, which readers take as they take files.

An object is fetched when it is first opened in a process, into that machine's bounded cache.
"""

import errno
import glob
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

lazy from zarr.buffer import default_buffer_prototype

from fipsdask.errors import InputError
from fipsdask.runtime.s3 import S3Path, Status
lazy from fipsdask.runtime.cache import local_copy

WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class BucketFile:
    """An object or a prefix, with as much of pathlib's interface as readers use. It cannot be written."""

    place: S3Path
    listed: Status | None = field(default=None, compare=False, repr=False)  # which spares a request for each file

    def __str__(self) -> str:
        return str(self.place)

    def __fspath__(self) -> str:
        """Return a local copy, for the libraries that open files themselves."""
        with self.copy() as file:
            return str(file)

    def __truediv__(self, name: str) -> BucketFile:
        return BucketFile((self.place / name).resolve())

    def __lt__(self, other: object) -> bool:
        return str(self) < str(other)

    def __gt__(self, other: object) -> bool:
        return str(self) > str(other)

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def stem(self) -> str:
        return self.place.stem

    @property
    def suffix(self) -> str:
        return self.place.suffix

    @property
    def parent(self) -> BucketFile:
        return BucketFile(self.place.parent)

    @property
    def parents(self) -> list[BucketFile]:
        return [self.parent, *self.parent.parents] if self.place.key else []

    def as_posix(self) -> str:
        return str(self)

    def absolute(self) -> BucketFile:
        return self

    resolve = absolute

    def relative_to(self, folder: BucketFile) -> PurePosixPath:
        return PurePosixPath(self.place.key).relative_to(folder.place.key)

    def stat(self) -> Status:
        if self.listed is not None:
            return self.listed
        if not self.place.key:
            raise FileNotFoundError(errno.ENOENT, "It is a bucket", str(self))
        try:
            return self.place.stat()
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self)) from None

    def is_file(self) -> bool:
        try:
            return bool(self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        if self.listed is not None:
            return False
        return not self.place.key or any(self.place.listing("", is_deep=True))

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def copy(self) -> AbstractContextManager[Path]:
        return local_copy(self.place, self.stat().etag)

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        with self.copy() as file:
            return file.open(mode, **options)

    def read_bytes(self) -> bytes:
        with self.copy() as file:
            return file.read_bytes()

    def glob(self, pattern: str, hidden: bool = False) -> list[BucketFile]:
        """Return what matches below this prefix. Only a pattern whose wildcards are in its last part finds folders."""
        start = WILDCARD.split(pattern)[0]
        is_deep = "/" in pattern[len(start) :] or "**" in pattern
        matches = re.compile(glob.translate(pattern, recursive=True, include_hidden=hidden, seps="/")).match
        prefix, listed = posixpath.join(self.place.key, ""), self.place.listing(start, is_deep)
        return [BucketFile(place, status) for place, status in listed if matches(place.key.removeprefix(prefix))]

    def rglob(self, pattern: str) -> list[BucketFile]:
        return self.glob(f"**/{pattern}", hidden=True)


class Chunks(Mapping[str, Any]):
    """The objects of a Zarr store, as they were when it was opened. Zarr would take a lost one for zeros."""

    def __init__(self, store: BucketFile) -> None:
        self._files = {str(file.relative_to(store)): file for file in store.rglob("*")}

    def __getitem__(self, name: str) -> Any:
        file = self._files[name]
        with suppress(FileNotFoundError):
            content = file.read_bytes()
            if file.place.version() == file.stat().etag:
                return default_buffer_prototype().buffer.from_bytes(content)
        raise InputError(f"{file} was changed or removed after its store was opened. Start again.")

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

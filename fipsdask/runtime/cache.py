"""Copies of objects on this machine's own disk, so that they can be opened and mapped as any file is.

Each process keeps its own, in its temporary folder, and drops those that it used longest ago when they pass a limit.
A file in a folder needs no copy, and passes through every function here untouched.
"""

import os
import shutil
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from threading import Lock
from uuid import uuid4

import dask
from dask.utils import parse_bytes
from filelock import FileLock

from fipsdask.errors import PlanError
from fipsdask.runtime.places import Store
from fipsdask.runtime.s3 import S3Path

SETTING, DEFAULT_SIZE = "fipsdask.cache-size", "4GB"  # in Dask's configuration, for each process
SPARE_BYTES = 1e9  # of the disk, which the copies leave free
PREFIX, IN_USE = "fipsdask-cache-", "in-use"

FIXED = "fixed"
"""The version of an object that is never written again, whose copy can be trusted without a request."""


@dataclass
class _Copy:
    file: Path
    version: str | None = None  # of the object that the file holds
    size: int = 0
    users: int = 0
    filling: Lock = field(default_factory=Lock)


class _Cache:
    def __init__(self) -> None:
        _remove_abandoned()
        self.folder = Path(tempfile.mkdtemp(prefix=PREFIX))
        self.in_use = FileLock(self.folder / IN_USE, thread_local=False).acquire()
        self.copies: OrderedDict[tuple[str, str], _Copy] = OrderedDict()  # the one used longest ago comes first
        self.size, self.guard, self.ahead = 0, Lock(), ThreadPoolExecutor(2, "fipsdask-prefetch")
        weakref.finalize(self, _remove_own, self.folder, os.getpid())

    @contextmanager
    def using(self, place: S3Path) -> Iterator[_Copy]:
        """Give an object's entry, which is not dropped meanwhile."""
        with self.guard:
            # The name ends as the object's does, since readers go by the suffix.
            key, file = (place.bucket, place.key), self.folder / uuid4().hex / place.name
            copy = self.copies.setdefault(key, _Copy(file))
            self.copies.move_to_end(key)
            copy.users += 1
        try:
            yield copy
        finally:
            with self.guard:
                copy.users -= 1

    @contextmanager
    def filling(self, copy: _Copy) -> Iterator[Path]:
        """Give a draft that then becomes the copy. Whoever has mapped the earlier file keeps what it held."""
        copy.version, draft = None, self.folder / uuid4().hex
        try:
            copy.file.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            size = draft.replace(copy.file).stat().st_size
        except OSError as error:
            if error.errno is None:  # there is no such object
                raise
            raise PlanError(
                f"Cannot keep a copy of {copy.file.name} in {self.folder}: {error.strerror}. "
                "Set TMPDIR on this machine to a folder with room."
            ) from None
        finally:
            draft.unlink(missing_ok=True)
        with self.guard:
            self.size, copy.size = self.size + size - copy.size, size
            self._shrink()

    def _shrink(self) -> None:
        room = self.size + shutil.disk_usage(self.folder).free - SPARE_BYTES
        limit = min(parse_bytes(dask.config.get(SETTING, DEFAULT_SIZE)), room)
        dropped = []
        for key, copy in self.copies.items():
            if self.size <= limit:
                break
            if not copy.users:
                shutil.rmtree(copy.file.parent, ignore_errors=True)
                self.size -= copy.size
                dropped.append(key)
        for key in dropped:
            del self.copies[key]


def _remove_own(folder: Path, process: int) -> None:
    if process == os.getpid():  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    """Remove the copies of processes that were killed, whose locks the system has freed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{IN_USE}"):
        with suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent, ignore_errors=True)


_starting = Lock()


@lru_cache
def _cache_of(process: int) -> _Cache:
    return _Cache()


def _cache() -> _Cache:
    with _starting:
        return _cache_of(os.getpid())


@contextmanager
def local_copy(place: Store, version: str | None = None) -> Iterator[Path]:
    """Give a file with the content of `place`. It stays for the block, and what was opened there stays readable.

    `version` is the object's tag, if a listing has told it, or FIXED. Without it the server is asked.
    """
    if isinstance(place, Path):
        yield place
        return
    if (version := version or place.version()) is None:
        raise FileNotFoundError(str(place))
    cache = _cache()
    with cache.using(place) as copy:
        with copy.filling:
            if copy.version != version or not copy.file.exists():
                with cache.filling(copy) as draft:
                    place.download(draft)
                copy.version = version
        yield copy.file


@contextmanager
def writing_file(place: Store, version: str | None = None) -> Iterator[Path]:
    """Give a file to write, which is at `place` after the block. The writer keeps it as its copy."""
    if isinstance(place, Path):
        yield place
        return
    cache = _cache()
    with cache.using(place) as copy, copy.filling:
        with cache.filling(copy) as draft:
            yield draft
            place.upload(draft)
        copy.version = version or place.version()


def prefetch(place: Store, version: str | None = None) -> None:
    """Start reading a file, so that the disk or the network works while we compute. A fault waits for the real read."""
    if isinstance(place, S3Path):
        _cache().ahead.submit(_fetch, place, version)
    elif hasattr(os, "posix_fadvise"):
        with suppress(OSError), place.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def _fetch(place: S3Path, version: str | None) -> None:
    with local_copy(place, version):
        pass

"""A scratch folder on which large values wait between tasks.

Tasks pass references to these files rather than arrays. So a worker holds only what its running tasks use,
the client holds nothing large, and results outlive the workers that made them. The folder may be in a bucket,
and then each process maps its own copies of the files.
"""

import asyncio
import errno
import hashlib
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import cloudpickle
import dask

from fipsdask.errors import ClusterError, PlanError, StoreError
from fipsdask.linalg.arrays import Ref, ValueOrRef, fetch
from fipsdask.runtime.cache import FIXED, local_copy, writing_file
from fipsdask.runtime.graphs import map_tasks
from fipsdask.runtime.leases import new_leased, remove_leased
from fipsdask.runtime.places import Location, Store, is_url, locate, nearest_existing, remove_tree
from fipsdask.runtime.resources import current_client
from fipsdask.runtime.s3 import AccessError, S3Path

INLINE_BYTES = 2**17  # smaller values travel in the graph
ALIGNMENT = 64
PREFIX = "fipsdask-scratch-"
SHARE_OR_URL = "Give a workdir on a file system that they share, or in a bucket, such as workdir='s3://bucket/work'."

type FolderPath = Location

_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def map_file(path: Store, version: str | None = None) -> mmap.mmap:
    """Map a file, or our copy of an object, read-only. It costs a twentieth of a read, and only the pages touched."""
    with local_copy(path, version) as own, own.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings[id(mapping)] = mapping
    return mapping


def release_pages() -> None:
    """Stop counting the pages of mapped files as this process's memory. They return when touched."""
    for reference in _mappings.valuerefs():
        if (mapping := reference()) is not None and hasattr(mapping, "madvise"):
            mapping.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class ScratchFile[T](Ref[T]):
    """A pickle in a private file, followed by its arrays' memory."""

    path: Store
    extents: Sequence[tuple[int, int]]
    seal: bytes | None = None  # of the pickle, if it is in a bucket: others may write there, and a pickle can run code

    def load(self) -> T:
        try:
            memory = memoryview(map_file(self.path, FIXED))
        except FileNotFoundError:
            raise StoreError(f"The scratch file {self.path} is gone. Solve again, and leave it in place.") from None
        header, *buffers = (memory[start:stop] for start, stop in self.extents)
        if self.seal is not None and self.seal != _seal(header):
            raise StoreError(f"The scratch file {self.path} was changed. Solve again, and leave it as it is.")
        value: T = pickle.loads(header, buffers=buffers)
        return value


def _seal(header: bytes | memoryview) -> bytes:
    return hashlib.sha256(header).digest()


def scratch_place(workdir: FolderPath | None) -> Store:
    """Return the folder that holds scratch folders: `workdir`, or else Dask's temporary one."""
    place = workdir or dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    if isinstance(place, S3Path) or is_url(os.fspath(place)):
        try:
            return locate(place, "workdir")
        except StoreError as error:
            raise PlanError(str(error)) from None
    folder = Path(place).expanduser().absolute()
    if not (existing := nearest_existing(folder)).is_dir():
        raise _unwritable(folder, NotADirectoryError(errno.ENOTDIR, f"{existing} is a file"))
    return folder


def _unwritable(folder: Store, error: OSError) -> PlanError:
    return PlanError(
        f"Cannot write to the scratch folder {folder}: {error.strerror}. "
        "Give a workdir with room, which every worker can see."
    )


class Scratch:
    """A new folder that is removed when closed, or when the object that made it is dropped."""

    folder: Store
    close: weakref.finalize[..., Scratch]
    _lease: S3Path | None  # in a bucket, the object that is there for as long as the outermost folder is in use

    def __init__(self, within: FolderPath | Scratch | None = None) -> None:
        self._parent = within if isinstance(within, Scratch) else None
        place = within.folder if isinstance(within, Scratch) else scratch_place(within)
        if isinstance(place, Path):
            self.folder, self._lease = _new_folder(place), None
            self.close = weakref.finalize(self, remove_tree, self.folder)
        elif self._parent is not None:
            self.folder, self._lease = place / uuid4().hex, self._parent._lease
            self.close = weakref.finalize(self, remove_leased, self.folder, None, os.getpid())
            self.close.atexit = False  # it goes with its parent
        else:
            self.folder, lease = new_leased(place, PREFIX)
            self._lease = lease.path
            self.close = weakref.finalize(self, remove_leased, self.folder, lease, os.getpid())
            # Requests need a pool of threads to look up the server's name, and `atexit` comes after pools have closed.
            threading._register_atexit(self.close)  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "_lease": self._lease}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put[T](self, value: T, inline_bytes: int = INLINE_BYTES) -> ValueOrRef[T]:
        """Return a reference to a copy of the value, or the value itself if it is small."""
        buffers: list[pickle.PickleBuffer] = []
        header = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        parts = [memoryview(header), *(buffer.raw() for buffer in buffers)]
        if sum(map(len, parts)) <= inline_bytes:
            return value
        path, extents = self.folder / uuid4().hex, []
        try:
            with writing_file(path, FIXED) as own, own.open("wb") as file:
                for part in parts:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    extents.append((file.tell(), file.tell() + len(part)))
                    file.write(part)
        except OSError as error:
            raise _unwritable(self.folder, error) from None
        if self._lease is None:
            return ScratchFile(path, extents)
        if not self._lease.is_file():  # a task can outlast its failed stage, and a bucket takes objects anywhere
            path.unlink()
            raise StoreError(f"The scratch folder {self.folder} is gone. Solve again, and leave it in place.")
        return ScratchFile(path, extents, _seal(header))

    def share[T](self, value: ValueOrRef[T]) -> ValueOrRef[T]:
        """Return a value in the form in which tasks should get it."""
        return value if isinstance(value, Ref) or current_client() is None else self.put(value)

    def map[T](self, stage: str, function: Callable[..., T], items: Iterable[Any], *common: Any) -> list[T]:
        """Return function(item, *common) for each item, as one task each. References in `common` are loaded."""
        shared = [self.share(value) for value in common]
        try:
            return map_tasks(stage, _Loading(function), items, *shared)
        finally:
            discard(held for held, value in zip(shared, common, strict=True) if held is not value)

    def call[T](self, stage: str, function: Callable[..., T], first: Any, *common: Any) -> T:
        """Return function(first, *common) from one task."""
        return self.map(stage, _apply, [function], first, *common)[0]


class DiskScratch(Scratch):
    """A scratch folder for what cannot be in a bucket. If `within` is in one, it is made in the temporary folder."""

    folder: Path

    def __init__(self, within: Store | Scratch) -> None:
        place = within.folder if isinstance(within, Scratch) else within
        super().__init__(within if isinstance(place, Path) else tempfile.gettempdir())


def _new_folder(place: Path) -> Path:
    try:
        place.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=PREFIX, dir=place))
    except OSError as error:
        raise _unwritable(place, error) from None


@dataclass(frozen=True)
class _Loading:
    function: Callable[..., Any]

    def __call__(self, item: Any, *common: Any) -> Any:
        return self.function(item, *map(fetch, common))


def _apply[T](function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def discard(values: Iterable[Any]) -> None:
    """Remove the files of those values that are in a scratch folder."""
    paths = [value.path for value in values if isinstance(value, ScratchFile)]
    for path in paths:
        if isinstance(path, Path):
            path.unlink(missing_ok=True)
    if objects := [path for path in paths if isinstance(path, S3Path)]:
        with suppress(AccessError):  # they go with their folder
            objects[0].remove(objects)


def check_visible(path: Store, remedy: str = SHARE_OR_URL) -> None:
    """Refuse a folder that this process sees and some worker cannot."""
    if (client := current_client()) is None:
        return
    if isinstance(path, Path):
        answers = client.run(os.path.isdir, str(path), on_error="ignore")  # a worker may leave meanwhile
        if blind := [worker for worker, seen in answers.items() if not seen]:
            raise PlanError(f"{len(blind)} of the workers, {blind[0]} among them, cannot see {path}. {remedy}")
        return
    faults = [(worker, fault) for worker, fault in client.run(_fault, path, on_error="ignore").items() if fault]
    if faults and path.exists():
        worker, fault = faults[0]
        raise ClusterError(
            f"{len(faults)} of the workers, {worker} among them, cannot read {path}. Each needs credentials of "
            f"its own, since none are sent to it. On that worker:\n{fault}"
        )


async def _fault(folder: S3Path) -> str:
    try:
        # In a thread, since a slow server would otherwise stall the worker's heartbeat.
        is_there = await asyncio.to_thread(folder.exists)
    except StoreError as error:
        return str(error)
    return "" if is_there else "Nothing is there. Check AWS_ENDPOINT_URL."

"""A scratch folder on which large values wait between tasks.

Tasks pass references to these files rather than arrays. So a worker holds only what its running tasks use,
the client holds nothing large, and results outlive the workers that made them.
"""

import errno
import mmap
import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import cloudpickle
import dask

from fipsdask.errors import PlanError, StoreError
from fipsdask.linalg.arrays import Ref, ValueOrRef, fetch
from fipsdask.runtime.graphs import map_tasks
from fipsdask.runtime.resources import current_client

INLINE_BYTES = 2**17  # smaller values travel in the graph
ALIGNMENT = 64

type FolderPath = str | os.PathLike[str]

_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def map_file(path: str | Path) -> mmap.mmap:
    """Map a file read-only. It costs a twentieth of a read, and only the pages that are touched."""
    with Path(path).open("rb") as file:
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

    path: str
    extents: Sequence[tuple[int, int]]

    def load(self) -> T:
        try:
            memory = memoryview(map_file(self.path))
        except FileNotFoundError:
            raise StoreError(f"The scratch file {self.path} is gone. Solve again, and leave it in place.") from None
        header, *buffers = (memory[start:stop] for start, stop in self.extents)
        value: T = pickle.loads(header, buffers=buffers)
        return value


def scratch_place(workdir: FolderPath | None) -> Path:
    """Return the folder that holds scratch folders: `workdir`, or else Dask's temporary one."""
    place = workdir or dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    if "://" in str(place):
        raise PlanError("The workdir must be a folder on a mounted file system, not a URL.")
    folder = Path(place).expanduser().absolute()
    if not (existing := nearest_existing(folder)).is_dir():
        raise _unwritable(folder, NotADirectoryError(errno.ENOTDIR, f"{existing} is a file"))
    return folder


def nearest_existing(path: Path) -> Path:
    """Return a path if it exists, and otherwise the closest of its parents that does."""
    return next(place for place in (path, *path.parents) if os.access(place, os.F_OK))


def _unwritable(folder: Path, error: OSError) -> PlanError:
    return PlanError(
        f"Cannot write to the scratch folder {folder}: {error.strerror}. "
        "Give a workdir with room, which every worker can see."
    )


class Scratch:
    """A new folder that is removed when closed, or when the object that made it is dropped."""

    folder: Path

    def __init__(self, within: FolderPath | Scratch | None = None) -> None:
        self._parent = within if isinstance(within, Scratch) else None
        place = within.folder if isinstance(within, Scratch) else scratch_place(within)
        try:
            place.mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix="fipsdask-scratch-", dir=place))
        except OSError as error:
            raise _unwritable(place, error) from None
        self.close = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder}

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
            with path.open("wb") as file:
                for part in parts:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    extents.append((file.tell(), file.tell() + len(part)))
                    file.write(part)
        except OSError as error:
            raise _unwritable(self.folder, error) from None
        return ScratchFile(str(path), extents)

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


@dataclass(frozen=True)
class _Loading:
    function: Callable[..., Any]

    def __call__(self, item: Any, *common: Any) -> Any:
        return self.function(item, *map(fetch, common))


def _apply[T](function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def discard(values: Iterable[Any]) -> None:
    """Remove the files of those values that are in a scratch folder."""
    for value in values:
        if isinstance(value, ScratchFile):
            Path(value.path).unlink(missing_ok=True)


def check_visible(path: Path, remedy: str) -> None:
    """Refuse a folder that some worker cannot see."""
    if (client := current_client()) is not None:
        answers = client.run(os.path.isdir, str(path), on_error="ignore")  # a worker may leave meanwhile
        blind = [worker for worker, seen in answers.items() if not seen]
        if blind:
            raise PlanError(f"{len(blind)} of the workers, {blind[0]} among them, cannot see {path}. {remedy}")

"""Checkpoints: named arrays of a long stage, kept so that work which was interrupted is not done again.

Each is a part, as blocks of H are: Zarr arrays with checksums, and a description that is written last.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import numpy as np

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Ref, ValueOrRef, fetch
from fipsdask.runtime.places import Store, remove_tree
from fipsdask.runtime.scratch import Scratch
from fipsdask.store.arrays import Entry, StoredArray
from fipsdask.store.manifest import Writer
from fipsdask.store.parts import read_parts, writing_part

type Arrays = Mapping[str, ValueOrRef[np.ndarray]]
"""A value in the form in which checkpoints and saved posteriors hold it."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Store
    name: str
    about: Entry

    @property
    def arrays(self) -> dict[str, StoredArray]:
        """Loading one raises StoreError if it is damaged."""
        return {name: StoredArray(self.folder, entry) for name, entry in self.about["arrays"].items()}


def read_checkpoints(folder: Store) -> list[Checkpoint]:
    return [Checkpoint(folder, part.name, part.content) for part in read_parts(folder) if "arrays" in part.content]


def write_checkpoint(folder: Store, arrays: Arrays, about: Entry, scratch: Scratch | None = None) -> Checkpoint:
    """With a scratch folder, the arrays that are in files are copied by tasks."""
    with writing_part(folder) as writer:
        entries = {}
        if scratch is not None:
            large = {name: array for name, array in arrays.items() if isinstance(array, Ref)}
            written = scratch.map("write checkpoint", _write, large.items(), Writer(folder, writer.group))
            entries = dict(zip(large, written, strict=True))
        entries |= {name: _write((name, array), writer) for name, array in arrays.items() if name not in entries}
        writer.content.update(about, arrays=entries)
    return Checkpoint(folder, writer.group, writer.content)


def _write(item: tuple[str, ValueOrRef[np.ndarray]], writer: Writer) -> Entry:
    return writer.array(item[0], fetch(item[1]))


@dataclass(frozen=True)
class Checkpoints:
    """Those of one stage, in which each step gives an array and has a name."""

    folder: Store | None = None  # without one, nothing is kept

    @classmethod
    def start(cls, folder: Store, key: str) -> Checkpoints:
        """Return the checkpoints of the work that `key` describes, in place of any others in the folder."""
        cls(folder).keep_only([key])
        (folder / key).mkdir(parents=True, exist_ok=True)
        return cls(folder / key)

    def keep_only(self, names: Iterable[str]) -> None:
        if self.folder is not None:
            for name in {path.name for path in self.folder.glob("*")} - set(names):
                remove_tree(self.folder / name)

    def get[T](self, name: str, compute: Callable[[], T]) -> T:
        """Return the array of this name if it is kept and whole. Otherwise compute it, and keep it if it is one."""
        if self.folder is None:
            return compute()
        for kept in read_checkpoints(self.folder / name):
            with suppress(StoreError):
                return cast(T, np.array(kept.arrays["values"].load()))
        if isinstance(values := compute(), np.ndarray):
            with suppress(FileNotFoundError):  # a later solve, or the user, has removed the folder
                (self.folder / name).mkdir(exist_ok=True)
                write_checkpoint(self.folder / name, {"values": values}, {})
        return values


NO_CHECKPOINTS = Checkpoints()

"""Checkpoints of stages whose cost shows only as they run: iterations, evaluations of the evidence, and draws.

A step is kept only if it took long beside the time to write it, and only while its stage has room. So a quick stage
writes nothing, and a checkpoint that cannot be written or read costs only the work that it would have spared.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Floats
from fipsdask.runtime.places import Store, remove_tree
from fipsdask.store.checkpoints import read_checkpoints, write_checkpoint
from fipsdask.store.parts import keep_parts

FOLDER = "unfinished"  # among a problem's checkpoints
LEAST_SECONDS = 10.0  # of work between two checkpoints
BYTES_PER_SECOND = 2e7  # of work: writing then takes 2% of the time, on a disk of 1 GB/s
MOST_BYTES = 8e9  # of one stage


def is_due(began: float, size: float) -> bool:
    """Return whether the work since a time of `time.monotonic` is worth a checkpoint of `size` bytes."""
    return time.monotonic() - began >= max(LEAST_SECONDS, size / BYTES_PER_SECOND)


@dataclass(frozen=True)
class Steps:
    """The kept steps of one stage, fit for tasks. Each is a folder "name.bytes", so one listing tells the room left."""

    folder: Store
    room: float

    def _folders(self) -> dict[str, Store]:
        return {folder.stem: folder for folder in self.folder.glob("*.*")}

    def names(self) -> list[str]:
        return sorted(self._folders())

    def read(self, name: str, *wanted: str) -> dict[str, Floats] | None:
        """Return a step's arrays, or those `wanted`, if it is kept and whole."""
        for folder in self.folder.glob(f"{name}.*"):
            for kept in read_checkpoints(folder):
                with suppress(StoreError, OSError):
                    return {key: np.array(kept.arrays[key].load()) for key in wanted or kept.arrays}
        return None

    def write(self, name: str, arrays: Mapping[str, Floats]) -> None:
        """Keep a step if there is room, and only then remove what was kept under its name before."""
        size, others = sum(array.nbytes for array in arrays.values()), self._folders()
        earlier, folder = others.pop(name, None), self.folder / f"{name}.{size}"
        if size + sum(int(other.suffix[1:]) for other in others.values()) > self.room:
            return
        with suppress(OSError, StoreError):
            keep_parts(folder, [write_checkpoint(folder, arrays, {}).name])
            if earlier is not None and earlier != folder:
                remove_tree(earlier)

    def remove(self, name: str) -> None:
        if (folder := self._folders().get(name)) is not None:
            remove_tree(folder)

"""Notice when the numbers behind an Operator, which it does not copy, change in place."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
import zarr
from zarr.storage import LocalStore

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Positions, as_indices
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.matrices import Array, MatrixSize, ReadCache, block_bytes

BAND_BYTES = 2**20  # under one checksum, so that reading a few rows checks few others
BAND_ROWS = 32  # the fewest, since the rows of a column-major array are slow to read one by one


def changed(what: str) -> InputError:
    return InputError(
        f"{what} has changed since an Operator was made from it, so results would mix old numbers and new.\n"
        "Give the Operator a copy, or make a new Operator and solve again."
    )


class Watched(Array):
    """A caller's array, with a checksum for each band of rows that is checked whenever a pass reads it."""

    def __init__(self, block: Block) -> None:
        if block.is_sparse and not block.values.has_canonical_format:  # SciPy may sort it in place at any time
            block = replace(block, values=block.values.copy())
            block.values.sum_duplicates()
        super().__init__(block, (block.height, block.width), MatrixSize(block.entries, block_bytes(block)))
        self._values = block.values
        self._height = max(BAND_ROWS, BAND_BYTES * block.height // max(block_bytes(block), 1))
        self._checksums: dict[int, int] = {}
        if not _is_mapped(block.values):  # a mapped file may be huge, so it counts from its first reading
            self._check_all()

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        checked = memo.setdefault(id(self), set())
        for band in set(np.unique(as_indices(rows) // self._height).tolist()) - checked:
            self._check(band)
            checked.add(band)
        block = super().read(rows, memo)
        # Solvers keep small blocks as they are, and copy large ones to the scratch folder.
        return replace(block, values=block.values.copy()) if block_bytes(block) < BAND_BYTES else block

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets a copy, which needs no watching."""
        self._check_all()
        return Array, (self.block, self.shape, self.weight)

    def _check_all(self) -> None:
        for band in range(-(-self.shape[0] // self._height)):
            self._check(band)

    def _check(self, band: int) -> None:
        found = _checksum(self._values, band * self._height, (band + 1) * self._height)
        if self._checksums.setdefault(band, found) != found:
            raise changed(f"The array of shape {self.shape}")


def _is_mapped(values: Any) -> bool:
    return isinstance(values, np.memmap) or (isinstance(values, np.ndarray) and _is_mapped(values.base))


def _checksum(values: Any, start: int, stop: int) -> int:
    if isinstance(values, np.ndarray):
        rows = values[start:stop][tuple(slice(None if step else 1) for step in values.strides)]  # one of any repeats
        parts = [rows.T if rows.strides[0] < rows.strides[1] else rows]
    else:
        starts = values.indptr[start : stop + 1]
        parts = [starts, values.indices[starts[0] : starts[-1]], values.data[starts[0] : starts[-1]]]
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
    return digest.intdigest()


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except FileNotFoundError:
        return -1, -1
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class WatchedFile:
    """A file's size and time, which tell of a change without reading it."""

    path: Path
    stamp: tuple[int, int]

    @classmethod
    def of(cls, path: Path) -> WatchedFile:
        return cls(path, _stamp(path))

    def check(self) -> None:
        if _stamp(self.path) != self.stamp:
            raise changed(f"The file {self.path}")


class WatchedZarr:
    """A Zarr array in a folder, whose files are checked as they are read. Zarr takes a lost one for zeros."""

    def __init__(self, array: zarr.Array) -> None:
        assert isinstance(array.store, LocalStore)
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim
        self.chunks, self._steps = array.chunks, array.shards or array.chunks
        self._folder = array.store.root.absolute() / array.path
        grid = [-(-size // step) for size, step in zip(self.shape, self._steps, strict=True)]
        self._stamps = np.array([self._stamp(cell) for cell in np.ndindex(*grid)]).reshape(*grid, 2)

    def _stamp(self, cell: tuple[int, ...]) -> tuple[int, int]:
        return _stamp(self._folder / self.array.metadata.encode_chunk_key(cell))

    def check(self, selection: tuple[Any, ...]) -> None:
        cuts = (*selection, *[slice(None)] * (self.ndim - len(selection)))
        cells = product(*map(_cells, cuts, self.shape, self._steps, strict=False))
        if any(self._stamp(cell) != tuple(self._stamps[cell]) for cell in cells):
            raise changed(f"The Zarr array in {self._folder}")

    def __getitem__(self, selection: Any) -> Any:
        values = self.array[selection]
        self.check(selection if isinstance(selection, tuple) else (selection,))
        return values


def _cells(cut: Any, size: int, step: int) -> list[int]:
    """Return the files along one axis that hold a selection."""
    picked = np.arange(*cut.indices(size)) if isinstance(cut, slice) else np.asarray(cut) % size
    return list(map(int, np.unique(picked // step)))


def watched_source(source: Any) -> Any:
    """Return what Dask reads chunks from, watched if it is a Zarr array in a folder."""
    return WatchedZarr(source) if isinstance(source, zarr.Array) and isinstance(source.store, LocalStore) else source

"""The numbers behind an Operator: matrices that are read a few rows at a time, and never whole."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from scipy import sparse

from fipsdask.linalg.arrays import (
    Floats,
    Ints,
    Positions,
    ValueOrRef,
    as_indices,
    as_run,
    even_edges,
    fetch,
    inverse_order,
    members,
    offsets,
    spans,
)
from fipsdask.linalg.blocks import Block, stack_columns, stack_rows

BLOCK_BYTES = 2**24
BLOCK_ROWS = 256  # the fewest that multiply well; blocks grow to four times their usual bytes to hold them

type ReadCache = dict[int, Any]
"""What each source keeps between the reads of one pass, such as its last band, so that it is not loaded again."""


@dataclass(frozen=True)
class MatrixSize:
    """What reading a matrix costs."""

    entries: float
    nbytes: float
    band_bytes: float = 0.0  # the most that must be loaded at once, however few rows are wanted

    def __add__(self, other: MatrixSize) -> MatrixSize:
        return MatrixSize(self.entries + other.entries, self.nbytes + other.nbytes, self.band_bytes + other.band_bytes)


class Matrix(ABC):
    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def weight(self) -> MatrixSize: ...

    @abstractmethod
    def read(self, rows: Positions, memo: ReadCache) -> Block:
        """Return some rows, at least one."""

    @property
    def bands(self) -> Ints | None:
        """The boundaries between rows that load together, or None if any row is as cheap as the next."""
        return None

    @property
    def is_scattered(self) -> bool:
        """Whether reading the rows in order returns again and again to bands of a source that it has left."""
        return False

    def map_leaves(self, change: Callable[[Matrix], Matrix]) -> Matrix:
        """Return this matrix with `change` applied to each source of numbers."""
        return change(self)

    @property
    def block_height(self) -> int:
        """How many rows are worth reading at once."""
        row_bytes = max(self.weight.nbytes / max(self.shape[0], 1), 64)
        return int(max(BLOCK_BYTES / row_bytes, min(BLOCK_ROWS, 4 * BLOCK_BYTES / row_bytes), 1))

    def blocks(self) -> Iterator[tuple[slice, Block]]:
        """Yield all rows, in order."""
        memo: ReadCache = {}
        for rows in spans(even_edges(self.shape[0], self.block_height)):
            yield rows, self.read(rows, memo)

    def times(self, panel: Floats) -> Floats:
        out = np.empty((self.shape[0], panel.shape[1]))
        for rows, block in self.blocks():
            out[rows] = block.times(panel)
        return out

    def transposed_times(self, panel: Floats) -> Floats:
        out = np.zeros((self.shape[1], panel.shape[1]))
        for rows, block in self.blocks():
            block.add_transposed_times(out, panel[rows])
        return out

    def checksum(self) -> int:
        """Return 64 bits that depend on the entries and their places, but not on chunks or on where they are kept."""
        weights = np.random.PCG64(0).random_raw(self.shape[1])
        return xxhash.xxh3_64_intdigest(self.row_hashes(weights).tobytes())

    def row_hashes(self, weights: Ints) -> Ints:
        out = np.empty(self.shape[0], np.uint64)
        for rows, block in self.blocks():
            out[rows] = block.row_hashes(weights)
        return out

    def whole(self) -> Block:
        """Return every row at once, for a matrix that is known to be small."""
        return self.read(slice(0, self.shape[0]), {}) if self.shape[0] else Block.zeros(*self.shape)


class Array(Matrix):
    """A block in memory, or mapped from a scratch file."""

    def __init__(self, block: ValueOrRef[Block], shape: tuple[int, int], weight: MatrixSize) -> None:
        self.block, self._shape, self._weight = block, shape, weight

    @classmethod
    def of(cls, block: Block, keep: Callable[[Block], ValueOrRef[Block]] = lambda block: block) -> Array:
        return cls(keep(block), (block.height, block.width), MatrixSize(block.entries, block_bytes(block)))

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def weight(self) -> MatrixSize:
        return self._weight

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        return fetch(self.block).take(rows)


def block_bytes(block: Block) -> int:
    return int(block.entries * (block.values.dtype.itemsize + 4 * block.is_sparse))


class Chunked(Matrix):
    """A matrix that loads in bands of whole rows."""

    @property
    @abstractmethod
    def bands(self) -> Ints: ...

    @abstractmethod
    def load_band(self, band: int) -> Block: ...

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        def read_band(band: int, within: Positions) -> Block:
            if memo.get(id(self), (None,))[0] != band:
                memo.pop(id(self), None)  # frees the last band before the next is loaded
                memo[id(self)] = band, self.load_band(band)
            loaded: Block = memo[id(self)][1]
            return loaded.take(within)

        return _gather(rows, self.bands, read_band)


def _gather(rows: Positions, edges: Ints, read_band: Callable[[int, Positions], Block]) -> Block:
    """Return rows that lie in several bands, visiting each band once and in order."""
    wanted = as_indices(rows)
    band_of = np.searchsorted(edges, wanted, side="right") - 1
    groups = members(band_of)
    used = [int(band_of[group[0]]) for group in groups]
    within = wanted - edges[band_of]
    parts = [read_band(band, as_run(within[group])) for band, group in zip(used, groups, strict=True)]
    return stack_rows(parts).take(as_run(inverse_order(np.concatenate(groups))))


@dataclass(frozen=True, eq=False)
class BlockMatrix(Matrix):
    """A matrix of matrices."""

    cells: Sequence[Sequence[Matrix]]

    @cached_property
    def _edges(self) -> Ints:
        return offsets([row[0].shape[0] for row in self.cells])

    @property
    def shape(self) -> tuple[int, int]:
        return int(self._edges[-1]), sum(cell.shape[1] for cell in self.cells[0])

    @cached_property
    def weight(self) -> MatrixSize:
        rows = [sum((cell.weight for cell in row), MatrixSize(0, 0)) for row in self.cells]
        return replace(sum(rows, MatrixSize(0, 0)), band_bytes=max(row.band_bytes for row in rows))

    @property
    def bands(self) -> Ints | None:
        inner = [
            cell.bands + start
            for row, start in zip(self.cells, self._edges, strict=False)
            for cell in row
            if cell.bands is not None
        ]
        return np.unique(np.concatenate([self._edges, *inner])) if inner else None

    @property
    def is_scattered(self) -> bool:
        return any(cell.is_scattered for row in self.cells for cell in row)

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        def read_band(band: int, within: Positions) -> Block:
            return stack_columns([cell.read(within, memo) for cell in self.cells[band]])

        return _gather(rows, self._edges, read_band)

    def times(self, panel: Floats) -> Floats:
        out = np.zeros((self.shape[0], panel.shape[1]))
        for rows, columns, cell in self._placed():
            out[rows] += cell.times(panel[columns])
        return out

    def transposed_times(self, panel: Floats) -> Floats:
        out = np.zeros((self.shape[1], panel.shape[1]))
        for rows, columns, cell in self._placed():
            out[columns] += cell.transposed_times(panel[rows])
        return out

    def _placed(self) -> Iterator[tuple[slice, slice, Matrix]]:
        for rows, row in zip(spans(self._edges), self.cells, strict=True):
            for columns, cell in zip(spans(offsets([cell.shape[1] for cell in row])), row, strict=True):
                yield rows, columns, cell

    def map_leaves(self, change: Callable[[Matrix], Matrix]) -> Matrix:
        return BlockMatrix([[cell.map_leaves(change) for cell in row] for row in self.cells])


def leaves(matrix: Matrix) -> list[Matrix]:
    """Return the sources of numbers in a matrix."""
    found: list[Matrix] = []

    def note(leaf: Matrix) -> Matrix:
        found.append(leaf)
        return leaf

    matrix.map_leaves(note)
    return found


def zeros(height: int, width: int) -> Matrix:
    return Array.of(Block.zeros(height, width))


def identity(size: int) -> Matrix:
    return Array.of(Block.of(sparse.eye_array(size, format="csr")))

"""A matrix with its rows picked and its columns moved, which is how labels are aligned without reading it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fipsdask.linalg.arrays import (
    Floats,
    Ints,
    Positions,
    as_run,
    inverse_order,
)
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.roots import scatter
from fipsdask.model.operators.matrices import Matrix, MatrixSize, ReadCache


@dataclass(frozen=True, eq=False)
class Arranged(Matrix):
    """Another matrix with its rows picked and its columns moved. Build one with `arrange`."""

    base: Matrix
    rows: Ints | None  # the base's row for each row
    places: Ints | None  # where each of the base's columns goes

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape[0] if self.rows is None else len(self.rows), self.base.shape[1]

    @property
    def weight(self) -> MatrixSize:
        return self.base.weight

    @property
    def bands(self) -> Ints | None:
        if self.rows is None or self.base.bands is None:
            return self.base.bands
        return np.unique(np.searchsorted(np.sort(self.rows), self.base.bands))

    @property
    def is_scattered(self) -> bool:
        if self.rows is None or self.base.bands is None:
            return self.base.is_scattered
        return self.base.is_scattered or bool((np.diff(np.searchsorted(self.base.bands, self.rows, "right")) < 0).any())

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        block = self.base.read(rows if self.rows is None else as_run(self.rows[rows]), memo)
        return block if self.places is None else block.moved(self.places, block.width)

    def times(self, panel: Floats) -> Floats:
        out = self.base.times(panel if self.places is None else panel[self.places])
        return out if self.rows is None else out[self.rows]

    def transposed_times(self, panel: Floats) -> Floats:
        out = self.base.transposed_times(scatter(panel, self.rows, self.base.shape[0]))
        return out if self.places is None else out[inverse_order(self.places)]

    def row_hashes(self, weights: Ints) -> Ints:
        out = self.base.row_hashes(weights if self.places is None else weights[self.places])
        return out if self.rows is None else out[self.rows]

    def map_leaves(self, change: Callable[[Matrix], Matrix]) -> Matrix:
        return replace(self, base=self.base.map_leaves(change))


def arrange(matrix: Matrix, rows: Ints | None = None, columns: Ints | None = None) -> Matrix:
    """Return matrix[rows][:, columns] without reading it. `columns` is a permutation."""
    places = None if columns is None else inverse_order(columns)
    if isinstance(matrix, Arranged):
        rows, places, matrix = _compose(matrix.rows, rows), _compose(places, matrix.places), matrix.base
    if rows is not None and np.array_equal(rows, np.arange(matrix.shape[0])):
        rows = None
    return matrix if rows is None and places is None else Arranged(matrix, rows, places)


def _compose(outer: Ints | None, inner: Ints | None) -> Ints | None:
    return outer if inner is None else inner if outer is None else outer[inner]

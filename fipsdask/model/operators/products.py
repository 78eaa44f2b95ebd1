"""The product of two matrices, multiplied out only for the rows that are read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, Positions, as_run, even_edges, spans
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.matrices import Matrix, MatrixSize, ReadCache


@dataclass(frozen=True, eq=False)
class Product(Matrix):
    left: Matrix
    right: Matrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    @property
    def weight(self) -> MatrixSize:
        left, right = self.left.weight, self.right.weight
        entries = min(left.entries * right.entries / max(self.right.shape[0], 1), self.shape[0] * self.shape[1])
        return MatrixSize(entries, max(8 * entries, left.nbytes), left.band_bytes + right.band_bytes)

    @property
    def bands(self) -> Ints | None:
        return self.left.bands

    @property
    def is_scattered(self) -> bool:
        # Every block of rows may need all of the right factor.
        rereads_right = self.right.bands is not None and len(self.right.bands) > 2 and self.shape[0] > self.block_height
        return self.left.is_scattered or rereads_right

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        left = self.left.read(rows, memo)
        left = replace(left, values=left.values.astype(np.float64, copy=False))
        inner, total = left.occupied(), None
        edges = even_edges(self.right.shape[0], self.right.block_height)
        for part in spans(np.unique(np.searchsorted(inner, edges))):
            right = self.right.read(as_run(inner[part]), memo)
            factor = left.values[:, inner[part] if left.is_sparse else part]
            term = factor @ (right.values if right.is_sparse else right.dense())
            total = term if total is None else total + term
        return Block.zeros(left.height, self.shape[1]) if total is None else Block.of(total)

    def times(self, panel: Floats) -> Floats:
        return self.left.times(self.right.times(panel))

    def transposed_times(self, panel: Floats) -> Floats:
        return self.right.transposed_times(self.left.transposed_times(panel))

    def row_hashes(self, weights: Ints) -> Ints:
        return self.left.row_hashes(self.right.row_hashes(weights))

    def map_leaves(self, change: Callable[[Matrix], Matrix]) -> Matrix:
        return Product(self.left.map_leaves(change), self.right.map_leaves(change))

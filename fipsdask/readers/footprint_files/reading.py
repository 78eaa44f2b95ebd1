"""The way from footprint files to rows of H, for a lazy Operator and for a run alike: read, convert and sum."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fipsdask import units
from fipsdask.linalg.arrays import Ints, Sparse, combine, representatives
from fipsdask.readers.footprint_files.catalog import File
from fipsdask.readers.footprint_files.layers import Layers
from fipsdask.readers.gridded.grid import Grid


@dataclass(frozen=True)
class FootprintSlab:
    """Some receptors of a file, few enough to read at once."""

    file: File
    which: slice

    @property
    def count(self) -> int:
        return len(range(self.file.count)[self.which])

    def read(self, grid: Grid, wanted: str | None, given: str | None = None) -> Layers:
        """Return the layers in the units that are `wanted`, from those that are `given` or else from the file's."""
        layers = self.file.read(self.which, grid)
        if not self.file.is_empty and (own := given or layers.units) != wanted:
            layers.values.data *= units.factor(own, str(wanted), f"The footprint {self.file.path}")
        return layers


def slabs_of(files: Iterable[File]) -> list[FootprintSlab]:
    return [FootprintSlab(file, which) for file in files for which in file.slabs()]


def summed(values: Sparse, rows: Ints, steps: Ints, shape: tuple[int, int]) -> Sparse:
    """Sum the layers of each receptor and step, and lay a receptor's steps side by side in its row.

    `rows` and `steps` give each layer's, and `shape` counts the receptors and the steps.
    """
    if (np.diff(rows * shape[1] + steps) <= 0).any():
        groups, size = combine([rows, steps])
        gather = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))), (size, len(groups)))
        first = representatives(groups, size)
        values, rows, steps = gather @ values, rows[first], steps[first]
    values.sort_indices()
    columns = values.indices + np.repeat(steps * values.shape[1], np.diff(values.indptr))
    starts = values.indptr[np.searchsorted(rows, np.arange(shape[0] + 1))]
    return sparse.csr_array((values.data, columns, starts), (shape[0], shape[1] * values.shape[1]))

"""Footprint files as a lazy Operator on their own grid and hours."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Ints, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.matrices import BLOCK_BYTES, Chunked, MatrixSize
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.readers.footprint_files.catalog import (
    File,
    catalog,
    check_decay,
    check_distinct,
    find,
    places,
    runs,
    settled,
)
from fipsdask.readers.footprint_files.layers import Layers, Spans
from fipsdask.readers.footprint_files.reading import FootprintSlab, slabs_of, summed
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.paths import Paths
from fipsdask.runtime.graphs import map_tasks
from fipsdask.units import ratio

FILES_PER_TASK = 100
LEAST_BLOCKS = 128
MOST_COLUMNS = 2**31 - 1


@dataclass(frozen=True, eq=False)
class FootprintMatrix(Chunked):
    contents: Sequence[Sequence[FootprintSlab]]  # of each band
    grid: Grid
    hours: np.ndarray | None  # of the columns, if the footprints resolve time
    units: str | None  # to convert to
    row_entries: float

    @cached_property
    def bands(self) -> Ints:
        return offsets([sum(slab.count for slab in band) for band in self.contents])

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.bands[-1]), self.grid.size * (1 if self.hours is None else len(self.hours))

    @property
    def weight(self) -> MatrixSize:
        entries = self.row_entries * self.shape[0]
        return MatrixSize(entries, 12 * entries, 12 * self.row_entries * np.diff(self.bands).max())

    @property
    def block_height(self) -> int:
        """Reading files is slow, so there must be blocks enough to share out evenly."""
        return min(super().block_height, max(int(np.diff(self.bands).max()), self.shape[0] // LEAST_BLOCKS))

    def load_band(self, band: int) -> Block:
        layers = Layers.stack([self._read(slab) for slab in self.contents[band]])
        steps = 0 * layers.rows if self.hours is None else np.searchsorted(self.hours, layers.spans.starts)
        rows = summed(layers.values, layers.rows, steps, (len(layers.is_missing), self.shape[1] // self.grid.size))
        if len(missing := np.flatnonzero(layers.is_missing)):  # so that no observation is fitted with one
            rows = rows + sparse.csr_array((np.full(len(missing), np.nan), (missing, 0 * missing)), rows.shape)
        return Block.of(rows)

    def _read(self, slab: FootprintSlab) -> Layers:
        layers = slab.read(self.grid, self.units)
        if (hours := self.hours) is None:
            return layers
        layers = layers.cut(*layers.spans.hourly())
        if (hours.take(hours.searchsorted(layers.spans.starts), mode="clip") != layers.spans.starts).any():
            raise InputError(f"{slab.file.path} has changed since it was opened. Open the footprints again.")
        return layers


def footprints(
    paths: Paths, block: str = "flux", *, obs_block: str = "obs", time_resolved: bool = False, units: str | None = None
) -> Operator:
    """Return STILT, PYSTILT, NAME or FLEXPART footprints as a lazy, sparse Operator in `units` or the files'.

    Parameters
    ----------
    paths : path, or list of paths
        Files, folders or patterns.
    block, obs_block : str
        The names of the columns' block and of the rows'.
    time_resolved : bool
        Whether to take NAME's time-resolved footprints, which a flux with a daily cycle needs.
    units : str, optional
        The units to convert to, such as "ppb/(mol/m2/s)". By default those of the first file.

    Returns
    -------
    Operator
        Rows are labelled by site and time. Columns are labelled by lat and lon (y and x if projected), after time if
        any footprint resolves it. Each time is then the start of an hour of fluxes, and a longer layer is spread
        evenly over its hours. The row of a footprint that holds only fills is NaN.

    Examples
    --------
    The first lines write a file as NAME does.

    >>> coords = {"time": pd.date_range("2024-07-01", periods=3, freq="h"), "lat": [52.0, 52.5], "lon": [1.0, 1.5]}
    >>> fp = xr.DataArray(np.ones((3, 2, 2)), coords, name="fp", attrs={"units": "(mol/mol)/(mol/m2/s)"})
    >>> fp.to_netcdf("TAC_202407.nc")
    >>> fd.readers.footprints("TAC_*.nc", units="ppb/(mol/m2/s)")
    Operator(rows=Space(obs: 3 by site, time), cols=Space(flux: 4 by lat, lon))
    """
    files, receptors = catalog(find(paths), time_resolved)
    check_distinct(settled(receptors), files)
    check_decay(receptors, files)
    if not (filled := [file for file in files if not file.is_empty]):
        raise InputError(f"Every footprint is empty, {files[0].path} for one, so there is no grid.")
    described = map_tasks("open footprints", _describe, (filled[run] for run in runs(filled, FILES_PER_TASK)))
    grid = Grid.union([grid for grids, _, _ in described for grid in grids])
    times = np.unique(np.concatenate([own for _, own, _ in described])) if any(d[2] for d in described) else None
    if times is not None and len(times) * grid.size > MOST_COLUMNS:
        raise InputError(
            f"{len(times):,} times of {grid.size:,} cells make over {MOST_COLUMNS:,} columns. "
            "Read fewer files, or use a run file, which sums them to the state's steps and cells as it reads."
        )
    some = [file.read(file.slabs()[0], grid) for file in dict.fromkeys(filled[k] for k in (0, len(filled) // 2, -1))]
    some = some if times is None else [own.cut(*own.spans.hourly()) for own in some]
    row_entries = max(sum(own.values.nnz for own in some) / sum(len(own.is_missing) for own in some), 1)
    contents: list[list[FootprintSlab]] = []
    for run in runs(files, int(np.clip(BLOCK_BYTES / (12 * row_entries), 1, FILES_PER_TASK))):
        pieces = slabs_of(files[run])
        contents += [pieces] if files[run.start].time is not None else [[piece] for piece in pieces]
    if units is not None and ratio(str(some[0].units), units) is None:
        raise InputError(f"{filled[0].path} is in {some[0].units!r}, which cannot be converted to {units!r}.")
    rows = pd.MultiIndex.from_arrays([places(receptors), receptors["time"]], names=["site", "time"])
    columns = grid.index
    if times is not None:
        columns = pd.MultiIndex.from_product([times, grid.north, grid.east], names=["time", *grid.names])
    matrix = FootprintMatrix(contents, grid, times, units or some[0].units, row_entries)
    return Operator(matrix, Space({obs_block: rows}), Space({block: columns}))


def _describe(files: Sequence[File]) -> tuple[list[Grid], np.ndarray, bool]:
    """Return the files' grids, the hours of their fluxes, and whether any file resolves those."""
    grids, each = zip(*(file.describe() for file in files), strict=True)
    spans = Spans.join(each)
    return list(dict.fromkeys(grids)), np.unique(spans.hourly()[1].starts), not spans.is_integrated.all()

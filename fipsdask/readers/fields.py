"""Gridded fluxes, from one file or from a file for each period."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, inverse_order
from fipsdask.readers import netcdf
from fipsdask.readers.grid import Grid
from fipsdask.readers.paths import Paths, expand
from fipsdask.readers.records import STAMPS
from fipsdask.readers.timeline import Timeline, bounds_of


def gridded(file: Any, name: str | None, usual: Sequence[str]) -> Any:
    """Return the variable that is named, or else has a usual name, or else is the only one on a grid."""
    maps = [own for own, source in file.variables.items() if netcdf.horizontal(source.dimensions)]
    if name is None and not set(usual) & set(maps) and len(maps) != 1:
        raise InputError(f"Name the variable to read, with variable = ... Those on a grid are {maps}.")
    return netcdf.variable(file, [name] if name else [*(own for own in usual if own in maps), *maps])


@dataclass(frozen=True, eq=False)
class Field:
    timeline: Timeline
    variable: str | None
    grid: Grid
    units: Sequence[str | None]  # of each file
    species: Sequence[str | None]
    names: Sequence[str]  # which may say that a mass is of carbon

    @classmethod
    def open(cls, paths: Sequence[Path], variable: str | None = None, stamp: str | None = None) -> "Field":
        grids, bounds, units, species, names = [], [], [], [], []
        for path in paths:
            with netcdf.opened(path) as file:
                source = gridded(file, variable, ["flux"])
                grids.append(netcdf.grid_of(file, source.dimensions)[0])
                bounds.append(bounds_of(file, source.dimensions))
                units.append(netcdf.attribute(source, "units"))
                species.append(netcdf.attribute(source, "species") or netcdf.attribute(file, "species"))
                names.append(" ".join(netcdf.attribute(source, key) or "" for key in ("standard_name", "long_name")))
                if grids[-1].shape != grids[0].shape or grids[0].locate(grids[-1]) is None:
                    raise InputError(f"Its grid is {grids[-1]}, but that of {paths[0]} is {grids[0]}.")
        return cls(Timeline.of(paths, bounds, stamp), variable, grids[0], units, species, names)

    def read(self, number: int, which: slice, rows: Ints, columns: Ints) -> Floats:
        """Return some steps of one of the files, time x north x east, at some rows and columns of the grid."""
        with netcdf.opened(self.timeline.paths[number]) as file:
            source = gridded(file, self.variable, ["flux"])
            grid, cells, across = netcdf.grid_of(file, source.dimensions)
            down, east = np.divmod(inverse_order(cells).reshape(grid.shape), grid.shape[1])
            rows, columns = down[rows, 0], east[0, columns]
            along = [*filter(None, [netcdf.time_dimension(file, source.dimensions)])]
            picked = dict.fromkeys(along, which) | {across[0]: slice(rows.min(), rows.max() + 1)}
            # The columns can lie at both ends of a global file, and all between them would not fit in memory.
            ordered = np.sort(columns)
            runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
            pieces = [picked | {across[1]: slice(run[0], run[-1] + 1)} for run in runs]
            found = np.concatenate([netcdf.values(source, [*along, *across], piece) for piece in pieces], axis=-1)
            if np.isinf(found).any():
                raise InputError(f"{source.name!r} holds infinite values.")
        found = found.reshape(-1, *found.shape[-2:])
        return found[:, rows - rows.min()][:, :, np.searchsorted(ordered, columns)].astype(np.float64)


def flux(paths: Paths, variable: str | None = None, stamp: str | None = None) -> xr.DataArray:
    """Return a gridded prior in its own units, on the coordinates that `footprints` gives.

    The dimensions are time (each step's start; absent for a single step), lat and lon. NaN stays NaN.
    `stamp` says whether times without bounds are the "start", "middle" or "end" of their steps.
    """
    if stamp not in (None, *STAMPS):
        raise InputError(f"The stamp must be one of {list(STAMPS)}, not {stamp!r}.")
    field = Field.open(expand(paths, (".nc", ".nc4")), variable, stamp)
    timeline, grid = field.timeline, field.grid
    if len(set(field.units)) > 1:
        raise InputError(f"The files are in different units, {set(field.units)}. Read them one by one.")
    values = np.empty((len(timeline.starts), *grid.shape))
    for number in range(len(timeline.paths)):
        own = np.flatnonzero(timeline.files == number)
        values[own] = field.read(number, slice(None), *map(np.arange, grid.shape))[timeline.positions[own]]
    coordinates = {"time": pd.DatetimeIndex(timeline.starts), grid.names[0]: grid.north, grid.names[1]: grid.east}
    array = xr.DataArray(values, coordinates, list(coordinates), "flux", {"units": field.units[0] or ""})
    return array.squeeze("time", drop=True) if len(values) == 1 else array

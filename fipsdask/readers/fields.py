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

LONGEST_STEP = 1.5  # times the usual one; a longer one is a gap


@dataclass(frozen=True)
class Timeline:
    """The steps of some files, in order. A single step holds at all times."""

    paths: Sequence[Path]
    files: Ints  # each step's
    positions: Ints  # in its file
    starts: np.ndarray
    ends: np.ndarray

    EARLIEST, LATEST = np.datetime64("1000-01-01", "s"), np.datetime64("3000-01-01", "s")

    @classmethod
    def of(cls, paths: Sequence[Path], bounds: Sequence[np.ndarray | None]) -> "Timeline":
        """Join each file's starts, or its rows of a start and an end."""
        counts = [1 if own is None else len(own) for own in bounds]
        files, positions = np.repeat(np.arange(len(paths)), counts), np.concatenate([np.arange(c) for c in counts])
        if len(files) == 1:
            return cls(paths, files, positions, np.array([cls.EARLIEST]), np.array([cls.LATEST]))
        timed = [own for own in bounds if own is not None]
        if len(timed) < len(paths) or not len(files):
            raise InputError(f"{paths[0]} and the other files need a time for each step. Give one file, or add times.")
        starts = np.concatenate([own if own.ndim == 1 else own[:, 0] for own in timed])
        order = np.argsort(starts, kind="stable")
        files, positions, starts = files[order], positions[order], starts[order]
        if len(same := np.flatnonzero(starts[1:] == starts[:-1])):
            k = same[0]
            raise InputError(f"Both {paths[files[k]]} and {paths[files[k + 1]]} have a step at {starts[k]}. Keep one.")
        has_ends = all(own.ndim == 2 for own in timed)
        ends = np.concatenate([own[:, 1] for own in timed])[order] if has_ends else _ends(starts)
        return cls(paths, files, positions, starts, ends)

    def held(self) -> "Timeline":
        """Return these steps, each lasting until the next, and the first and the last without end."""
        starts = np.append(self.EARLIEST, self.starts[1:])
        return Timeline(self.paths, self.files, self.positions, starts, np.append(starts[1:], self.LATEST))

    def at(self, times: np.ndarray) -> Ints:
        """Return the step that holds each time, or -1."""
        steps = np.searchsorted(self.starts, times, "right") - 1
        return np.where((steps >= 0) & (times < self.ends[steps]), steps, -1)

    def within(self, start: np.datetime64, end: np.datetime64) -> tuple[Ints, Floats]:
        """Return the steps that overlap a period, and the seconds that each shares with it."""
        steps = np.flatnonzero((self.starts < end) & (self.ends > start))
        shared = np.minimum(self.ends[steps], end) - np.maximum(self.starts[steps], start)
        return steps, shared / np.timedelta64(1, "s")

    def used(self, start: np.datetime64, end: np.datetime64, about: Sequence[object]) -> list[object]:
        """Return which steps a period takes, and for how long, with what is said `about` each of their files."""
        steps, seconds = self.within(start, end)
        return [[about[k] for k in np.unique(self.files[steps])], self.positions[steps].tolist(), seconds.tolist()]


def _ends(starts: np.ndarray) -> np.ndarray:
    months = starts.astype("M8[M]")
    ticks = months if (months == starts).all() else starts  # so that months and years keep their own lengths
    lengths = np.diff(ticks)
    usual = np.sort(lengths)[(len(lengths) - 1) // 2]
    lengths = np.where(lengths / usual > LONGEST_STEP, usual, lengths)
    return (ticks + np.append(lengths, usual)).astype("M8[s]")


def bounds_of(file: Any, dimensions: Sequence[str]) -> np.ndarray | None:
    """Return a variable's times: with their ends if the file has bounds, since its stamps may then be middles."""
    if (along := netcdf.time_dimension(file, dimensions)) is None:
        clock = file.variables.get("time")
        return None if clock is None or clock.size != 1 or not netcdf.attribute(clock, "units") else netcdf.times(clock)
    clock = file.variables[along]
    bounds = file.variables.get(netcdf.attribute(clock, "bounds") or f"{along}_bnds")
    if bounds is None:
        return netcdf.times(clock)
    found = netcdf.times(bounds, bounds if netcdf.attribute(bounds, "units") else clock)
    return found if bounds.dimensions[0] == along else found.T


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
    species: str | None

    @classmethod
    def open(cls, paths: Sequence[Path], variable: str | None = None) -> "Field":
        grids, bounds, units = [], [], []
        for path in paths:
            with netcdf.opened(path) as file:
                source = gridded(file, variable, ["flux"])
                grids.append(netcdf.grid_of(file, source.dimensions)[0])
                bounds.append(bounds_of(file, source.dimensions))
                units.append(netcdf.attribute(source, "units"))
                species = netcdf.attribute(source, "species")
                if grids[-1].shape != grids[0].shape or grids[0].locate(grids[-1]) is None:
                    raise InputError(f"Its grid is {grids[-1]}, but that of {paths[0]} is {grids[0]}.")
        return cls(Timeline.of(paths, bounds), variable, grids[0], units, species)

    def read(self, number: int, which: slice, rows: Ints, columns: Ints) -> Floats:
        """Return some steps of one of the files, time x north x east, at some rows and columns of the grid."""
        with netcdf.opened(self.timeline.paths[number]) as file:
            source = gridded(file, self.variable, ["flux"])
            grid, cells, across = netcdf.grid_of(file, source.dimensions)
            down, east = np.divmod(inverse_order(cells).reshape(grid.shape), grid.shape[1])
            rows, columns = down[rows, 0], east[0, columns]
            picked = {name: slice(own.min(), own.max() + 1) for name, own in zip(across, (rows, columns), strict=True)}
            along = [*filter(None, [netcdf.time_dimension(file, source.dimensions)])]
            found = netcdf.values(source, [*along, *across], picked | dict.fromkeys(along, which))
            if np.isinf(found).any():
                raise InputError(f"{source.name!r} holds infinite values.")
        found = found.reshape(-1, *found.shape[-2:])
        return found[:, rows - rows.min()][:, :, columns - columns.min()].astype(np.float64)


def flux(paths: Paths, variable: str | None = None) -> xr.DataArray:
    """Return a gridded prior in its own units, on the coordinates that `footprints` gives.

    The dimensions are time (each step's start; absent for a single step), lat and lon. NaN stays NaN.
    """
    field = Field.open(expand(paths, (".nc", ".nc4")), variable)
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

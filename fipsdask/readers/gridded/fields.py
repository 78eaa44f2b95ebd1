"""Gridded fluxes, from one file or from a file for each period."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.durations import STAMPS
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, inverse_order
from fipsdask.readers import netcdf
from fipsdask.readers.fills import FILLS
from fipsdask.readers.gridded import dates, extents, meaning
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.meaning import Conversion, Meaning
from fipsdask.readers.gridded.signs import SIGNS
from fipsdask.readers.gridded.timeline import Timeline
from fipsdask.readers.paths import Paths, netcdf_files
from fipsdask.units import FLUX, Gas, element_in, in_force

# Only these very numbers, since a count of molecules can be as large.
UNDECLARED_FILLS = np.array([*FILLS, *(sign * 10.0**power for sign in (1, -1) for power in (20, 30, 34, 36))], "f4")


def gridded(file: Any, name: str | None, usual: Sequence[str]) -> Any:
    """Return the variable that is named, or else has a usual name, or else is the only one on a grid."""
    maps = [own for own, source in file.variables.items() if netcdf.horizontal(source.dimensions)]
    maps = [own for own in maps if own not in meaning.FRACTIONS.values()] or maps
    if name is None and not set(usual) & set(maps) and len(maps) != 1:
        raise InputError(f"Name the variable to read, with variable = ... Those on a grid are {maps}.")
    return netcdf.variable(file, [name] if name else [*(own for own in usual if own in maps), *maps])


@dataclass(frozen=True, eq=False)
class Field:
    timeline: Timeline
    variable: str | None
    grid: Grid
    meanings: Sequence[Meaning]  # of each file
    date: np.ndarray | None = None  # the start of a lone map that holds at all times, and its end if known, as a row

    @classmethod
    def open(
        cls, paths: Sequence[Path], variable: str | None = None, stamp: str | None = None, positive: str | None = None
    ) -> Field:
        """`stamp` and `positive` replace what the files state."""
        grids, meanings, datings = [], [], []
        for path in paths:
            with netcdf.opened(path) as file:
                source = gridded(file, variable, ["flux"])
                grids.append(extents.grid_of(file, source.dimensions)[0])
                if grids[-1].shape != grids[0].shape or grids[0].locate(grids[-1]) is None:
                    raise InputError(f"Its grid is {grids[-1]}, but that of {paths[0]} is {grids[0]}.")
                meanings.append(Meaning.of(path, file, source, positive))
                datings.append(dates.Dating.of(path, file, source))
        ways = {own.own_positive: own.path for own in meanings}
        if positive and ways.keys() >= SIGNS.keys():
            raise InputError(
                f"{ways['down']} counts uptake as positive, but {ways['up']} does not, so positive = {positive!r} "
                "cannot correct both. Remove it, or give each file's variable an attribute 'positive'."
            )
        timeline, date = dates.timeline_of(datings, stamp)
        return cls(timeline, variable, grids[0], meanings, date)

    def conversions(self, gas: Gas, given: str | None = None) -> list[Conversion]:
        """Return what turns each file into mol m-2 s-1 of a gas. Units that are `given` must correct all alike."""
        for own in self.meanings:
            own.check(gas)
        stated = in_force(given, {own.path: own.units for own in self.meanings}, lambda own: _compared(own, gas))
        return [own.conversion(stated[k], gas, self._spans(k)) for k, own in enumerate(self.meanings)]

    def _spans(self, number: int) -> np.ndarray | None:
        """Return the start and the end of each step of a file, if they are known."""
        line = self.timeline
        if line.is_timeless:
            return self.date if self.date is not None and self.date.size == 2 else None
        own = np.flatnonzero(line.files == number)
        own = own[np.argsort(line.positions[own])]
        starts, ends = line.starts[own], line.ends[own]
        return np.stack([starts, ends], axis=1)

    def read(self, number: int, which: slice, rows: Ints, columns: Ints, conversion: Conversion) -> Floats:
        """Return some steps of one of the files, time x north x east, at some rows and columns of the grid."""
        areas = self.grid.areas.reshape(self.grid.shape)[np.ix_(rows, columns)] if conversion.is_per_cell else 1.0
        with netcdf.opened(self.timeline.paths[number]) as file:
            source = gridded(file, self.variable, ["flux"])
            found = _window(file, source, which, rows, columns)
            if (fraction := meaning.fraction_of(file, source)) is not None:
                in_percent = (netcdf.attribute(fraction, "units") or "%") in ("%", "percent")
                found *= _window(file, fraction, which, rows, columns) / (100 if in_percent else 1)
        return conversion.applied(found, which, areas)


def _compared(units: str, gas: Gas) -> tuple[str, bool, bool]:
    factor, is_per_cell, is_per_step = meaning.size(units, gas, "")
    return f"{factor:.12g}", is_per_cell, is_per_step


def _window(file: Any, source: Any, which: slice, rows: Ints, columns: Ints) -> Floats:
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
    if (sizes := np.abs(found)).max(initial=0, where=~np.isnan(found)) >= -max(FILLS):  # which few fluxes reach
        if np.isinf(sizes).any():
            raise InputError(f"{source.name!r} holds infinite values.")
        found[np.isin(found.astype("f4"), UNDECLARED_FILLS)] = np.nan
    layers: np.ndarray = found.reshape(-1, *found.shape[-2:])
    own_rows, own_columns = rows - rows.min(), np.searchsorted(ordered, columns)
    return layers[:, own_rows][:, :, own_columns].astype(np.float64)


def flux(
    paths: Paths,
    variable: str | None = None,
    stamp: str | None = None,
    *,
    units: str | None = None,
    species: str | None = None,
    positive: str | None = None,
) -> xr.DataArray:
    """Return a gridded prior, with emissions positive, on the coordinates that `footprints` gives.

    Parameters
    ----------
    paths
        A file, a folder, a pattern or a list of these. Files without times are dated by their attributes and names.
    variable
        By default "flux", or else the only variable on a grid.
    stamp
        Whether times without bounds are the "start", "middle" or "end" of their steps.
    units
        The units to convert to, an amount or a mass of the gas per area and time. By default the files' own.
    species
        The gas. A file that holds another is refused. By default it is the one that the files name.
    positive
        "down" if positive numbers in the files are uptake, or "up". By default as the files state.

    Returns
    -------
    xarray.DataArray
        Its dimensions are time (each step's start; absent for a single step), lat and lon. Fill values are NaN.

    Examples
    --------
    >>> grid = {"lat": [52.0, 52.5], "lon": [1.0, 1.5]}
    >>> xr.DataArray(np.full((2, 2), 5e-9), grid, name="flux", attrs={"units": "mol/m2/s"}).to_netcdf("farms.nc")
    >>> flux = fd.readers.flux("farms.nc", units="nmol/m2/s")
    >>> fd.Vector.from_xarray(flux, "farms")
    Vector([5. 5. 5. 5.], Space(farms: 4 by lat, lon))
    """
    for key, given, allowed in (("stamp", stamp, STAMPS), ("positive", positive, SIGNS)):
        if given not in (None, *allowed):
            raise InputError(f"The {key} must be one of {list(allowed)}, not {given!r}.")
    field = Field.open(netcdf_files(paths), variable, stamp, positive)
    timeline, grid, first = field.timeline, field.grid, field.meanings[0]
    gas = Gas(species or next((min(own.held) for own in field.meanings if len(own.held) == 1), None))
    if units is None:
        for own in field.meanings:
            own.check(gas)
            if (own.units, element_in(own.described)) != (first.units, element_in(first.described)):
                raise InputError(
                    f"{own.path} and {first.path} are in different units, or only one counts an element: "
                    f"{own.units!r} and {first.units!r}. Ask for one, like units={FLUX!r}."
                )
        conversions, scale = [Conversion(np.array([float(SIGNS[own.positive])]), False) for own in field.meanings], 1.0
    else:
        conversions, scale = field.conversions(gas), gas.factor(units, FLUX, "The flux that is asked for")
    values = np.empty((len(timeline.starts), *grid.shape))
    for number, conversion in enumerate(conversions):
        steps = np.flatnonzero(timeline.files == number)
        maps = field.read(number, slice(None), np.arange(len(grid.north)), np.arange(len(grid.east)), conversion)
        values[steps] = maps[timeline.positions[steps]] / scale
    coordinates = {"time": pd.DatetimeIndex(timeline.starts), grid.names[0]: grid.north, grid.names[1]: grid.east}
    about = {"units": units or first.units or ""}
    if units is None and (element := element_in(first.described)):
        about["expressed_as"] = element
    array = xr.DataArray(values, coordinates, list(coordinates), "flux", about)
    return array.squeeze("time", drop=True) if len(values) == 1 else array

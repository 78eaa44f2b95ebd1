"""STILT and PYSTILT footprints: a file for each receptor, which its name describes."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from fipsdask.errors import InputError
from fipsdask.readers import netcdf
from fipsdask.readers.grid import Grid
from fipsdask.readers.layers import Layers, Receptors, without_zeros

NUMBER = r"(-?\d+(?:\.\d*)?(?:e-?\d+)?)"
LEVEL = rf"(?:{NUMBER}|(X)(?:{NUMBER}-{NUMBER})?)"  # a height, or a column with its bottom and top
PLACED = re.compile(rf"(?:^|_)(\d{{12}})_{NUMBER}_{NUMBER}_{LEVEL}(?:_.*)?_foot\.\w+$", re.IGNORECASE)
TIMED = re.compile(r"^(\d{12}|\d{10})(?!\d)|_(\d{12})_.*_foot\.\w+$")
EMPTY = ".empty"  # marks a run in which no particle met the grid
VARIABLES = ("foot", "foot1")
FILL = -1.0  # even where a file does not declare it


def receptors(path: Path) -> Receptors | None:
    """Return a file's receptor, or None if it is not named as STILT's are. Without a place, its folder is its site."""
    if placed := PLACED.search(path.name):
        lon, lat, height, top = (float(text or "nan") for text in placed.group(2, 3, 4, 7))
        return Receptors(_time(path, placed[1]), None, lat, lon, height, is_column=bool(placed[5]), top=top)
    if timed := TIMED.search(path.name):
        return Receptors(_time(path, timed[1] or timed[2]), path.parent.name)
    return None


def _time(path: Path, digits: str) -> np.ndarray:
    try:
        return np.array([datetime(int(digits[:4]), *map(int, re.findall("..", digits[4:])))], "M8[s]")  # type: ignore[arg-type]
    except ValueError:
        raise InputError(f"The name of {path} holds {digits}, which is no time like YYYYMMDDHHMM.") from None


def describe(path: Path, time: np.datetime64) -> tuple[Grid, np.ndarray, bool]:
    """Return a file's grid, the times of its fluxes, and whether it resolves them."""
    with netcdf.opened(path) as file:
        dimensions = netcdf.variable(file, VARIABLES).dimensions
        return netcdf.grid_of(file, dimensions)[0], *_flux_times(file, dimensions, time)[:2]


def _flux_times(file: Any, dimensions: tuple[str, ...], time: np.datetime64) -> tuple[np.ndarray, bool, list[str]]:
    if (along := netcdf.time_dimension(file, dimensions)) is None:
        return np.array([time]), False, []
    times = netcdf.times(file.variables[along])
    # The name has the receptor's time only to the minute.
    is_integrated = len(times) == 1 and abs(times[0] - time) < np.timedelta64(60, "s")
    return np.array([time]) if is_integrated else times, not is_integrated, [along]


def read(path: Path, time: np.datetime64) -> Layers:
    with netcdf.opened(path) as file:
        source = netcdf.variable(file, VARIABLES)
        grid, cells, across = netcdf.grid_of(file, source.dimensions)
        times, is_resolved, along = _flux_times(file, source.dimensions, time)
        values, is_filled = without_zeros(netcdf.values(source, [*along, *across]), cells, FILL)
        units = netcdf.attribute(source, "units")
    count, is_missing = len(times), np.array([is_filled.all() and len(times) > 0])
    return Layers(grid, values, np.zeros(count, int), times, np.zeros(count, bool), is_missing, units, is_resolved)


def empty(grid: Grid) -> Layers:
    """Return the footprint of an empty run, which is zero."""
    values, nothing = without_zeros(np.zeros((0, grid.size)), np.arange(grid.size))
    return Layers(grid, values, np.zeros(0, int), np.zeros(0, "M8[s]"), nothing, np.array([False]))

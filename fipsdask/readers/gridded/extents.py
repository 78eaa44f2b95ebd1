"""Where the cells of an inventory or a mask lie, if its coordinates have bounds or are corners."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, inverse_order
from fipsdask.model.labels import SPACING_SHARE
from fipsdask.readers import netcdf
from fipsdask.readers.gridded.grid import Grid

SIDES = (("low|bottom|south", "upper|top|north"), ("left|west", "right|east"))  # the low and the high one of each axis


def grid_of(file: Any, dimensions: tuple[str, ...]) -> tuple[Grid, Ints, tuple[str, str]]:
    """Return what `netcdf.grid_of` does, with the edges that the file states, and centres in place of corners."""
    grid, cells, across = netcdf.grid_of(file, dimensions)
    down, along = np.divmod(inverse_order(cells).reshape(grid.shape), grid.shape[1])
    centres = [grid.north, grid.east]
    edges: list[Floats | None] = [None, None]
    for k, order in enumerate((down[:, 0], along[0])):
        axis = file.variables[across[k]]
        if (netcdf.attribute(axis, "standard_name") or "").startswith("grid_l"):
            raise InputError(f"{axis.name!r} counts from a rotated pole. Regrid to true latitudes and longitudes.")
        if len(order) > 1 and (reach := _reach(file, axis, grid.is_spherical)) is not None:
            centres[k], edges[k] = _bounded(axis.name, centres[k], reach[order])
        elif len(order) > 1 and (side := _side(axis, *SIDES[k])):
            widths = np.gradient(centres[k])
            centres[k] = centres[k] + side * widths / 2
    if centres[0] is grid.north and centres[1] is grid.east and edges[0] is None and edges[1] is None:
        return grid, cells, across
    north, east = (np.round(own, 8) for own in centres)
    return replace(grid, north=north, east=east, stated_edges=(edges[0], edges[1])), cells, across


def _reach(file: Any, axis: Any, is_spherical: bool) -> Floats | None:
    """Return how far each cell's two bounds lie from its coordinate, in degrees or metres."""
    bounds = file.variables.get(netcdf.attribute(axis, "bounds") or f"{axis.name}_bnds")
    if bounds is None or bounds.ndim != 2 or axis.name not in bounds.dimensions or bounds.size != 2 * axis.size:
        return None
    found = netcdf.values(bounds).astype(np.float64)
    reach = (found if bounds.dimensions[0] == axis.name else found.T) - netcdf.values(axis)[:, None]
    return np.sort((reach + 180) % 360 - 180 if is_spherical else reach * netcdf.metres(axis), axis=1)


def _bounded(name: str, places: Floats, reach: Floats) -> tuple[Floats, Floats | None]:
    """Return the centres of cells with bounds, and their edges unless those lie halfway between the centres."""
    low, high = (places[:, None] + reach).T
    tolerance = SPACING_SHARE * np.diff(places).min()
    if not (np.abs(low[1:] - high[:-1]) < 2 * tolerance).all() or not (high > low).all():
        raise InputError(f"The bounds of {name!r} leave gaps or overlap. Correct them, or drop them.")
    if (np.abs(reach) < tolerance).all(axis=0).any():  # corners
        places = places + (reach.mean() if np.ptp(reach, axis=0).max() < tolerance else reach.mean(axis=1))
    edges = np.append(low, high[-1])
    off_halfway = edges - Grid.halfway(places)
    return places, None if np.abs(off_halfway).max() < tolerance else edges


def _side(axis: Any, low: str, high: str) -> int:
    """Return 1 if a coordinate is described as each cell's low edge, -1 if as its high one, and else 0."""
    text = re.sub(r"degrees? (?:north|east)", "", netcdf.prose(axis, "long_name", "comment", "description"))
    if not re.search("corner|edge", text) or re.search("cent(?:er|re)|midpoint", text):
        return 0
    if not (side := bool(re.search(low, text)) - bool(re.search(high, text))):
        raise InputError(f"{axis.name!r} is described as {text.strip()!r}. Give the centres of the cells, or bounds.")
    return side

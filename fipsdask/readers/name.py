"""NAME and FLEXPART footprints: a file for each site and month."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, spans
from fipsdask.model.labels import LATITUDES, LONGITUDES
from fipsdask.readers import netcdf
from fipsdask.readers.grid import Grid
from fipsdask.readers.layers import Layers, Receptors, without_zeros

INTEGRATED, RESOLVED, BACK = ("fp", "srr"), "fp_HiTRes", "H_back"
EDGES = ("n", "e", "s", "w")
SLAB_ENTRIES = 2**23
STATED_HEIGHT = re.compile(r"(\d+(?:\.\d+)?) ?(?:m|magl)?$")
NAMED_COLUMN = re.compile(r"[-_]column[-_.]", re.IGNORECASE)
NAMED_HEIGHT = re.compile(r"(\d+(?:\.\d+)?) ?m(?:agl)?(?![a-z])")


@dataclass(frozen=True)
class Edge:
    """Values along one side of the domain."""

    values: Floats  # time x height x place, each ascending
    heights: Floats
    places: Floats


def receptors(path: Path) -> Receptors:
    with netcdf.opened(path) as file:
        if not {*INTEGRATED, RESOLVED} & set(file.variables):
            raise InputError(
                "It has none of NAME's and FLEXPART's variables 'fp', 'srr' and 'fp_HiTRes', and its name does not "
                "start with the receptor's time as STILT's do, like 202401311200_-111.85_40.77_10_foot.nc."
            )
        clock = file.variables[_along(file, _source(file, False))]
        times, period = (
            netcdf.instants(clock),
            netcdf.attribute(clock, "period") or netcdf.attribute(file, "time_period"),
        )
        stated_inlet, max_level = netcdf.attribute(file, "inlet_height") or "", _number(file, "max_level")
        inlet = STATED_HEIGHT.match(stated_inlet) or NAMED_HEIGHT.search(path.name)
        return Receptors(
            times,
            site=netcdf.attribute(file, "site") or re.split(r"[-_.]", path.name)[0],
            lat=_released(file, "release_lat", len(times)),
            lon=_released(file, "release_lon", len(times)),
            height=float(inlet[1]) if inlet else np.nan,
            period=_period(period, times),
            is_stilt=False,
            is_column=max_level > 0 or stated_inlet.lower() == "column" or bool(NAMED_COLUMN.search(path.name)),
            max_level=max_level,
            species=netcdf.attribute(file, "species"),
            lifetime=_lifetime(file),
        )


def _number(holder: Any, name: str) -> float:
    """Return an attribute's number, which NAME often writes as text, or NaN."""
    return float(pd.to_numeric(netcdf.attribute(holder, name) or "nan", errors="coerce"))


def _lifetime(file: Any) -> float:
    """An inert gas has none, -9, or words."""
    stated = _number(file, "species_lifetime_hrs"), _number(_source(file, False), "loss_lifetime_hrs")
    return next((hours for hours in stated if 0 < hours < np.inf), np.nan)


def _released(file: Any, name: str, count: int) -> float | Floats:
    if name not in file.variables or file.variables[name].size not in (1, count):
        return np.nan
    return netcdf.values(file.variables[name]).ravel().astype(np.float64).round(5)


def _period(stated: str | None, times: np.ndarray) -> np.timedelta64 | None:
    if seconds := units.amount(stated or "", "s"):
        return np.timedelta64(round(1000 * seconds), "ms")
    return min(np.diff(np.unique(times)), default=None)


def _source(file: Any, is_resolved: bool) -> Any:
    return netcdf.variable(file, [RESOLVED] if is_resolved else [*INTEGRATED, RESOLVED])


def _along(file: Any, source: Any) -> str:
    if (along := netcdf.time_dimension(file, source.dimensions)) is None:
        raise InputError(f"{source.name!r} has no dimension of times.")
    return along


def _flux_times(file: Any, source: Any, which: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return each receptor's row of flux times, and which column is the residual."""
    times = netcdf.instants(file.variables[_along(file, source)])[which, None].astype("M8[s]")
    if source.name != RESOLVED:
        return times, np.array([False])
    back = netcdf.values(netcdf.variable(file, [BACK]))
    return times - np.rint(3600 * back).astype("m8[s]"), back == back.max()


def describe(path: Path, is_resolved: bool) -> tuple[Grid, np.ndarray, bool]:
    """Return a file's grid, the times of its fluxes, and whether it resolves them."""
    with netcdf.opened(path) as file:
        source = _source(file, is_resolved)
        times = np.unique(_flux_times(file, source, slice(None))[0])
        return netcdf.grid_of(file, source.dimensions)[0], times, source.name == RESOLVED


def slabs(path: Path, is_resolved: bool) -> list[slice]:
    """Return runs of receptors that fit in memory, and that end where the file's chunks do if those fit."""
    with netcdf.opened(path) as file:
        source = _source(file, is_resolved)
        axis = source.dimensions.index(_along(file, source))
        count, chunks = source.shape[axis], source.chunking()
        most = max(SLAB_ENTRIES * count // max(source.size, 1), 1)
    chunk = chunks[axis] if isinstance(chunks, list) and chunks[axis] <= most else 1
    return spans([*range(0, count, most // chunk * chunk), count])


def read(path: Path, which: slice, is_resolved: bool) -> Layers:
    with netcdf.opened(path) as file:
        source = _source(file, is_resolved)
        grid, cells, across = netcdf.grid_of(file, source.dimensions)
        along, is_resolved = _along(file, source), source.name == RESOLVED
        times, is_residual = _flux_times(file, source, which)
        dense = netcdf.values(source, [along, *[BACK] * is_resolved, *across], {along: which})
        values, is_filled = without_zeros(dense, cells)
        # The time-resolved variable states no units of its own.
        stated = (netcdf.attribute(each, "units") for each in (source, _source(file, False)))
        found = next(filter(None, stated), None)
    count, depth = times.shape
    rows, is_missing = np.repeat(np.arange(count), depth), is_filled.reshape(count, depth).sum(axis=1) > 0
    return Layers(grid, values, rows, times.ravel(), np.tile(is_residual, count), is_missing, found, is_resolved)


def exits(path: Path, which: slice) -> tuple[np.ndarray, list[Edge]]:
    """Return some receptors' times, and the share of their particles that leave at each place of each edge."""
    with netcdf.opened(path) as file:
        times = netcdf.times(file.variables[_along(file, _source(file, False))])[which]
        return times, [edge(file, f"particle_locations_{side}", which) for side in EDGES]


def edge(file: Any, name: str, which: slice) -> Edge:
    source = netcdf.variable(file, [name])
    along = netcdf.time_dimension(file, source.dimensions)
    sides = [each for each in source.dimensions if each.lower().endswith(LATITUDES + LONGITUDES)]
    if len(sides) != 1 or "height" not in source.dimensions:
        raise InputError(f"{name!r} has the dimensions {source.dimensions}, not a height and a latitude or longitude.")
    found = netcdf.values(source, [*filter(None, [along]), "height", sides[0]], {along: which} if along else {})
    heights, places = (netcdf.values(netcdf.variable(file, [each])) for each in ("height", sides[0]))
    places = (places + 180) % 360 - 180
    up, across = np.argsort(heights), np.argsort(places)
    return Edge(found.reshape(-1, len(up), len(across))[:, up][:, :, across], heights[up], places[across])


def onto(given: Edge, wanted: Edge) -> Edge:
    """Return an edge's values at the heights and places of another."""
    picks = []
    for name in ("heights", "places"):
        own, theirs = getattr(given, name), getattr(wanted, name)
        tolerance = 0.01 * np.diff(own).min(initial=1.0)
        picks.append(pd.Index(own).get_indexer(theirs, "nearest", tolerance=tolerance))
        if (picks[-1] < 0).any():
            raise InputError(f"It lacks the footprints' {name} {theirs[picks[-1] < 0][:3]}. Put it on their edges.")
    return replace(wanted, values=given.values[:, picks[0]][:, :, picks[1]])

"""NAME and FLEXPART footprints: a file for each site and month."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from fipsdask import units
from fipsdask.durations import HOUR
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, spans
from fipsdask.readers import netcdf
from fipsdask.readers.footprint_files.layers import Layers, Receptors, Spans, without_zeros
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.timeline import bounds_of

INTEGRATED = ("fp", "srr")
RESOLVED = ("fp_HiTRes", "fp_time_resolved", "srr_time_resolved")  # the first has the residual as its last slice
RESIDUAL = ("fp_residual", "srr_residual")
BACK = ("H_back", "resolution", "hours_back_resolved")
LEADS = {"right": 1.0, "centre": 0.5, "center": 0.5, "middle": 0.5}  # by the `label` of the times
SLAB_ENTRIES = 2**23
STATED_HEIGHT = re.compile(r"(\d+(?:\.\d+)?) ?(?:m|magl)?$")
NAMED_COLUMN = re.compile(r"[-_]column[-_.]", re.IGNORECASE)
NAMED_HEIGHT = re.compile(r"(\d+(?:\.\d+)?) ?m(?:agl)?(?![a-z])")


def receptors(path: Path) -> Receptors | None:
    """Return a file's receptors, or None if it has no footprints of these models."""
    with netcdf.opened(path) as file:
        if not {*INTEGRATED, *RESOLVED} & set(file.variables):
            return None
        times, period, lead = _periods(file)
        inlet = next(iter(netcdf.attributes(file, "inlet_height", "inlet", "height")), "")
        max_level = netcdf.number(file, "max_level")
        is_column = max_level > 0 or inlet.lower() == "column" or bool(NAMED_COLUMN.search(path.name))
        return Receptors(
            times,
            site=netcdf.attribute(file, "site") or re.split(r"[-_.]", path.name)[0],
            lat=_released(file, "release_lat", len(times)),
            lon=_released(file, "release_lon", len(times)),
            height=np.nan if is_column else _height(file, inlet, path, len(times)),
            period=period,
            lead=lead,
            is_stilt=False,
            has_hours=not set(RESOLVED).isdisjoint(file.variables),
            is_column=is_column,
            max_level=max_level,
            species=netcdf.attribute(file, "species"),
            lifetime=_lifetime(file),
        )


def _lifetime(file: Any) -> float:
    """An inert gas has none, -9, or words."""
    stated = netcdf.number(file, "species_lifetime_hrs"), netcdf.number(_source(file, False), "loss_lifetime_hrs")
    return next((hours for hours in stated if 0 < hours < np.inf), np.nan)


def _released(file: Any, name: str, count: int) -> float | Floats:
    if name not in file.variables or file.variables[name].size not in (1, count):
        return np.nan
    return netcdf.values(file.variables[name]).ravel().astype(np.float64).round(5)


def _height(file: Any, inlet: str, path: Path, count: int) -> float:
    """The inlet comes first, since a model may release particles higher to make up for its smooth terrain."""
    if stated := STATED_HEIGHT.match(inlet) or NAMED_HEIGHT.search(path.name):
        return float(stated[1])
    released = np.unique(_released(file, "release_height", count))
    return float(released[0]) if len(released) == 1 else np.nan


def _periods(file: Any) -> tuple[np.ndarray, Any, float | Floats]:
    """Return the receptors' times, the length of their periods or None, and the share of that before each time."""
    clock = file.variables[netcdf.along_time(file, _source(file, False))]
    times = netcdf.instants(clock)
    if (bounds := _bounds(file, clock)) is not None:
        return times, bounds[1] - bounds[0], (times - bounds[0]) / (bounds[1] - bounds[0])
    lead = LEADS.get(netcdf.prose(clock, "label"), 0.0)
    stated = netcdf.attribute(clock, "period") or netcdf.attribute(file, "time_period") or ""
    if seconds := units.amount(stated.lower(), "s"):
        return times, np.timedelta64(round(1000 * seconds), "ms"), lead
    return times, min(np.diff(np.unique(times)), default=None), lead


def _bounds(file: Any, clock: Any) -> np.ndarray | None:
    """Return the starts and the ends of the receptors' periods. Bounds of no length state none."""
    found = bounds_of(file, clock.dimensions)
    return found.T if found is not None and found.ndim == 2 and (found[:, 0] < found[:, 1]).all() else None


def _source(file: Any, is_resolved: bool) -> Any:
    return netcdf.variable(file, RESOLVED if is_resolved else INTEGRATED + RESOLVED)


def _back(file: Any, source: Any) -> tuple[str, np.ndarray]:
    """Return the dimension of a time-resolved variable's slices, and how long before the release each starts."""
    if (name := next((name for name in BACK if name in source.dimensions), None)) is None:
        raise InputError(f"{source.name!r} has the dimensions {source.dimensions}, and none of {BACK} for hours back.")
    axis = netcdf.variable(file, [BACK[0], name])
    seconds = units.ratio(netcdf.prose(axis, "units") or "hours", "s")
    back = netcdf.values(axis) * (seconds or np.nan)
    if not (back >= 0).all() or len(np.unique(back)) < len(back):
        raise InputError(f"{name!r} must hold different lengths of time before the release, such as 0 to 23 hours.")
    return name, np.rint(back).astype("m8[s]")


def _spans(file: Any, source: Any, which: slice) -> Spans:
    """Return the spans of some receptors' layers, receptor by receptor."""
    times, period, lead = _periods(file)
    if source.name in INTEGRATED:
        return Spans.of(times[which], times[which])
    period = np.broadcast_to(HOUR if period is None else period, times.shape)
    begins, back = (times - lead * period)[which, None].astype("M8[s]"), _back(file, source)[1]
    has_residual = source.name == RESOLVED[0]
    resolved = np.sort(back)[: -1 if has_residual else None]
    length = min(np.diff(resolved), default=HOUR)
    if not has_residual:
        back = np.append(back, back.max() + length)
    # No particle is under way after the release has ended.
    periods = period[which, None]
    release = np.maximum(periods, HOUR).astype("m8[s]")
    layer_ends = length - back
    ends = begins + np.minimum(layer_ends, release)
    return Spans((begins - back).ravel(), ends.ravel(), np.tile(back == back.max(), len(begins)))


def describe(path: Path, is_resolved: bool) -> tuple[Grid, Spans]:
    with netcdf.opened(path) as file:
        source = _source(file, is_resolved)
        return netcdf.grid_of(file, source.dimensions)[0], _spans(file, source, slice(None))


def slabs(path: Path, is_resolved: bool) -> list[slice]:
    """Return runs of receptors that fit in memory, and that end where the file's chunks do if those fit."""
    with netcdf.opened(path) as file:
        source = _source(file, is_resolved)
        axis = source.dimensions.index(netcdf.along_time(file, source))
        count, chunks = source.shape[axis], source.chunking()
        most = max(SLAB_ENTRIES * count // max(source.size, 1), 1)
    chunk = chunks[axis] if isinstance(chunks, list) and chunks[axis] <= most else 1
    return spans([*range(0, count, most // chunk * chunk), count])


def read(path: Path, which: slice, is_resolved: bool) -> Layers:
    with netcdf.opened(path) as file:
        source = _source(file, is_resolved)
        grid, cells, across = netcdf.grid_of(file, source.dimensions)
        along = netcdf.along_time(file, source)
        # Older files state the units of the integrated variable only.
        stated = netcdf.attribute(source, "units") or netcdf.attribute(_source(file, False), "units")
        back = [_back(file, source)[0]] if source.name in RESOLVED else []
        dense = netcdf.values(source, [along, *back, *across], {along: which})
        if source.name in RESOLVED[1:]:
            rest = netcdf.variable(file, RESIDUAL + INTEGRATED)
            residual = netcdf.values(rest, [along, *across], {along: which}) * _factor(rest, stated)
            if rest.name in INTEGRATED:
                residual -= np.nansum(dense, axis=1)
            dense = np.concatenate([dense, residual[:, None]], axis=1)
        (values, is_filled), when = without_zeros(dense, cells), _spans(file, source, which)
    count, depth = len(dense), dense.shape[1] if back else 1
    is_missing = is_filled.reshape(count, depth).sum(axis=1) > 0
    return Layers(grid, values, np.repeat(np.arange(count), depth), when, is_missing, stated)


def _factor(source: Any, wanted: str | None) -> float:
    own = netcdf.attribute(source, "units")
    if own is None or wanted is None or own == wanted:
        return 1.0
    if (factor := units.ratio(own, wanted)) is None:
        raise InputError(f"{source.name!r} is in {own!r}, but the time-resolved footprints are in {wanted!r}.")
    return factor

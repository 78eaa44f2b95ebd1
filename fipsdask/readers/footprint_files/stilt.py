"""STILT, X-STILT and PYSTILT footprints: a file for each receptor, which its name describes."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from fipsdask import gases
from fipsdask.durations import DAY, HOUR, MINUTE
from fipsdask.errors import InputError
from fipsdask.readers import netcdf
from fipsdask.readers.footprint_files import pystilt
from fipsdask.readers.footprint_files.layers import Layers, Receptors, Spans, without_zeros
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.timeline import bounds_of

NUMBER = r"-?\d+(?:\.\d*)?(?:e-?\d+)?"
# A height, or a column with its bottom and top. Either is above the ground unless it ends in "msl".
LEVEL = rf"(?P<level>(?:(?P<height>{NUMBER})|X(?:{NUMBER}-(?P<top>{NUMBER}))?)(?P<msl>msl)?)"
RECEPTOR = rf"(?:^|_)(?P<time>\d{{12}})_(?P<lon>{NUMBER})_(?P<lat>{NUMBER})_{LEVEL}"
PLACED = re.compile(rf"{RECEPTOR}(?:(?:_(?P<tag>.*))?_foot\.\w+|\.parquet)$", re.IGNORECASE)
# PYSTILT's other names, whose files know more than they do.
SAVED = re.compile(rf"{RECEPTOR}\.\w+$|_multi_|\.parquet$", re.IGNORECASE)
TIMED = re.compile(r"^(\d{12}|\d{10})(?!\d)|_(\d{12})_.*_foot\.\w+$")
# The ICOS Carbon Portal's: foot2012x12x08x18x46.55Nx007.98Ex00720_aggreg.nc
PORTAL = re.compile(r"^foot(\d{4}(?:x\d\d){3,4})x(\d+\.\d+)([NS])x(\d+\.\d+)([EW])x(\d+)")
EMPTY = ".empty"  # marks a run in which no particle met the grid
VARIABLES = ("foot", "foot1")
FILL = -1.0  # even where a file does not declare it


def receptors(path: Path) -> Receptors | None:
    """Return a file's receptor, or None if it is not named as STILT's are. Without a place, its folder is its site."""
    if placed := PLACED.search(path.name):
        lon, lat, height, top = (float(placed[key] or "nan") for key in ("lon", "lat", "height", "top"))
        level = placed["level"] if placed["msl"] or placed["top"] else None
        height, top = (np.nan, np.nan) if placed["msl"] else (height, top)
        time, is_column = _time(path, placed["time"]), not placed["height"]
        # X-STILT names the gas whose kernel it applied, where one run has several.
        species = placed["tag"] if is_column and gases.key(placed["tag"]) in gases.KNOWN else None
        return Receptors(time, None, lat, lon, height, level, is_column=is_column, top=top, species=species)
    if portal := PORTAL.search(path.name):
        lat, lon = (float(portal[k]) * (-1 if portal[k + 1] in "SW" else 1) for k in (2, 4))
        return Receptors(_time(path, portal[1].replace("x", "")), None, lat, lon, float(portal[6]))
    if SAVED.search(path.name) and not path.name.endswith(EMPTY) and (stated := pystilt.receptors(path)):
        return stated
    if timed := TIMED.search(path.name):
        return Receptors(_time(path, timed[1] or timed[2]), path.parent.name)
    return None


def _time(path: Path, digits: str) -> np.ndarray:
    try:
        time = datetime(int(digits[:4]), *map(int, re.findall("..", digits[4:])))  # type: ignore[arg-type]
        return np.array([np.datetime64(time, "s")])
    except ValueError:
        raise InputError(f"The name of {path} holds {digits}, which is no time like YYYYMMDDHHMM.") from None


def describe(path: Path, time: np.datetime64) -> tuple[Grid, Spans]:
    if pystilt.is_parquet(path):
        return pystilt.describe(path, time)
    with netcdf.opened(path) as file:
        source = netcdf.variable(file, VARIABLES)
        spans, _ = _spans(file, source, time, pystilt.stated_in(file, source))
        return netcdf.grid_of(file, source.dimensions)[0], spans


def _spans(file: Any, source: Any, time: np.datetime64, stated: pystilt.Stated | None) -> tuple[Spans, list[str]]:
    """Return the spans of a file's layers, and their dimension if they have one."""
    own = np.array([time])
    if stated:
        pystilt.check_time(stated.receptors, time)
    if (along := netcdf.time_dimension(file, source.dimensions)) is None:
        return Spans.of(own, own), []
    found = bounds_of(file, [along])
    assert found is not None
    starts = found if found.ndim == 1 else found.min(axis=1)
    if stated and "tres" in stated.settings:
        return Spans.of(starts, starts + stated.length), [along]
    if len(starts) == 1 and (abs(starts[0] - time) < MINUTE or (stated and stated.is_integrated)):
        return Spans.of(own, own), [along]
    if found.ndim == 2 and (starts < found.max(axis=1)).all():
        return Spans.of(starts, found.max(axis=1)), [along]
    ends = starts + (HOUR if stated else _length(starts, time))
    if (starts <= time).all():  # a backward run, in which no particle is under way after the receptor's time
        hour_later = starts + HOUR
        latest = np.maximum(time, hour_later)
        ends = np.minimum(ends, latest)
    return Spans.of(starts, ends), [along]


def _length(starts: np.ndarray, time: np.datetime64) -> np.timedelta64:
    """Return how long layers without bounds last: an hour, unless they keep to another spacing.

    STILT omits the hours in which no particle met the grid, so a gap alone does not make a layer long.
    """
    length = np.timedelta64(int(np.gcd.reduce(np.diff(starts).astype(np.int64))), "s")
    if length <= HOUR:
        return HOUR if length < MINUTE else length
    ahead = time - starts.max()  # of the latest layer
    follows_receptor = (ahead + MINUTE) % length < 2 * MINUTE
    follows_clock = (starts[0] - starts[0].astype("M8[D]")) % length < MINUTE and ahead > HOUR
    is_round = not (DAY % length and length % DAY)
    is_enough = ahead <= length or len(starts) >= (3 if length >= 6 * HOUR else 4)
    # Hours that are absent by chance do not leave four or more at equal steps.
    is_even = len(starts) >= 4 and np.ptp(starts) == length * (len(starts) - 1)
    return length if is_even or (is_round and is_enough and (follows_receptor or follows_clock)) else HOUR


def read(path: Path, time: np.datetime64) -> Layers:
    if pystilt.is_parquet(path):
        return pystilt.read(path, time)
    with netcdf.opened(path) as file:
        source = netcdf.variable(file, VARIABLES)
        grid, cells, across = netcdf.grid_of(file, source.dimensions)
        spans, along = _spans(file, source, time, stated := pystilt.stated_in(file, source))
        values, is_filled = without_zeros(netcdf.values(source, [*along, *across]), cells, FILL)
        units = netcdf.attribute(source, "units")
    layers = Layers.single(grid, values, spans, units, bool(len(is_filled) and is_filled.all()))
    return stated.marked(layers) if stated else layers


def empty(grid: Grid) -> Layers:
    """Return the footprint of an empty run, which is zero."""
    values, never = without_zeros(np.zeros((0, grid.size)), np.arange(grid.size))[0], np.zeros(0, "M8[s]")
    return Layers.single(grid, values, Spans.of(never, never), None)

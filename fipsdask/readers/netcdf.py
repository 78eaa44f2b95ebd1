"""What the readers of NetCDF files share. They use netCDF4 itself, which opens a file five times as fast."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import psutil
from scipy.io import netcdf_file
from xarray import Variable
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK  # not public, but xarray may be reading in another thread
from xarray.coders import CFDatetimeCoder

from fipsdask import units
from fipsdask.errors import InputError, PlanError
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.model.labels import LATITUDES, LONGITUDES
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.paths import on_disk
from fipsdask.runtime.s3 import AccessError

REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
MAPPED_BYTES = 2**27  # a map counts as memory in use, so a larger file is mapped only where it must be


@contextmanager
def opened(path: Path) -> Iterator[netCDF4.Dataset]:
    """Give an open file, and its name to any fault in it. The library is not thread-safe, so open one at a time."""
    try:
        with (
            on_disk(path) as local,
            NETCDF4_PYTHON_LOCK,
            _mapped(local) as content,
            netCDF4.Dataset(local, memory=content) as file,
        ):
            if file.file_format.startswith("NETCDF3"):
                _check_length(local, file)
            yield file
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    except AccessError, PlanError:  # which say nothing of the file
        raise
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {reason}. Replace the file, or move it away.") from None


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap | None]:
    """Give a map of an HDF5 file, which the library then takes for a file of its own.

    It crashes on a file with strings that this process holds open already, as xarray does in a notebook.
    """
    is_wanted = path.stat().st_size <= MAPPED_BYTES or _is_open(path)
    with path.open("rb") as raw:
        is_mapped = is_wanted and raw.read(4) == b"\x89HDF"
        # The library keeps hold of the map after a failed opening, so the map is left to close itself.
        yield mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) if is_mapped else None


def _is_open(path: Path) -> bool:
    return str(path.resolve()) in {held.path for held in psutil.Process().open_files()}


def _check_length(path: Path, file: netCDF4.Dataset) -> None:
    """The library reads zeros beyond the end of a classic file."""
    sizes = [each.size * each.dtype.itemsize for each in file.variables.values()]
    growing = [each for each in file.variables.values() if any(axis.isunlimited() for axis in each.get_dims())]
    is_whole = path.stat().st_size > sum(sizes)
    # SciPy finds each variable's end. It does not know the newest form, pads a lone record variable, and stumbles
    # over global attributes that are named like its own.
    if file.file_format != "NETCDF3_64BIT_DATA" and len(growing) != 1:
        try:
            with suppress(TypeError, AttributeError), path.open("rb") as raw:
                netcdf_file(raw, mmap=True).close()
        except ValueError, IndexError:
            is_whole = False
    if not is_whole:
        raise OSError("it is cut short")


def variable(file: netCDF4.Dataset, names: Sequence[str]) -> Any:
    """Return the first of some variables that the file has."""
    for name in names:
        if name in file.variables:
            return file.variables[name]
    raise InputError(f"There is no variable {' or '.join(map(repr, names))}, only {list(file.variables)}.")


def attribute(holder: Any, name: str) -> str | None:
    return str(holder.getncattr(name)) if name in holder.ncattrs() else None


def attributes(holder: Any, *names: str) -> list[str]:
    """Return those of some attributes that are present, in any letter case, and not empty."""
    present = holder.ncattrs()
    found = (own for name in dict.fromkeys(map(str.lower, names)) for own in present if own.lower() == name)
    return [text for own in found if (text := str(holder.getncattr(own)))]


def prose(holder: Any, *names: str) -> str:
    """Return what some attributes say, in lower case and with spaces for underscores."""
    return "; ".join(attributes(holder, *names)).strip().lower().replace("_", " ")


def number(holder: Any, name: str) -> float:
    """Return an attribute's number, which is often written as text, or NaN."""
    try:
        return float(attribute(holder, name) or "nan")
    except ValueError:
        return np.nan


def horizontal(dimensions: Sequence[str]) -> tuple[str, str, bool] | None:
    """Return the northward and the eastward dimension, and whether they are in degrees."""
    for endings, is_spherical in (((LATITUDES, LONGITUDES), True), ((("y",), ("x",)), False)):
        found = [
            [name for name in dimensions if (name.lower().endswith(own) if is_spherical else name.lower() in own)]
            for own in endings
        ]
        if all(len(names) == 1 for names in found):
            return found[0][0], found[1][0], is_spherical
    return None


def grid_of(file: netCDF4.Dataset, dimensions: Sequence[str]) -> tuple[Grid, Ints, tuple[str, str]]:
    """Return a variable's grid, the grid's cell for each of the file's, and the names of the two dimensions."""
    if (found := horizontal(dimensions)) is None:
        raise InputError(f"The dimensions {list(dimensions)} hold no latitude and longitude, and no y and x.")
    axes = [variable(file, [name]) for name in found[:2]]
    # GIS tools also call degrees y and x.
    is_spherical = found[2] or all((attribute(axis, "units") or "").lower().startswith("degree") for axis in axes)
    north, east = (_coordinates(axis).astype(np.float64) * (1 if is_spherical else metres(axis)) for axis in axes)
    return (*_grid(north.tobytes(), east.tobytes(), is_spherical), found[:2])


def _coordinates(source: Any) -> Floats:
    """Return what `values` does, in half the time: for a few numbers, the library's search for fills dominates."""
    source.set_auto_mask(False)
    found = source[:] if source.ndim else source[...]
    names = {"_FillValue", "missing_value"}.intersection(source.ncattrs())
    fills = [netCDF4.default_fillvals[source.dtype.str[1:]], *map(source.getncattr, names)]
    return np.where((found[..., None] == np.hstack(fills)).any(axis=-1), np.nan, found)


def metres(axis: Any) -> float:
    """Return the metres in a coordinate's unit."""
    stated = attribute(axis, "units") or "m"
    if (factor := units.ratio(stated, "m")) is None:
        raise InputError(f"The coordinate {axis.name!r} is in {stated!r}, which is neither a length nor degrees.")
    return factor


@lru_cache(maxsize=16)
def _grid(north: bytes, east: bytes, is_spherical: bool) -> tuple[Grid, Ints]:
    return Grid.of(np.frombuffer(north), np.frombuffer(east), is_spherical)


def values(source: Any, order: Sequence[str] | None = None, picked: Mapping[str, slice] | None = None) -> Floats:
    """Return a variable's numbers, or a slab of them, with NaN for fills. Dimensions of one entry may go unnamed."""
    source.set_auto_mask(not _has_only_nan_fills(source))
    found = source[tuple((picked or {}).get(name, slice(None)) for name in source.dimensions)]
    found = np.ma.filled(found if found.dtype.kind == "f" else found.astype(np.float64), np.nan)
    if order is None:
        return np.asarray(found)
    others = [name for name in source.dimensions if name not in order]
    if wide := [name for name in others if source.shape[source.dimensions.index(name)] != 1]:
        raise InputError(f"{source.name!r} has the dimension {wide[0]!r} beside {list(order)}. Sum or pick along it.")
    found = found.transpose([source.dimensions.index(name) for name in (*order, *others)])
    return np.asarray(found.reshape(found.shape[: len(order)]))


def _has_only_nan_fills(source: Any) -> bool:
    """So xarray writes them. The library's search for fills would then take a sixth of the time, and change nothing."""
    stated = {"_FillValue", "missing_value", "valid_min", "valid_max", "valid_range"}.intersection(source.ncattrs())
    return stated == {"_FillValue"} and attribute(source, "_FillValue") == "nan"


def time_dimension(file: netCDF4.Dataset, dimensions: Sequence[str]) -> str | None:
    for name in dimensions:
        if name in file.variables and " since " in (attribute(file.variables[name], "units") or ""):
            return name
    if "time" in dimensions and len(file.dimensions["time"]) > 1:
        raise InputError("The dimension 'time' has no coordinate with units such as 'hours since 2020-01-01'.")
    return None


def along_time(file: netCDF4.Dataset, source: Any) -> str:
    if (along := time_dimension(file, source.dimensions)) is None:
        raise InputError(f"{source.name!r} has no dimension of times.")
    return along


def times(source: Any, described: Any = None) -> np.ndarray:
    """Return UTC times, to the second. Bounds take their units from the variable `described`."""
    return np.rint(_seconds(source, described)).astype(np.int64).astype("M8[s]")


def instants(source: Any, described: Any = None) -> np.ndarray:
    """Return UTC times to the millisecond, since soundings can be less than a second apart."""
    seconds = _seconds(source, described)
    if (np.abs((seconds + 30) % 60 - 30) < 0.5).all():  # whole minutes, such as hours written as 0.04167 days
        seconds = np.rint(seconds)
    # Rounding up would start a footprint after the sounding that shares its time.
    return np.floor(1000 * seconds + 0.01).astype(np.int64).astype("M8[ms]")


def _seconds(source: Any, described: Any) -> Floats:
    holder = source if described is None else described
    clock, calendar = attribute(holder, "units") or "", (attribute(holder, "calendar") or "standard").lower()
    numbers = np.atleast_1d(_coordinates(source))
    if not np.isfinite(numbers).all():
        raise InputError(f"The coordinate {source.name!r} has missing times.")
    if calendar in REAL_CALENDARS:
        origin, step = _clock(clock, calendar)
        seconds = numbers.astype(np.float64) * step + origin
    else:
        dates = np.asarray(netCDF4.num2date(numbers, clock, calendar))
        seconds = np.array([date.isoformat() for date in dates.flat], "M8[s]").astype(float).reshape(numbers.shape)
    # A float32 time can fall just short of the hour that it stands for, and so into the step before.
    coarse = float(np.spacing(np.abs(numbers).max(initial=0))) * (step if calendar in REAL_CALENDARS else 0)
    resolution = next((size for size in (1, 60, 600) if coarse < size), 3600)
    return np.asarray(seconds if coarse < 0.5 else np.rint(seconds / resolution) * resolution)


@lru_cache(maxsize=256)
def _clock(text: str, calendar: str) -> tuple[float, float]:
    """Return the seconds from 1970 to a time axis's zero, and the seconds in its unit."""
    try:
        dates = netCDF4.num2date([0, 1], text, calendar)
    except ValueError as error:
        raise InputError(
            f"Its times are in {text!r}: {error}. Count them in days, like 'days since 2020-01-01'."
        ) from None
    first, second = np.asarray(netCDF4.date2num(dates, "seconds since 1970-01-01", calendar))
    return float(first), float(second - first)


def decoded_times(counts: Floats, clock: str, calendar: str | None) -> np.ndarray:
    """Return the dates of some counts in units such as 'hours since 2020-01-01'."""
    attributes = {"units": clock, "calendar": calendar or "standard"}
    return CFDatetimeCoder(use_cftime=False).decode(Variable("time", counts, attributes)).to_numpy()
